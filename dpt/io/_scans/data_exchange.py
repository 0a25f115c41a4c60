"""Data Exchange HDF5, as the Advanced Photon Source writes it and dxchange reads it."""

import re
from functools import partial

import h5py
import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt.io._images.image_stacks import average
from dpt.io._scans.hdf5_files import (
    check_written,
    decode,
    find_numbers,
    list_storage,
    read_degrees,
    read_length_mm,
    read_numbers,
    refuse_broken_link,
    stack_dataset,
    varies,
)
from dpt.io._scans.stored_scans import ScanRequest, StoredScan, ask_for_pitch, place_on_circle

_ACQUISITION = "process/acquisition"
# The pixel's size at the sample. Writers have moved it from version to version.
_PITCHES = (
    "measurement/instrument/detector/actual_pixel_size_{}",
    "measurement/instrument/detector/{}_actual_pixel_size",
    "measurement/instrument/detection_system/objective/resolution",
    "measurement/instrument/objective/resolution",
)
_FIRST_ANGLES = ("rotation/rotation_start", "rotation/start", "setup/rotation_start")
_ANGLE_STEPS = ("rotation/rotation_step", "rotation/step", "setup/angular_step")
_RECORD_GROUPS = ("exchange", _ACQUISITION, "measurement/instrument/acquisition")


def _read_reference(file: h5py.File, name: str, kind: str, notices: list[str]) -> NDArray | None:
    """Return the mean of the flat or dark images; or if they are only a placeholder, the stated level."""
    refuse_broken_link(file["exchange"], name)
    dataset = file["exchange"].get(name)
    if dataset is not None and dataset.size:
        list_storage(dataset)
        written = dataset.is_virtual or dataset.external or dataset.id.get_storage_size()
        if written and (image := average(stack_dataset(dataset, notices))).any():
            return image
    group = f"{_ACQUISITION}/{kind}_fields"
    level = read_numbers(file, f"{group}/{kind}_field_value", f"{group}/value")
    if level.size and level[0]:
        notices.append(f"it has no {kind} images, so its {kind}_field_value of {level[0]:g} was used")
        return np.asarray(level[0])
    return None


def _find_recorded_frames(file: h5py.File) -> NDArray:
    """Return which of the planned projections the camera delivered, from areaDetector's frame numbers."""
    numbers, places = read_numbers(file, "defaults/NDArrayUniqueId"), file.get("defaults/HDF5FrameLocation")
    if places is None or places.size != numbers.size:
        return np.empty(0, int)
    numbers = numbers[[decode(place) == "/exchange/data" for place in places[()]]].astype(int)
    return numbers - numbers[:1]


def _read_angles(file: h5py.File, count: int, notices: list[str]) -> Floats:
    refuse_broken_link(file["exchange"], "theta")
    if (theta := find_numbers(file, "exchange/theta", f"{_ACQUISITION}/image_theta")) is not None:
        angles = read_degrees(theta, notices)
    else:
        first, step = (
            read_numbers(file, *(f"{_ACQUISITION}/{name}" for name in names))
            for names in (_FIRST_ANGLES, _ANGLE_STEPS)
        )
        if not (first.size and step.size and step[0]):
            notices.append(
                "the file has no exchange/theta; the views are spread evenly from 0 to 180 degrees; "
                "if they are not, give `scan_angles_deg`"
            )
            return np.linspace(0, 180, count)
        planned = read_numbers(file, f"{_ACQUISITION}/rotation/num_angles")
        angles = first[0] + step[0] * np.arange(int(planned[0]) if planned.size else count)
        notices.append(
            f"the file has no exchange/theta; its acquisition record gives {first[0]:g} degrees, and steps "
            f"of {step[0]:g}"
        )
    if len(angles) > count:
        recorded = _find_recorded_frames(file)
        if len(recorded) == count and 0 <= recorded.min() <= recorded.max() < len(angles):
            notices.append(f"{len(angles) - count} projections were not recorded; their angles were left out")
            return angles[recorded]
    return angles


def _read_pitch(file: h5py.File, notices: list[str]) -> tuple[float, ...]:
    for pattern in _PITCHES:
        across, down = (read_length_mm(file, pattern.format(axis)) for axis in "xy")
        if across and down:
            return across, down
    return ask_for_pitch(notices)


def _name_unused_records(file: h5py.File, notices: list[str], view_notices: list[str]) -> None:
    shifts, positions = [], []
    for group in filter(None, map(file.get, _RECORD_GROUPS)):
        for name in group:
            path = f"{group.name[1:]}/{name}"
            if re.fullmatch(r"(data|sample_image)_shift_.", name) and read_numbers(group, name).any():
                shifts.append(path)
            elif name.startswith("sample_position_") and varies(read_numbers(group, name), 0):
                positions.append(path)
            elif name == "image_exposure_time":
                times = read_numbers(group, name)
                if varies(times, 0.01 * times.max(initial=0)):
                    notices.append(f"{path} varies, and the images were not scaled by it")
            elif name == "image_is_complete" and not read_numbers(group, name).all():
                notices.append(f"{path} marks some images as incomplete; they were used all the same")
    if shifts:
        # Some writers record how far the sample moved, and others the correction, which has the other sign.
        view_notices.append(
            f"the shifts in {' and '.join(shifts)} were not applied, since the format does not fix their "
            "sign; edges may be blurred, unless the views are given as `geometry`"
        )
    if positions:
        view_notices.append(f"the sample moves, by {' and '.join(positions)}; that was not applied")
    if others := [name for name in file if re.fullmatch(r"exchange_?[0-9]+", name)]:
        notices.append(f"only the group exchange was read, not {', '.join(others[:3])}")


def read_data_exchange(file: h5py.File, request: ScanRequest) -> StoredScan:
    refuse_broken_link(file["exchange"], "data")
    dataset = file["exchange/data"]
    notices: list[str] = []
    scan = StoredScan(stack_dataset(dataset, notices), notices=notices, files=list_storage(dataset))
    check_written(dataset)
    scan.read_flat = partial(_read_reference, file, "data_white", "flat")
    scan.read_dark = partial(_read_reference, file, "data_dark", "dark")
    if request.geometry is None:
        scan.views = place_on_circle(
            request,
            scan.values.shape,
            partial(_read_angles, file, len(scan.values), scan.view_notices),
            request.options.spacing_mm or _read_pitch(file, scan.view_notices),
        )
    _name_unused_records(file, scan.notices, scan.view_notices)
    return scan
