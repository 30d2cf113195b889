"""`launcher ls`: runs as a table, for people and for programs."""
