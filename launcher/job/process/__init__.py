"""The process that a job runs in: its settings, signals, output, threads and device memory."""
