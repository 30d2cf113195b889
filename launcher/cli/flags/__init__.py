"""Flags that several commands share, and the reading of flagfiles."""
