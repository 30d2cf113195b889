"""Imports the user's code anew in a process that has run it before: for `launcher.run`, and for `--fuse`."""
