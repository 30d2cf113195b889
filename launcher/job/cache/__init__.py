"""What `@launcher.cached` checks, and how it keeps a value in memory and in a sweep's files."""
