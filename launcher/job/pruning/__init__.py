"""Ends a trial that has fallen behind. Each trial decides for itself, from files that the sweep's trials share."""
