"""Measured scans: what every job that starts from projections takes."""

from dpt._scan.checks import as_scan, check_images, check_real
from dpt._scan.scan import Scan
from dpt._scan.stack import BLOCK_PIXELS, Images, Stack, bin_pixels, map_images, split_views

__all__ = [
    "BLOCK_PIXELS",
    "Images",
    "Scan",
    "Stack",
    "as_scan",
    "bin_pixels",
    "check_images",
    "check_real",
    "map_images",
    "split_views",
]
