"""`run`, `sweep` and `rerun`, from their arguments to their results."""
