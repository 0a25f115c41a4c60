"""A drawing of where the source, the detector and the volume are."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from dpt._arguments import Floats
from dpt.geometry import DetectorGeometry, View
from dpt.geometry._steps import middle_of
from dpt.volumes import GridSpec

_SOURCE, _DETECTOR, _VOLUME = "#d55e00", "#0072b2", "#009e73"
_AXIS_NAMES = ("x (to the patient's left)", "y (to the back)", "z (to the head)")
_PLANES = {"From the feet": (0, 1), "From the front": (0, 2), "From the left": (1, 2)}
# Corners are joined when their numbers differ in one bit.
_EDGES = np.array([pair for pair in combinations(range(8), 2) if (pair[0] ^ pair[1]).bit_count() == 1])


def _strokes(segments: Floats) -> Floats:
    """Join (N, 2, D) segments into one line of D coordinates, with NaN to lift the pen."""
    lifts = np.full((len(segments), 1, segments.shape[2]), np.nan)
    return np.concatenate([segments, lifts], axis=1).reshape(-1, segments.shape[2]).T


def _draw_world(axes: Axes, plane: tuple[int, int], views: Sequence[View], corners: Floats | None) -> None:
    def draw(points: Floats, style: str, colour: str, **options: float | str) -> None:
        axes.plot(points[plane[0]], points[plane[1]], style, color=colour, **options)  # type: ignore[arg-type]

    view = views[0]
    bottom, right = np.subtract(view.shape, 0.5)
    outline = view.pixel_centre([-0.5, -0.5, bottom, bottom, -0.5], [-0.5, right, right, -0.5, -0.5])
    if isinstance(view, DetectorGeometry):
        starts, ends = np.broadcast_to(view.source_mm, outline.shape), outline
        draw(np.array(view.source_mm), "*", _SOURCE, markersize=12, label="source")
    else:
        # A parallel ray has no ends.
        length = np.linalg.norm(np.ptp(outline if corners is None else np.vstack([outline, corners]), axis=0))
        starts, ends = (
            outline - length * np.array(view.direction),
            outline + length * np.array(view.direction),
        )
    draw(_strokes(np.stack([starts, ends], axis=1)), "-", _SOURCE, linewidth=0.6, label="edge rays")
    draw(outline.T, "-", _DETECTOR, linewidth=2, label="detector")
    draw(outline[0], "o", _DETECTOR, label="pixel (0, 0)")
    if corners is not None:
        draw(_strokes(corners[_EDGES]), "-", _VOLUME, label="volume")
    if len(views) > 1:
        draw(
            np.array([middle_of(one) for one in views]).T,
            ".",
            _DETECTOR,
            markersize=2,
            label="other views",
        )
        sources = [one.source_mm for one in views if isinstance(one, DetectorGeometry)]
        draw(np.reshape(sources, (-1, 3)).T, ".", _SOURCE, markersize=2)
    axes.set(xlabel=f"{_AXIS_NAMES[plane[0]]}, mm", ylabel=f"{_AXIS_NAMES[plane[1]]}, mm")
    if plane == (0, 1):
        axes.invert_yaxis()


def _draw_detector(axes: Axes, view: View, corners: Floats | None) -> None:
    rows, columns = view.shape
    axes.add_patch(Rectangle((-0.5, -0.5), columns, rows, fill=False, color=_DETECTOR, linewidth=2))
    axes.plot(0, 0, "o", color=_DETECTOR)
    if corners is not None:
        # Many points to an edge, since those behind the source have no image.
        shares = np.linspace(0, 1, 33)[:, None]
        for first, last in corners[_EDGES]:
            row, column = view.project(first + shares * (last - first)).T
            axes.plot(column, row, color=_VOLUME)
    axes.set(xlabel="column", ylabel="row")
    axes.invert_yaxis()


def draw_scene(views: Sequence[View], grid: GridSpec | None = None, pose: Floats | None = None) -> Figure:
    """Draw the first view from three sides and on its detector, with the path of the others."""
    pose = np.eye(4) if pose is None else pose
    corners = None if grid is None else grid.corners_mm @ pose[:3, :3].T + pose[:3, 3]
    figure = Figure(figsize=(10, 9), layout="constrained")
    panels = figure.subplots(2, 2).ravel()
    for axes, plane in zip(panels, _PLANES.values(), strict=False):
        _draw_world(axes, plane, views, corners)
    _draw_detector(panels[3], views[0], corners)
    for axes, title in zip(panels, (*_PLANES, "On the detector"), strict=True):
        axes.set_title(title)
        axes.set_aspect("equal", adjustable="datalim")
        axes.locator_params(nbins=6)
        axes.grid(alpha=0.25)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    return figure
