"""`launcher show` and `launcher diff`: one run, or two, in words."""
