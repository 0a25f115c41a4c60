"""Reconstruction: FDK, and iterative solvers on the matched projector pair."""
