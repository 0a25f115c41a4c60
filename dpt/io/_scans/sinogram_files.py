"""Optical depths in one file with their geometry: diffct's .npz and Helsinki's .mat. Both are read whole."""

import math
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import Floats, finite_array, positive_number
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.io._common.geometry_options import MissingArgumentError
from dpt.io._common.npy_files import npy_header
from dpt.io._common.shapes import stack_shape
from dpt.io._scans.stored_scans import ScanRequest, StoredScan, place_on_circle


def _build_scan(
    sinogram: NDArray,
    read_angles_deg: Callable[[], ArrayLike],
    numbers: Mapping[str, Any],
    names: tuple[str, ...],
    request: ScanRequest,
) -> StoredScan:
    """Return a fan or cone beam. `names` are those in `numbers` of the two distances and the two pitches."""

    def read_length(name: str, argument: str) -> float:
        if name not in numbers:
            raise MissingArgumentError(f"it has no {name}; give `{argument}`")
        return positive_number(name, np.squeeze(numbers[name]))

    def read_circle() -> tuple[View, ...]:
        options = request.options
        near = options.source_to_isocentre_mm or read_length(names[0], "source_to_isocentre_mm")
        far = options.source_to_detector_mm or read_length(names[1], "source_to_detector_mm")
        # A fan beam's one row needs no pitch of its own.
        pitch_names = names[2:] if values.shape[1] > 1 else (names[2], names[2])
        pitch = options.spacing_mm or [read_length(name, "spacing_mm") for name in pitch_names]
        return place_on_circle(request, values.shape, read_angles_deg, pitch, (near, far))

    values = sinogram[:, None] if sinogram.ndim == 2 else sinogram
    values = values.reshape(stack_shape(values.shape, values.dtype))
    return StoredScan(values, "depth", read_circle=read_circle)


def _read_npz_angles(arrays: Mapping[str, NDArray]) -> Floats:
    if "angles" not in arrays:
        raise MissingArgumentError("it has no array named angles; give `scan_angles_deg`")
    angles = finite_array("angles", arrays["angles"]).ravel()
    if angles.size > 1 and np.median(np.abs(np.diff(angles))) > 0.2 and np.ptp(angles) > 4 * np.pi:
        raise ContractError(f"its angles span {np.ptp(angles):g}, like degrees; radians are needed")
    # diffct's angles turn against those of circular_views.
    return -np.degrees(angles)


def read_npz(path: Path, request: ScanRequest) -> StoredScan:
    if not zipfile.is_zipfile(path):
        raise ContractError("it is truncated, or is no NumPy archive")
    arrays = request.resources.enter_context(np.load(path, allow_pickle=False))
    # No memory is taken for an array whose header claims more than the archive holds.
    for member in arrays.zip.infolist():
        with arrays.zip.open(member) as file:
            shape, _, dtype = npy_header(file)
        claimed = 0 if dtype.hasobject else math.prod(shape) * dtype.itemsize
        if claimed > min(member.file_size, 2000 * path.stat().st_size):
            raise ContractError(f"it is truncated: {member.filename} describes {claimed:,} bytes")
    if "sinogram" not in arrays:
        raise ContractError("it has no array named sinogram")
    names = ("sid", "sdd", "du", "dv")
    return _build_scan(arrays["sinogram"], lambda: _read_npz_angles(arrays), arrays, names, request)


def read_mat(path: Path, request: ScanRequest) -> StoredScan:
    from scipy.io import loadmat

    with path.open("rb") as file:
        if file.read(10) == b"MATLAB 7.3":
            raise ContractError("it is a version 7.3 MAT-file; save it from MATLAB with -v7")
    variables = {
        name: v for name, v in loadmat(path, simplify_cells=True).items() if not name.startswith("__")
    }
    scans = [v for v in variables.values() if isinstance(v, dict) and {"sinogram", "parameters"} <= set(v)]
    if len(scans) != 1:
        raise ContractError(
            f"it holds {', '.join(variables) or 'nothing':.80}; one CtData structure, with a sinogram and "
            "its parameters, is needed"
        )
    sinogram, parameters = np.asarray(scans[0]["sinogram"]), scans[0]["parameters"]
    if sinogram.ndim != 2:
        raise ContractError(
            f"its sinogram has shape {sinogram.shape}; a fan beam's (views, columns) is needed"
        )
    if request.geometry is None and parameters.get("distanceUnit", "mm") != "mm":
        raise ContractError(f"its distanceUnit is {parameters['distanceUnit']!r:.20}; 'mm' is needed")
    names = ("distanceSourceOrigin", "distanceSourceDetector", "pixelSizePost", "pixelSizePost")
    return _build_scan(sinogram, lambda: parameters.get("angles"), parameters, names, request)
