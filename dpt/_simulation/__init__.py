"""The job that simulates what a tube and a detector record."""
