"""Reading and writing volumes, radiographs, scans and geometry."""

from dpt.io._structures import load_structures
from dpt.io._volume_files import load_demo_ct, save_volume

__all__ = [
    "load_demo_ct",
    "load_structures",
    "save_volume",
]
