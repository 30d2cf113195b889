"""Gives a run's bindings to the processes that its job starts, and learns which of them they used."""
