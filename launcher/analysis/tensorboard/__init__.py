"""`launcher export`: a study as the event files that TensorBoard reads."""
