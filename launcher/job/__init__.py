"""What happens around one call of a job: importing it, running it, writing its folder, cleaning up."""
