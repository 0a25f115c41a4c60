"""Reading and writing volumes, radiographs, scans and geometry."""

from dpt.io._demo_scan import load_demo_scan
from dpt.io._pose_files import load_pose, save_pose
from dpt.io._radiograph_writing import save_radiograph
from dpt.io._radiographs import Radiograph, load_radiograph
from dpt.io._scans import Scan, load_scan
from dpt.io._spectrum_files import load_spectrum
from dpt.io._structures import load_structures
from dpt.io._view_files import load_views, save_views
from dpt.io._volume_files import load_demo_ct, save_volume

__all__ = [
    "Radiograph",
    "Scan",
    "load_demo_ct",
    "load_demo_scan",
    "load_pose",
    "load_radiograph",
    "load_scan",
    "load_spectrum",
    "load_structures",
    "load_views",
    "save_pose",
    "save_radiograph",
    "save_views",
    "save_volume",
]
