"""The warm process in which every backend runs its trials."""
