"""`launcher plot`: runs as curves, points and heat maps."""
