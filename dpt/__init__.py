"""Differentiable X-ray imaging as NVIDIA Warp kernels.

Lengths are mm, attenuation is 1/mm, and angles are radians unless a name ends in `_deg`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from dpt._version import __version__ as __version__

if TYPE_CHECKING:
    from dpt import geometry as geometry
    from dpt import io as io
    from dpt import plot as plot
    from dpt._calibration.job import calibrate as calibrate
    from dpt._calibration.result import Calibration as Calibration
    from dpt._counts import counts_to_depths as counts_to_depths
    from dpt._linear_operator import linear_operator as linear_operator
    from dpt._motion.deformable import DeformableRegistration as DeformableRegistration
    from dpt._motion.deformable import register_deformable as register_deformable
    from dpt._motion.moving import MovingReconstruction as MovingReconstruction
    from dpt._motion.moving import reconstruct_moving as reconstruct_moving
    from dpt._reconstruction.axis import RotationAxis as RotationAxis
    from dpt._reconstruction.axis import find_axis as find_axis
    from dpt._reconstruction.field_of_view import grid_for as grid_for
    from dpt._reconstruction.job import Progress as Progress
    from dpt._reconstruction.job import reconstruct as reconstruct
    from dpt._reconstruction.measuring import RegionMeans as RegionMeans
    from dpt._reconstruction.measuring import measure as measure
    from dpt._reconstruction.to_file import SavedReconstruction as SavedReconstruction
    from dpt._reconstruction.to_file import reconstruct_to_file as reconstruct_to_file
    from dpt._registration.calibration import ViewErrors as ViewErrors
    from dpt._registration.job import register as register
    from dpt._registration.job import register_bodies as register_bodies
    from dpt._registration.job import register_sequence as register_sequence
    from dpt._registration.result import Registration as Registration
    from dpt._registration.starts import PickedPoints as PickedPoints
    from dpt._registration.tables import pose_table as pose_table
    from dpt._rendering import render as render
    from dpt._runtime.threads import get_num_threads as get_num_threads
    from dpt._runtime.threads import set_num_threads as set_num_threads
    from dpt._simulation.instruments import Instrument as Instrument
    from dpt._simulation.job import simulate as simulate
    from dpt._simulation.scatter import Scatter as Scatter
    from dpt._simulation.scatter import simulate_scatter as simulate_scatter
    from dpt._spectrum import Spectrum as Spectrum
    from dpt.geometry._mesh import Mesh as Mesh
    from dpt.io._volumes.volume_files import load_volume as load_volume
    from dpt.volumes import Volume as Volume

# Names load on first use, because importing Warp takes longer than `dpt --help` may.
_HOMES = {
    "Calibration": "dpt._calibration.result",
    "DeformableRegistration": "dpt._motion.deformable",
    "Instrument": "dpt._simulation.instruments",
    "Mesh": "dpt.geometry._mesh",
    "MovingReconstruction": "dpt._motion.moving",
    "PickedPoints": "dpt._registration.starts",
    "Progress": "dpt._reconstruction.job",
    "RegionMeans": "dpt._reconstruction.measuring",
    "Registration": "dpt._registration.result",
    "RotationAxis": "dpt._reconstruction.axis",
    "SavedReconstruction": "dpt._reconstruction.to_file",
    "Scatter": "dpt._simulation.scatter",
    "Spectrum": "dpt._spectrum",
    "ViewErrors": "dpt._registration.calibration",
    "Volume": "dpt.volumes",
    "calibrate": "dpt._calibration.job",
    "counts_to_depths": "dpt._counts",
    "find_axis": "dpt._reconstruction.axis",
    "get_num_threads": "dpt._runtime.threads",
    "grid_for": "dpt._reconstruction.field_of_view",
    "linear_operator": "dpt._linear_operator",
    "load_volume": "dpt.io._volumes.volume_files",
    "measure": "dpt._reconstruction.measuring",
    "pose_table": "dpt._registration.tables",
    "reconstruct": "dpt._reconstruction.job",
    "reconstruct_moving": "dpt._motion.moving",
    "reconstruct_to_file": "dpt._reconstruction.to_file",
    "register": "dpt._registration.job",
    "register_bodies": "dpt._registration.job",
    "register_deformable": "dpt._motion.deformable",
    "register_sequence": "dpt._registration.job",
    "render": "dpt._rendering",
    "set_num_threads": "dpt._runtime.threads",
    "simulate": "dpt._simulation.job",
    "simulate_scatter": "dpt._simulation.scatter",
}
__all__ = list(_HOMES)
_MODULES = (
    "backends",
    "contracts",
    "corrections",
    "deformation",
    "geometry",
    "io",
    "persistence",
    "plot",
    "projection",
    "spectral",
    "torch",
    "transmission",
    "transport",
    "volumes",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return getattr(import_module(_HOMES[name]), name)
        if name in _MODULES:
            return import_module(f"dpt.{name}")
        raise AttributeError(f"module 'dpt' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
