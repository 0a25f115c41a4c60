"""Reading and writing volumes, radiographs, scans and geometry."""
