"""The files that a job opens, and the check that parallel trials do not read back one another's."""
