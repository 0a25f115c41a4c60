"""The constants of patch correlation, apart from Warp so that the NumPy reference can share them."""

# Patches along the side of a block, and the widest cell in pixels. A patch is 2x2 cells.
BLOCK, MAX_CELL = 8, 4
# Where each of a block's sums starts, and their number. The gradient has 6 and the curvature 6x6.
SCORE, CORRELATION, SUPPORT, GRADIENT_START, CURVATURE_START, SUMS = 0, 1, 2, 3, 9, 45
GRADIENT, CURVATURE = slice(GRADIENT_START, CURVATURE_START), slice(CURVATURE_START, SUMS)
# A patch that does not match yet still has a curvature, as if its correlation were this share of its maximum.
MIN_CORRELATION = 0.3
