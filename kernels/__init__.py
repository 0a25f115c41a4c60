"""Device code. It imports Warp and nothing of dpt, and none of it is public."""
