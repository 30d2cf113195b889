"""The commands that only read a study."""
