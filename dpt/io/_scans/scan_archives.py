"""Scans in one file with their angles: Data Exchange HDF5, diffct's .npz and Helsinki's .mat."""

import math
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import finite_array, positive_number
from dpt.contracts import ContractError
from dpt.geometry import View, circular_views
from dpt.io._common.facts import Facts, named
from dpt.io._common.lengths import mm_per
from dpt.io._common.npy_files import npy_header
from dpt.io._common.shapes import check_view_count, stack_shape
from dpt.io._images.frames import Frames, real_stack

_PITCH_PATHS = (
    "measurement/instrument/detector/actual_pixel_size_{}",
    "measurement/instrument/detection_system/objective/resolution",
    "measurement/instrument/objective/resolution",
)


@dataclass
class RawScan:
    """Projections, with the flat and dark fields that came with them."""

    frames: Frames
    flat: NDArray | None = None
    dark: NDArray | None = None


def _circle(
    angles_deg: ArrayLike, values: NDArray, pitch: ArrayLike, distances: tuple[float | None, float | None]
) -> tuple[View, ...]:
    angles = finite_array("its angles", angles_deg).ravel()
    if len(angles) != len(values):
        raise ContractError(f"it has {len(values)} projections but {len(angles)} angles")
    check_view_count(len(angles))
    return circular_views(
        angles,
        shape=values.shape[1:],
        spacing_mm=pitch,
        source_to_isocentre_mm=distances[0],
        source_to_detector_mm=distances[1],
        parallel=distances == (None, None),
    )


def _attribute(dataset: Any, name: str) -> str:
    value = np.ravel(dataset.attrs.get(name, ""))[0]
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip().casefold()


def _exchange_images(dataset: Any) -> NDArray:
    stack_shape(dataset.shape)
    # Unwritten chunks read as zeros, so a small file can describe a huge scan.
    if not dataset.is_virtual and dataset.nbytes > 2000 * dataset.id.get_storage_size() + 2**20:
        raise ContractError(f"{dataset.name} has shape {dataset.shape}, but most of it was never written")
    values = real_stack(dataset[()])
    axes = _attribute(dataset, "axes").split(":")
    if len(axes) == 3 and {"x", "y"} < set(axes):
        turning = next(axis for axis in axes if axis not in ("x", "y"))
        return values.transpose([axes.index(axis) for axis in (turning, "y", "x")])
    return values


def _exchange_angles(file: Any, count: int, notices: list[str]) -> NDArray:
    if "exchange/theta" not in file:
        notices.append("the file has no exchange/theta; the views are spread evenly from 0 to 180 degrees")
        return np.linspace(0, 180, count)
    theta = file["exchange/theta"]
    check_view_count(theta.size)
    angles, units = finite_array("exchange/theta", theta[()]), _attribute(theta, "units")
    if not units and 3 < np.ptp(angles) < 6.3:
        notices.append("exchange/theta has no units and spans about pi or 2 pi, so it is read as radians")
        units = "rad"
    if units and not units.startswith(("deg", "rad")):
        raise ContractError(f"exchange/theta has units {units!r:.20}; degrees or radians are needed")
    return np.degrees(angles) if units.startswith("rad") else angles


def _exchange_pitch(file: Any, notices: list[str]) -> tuple[float, ...]:
    for pattern in _PITCH_PATHS:
        found = [file.get(pattern.format(axis)) for axis in "xy"]
        # Without units the number could be metres, as the standard says, or micrometres, as is the custom.
        if all(size is not None and size.size == 1 and _attribute(size, "units") for size in found):
            return tuple(
                float(np.ravel(size[()])[0]) * mm_per(_attribute(size, "units"), []) for size in found
            )
    notices.append(
        f"the file gives no pixel size, so a pixel counts as 1 mm and attenuation comes out per pixel; "
        f"for true lengths, give {named('spacing_mm')}"
    )
    return (1.0, 1.0)


def read_exchange(path: Path, facts: Facts, placed: bool) -> RawScan:
    import h5py

    with h5py.File(path, "r", locking=False) as file:
        if "exchange/data" not in file:
            raise ContractError("it has no exchange/data; a Data Exchange file is needed")
        frames = Frames(_exchange_images(file["exchange/data"]))
        flat, dark = (
            _exchange_images(file[name]) if name in file and file[name].size else None
            for name in ("exchange/data_white", "exchange/data_dark")
        )
        if placed:
            notices = frames.view_notices
            angles = _exchange_angles(file, len(frames.values), notices)
            pitch = facts.spacing_mm or _exchange_pitch(file, notices)
            distances = (facts.source_to_isocentre_mm, facts.source_to_detector_mm)
            frames.views = _circle(angles, frames.values, pitch, distances)
    return RawScan(frames, flat, dark)


def _cone_frames(
    values: NDArray, angles_deg: NDArray, numbers: Mapping[str, Any], names: tuple[str, ...], facts: Facts
) -> Frames:
    """`names` are the file's for the two distances and the two pitches."""

    def fact(given: float | None, name: str, keyword: str) -> float:
        if given is None and name not in numbers:
            raise ContractError(f"it has no {name}; give {named(keyword)}")
        return given or positive_number(name, np.squeeze(numbers[name]))

    near = fact(facts.source_to_isocentre_mm, names[0], "source_to_isocentre_mm")
    far = fact(facts.source_to_detector_mm, names[1], "source_to_detector_mm")
    pitch = facts.spacing_mm or [fact(None, name, "spacing_mm") for name in names[2:]]
    return Frames(values, "depth", _circle(angles_deg, values, pitch, (near, far)))


def _fan_or_cone(sinogram: NDArray) -> NDArray:
    return real_stack(sinogram[:, None] if sinogram.ndim == 2 else sinogram)


def _check_members(path: Path) -> None:
    """Refuse an array whose header claims more than the archive holds, before memory is taken for it."""
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            with archive.open(member) as file:
                shape, _, dtype = npy_header(file)
            claimed = 0 if dtype.hasobject else math.prod(shape) * dtype.itemsize
            if claimed > min(member.file_size, 2000 * path.stat().st_size):
                raise ContractError(f"it is truncated: {member.filename} describes {claimed:,} bytes")


def read_npz(path: Path, facts: Facts, placed: bool) -> RawScan:
    _check_members(path)
    with np.load(path, allow_pickle=False) as arrays:
        if missing := [name for name in ("sinogram", "angles")[: 1 + placed] if name not in arrays]:
            raise ContractError(f"it has no array named {' or '.join(missing)}")
        values = _fan_or_cone(arrays["sinogram"])
        if not placed:
            return RawScan(Frames(values, "depth"))
        angles = finite_array("angles", arrays["angles"])
        if (
            angles.size > 1
            and np.median(np.abs(np.diff(angles.ravel()))) > 0.2
            and np.ptp(angles) > 4 * np.pi
        ):
            raise ContractError(f"its angles span {np.ptp(angles):g}, like degrees; radians are needed")
        names = ("sid", "sdd", "du", "dv" if values.shape[1] > 1 else "du")
        # diffct's angles turn against those of circular_views.
        return RawScan(_cone_frames(values, -np.degrees(angles), arrays, names, facts))


def read_mat(path: Path, facts: Facts, placed: bool) -> RawScan:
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
    if not placed:
        return RawScan(Frames(_fan_or_cone(sinogram), "depth"))
    if parameters.get("distanceUnit", "mm") != "mm":
        raise ContractError(f"its distanceUnit is {parameters['distanceUnit']!r:.20}; 'mm' is needed")
    names = ("distanceSourceOrigin", "distanceSourceDetector", "pixelSizePost", "pixelSizePost")
    return RawScan(_cone_frames(_fan_or_cone(sinogram), parameters.get("angles"), parameters, names, facts))
