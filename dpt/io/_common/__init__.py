"""What the readers and writers share."""
