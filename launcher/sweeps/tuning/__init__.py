"""Sweeps with an aim: the search, and the scores of its settings."""
