"""A view as four vectors, the form that every other tool's convention is converted through."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import Floats
from dpt.contracts import ContractError
from dpt.geometry._views import CylindricalGeometry, DetectorGeometry, ParallelGeometry, View


def view_from_steps(
    beam: ArrayLike,
    origin: ArrayLike,
    column_step: ArrayLike,
    row_step: ArrayLike,
    shape: tuple[int, ...],
    *,
    parallel: bool = False,
    radius_mm: float | None = None,
) -> View:
    """Return a view from its source (or beam direction), pixel (0, 0), and steps that include the pitch."""
    vectors = np.array([beam, column_step, row_step], dtype=np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        lengths = np.linalg.norm(vectors, axis=1)
    for name, length in zip(("beam", "column step", "row step"), lengths, strict=True):
        # A source may be anywhere, the origin included.
        if (parallel or name != "beam") and not 0 < length < np.inf:
            raise ContractError(f"the {name} has length {length:g}; a positive, finite length is needed")
    u, v = vectors[1:] / lengths[1:, None]
    if parallel:
        return ParallelGeometry(vectors[0] / lengths[0], origin, u, v, lengths[1:], shape)
    if radius_mm is not None:
        return CylindricalGeometry(beam, origin, u, v, lengths[1:], shape, radius_mm)
    return DetectorGeometry(beam, origin, u, v, lengths[1:], shape)


def steps_of(view: View) -> Floats:
    """Return the rows (source or direction, pixel (0, 0), column step, row step), (4, 3)."""
    pitch = view.spacing_mm
    return np.array(
        [view._beam, view.origin_mm, np.multiply(view.u, pitch[0]), np.multiply(view.v, pitch[1])]
    )


def middle_of(view: View) -> Floats:
    """Return the middle of the detector."""
    return view.centre_mm


def facing(view: View) -> Floats:
    """Return the detector's unit normal that points away from the source."""
    beam, origin, column_step, row_step = steps_of(view)
    normal = np.cross(column_step, row_step)
    along = normal @ (beam if view.parallel else origin - beam)
    if along == 0:
        raise ContractError("the view's rays lie in the detector's plane, so it has no projection")
    return np.sign(along) * normal / np.linalg.norm(normal)


def all_parallel(views: Sequence[View], holder: str) -> bool:
    """Return whether the beams are parallel, for a `holder` that takes only one kind of beam."""
    kinds = {view.parallel for view in views}
    if len(kinds) > 1:
        raise ContractError(f"views mixes cone and parallel beams; {holder} holds only one kind")
    return kinds.pop()
