"""Views and poses, from the files that describe them."""
