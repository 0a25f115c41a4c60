"""Anatomy that moves: smooth fields, and the jobs that fit them."""
