"""The user's code: finding the job, importing it, and recording what it was."""
