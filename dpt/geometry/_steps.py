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
    """Return the rows (source or direction, pixel (0, 0), column step, row step), (4, 3).

    They leave out a cylindrical detector's curvature.
    """
    pitch = view.spacing_mm
    return np.array(
        [view._beam, view.origin_mm, np.multiply(view.u, pitch[0]), np.multiply(view.v, pitch[1])]
    )


def facing(view: View) -> Floats:
    """Return the unit normal at the detector's middle that points away from the source."""
    normal = np.cross(view._across, view.v)
    along = normal @ (view._beam if view.parallel else view.centre_mm - view._beam)
    if along == 0:
        raise ContractError("the view's rays lie in the detector's plane, so it has no projection")
    return np.sign(along) * normal / np.linalg.norm(normal)


def bend_detector(flat: View, apex_mm: Floats, radius_mm: float) -> View:
    """Return a cone-beam view with its detector rolled onto a cylinder that touches it at `apex_mm`.

    Distances along the rows become lengths of arc. The detector's axes must be square.
    """
    column, row = np.array([flat.u, flat.v]) @ (flat.origin_mm - apex_mm) / flat.spacing_mm
    apex = CylindricalGeometry(flat._beam, apex_mm, flat.u, flat.v, flat.spacing_mm, (1, 1), radius_mm)
    return apex._resample(row, column, flat.shape)


def require_flat(views: Sequence[View], holder: str) -> None:
    """Refuse cylindrical detectors, for a `holder` that has no place for their radius."""
    if any(view.curvature for view in views):
        raise ContractError(
            f"{holder} cannot describe a cylindrical detector; view.rays and view.project serve any view"
        )


def all_parallel(views: Sequence[View], holder: str) -> bool:
    """Return whether the beams are parallel, for a `holder` that takes only one kind of beam."""
    kinds = {view.parallel for view in views}
    if len(kinds) > 1:
        raise ContractError(f"views mixes cone and parallel beams; {holder} holds only one kind")
    return kinds.pop()
