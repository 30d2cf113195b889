"""The processes in which every backend runs its trials."""
