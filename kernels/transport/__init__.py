"""Photon transport's kernels: one thread per history, and the simd kernel."""
