"""What `dpt info` says of each kind of thing, as labelled lines."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from dpt import Mesh, Spectrum
from dpt.geometry import View, se3_log
from dpt.geometry._placement import project_box, why_all_rays_miss
from dpt.io import ScanArray
from dpt.volumes import GridSpec, Volume, looks_like_hu

Lines = list[tuple[str, str]]

_TOWARDS = (("right", "left"), ("anterior", "posterior"), ("inferior", "superior"))
_MOST_VIEWS_CHECKED = 16
_DESCRIBED_PIXELS = 2**24
# Less is only the rounding in a header.
_LEAST_SHEAR_DEG = 0.006


def _format_number(value: float) -> str:
    return f"{round(float(value), 9) + 0.0:.6g}"


def _format_point(position: Iterable[float]) -> str:
    return f"({', '.join(map(_format_number, position))})"


def _format_range(values: Sequence[float] | NDArray) -> str:
    low, high = _format_number(np.min(values)), _format_number(np.max(values))
    return low if low == high else f"{low} to {high}"


def _format_sizes(sizes: Iterable[float]) -> str:
    return " x ".join(map(_format_number, sizes))


def _describe_orientation(grid: GridSpec) -> str:
    axes = grid.affine[:3, :3] / np.linalg.norm(grid.affine[:3, :3], axis=0)
    nearest = np.abs(axes).argmax(axis=0)
    words = [_TOWARDS[world][int(axes[world, index] > 0)] for index, world in enumerate(nearest)]
    text = f"{''.join(word[0].upper() for word in words)} (x, y and z grow towards {', '.join(words)})"
    shear = np.degrees(np.arcsin(np.abs(axes.T @ axes - np.eye(3)).max()))
    if shear > _LEAST_SHEAR_DEG:
        return f"{text}, sheared by {shear:.3g} degrees"
    oblique = np.degrees(np.arccos(min(np.abs(axes).max(axis=0).min(), 1)))
    return f"{text}, oblique by {oblique:.3g} degrees" if oblique > 0.05 else text


def describe_volume(grid: GridSpec, volume: Volume, *, sized: bool = True) -> Lines:
    """`volume` holds all of the grid's slices, or some. `sized` is False if the spacing is a placeholder."""
    values = volume.values
    sample = f", in {len(values)} of the slices" if len(values) < grid.shape[0] else ""
    lines = [("size", f"{' x '.join(map(str, grid.shape[::-1]))} voxels along x, y, z")]
    if sized:
        lines += [
            ("spacing", f"{_format_sizes(grid.spacing_mm)} mm"),
            ("extent", f"{_format_sizes(np.multiply(grid.spacing_mm, grid.shape[::-1]))} mm"),
            ("orientation", _describe_orientation(grid)),
            ("origin", f"{_format_point(grid.origin_mm)} mm in LPS"),
            ("centre", f"{_format_point(grid.centre_mm)} mm in LPS"),
        ]
    guess = " (the values look like HU)" if looks_like_hu(values) else ""
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    return [
        *lines,
        ("units", {"hu": "HU", "per_mm": "1/mm"}.get(volume.units, f"unknown{guess}")),
        ("range", f"{_format_range(finite) if finite.size else 'no finite value'} ({values.dtype}){sample}"),
    ]


def _beam_direction(view: View) -> NDArray:
    if view.parallel:
        return np.array(view._beam)
    normal = np.cross(view._across, view.v)
    return normal / np.linalg.norm(normal) * np.copysign(1, normal @ (view.centre_mm - view._beam))


def describe_views(views: Sequence[View], *, sized: bool = True) -> Lines:
    """`sized` is False when the detector's size and pitch are placeholders."""
    cones = [view for view in views if not view.parallel]
    beam = "cone" if len(cones) == len(views) else "cone and parallel" if cones else "parallel"
    lines = [("views", f"{len(views)}, {beam} beam")]
    first, of_first = views[0], " in the first view" if len(views) > 1 else ""
    if len(views) > 1:
        beams = np.array([_beam_direction(view) for view in views])
        turns = np.arctan2(
            np.linalg.norm(np.cross(beams[:-1], beams[1:]), axis=1), (beams[:-1] * beams[1:]).sum(axis=1)
        )
        lines.append(("sweep", f"{np.degrees(turns.sum()):.4g} degrees from the first view to the last"))
    if first.parallel:
        lines.append(("direction", f"{_format_point(first._beam)}{of_first}"))
    else:
        lines.append(("source", f"{_format_point(first._beam)} mm{of_first}"))
    if radii := [1 / view.curvature for view in views if view.curvature]:
        some = f", in {len(radii)} of the views" if len(radii) < len(views) else ""
        lines.append(("curvature", f"a cylindrical detector of radius {_format_range(radii)} mm{some}"))
    if not sized:
        return lines
    rows, columns = first.shape
    across, down = (_format_point(np.round(axis, 4)) for axis in (first._across, first.v))
    lines += [
        ("detector", f"{rows} rows x {columns} columns, centred at {_format_point(first.centre_mm)} mm"),
        ("pixel size", f"{_format_sizes(first.spacing_mm)} mm (columns, rows)"),
        ("axes", f"columns grow along {across}, rows along {down}"),
    ]
    if cones:
        distances = [float((view.centre_mm - view._beam) @ _beam_direction(view)) for view in cones]
        plane = "the plane that touches the detector's middle" if radii else "the detector's plane"
        lines.append(("distance", f"{_format_range(distances)} mm from the source to {plane}"))
    return lines


def describe_images(depths: NDArray | ScanArray, noun: str) -> Lines:
    """Describe a stack from a few of its images, or from all if it is small."""
    (count, rows, columns), step = depths.shape, math.ceil(depths.size / _DESCRIBED_PIXELS)
    sample = f", in one {noun} of every {step}" if step > 1 else ""
    return [
        ("size", f"{count} {noun}{'' if count == 1 else 's'} of {rows} rows x {columns} columns"),
        ("range", f"{_format_range(depths[::step])} (optical depth){sample}"),
    ]


def describe_poses(poses: NDArray) -> Lines:
    stack = poses.reshape(-1, 4, 4)
    rotation = se3_log(stack[0])[3:]
    angle = float(np.linalg.norm(rotation))
    about = f" about {_format_point(np.round(rotation / angle, 4))}" if angle > 1e-12 else ""
    several = [("poses", f"{len(stack)}; the first follows")] if len(stack) > 1 else []
    return [
        *several,
        ("rotation", f"{_format_number(np.degrees(angle))} degrees{about}"),
        ("translation", f"{_format_point(stack[0, :3, 3])} mm"),
    ]


def describe_spectrum(spectrum: Spectrum) -> Lines:
    energies = spectrum.energies_kev
    return [
        ("energies", f"{energies.size}, {_format_range(energies)} keV"),
        ("mean energy", f"{np.average(energies, weights=spectrum.photons):.4g} keV"),
        ("photons", f"{_format_number(spectrum.photons.sum())} per pixel"),
    ]


def describe_mesh(mesh: Mesh) -> Lines:
    low, high = mesh.vertices_mm.min(axis=0), mesh.vertices_mm.max(axis=0)
    return [
        ("triangles", f"{len(mesh.triangles):,}"),
        ("extent", f"{_format_sizes(high - low)} mm"),
        ("centre", f"{_format_point((low + high) / 2)} mm"),
    ]


def describe_structures(structures: dict[str, tuple[int, ...]]) -> Lines:
    ids = sorted({label for labels in structures.values() for label in labels})
    return [("ids", f"{len(ids)}, {_format_range(ids)}"), ("names", ", ".join(structures))]


def describe_sight(grid: GridSpec, views: Sequence[View], poses: NDArray) -> Lines:
    """Say whether the views see the volume, judging by a few spread along them."""
    checked = np.unique(np.linspace(0, len(views) - 1, _MOST_VIEWS_CHECKED).round().astype(int))
    whole = True
    for index in checked:
        view, pose = views[index], poses[index]
        if reason := why_all_rays_miss(grid, view, pose):
            return [("in view", f"no; all rays of view {index} miss the volume: {reason}")]
        places = project_box(view, grid.corners_mm @ pose[:3, :3].T + pose[:3, 3])
        whole &= bool((places >= -0.5).all() and (places <= np.subtract(view.shape, 0.5)).all())
    sample = f", in the {len(checked)} views checked" if len(checked) < len(views) else ""
    return [("in view", f"{'the whole volume' if whole else 'part of the volume'}{sample}")]
