"""What the program that calls `launcher.sweep` has set up, and how it reaches a worker."""
