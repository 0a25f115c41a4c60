"""NeXus files with an image key: NXtomo, and the looser layout that Diamond Light Source writes."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import h5py
import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._scan import Stack
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.io._common.geometry_options import MissingArgumentError
from dpt.io._common.lengths import mm_per
from dpt.io._common.reading import note
from dpt.io._images.references import Reference, combine
from dpt.io._scans import hdf5_files as hdf5
from dpt.io._scans.hdf5_images import open_dataset, require_written
from dpt.io._scans.stored_scans import ScanRequest, StoredScan, place_on_circle

_PROJECTION, _FIELDS = 0, {"flat": 1, "dark": 2}
# A beam counts as parallel if its divergence moves no point in view by more than this many pixels.
_PARALLEL_PIXELS = 0.1


def _list_groups(parent: h5py.Group, nx_class: str = "") -> list[h5py.Group]:
    """Return the subgroups; or those of a NeXus class, which may be stated or be the group's name."""
    return [
        group
        for name in parent
        if isinstance(group := parent.get(name), h5py.Group)
        and (not nx_class or f"nx{nx_class}" in (hdf5.decode(group.attrs.get("NX_class", "")), f"nx{name}"))
    ]


def _list_detectors(file: h5py.File) -> Iterator[tuple[h5py.Group, h5py.Group]]:
    """Yield (entry, detector) for each detector with an image key. A subentry comes before its entry."""
    for top in _list_groups(file):
        for entry in (*_list_groups(top), top):
            for instrument in _list_groups(entry, "instrument"):
                for detector in _list_groups(instrument):
                    if detector.get("image_key", getlink=True) is not None:
                        yield entry, detector


def find_detector(file: h5py.File) -> tuple[h5py.Group, h5py.Group] | None:
    """Return the entry and the detector that hold the scan, or None if the file has no image key."""
    keyed = list(_list_detectors(file))
    with_images = [pair for pair in keyed if getattr(pair[1].get("data"), "ndim", 0) >= 3]
    if not with_images:
        # Diamond gives its other sensors a key too, so the last link is as likely to be the images' as any.
        for _, detector in reversed(keyed):
            hdf5.refuse_broken_link(detector, "data")
        return None
    entry, detector = with_images[0]
    if others := [other.name for _, other in with_images if other["data"] != detector["data"]]:
        note(
            f"it holds several scans, and {detector.name} was read, not {', '.join(others[:3])}; to read "
            "another, link its entry from a new file with h5py.ExternalLink"
        )
    return entry, detector


def _read_keys(detector: h5py.Group, count: int) -> Floats:
    hdf5.refuse_broken_link(detector, "image_key")
    # The ESRF's second key marks the alignment images with -1, where the first calls them projections.
    keys = hdf5.read_numbers(detector, "image_key_control", "image_key")
    if len(keys) != count:
        raise ContractError(f"{detector.name} has {count} images but {len(keys)} values of image_key")
    return keys


def _read_reference(frames: Stack, keys: Floats, doses: Floats | None, kind: str) -> Reference | None:
    if not (chosen := keys == _FIELDS[kind]).any():
        return None
    times = np.cumsum(keys == _PROJECTION)[chosen] - 0.5
    return combine(kind, frames.select(chosen), times=times, doses=None if doses is None else doses[chosen])


def read_nexus_frames(detector: h5py.Group, kind: str) -> Stack:
    """Return the flat or dark frames of a file that was named for them: those so marked, or else all."""
    frames, written = open_dataset(detector["data"])
    keys = _read_keys(detector, len(written))
    return frames.values.select(written & (keys == (_FIELDS[kind] if _FIELDS[kind] in keys else _PROJECTION)))


def _find_angles(entry: h5py.Group, detector: h5py.Group) -> h5py.Dataset:
    plots = [group for group in _list_groups(entry, "data") if group.get("data") == detector["data"]]
    for group in (*_list_groups(entry, "sample"), *plots):
        hdf5.refuse_broken_link(group, "rotation_angle")
        if (angles := hdf5.find_numbers(group, "rotation_angle")) is not None:
            return angles
    # Diamond names the angle after its motor. The measured value sorts before the one that was set.
    for group in plots:
        names = [name for name in sorted(group) if re.search(r"theta|angle|(?<![a-z])rot", name.casefold())]
        if (angles := hdf5.find_numbers(group, *names)) is not None:
            return angles
        for name in names:
            hdf5.refuse_broken_link(group, name)
    raise MissingArgumentError(f"{entry.name} has no rotation_angle; give `scan_angles_deg`")


def _read_beam(
    entry: h5py.Group, detector: h5py.Group, scan: StoredScan, request: ScanRequest
) -> tuple[Floats | None, tuple[float | None, float | None]]:
    """Return the pitch if it is known, and the distances from the source to the axis and to the detector."""
    sources = (hdf5.read_length_mm(group, "distance") for group in _list_groups(detector.parent, "source"))
    near = request.options.source_to_isocentre_mm or next(sources, None)
    scan.distance_mm = behind = hdf5.read_length_mm(detector, "distance")
    far = request.options.source_to_detector_mm or (near + behind if near and behind else None)
    magnification = far / near if near and far else 1.0
    places = [*((sample, magnification) for sample in _list_groups(entry, "sample")), (detector, 1.0)]
    stated = (
        np.multiply(n, size) for group, n in places if (size := hdf5.read_pitch_mm(group, "{}_pixel_size"))
    )
    pitch = np.array(request.options.spacing_mm) if request.options.spacing_mm else next(stated, None)
    if not (near and far):
        return pitch, (None, None)
    divergence = (scan.values.shape[2] / 2) ** 2 * (1 if pitch is None else pitch[0]) / far
    if divergence < _PARALLEL_PIXELS and not any(request.choose_distances(None, None)):
        scan.distance_mm = (far - near) / magnification
        return None if pitch is None else pitch / magnification, (None, None)
    scan.distance_mm = far - near
    return pitch, (near, far)


def _find_axes(entry: h5py.Group) -> list[int]:
    """Return which of the file's x, y and z point to the left as the source sees it, up, and along the beam.

    NeXus has McStas's axes. Before version 2, the ESRF's files had x along the beam and z up.
    """
    system = hdf5.decode(entry.attrs.get("NeXus_Coordinate_System", ""))
    version = hdf5.decode(entry.attrs.get("version", ""))
    return [1, 2, 0] if system == "esrf" or (not system and re.match(r"[01](\.|$)", version)) else [0, 1, 2]


def _read_mirroring(entry: h5py.Group, detector: h5py.Group) -> NDArray[np.bool_]:
    """Return whether the columns, and the rows, are stored in reverse order."""
    mirrored = np.array([hdf5.read_numbers(detector, f"{axis}_flipped").any() for axis in "xy"])
    flipped = np.zeros(2, bool)
    for group in _list_groups(detector, "transformations"):
        for name in group:
            if name == "gravity" or not hdf5.read_numbers(group, name).any():
                continue
            step = group[name]
            axis = np.abs(np.ravel(step.attrs.get("vector", ())))
            turns = hdf5.decode(step.attrs.get("transformation_type", "")) == "rotation"
            half_turn = turns and np.allclose(np.abs(hdf5.read_degrees(step)), 180)
            if half_turn and sorted(axis) == [0, 0, 1]:
                # A half turn about one axis reverses the other two.
                flipped ^= axis[_find_axes(entry)[:2]] == 0
            else:
                note(f"the detector's transformation {step.name} was not applied")
    # A file may say the same in both ways.
    return mirrored | flipped


def _select(numbers: Floats, chosen: NDArray[np.bool_]) -> Floats:
    """Return the chosen frames' part of a record that has one number per frame, or else all of it."""
    return numbers[chosen] if len(numbers) == len(chosen) else numbers


def _read_positions(entry: h5py.Group, keys: Floats) -> Floats:
    """Return the sample's position in mm at each projection, as `move_sample` takes it; NaN if not stated."""
    positions = np.full((np.count_nonzero(keys == _PROJECTION), 3), np.nan)
    for sample in _list_groups(entry, "sample"):
        for axis, name in enumerate("xyz"):
            if (record := hdf5.find_numbers(sample, f"{name}_translation")) is not None:
                values = _select(np.ravel(record[()]), keys == _PROJECTION)
                # A record of another length, or in a motor's own steps, says nothing.
                with suppress(ValueError):
                    positions[:, axis] = values * mm_per(hdf5.read_units(record), quietly=True)
    left, up, along = positions.T[_find_axes(entry)]
    return np.column_stack([-left, along, up])


def _read_axis_offset(detector: h5py.Group, columns: int) -> float:
    """Return the motors' estimate of the axis, in columns from the middle of the unflipped image."""
    position = hdf5.read_numbers(detector, "x_rotation_axis_pixel_position", "estimated_cor_from_motor")
    if not position.size:
        return 0.0
    # tomoscan counts it from the middle. Others count from the edge, which puts it near half the width.
    from_edge = position[0] > (0.5 if hdf5.read_word(detector, "field_of_view") == "half" else 0.4) * columns
    return float(position[0]) - from_edge * (columns - 1) / 2


def _read_doses(entry: h5py.Group, detector: h5py.Group, keys: Floats) -> Floats | None:
    """Return each frame's exposure time, times the monitor's reading."""
    lit, doses = np.isin(keys, (_PROJECTION, _FIELDS["flat"])), np.ones(len(keys))
    monitors = [group for group in _list_groups(entry) if group.name.endswith("/control")]
    for group, name in [(detector, "count_time"), *((group, "data") for group in monitors)]:
        record = hdf5.find_numbers(group, name)
        values = np.empty(0) if record is None else np.ravel(record[()]).astype(np.float64)
        if len(values) == len(keys) and (np.isfinite(values) & (values > 0))[lit].all():
            # A monitor that counts through the exposure has its time in it already.
            counts = name == "data" and hdf5.read_units(record).startswith("count")
            doses = np.where(lit, values if counts else doses * values, 1)
        elif hdf5.varies(values[np.isfinite(values)]):
            note(f"{group.name}/{name} has no positive value for some images, so it was not applied")
    return doses if hdf5.varies(doses[lit]) else None


def _read_bad_pixels(detector: h5py.Group, size: tuple[int, ...]) -> NDArray | None:
    mask = detector.get("pixel_mask")
    is_usable = isinstance(mask, h5py.Dataset) and mask.shape == size and mask.dtype.kind in "biuf"
    for name in ("flatfield",) if is_usable else ("pixel_mask", "flatfield"):
        if name in detector and not hdf5.read_numbers(detector, f"{name}_applied").any():
            note(f"{detector.name}/{name} was not applied")
    # The upper bits are tags, such as that of a virtual pixel, and not faults.
    return (mask[()].astype(np.int64) & 0xFFFF) > 0 if is_usable else None


def read_nxtomo(entry: h5py.Group, detector: h5py.Group, request: ScanRequest) -> StoredScan:
    scan, written = open_dataset(detector["data"])
    frames, keys = scan.values, _read_keys(detector, len(written))
    if not (projections := keys == _PROJECTION).any():
        raise ContractError(f"{detector.name} has no projections: its image_key is never 0")
    require_written(detector["data"], projections & ~written)
    if left_out := np.count_nonzero(~np.isin(keys, (_PROJECTION, *_FIELDS.values()))):
        note(f"the images that are marked as invalid or for alignment were left out ({left_out})")
    scan.values, scan.stored_bytes = frames.select(projections), np.compress(projections, scan.stored_bytes)
    doses = _read_doses(entry, detector, keys)
    scan.doses = None if doses is None else doses[projections]
    scan.read_field = partial(_read_reference, frames, np.where(written, keys, -1), doses)
    scan.bad_pixels = _read_bad_pixels(detector, frames.shape[1:])
    beams = (f"{place}beam/incident_energy" for place in ("", "instrument/", "sample/"))
    scan.energy_kev = hdf5.read_energy_kev(entry, *beams, "instrument/monochromator/energy")
    pitch, (near, far) = _read_beam(entry, detector, scan, request)
    positions = _read_positions(entry, keys)
    scan.height_mm = float(positions[:, 2].mean()) if np.isfinite(positions[:, 2]).all() else None

    def read_circle() -> tuple[View, ...]:
        moves = np.nan_to_num(positions - (positions.min(axis=0) + positions.max(axis=0)) / 2)
        # Less than a tenth of a pixel is an encoder's noise. Without the pixel's size, lengths have no scale.
        least = np.inf if pitch is None else 0.1 * pitch.min() * (near / far if near and far else 1)
        moves[:, np.ptp(moves, axis=0) < least] = 0
        mirrored = _read_mirroring(entry, detector)
        offset = _read_axis_offset(detector, frames.shape[2]) * (-1 if mirrored[0] else 1)
        # Columns run along NeXus's x, to the source's left. The caller's angles are for the right.
        mirrored[0] ^= request.scan_angles_deg is None
        return place_on_circle(
            request,
            scan.values.shape,
            # The sample turns right-handedly about up, so the views turn the other way round it.
            lambda: -_select(hdf5.read_degrees(_find_angles(entry, detector)), projections),
            None if pitch is None else pitch.tolist(),
            (near, far),
            mirrored=mirrored.tolist(),
            shifts=(0 if request.axis_offset_pixels else -offset, 0),
            moves_mm=moves,
        )

    scan.read_circle = read_circle
    return scan
