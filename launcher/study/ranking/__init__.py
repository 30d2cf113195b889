"""Which runs may be averaged, and which is the best."""
