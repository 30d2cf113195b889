"""What the name of a metric means, and its value for a run."""
