"""Writing volumes, whole or slab by slab."""
