"""Writing a volume slab by slab."""
