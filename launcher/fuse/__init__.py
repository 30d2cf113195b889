"""`--fuse`: runs trials that differ only in numbers through one compiled program."""
