"""Rigid 2D/3D registration."""
