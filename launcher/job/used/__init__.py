"""Notes what a run uses: the lines that it executes and the files that it reads."""
