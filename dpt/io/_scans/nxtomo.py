"""NeXus files with an image key: NXtomo, and the looser layout that Diamond Light Source writes."""

import re
from collections.abc import Iterator
from functools import partial

import h5py
import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._scan import Stack
from dpt.contracts import ContractError
from dpt.io._common.geometry_options import MissingArgumentError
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

_PROJECTION, _FLAT, _DARK = 0, 1, 2
# A beam counts as parallel if its divergence moves no point in view by more than this many pixels.
_PARALLEL_PIXELS = 0.1


def _list_groups(parent: h5py.Group, nx_class: str = "") -> list[h5py.Group]:
    """Return the subgroups; or those of a NeXus class, which may be stated or be the group's name."""
    return [
        group
        for name in parent
        if isinstance(group := parent.get(name), h5py.Group)
        and (not nx_class or f"nx{nx_class}" in (decode(group.attrs.get("NX_class", "")), f"nx{name}"))
    ]


def _list_detectors(file: h5py.File) -> Iterator[tuple[h5py.Group, h5py.Group]]:
    """Yield (entry, detector) for each detector with an image key. A subentry comes before its entry."""
    for top in _list_groups(file):
        for entry in (*_list_groups(top), top):
            for instrument in _list_groups(entry, "instrument"):
                for detector in _list_groups(instrument):
                    if detector.get("image_key", getlink=True) is not None:
                        yield entry, detector


def find_detector(file: h5py.File, notices: list[str]) -> tuple[h5py.Group, h5py.Group] | None:
    """Return the entry and the detector that hold the scan, or None if the file has no image key."""
    keyed = list(_list_detectors(file))
    with_images = [pair for pair in keyed if getattr(pair[1].get("data"), "ndim", 0) >= 3]
    if not with_images:
        # Diamond gives its other sensors a key too, so the last link is as likely to be the images' as any.
        for _, detector in reversed(keyed):
            refuse_broken_link(detector, "data")
        return None
    entry, detector = with_images[0]
    if others := [other.name for _, other in with_images if other["data"] != detector["data"]]:
        notices.append(
            f"it holds several scans, and {detector.name} was read, not {', '.join(others[:3])}; to read "
            "another, link its entry from a new file with h5py.ExternalLink"
        )
    return entry, detector


def _read_keys(detector: h5py.Group, count: int) -> Floats:
    refuse_broken_link(detector, "image_key")
    # The ESRF's second key marks the alignment images with -1, where the first calls them projections.
    keys = read_numbers(detector, "image_key_control", "image_key")
    if len(keys) != count:
        raise ContractError(f"{detector.name} has {count} images but {len(keys)} values of image_key")
    if _PROJECTION not in keys:
        raise ContractError(f"{detector.name} has no projections: its image_key is never 0")
    return keys


def _average(frames: Stack, chosen: NDArray, notices: list[str]) -> NDArray | None:
    image = average(frames.select(chosen)) if chosen.size else None
    return image if image is not None and image.any() else None


def _find_angles(entry: h5py.Group, detector: h5py.Group) -> h5py.Dataset:
    plots = [group for group in _list_groups(entry, "data") if group.get("data") == detector["data"]]
    for group in (*_list_groups(entry, "sample"), *plots):
        refuse_broken_link(group, "rotation_angle")
        if (angles := find_numbers(group, "rotation_angle")) is not None:
            return angles
    # Diamond names the angle after its motor. The measured value sorts before the one that was set.
    for group in plots:
        names = [name for name in sorted(group) if re.search(r"theta|angle|(?<![a-z])rot", name.casefold())]
        if (angles := find_numbers(group, *names)) is not None:
            return angles
        for name in names:
            refuse_broken_link(group, name)
    raise MissingArgumentError(
        f"{entry.name} has no rotation_angle; give `scan_angles_deg`", ["scan_angles_deg"]
    )


def _read_angles(entry: h5py.Group, detector: h5py.Group, keys: Floats, notices: list[str]) -> Floats:
    angles = read_degrees(_find_angles(entry, detector), notices)
    return angles[keys == _PROJECTION] if len(angles) == len(keys) else angles


def _read_pitch(groups: list[h5py.Group]) -> Floats | None:
    for group in groups:
        across, down = (read_length_mm(group, f"{axis}_pixel_size") for axis in "xy")
        if across and down:
            return np.array([across, down])
    return None


def _read_beam(
    entry: h5py.Group, detector: h5py.Group, columns: int, request: ScanRequest, notices: list[str]
) -> tuple[tuple[float, ...], tuple[float | None, float | None]]:
    """Return the pitch, and the distances from the source to the axis and to the detector."""
    options, sources = request.options, _list_groups(detector.parent, "source")
    near = options.source_to_isocentre_mm or (read_length_mm(sources[0], "distance") if sources else None)
    behind = read_length_mm(detector, "distance")
    far = options.source_to_detector_mm or (near + behind if near and behind else None)
    magnification = far / near if near and far else 1.0
    at_sample = _read_pitch(_list_groups(entry, "sample"))
    pitch = _read_pitch([detector]) if at_sample is None else at_sample * magnification
    if options.spacing_mm or pitch is None:
        pitch = np.array(options.spacing_mm or ask_for_pitch(notices))
    if not (near and far):
        return tuple(pitch), (None, None)
    if options.source_to_isocentre_mm or options.source_to_detector_mm:
        return tuple(pitch), (near, far)
    if (columns / 2) ** 2 * pitch[0] / far < _PARALLEL_PIXELS:
        return tuple(pitch / magnification), (None, None)
    if request.scan_angles_deg is None:
        notices.append(
            "its distances make it a cone beam, in which the direction of rotation matters; if edges are "
            "doubled away from the axis, give `scan_angles_deg` with the opposite signs"
        )
    return tuple(pitch), (near, far)


def _read_mirroring(detector: h5py.Group, notices: list[str]) -> tuple[bool, bool]:
    """Return whether the columns, and the rows, are stored in reverse order."""
    mirrored = np.array([read_numbers(detector, f"{axis}_flipped").any() for axis in "xy"])
    for group in _list_groups(detector, "transformations"):
        for name in group:
            if name == "gravity" or not read_numbers(group, name).any():
                continue
            step = group[name]
            axis = np.abs(np.ravel(step.attrs.get("vector", ()))).tolist()
            turns = decode(step.attrs.get("transformation_type", "")) == "rotation"
            half_turn = turns and np.allclose(np.abs(read_degrees(step, [])), 180)
            if half_turn and sorted(axis) == [0, 0, 1]:
                # A half turn about one axis reverses the other two.
                mirrored ^= np.equal(axis[:2], 0)
            else:
                notices.append(f"the detector's transformation {step.name} was not applied")
    return bool(mirrored[0]), bool(mirrored[1])


def _select(numbers: Floats, chosen: NDArray[np.bool_]) -> Floats:
    """Return the chosen frames' part of a record that has one number per frame, or else all of it."""
    return numbers[chosen] if len(numbers) == len(chosen) else numbers


def _name_unused_geometry(entry: h5py.Group, detector: h5py.Group, keys: Floats, notices: list[str]) -> None:
    for sample in _list_groups(entry, "sample"):
        for name in ("x_translation", "y_translation", "z_translation"):
            positions = _select(read_numbers(sample, name), keys == _PROJECTION)
            if varies(positions, 1e-6 * np.abs(positions).max(initial=0)):
                notices.append(f"{sample.name}/{name} varies by {np.ptp(positions):.3g}; it was not applied")
    for name in ("x_rotation_axis_pixel_position", "estimated_cor_from_motor"):
        # Writers count it from the detector's edge or from its middle.
        if (position := read_numbers(detector, name)).any():
            notices.append(
                f"its {name}, {position[0]:g}, was not applied; give the axis's distance from the middle "
                "column as `axis_offset_pixels`, or use `find_axis`"
            )


def _name_unused_values(entry: h5py.Group, detector: h5py.Group, keys: Floats, notices: list[str]) -> None:
    lit = np.isin(keys, (_PROJECTION, _FLAT))
    records = [(detector, "count_time")] + [
        (group, "data") for group in _list_groups(entry) if group.name.endswith("/control")
    ]
    for group, name in records:
        numbers = _select(read_numbers(group, name), lit)
        if varies(numbers, 0.02 * np.abs(numbers).max(initial=0)):
            notices.append(f"{group.name}/{name} varies, and the images were not scaled by it")
    for name in ("pixel_mask", "flatfield"):
        if name in detector and not read_numbers(detector, f"{name}_applied").any():
            notices.append(f"{detector.name}/{name} was not applied")
    if left_out := np.count_nonzero(~np.isin(keys, (_PROJECTION, _FLAT, _DARK))):
        notices.append(f"the images that are marked as invalid or for alignment were left out ({left_out})")


def read_nxtomo(
    entry: h5py.Group, detector: h5py.Group, request: ScanRequest, notices: list[str]
) -> StoredScan:
    dataset = detector["data"]
    frames = stack_dataset(dataset, notices)
    keys = _read_keys(detector, len(frames))
    projections = np.flatnonzero(keys == _PROJECTION)
    scan = StoredScan(frames.select(projections), notices=notices, files=list_storage(dataset))
    check_written(dataset, projections)
    scan.read_flat = partial(_average, frames, np.flatnonzero(keys == _FLAT))
    scan.read_dark = partial(_average, frames, np.flatnonzero(keys == _DARK))
    _name_unused_values(entry, detector, keys, notices)
    if request.geometry is None:
        scan.views = place_on_circle(
            request,
            scan.values.shape,
            partial(_read_angles, entry, detector, keys, scan.view_notices),
            *_read_beam(entry, detector, frames.shape[2], request, scan.view_notices),
            mirrored=_read_mirroring(detector, scan.view_notices),
        )
        _name_unused_geometry(entry, detector, keys, scan.view_notices)
    return scan
