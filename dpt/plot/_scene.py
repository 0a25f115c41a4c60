"""A drawing of where the source, the detector and the volume are."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import Floats
from dpt.geometry import View
from dpt.geometry._placement import BOX_EDGES, poses_for_views, project_edges
from dpt.geometry._views import views_of_any_shape
from dpt.plot._axes import panels_for
from dpt.volumes import GridSpec

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

_SOURCE, _DETECTOR, _VOLUME = "#d55e00", "#0072b2", "#009e73"
_AXIS_NAMES = ("x (to the patient's left)", "y (to the back)", "z (to the head)")
_PLANES = {"From the feet": (0, 1), "From the front": (0, 2), "From the left": (1, 2)}


def _join_segments(segments: Floats) -> Floats:
    """Join (N, 2, D) segments into one line of D coordinates, with NaN to lift the pen."""
    lifts = np.full((len(segments), 1, segments.shape[2]), np.nan)
    return np.concatenate([segments, lifts], axis=1).reshape(-1, segments.shape[2]).T


def _draw_world(axes: Axes, plane: tuple[int, int], views: Sequence[View], corners: Floats | None) -> None:
    def draw(points: Floats, style: str, colour: str, **options: float | str) -> None:
        axes.plot(points[plane[0]], points[plane[1]], style, color=colour, **options)  # type: ignore[arg-type]

    view = views[0]
    bottom, right = np.subtract(view.shape, 0.5)
    # The top and the bottom row may be arcs.
    arc = np.linspace(-0.5, right, 33 if view.curvature else 2)
    outline = view.pixel_centre([*np.repeat([-0.5, bottom], len(arc)), -0.5], [*arc, *arc[::-1], -0.5])
    starts, rays = view.rays([-0.5, -0.5, bottom, bottom], [-0.5, right, right, -0.5])
    if view.parallel:
        # A parallel ray has no ends.
        length = np.linalg.norm(np.ptp(outline if corners is None else np.vstack([outline, corners]), axis=0))
        starts, ends = starts - length * rays, starts + length * rays
    else:
        ends = starts + rays
        draw(starts[0], "*", _SOURCE, markersize=12, label="source")
    draw(_join_segments(np.stack([starts, ends], axis=1)), "-", _SOURCE, linewidth=0.6, label="edge rays")
    draw(outline.T, "-", _DETECTOR, linewidth=2, label="detector")
    draw(outline[0], "o", _DETECTOR, label="pixel (0, 0)")
    if corners is not None:
        draw(_join_segments(corners[BOX_EDGES]), "-", _VOLUME, label="volume")
    if len(views) > 1:
        centres = np.array([one.centre_mm for one in views])
        draw(centres.T, ".", _DETECTOR, markersize=2, label="other views")
        sources = [one._beam for one in views if not one.parallel]
        draw(np.reshape(sources, (-1, 3)).T, ".", _SOURCE, markersize=2)
    axes.set(xlabel=f"{_AXIS_NAMES[plane[0]]}, mm", ylabel=f"{_AXIS_NAMES[plane[1]]}, mm")
    if plane == (0, 1):
        axes.invert_yaxis()


def _draw_detector(axes: Axes, view: View, corners: Floats | None) -> None:
    rows, columns = view.shape
    frame = np.array([(0, 0), (columns, 0), (columns, rows), (0, rows), (0, 0)]) - 0.5
    axes.plot(*frame.T, color=_DETECTOR, linewidth=2)
    axes.plot(0, 0, "o", color=_DETECTOR)
    if corners is not None:
        for row, column in project_edges(view, corners).transpose(0, 2, 1):
            axes.plot(column, row, color=_VOLUME)
    axes.set(xlabel="column", ylabel="row")
    axes.invert_yaxis()


def scene(
    views: View | Iterable[View],
    grid: GridSpec | None = None,
    pose: ArrayLike | None = None,
    *,
    ax: Iterable[Axes] | None = None,
) -> list[Line2D]:
    """Draw the first view from three sides and on its detector, with the path of the others.

    Args:
        views: One view or several.
        grid: A volume's grid, which is drawn as a box.
        pose: The 4x4 matrix from the grid's frame to the world. The default is the identity.
        ax: Four axes: from the feet, from the front, from the left, and on the detector.
    """
    views, (matrix,) = views_of_any_shape("views", views), poses_for_views(pose, 1)
    corners = None if grid is None else grid.corners_mm @ matrix[:3, :3].T + matrix[:3, 3]
    panels = panels_for(ax, 2, 2)
    earlier = {line for panel in panels for line in panel.lines}
    for axes, plane in zip(panels, _PLANES.values(), strict=False):
        _draw_world(axes, plane, views, corners)
    _draw_detector(panels[3], views[0], corners)
    for axes, title in zip(panels, (*_PLANES, "On the detector"), strict=True):
        axes.set_title(title)
        axes.set_aspect("equal", adjustable="datalim")
        axes.locator_params(nbins=6)
        axes.grid(alpha=0.25)
    # Only a constrained layout can make room outside the axes.
    figure = panels[0].figure
    place: Any = "outside lower center" if figure.get_constrained_layout() else "lower center"
    figure.legend(*panels[0].get_legend_handles_labels(), loc=place, ncols=6, frameon=False)
    return [line for panel in panels for line in panel.lines if line not in earlier]
