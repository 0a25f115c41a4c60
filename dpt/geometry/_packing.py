"""Views as twelve numbers each, the form in which they have derivatives."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import Floats, finite_array
from dpt.contracts import ContractError
from dpt.geometry._steps import views_from_steps
from dpt.geometry._views import View, views_of_any_shape

# Vectors are taken to be parallel, or to lie in a plane, when the sine of their angle is below this.
_LEAST_SINE = 1e-7


def pack_views(views: View | Sequence[View]) -> Floats:
    """Return the numbers of one view or several, (V, 12) in mm.

    A row holds the source (or a parallel beam's direction), the centre of pixel (0, 0), the column step and
    the row step. The steps include their pitch. A cylindrical detector's column step is its tangent at pixel
    (0, 0), and its radius is not among the numbers.
    """
    listed = views_of_any_shape("views", views)
    numbers = np.array([(*view._beam, *view.origin_mm, *view.u, *view.v) for view in listed])
    numbers[:, 6:] *= np.repeat([view.spacing_mm for view in listed], 3, axis=1)
    return numbers


def unpack_views(numbers: ArrayLike, like: View | Sequence[View]) -> list[View]:
    """Return the views that `pack_views` would give these numbers for.

    Args:
        numbers: (V, 12), or (12,) for one view.
        like: One view, or V, which give the kind, the shape and a cylinder's radius.
    """
    rows, models = np.atleast_2d(finite_array("numbers", numbers)), views_of_any_shape("like", like)
    if rows.shape[1:] != (12,) or len(models) not in (1, len(rows)):
        count = "V" if len(models) == 1 else len(models)
        raise ContractError(f"numbers has shape {np.shape(numbers)}; shape ({count}, 12) is needed")
    models *= len(rows) // len(models)
    check_view_numbers("numbers", rows, models)
    return [_unpack(row, model) for row, model in zip(rows, models, strict=True)]


def check_view_numbers(name: str, numbers: ArrayLike, like: Sequence[View]) -> None:
    """Refuse numbers (V, 12) that describe no camera. `like` holds the V views that they replace."""
    rows = finite_array(name, numbers).reshape(len(like), 12)
    beam, origin, column_step, row_step = rows.reshape(-1, 4, 3).transpose(1, 0, 2)
    parallel = np.array([view.parallel for view in like])
    ray, normal = np.where(parallel[:, None], beam, origin - beam), np.cross(column_step, row_step)
    reach, area, width, height = np.linalg.norm([ray, normal, column_step, row_step], axis=-1)
    # One pixel has no plane of its own.
    in_plane = (np.abs((ray * normal).sum(axis=-1)) <= _LEAST_SINE * reach * area) & (like[0].pixels > 1)
    faults = {
        "its column step is zero": width == 0,
        "its row step is zero": height == 0,
        "its column step and row step are parallel": area <= _LEAST_SINE * width * height,
        "its beam's direction is zero": parallel & (reach == 0),
        "its source lies in the detector's plane": ~parallel & (in_plane | (reach == 0)),
        "its beam runs along the detector's plane": in_plane,
    }
    for cause, degenerate in faults.items():
        if degenerate.any():
            raise ContractError(f"{name}[{degenerate.argmax()}] is a degenerate camera: {cause}")
    for index, view in enumerate(like):
        if view.curvature:
            try:
                _unpack(rows[index], view)
            except ContractError as error:
                raise ContractError(f"{name}[{index}] is a degenerate camera: {error}") from None


def _unpack(row: Floats, like: View) -> View:
    return views_from_steps(
        row, like.shape, parallel=like.parallel, radius_mm=getattr(like, "radius_mm", None)
    )[0]
