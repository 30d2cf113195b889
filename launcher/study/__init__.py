"""Reading runs from disk into columns, and selecting and ranking them."""
