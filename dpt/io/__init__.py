"""Reading and writing volumes, radiographs, scans and geometry."""

from dpt._scan import Scan
from dpt._scan import Scan as OpenScan
from dpt._scan.stack import ScanArray
from dpt._whole_files import protect_inputs
from dpt.io._common.geometry_options import MissingArgumentError
from dpt.io._file_types import FileType, identify
from dpt.io._geometry.pose_files import load_pose, save_pose
from dpt.io._geometry.view_files import load_views, save_views
from dpt.io._images.radiograph_writing import save_radiograph
from dpt.io._images.radiographs import Radiograph, load_radiograph, load_radiographs
from dpt.io._mesh_files import load_mesh
from dpt.io._scans.scans import load_demo_scan, load_scan, open_scan
from dpt.io._slabs.export import save_volume
from dpt.io._spectrum_files import load_spectrum
from dpt.io._volumes.structures import load_structures, select_structures
from dpt.io._volumes.volume_files import load_demo_ct

__all__ = [
    "FileType",
    "MissingArgumentError",
    "OpenScan",
    "Radiograph",
    "Scan",
    "ScanArray",
    "identify",
    "load_demo_ct",
    "load_demo_scan",
    "load_mesh",
    "load_pose",
    "load_radiograph",
    "load_radiographs",
    "load_scan",
    "load_spectrum",
    "load_structures",
    "load_views",
    "open_scan",
    "protect_inputs",
    "save_pose",
    "save_radiograph",
    "save_views",
    "save_volume",
    "select_structures",
]
