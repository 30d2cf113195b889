"""What trials may share when the user asks for it: a process with `--fuse`, or one program with `--vmap`."""
