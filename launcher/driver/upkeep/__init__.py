"""Commands that change a study without running its jobs: accept, tag and rm."""
