"""Converting a value to the type of its parameter."""
