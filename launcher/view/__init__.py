"""The page of `launcher view` and `launcher report`. It reads runs only through `analysis`."""
