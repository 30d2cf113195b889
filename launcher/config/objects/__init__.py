"""Config objects: parameters whose fields are bound one by one.

A binding holds such fields as nested dicts, so that it stays plain data. The object is made when Gin passes it.
"""
