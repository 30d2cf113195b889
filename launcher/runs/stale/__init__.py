"""Whether a run still stands for its code, its inputs and its parent."""
