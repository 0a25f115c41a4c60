"""Data Exchange HDF5, as the Advanced Photon Source writes it and dxchange reads it."""

import re
from contextlib import suppress
from functools import partial

import h5py
import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._limits import Limit
from dpt._scan import Stack
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.io._common.reading import note
from dpt.io._images.references import Reference, combine
from dpt.io._scans import hdf5_files as hdf5
from dpt.io._scans.hdf5_images import open_dataset, require_written
from dpt.io._scans.inspection import find_sign
from dpt.io._scans.stored_scans import ScanRequest, StoredScan, place_on_circle

_ACQUISITION = "process/acquisition"
# The pixel's size at the sample. Writers have moved it from version to version.
_PITCHES = (
    "measurement/instrument/detector/actual_pixel_size_{}",
    "measurement/instrument/detector/{}_actual_pixel_size",
    "measurement/instrument/detection_system/objective/resolution",
    "measurement/instrument/objective/resolution",
)
_FLATS = f"{_ACQUISITION}/flat_fields"
# From the sample to the detector.
_DISTANCES = (
    "measurement/instrument/sample_motor_stack/detector_distance",
    "measurement/instrument/camera_motor_stack/setup/camera_distance",
    "measurement/instrument/detector_motor_stack/setup/z",
)
_FIRST_ANGLES = ("rotation/rotation_start", "rotation/start", "setup/rotation_start")
_ANGLE_STEPS = ("rotation/rotation_step", "rotation/step", "setup/angular_step")


def _name_records(*names: str) -> list[str]:
    """Return the paths at which writers keep records that have a value for each image."""
    groups = ("exchange", _ACQUISITION, "measurement/instrument/acquisition")
    return [f"{group}/{name}" for group in groups for name in names]


def _read_frame_places(file: h5py.File) -> NDArray[np.str_]:
    """Return the dataset that areaDetector put each frame in, in the order in which they were taken."""
    places = file.get("defaults/HDF5FrameLocation")
    is_list = isinstance(places, h5py.Dataset) and places.ndim == 1 and places.size <= Limit.VIEWS.most
    return np.array([hdf5.decode(place) for place in places[()]] if is_list else [], str)


def _find_flat_times(file: h5py.File, frames: int, count: int) -> Floats | None:
    """Return where each flat frame falls among the projections, if the file says."""
    names = _read_frame_places(file)
    times = np.cumsum(names == "/exchange/data")[names == "/exchange/data_white"] - 0.5
    if len(times) == frames:
        return times
    angles, theta = hdf5.read_numbers(file, "exchange/theta_white"), hdf5.read_numbers(file, "exchange/theta")
    if len(angles) == frames and hdf5.varies(angles) and len(theta) == count:
        sign = np.sign(theta[-1] - theta[0])
        return np.interp(sign * angles, sign * theta, np.arange(count), -0.5, count - 0.5)
    if hdf5.read_word(file, f"{_FLATS}/flat_field_mode", f"{_FLATS}/mode") == "both" and frames % 2 == 0:
        return np.repeat([-0.5, count - 0.5], frames // 2)
    return None


def _read_exposures(file: h5py.File, count: int) -> tuple[Floats | None, float | None]:
    """Return the exposure time of each projection, and that of the flat fields."""
    times = hdf5.read_numbers(file, *_name_records("image_exposure_time"))
    usual = hdf5.read_numbers(file, "measurement/instrument/detector/exposure_time")[:1]
    times = times if len(times) == count else np.repeat(usual, count)
    # tomoscan keeps the flats' time in the file even when it was not used.
    groups = (_FLATS, "measurement/instrument/detector")
    flat = hdf5.read_numbers(file, *(f"{group}/flat_exposure_time" for group in groups))[:1]
    is_same = hdf5.read_word(file, *(f"{group}/different_flat_exposure" for group in groups)) == "same"
    flat = usual if is_same or not flat.any() else flat
    return times if times.size and times.min() > 0 else None, float(flat[0]) if flat.any() else None


def _read_reference(file: h5py.File, count: int, kind: str) -> Reference | None:
    """Return the flat or dark images; or if they are only a placeholder, the stated level."""
    name = "data_white" if kind == "flat" else "data_dark"
    hdf5.refuse_broken_link(file["exchange"], name)
    dataset = file["exchange"].get(name)
    if dataset is not None and dataset.size:
        frames, written = open_dataset(dataset)
        times = _find_flat_times(file, len(written), count)
        times, doses = None if times is None else times[written], _read_exposures(file, count)[1]
        if found := combine(kind, frames.values.select(written), count=count, times=times, doses=doses):
            return found
    group = f"{_ACQUISITION}/{kind}_fields"
    level = hdf5.read_numbers(file, f"{group}/{kind}_field_value", f"{group}/value")
    if level.size and level[0]:
        note(f"it has no {kind} images, so its {kind}_field_value of {level[0]:g} was used")
        return Reference.of(level[0])
    return None


def _find_recorded_frames(file: h5py.File) -> NDArray:
    """Return which of the planned projections the camera delivered, from areaDetector's frame numbers."""
    numbers, places = hdf5.read_numbers(file, "defaults/NDArrayUniqueId"), _read_frame_places(file)
    numbers = numbers[places == "/exchange/data"] if len(places) == len(numbers) else numbers[:0]
    return (numbers - numbers[:1]).astype(int)


def _read_angles(file: h5py.File, count: int) -> Floats:
    hdf5.refuse_broken_link(file["exchange"], "theta")
    if (theta := hdf5.find_numbers(file, "exchange/theta", f"{_ACQUISITION}/image_theta")) is not None:
        angles = hdf5.read_degrees(theta)
    else:
        first = hdf5.read_numbers(file, *(f"{_ACQUISITION}/{name}" for name in _FIRST_ANGLES))
        step = hdf5.read_numbers(file, *(f"{_ACQUISITION}/{name}" for name in _ANGLE_STEPS))
        if not (first.size and step.size and step[0]):
            note(
                "the file has no exchange/theta; the views are spread evenly from 0 to 180 degrees; "
                "if they are not, give `scan_angles_deg`"
            )
            return np.linspace(0, 180, count)
        planned = hdf5.read_numbers(file, f"{_ACQUISITION}/rotation/num_angles")
        total = Limit.VIEWS.check(int(planned[0]), "num_angles") if planned.size else count
        angles = first[0] + step[0] * np.arange(total)
        note(
            f"the file has no exchange/theta; its acquisition record gives {first[0]:g} degrees, and steps "
            f"of {step[0]:g}"
        )
    if len(angles) > count:
        recorded = _find_recorded_frames(file)
        if len(recorded) == count and 0 <= recorded.min() <= recorded.max() < len(angles):
            note(f"{len(angles) - count} projections were not recorded; their angles were left out")
            return angles[recorded]
    return angles


def _read_shifts(file: h5py.File, images: Stack) -> Floats:
    """Return (views, 2): how many columns and rows each image must move."""
    shifts = np.zeros((len(images), 2))
    for column, axis in enumerate("xy"):
        record = hdf5.find_numbers(file, *_name_records(f"data_shift_{axis}", f"sample_image_shift_{axis}"))
        if record is None or not (values := hdf5.read_numbers(file, record.name)).any():
            continue
        # Some writers record how far the image moved, and others the correction. Its jumps tell which.
        jumps = np.diff(values) if len(values) == len(images) else np.empty(0)
        largest = [view for view in np.argsort(-np.abs(jumps))[:8].tolist() if jumps[view]]
        sign = find_sign(
            (images[view], images[view + 1], jumps[view] * np.eye(2)[column]) for view in largest
        )
        shifts[:, column] = -sign * values if sign else 0
        note(
            f"{record.name[1:]} was applied, with the sign that the images show"
            if sign
            else f"{record.name[1:]} was not applied, since neither the format nor the images fix its sign"
        )
    return shifts


def _read_circle(file: h5py.File, images: Stack, request: ScanRequest) -> tuple[View, ...]:
    pitch = request.options.spacing_mm or hdf5.read_pitch_mm(file, *_PITCHES)
    read_angles = partial(_read_angles, file, len(images))
    views = place_on_circle(request, images.shape, read_angles, pitch, shifts=_read_shifts(file, images))
    names = _name_records(*(f"sample_position_{axis}" for axis in "xyz"))
    if positions := [name for name in names if hdf5.varies(hdf5.read_numbers(file, name))]:
        note(
            f"the sample moves, by {' and '.join(positions)}; that was not applied, since the format does "
            "not say whether these axes turn with it"
        )
    return views


def read_data_exchange(file: h5py.File, request: ScanRequest) -> StoredScan:
    hdf5.refuse_broken_link(file["exchange"], "data")
    scan, written = open_dataset(file["exchange/data"])
    require_written(file["exchange/data"], ~written)
    scan.read_field = partial(_read_reference, file, len(written))
    scan.read_circle = partial(_read_circle, file, scan.values, request)
    scan.doses = _read_exposures(file, len(written))[0]
    scan.energy_kev = hdf5.read_energy_kev(file, "measurement/instrument/monochromator/energy")
    with suppress(ContractError):
        scan.distance_mm = next(filter(None, (hdf5.read_length_mm(file, name) for name in _DISTANCES)), None)
    record = hdf5.find_numbers(file, *_name_records("image_is_complete"))
    if (
        record is not None
        and record.size == len(written)
        and not (complete := np.ravel(record[()]) > 0).all()
    ):
        note(f"the images that {record.name[1:]} marks as incomplete were left out")
        scan.usable = complete
    if others := [name for name in file if re.fullmatch(r"exchange_?[0-9]+", name)]:
        note(f"only the group exchange was read, not {', '.join(others[:3])}")
    return scan
