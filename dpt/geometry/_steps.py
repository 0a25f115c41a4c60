"""A view as four vectors, the form that every other tool's convention is converted through."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import Floats
from dpt.contracts import ContractError
from dpt.geometry._views import CylindricalGeometry, View, make_views


def views_from_steps(
    vectors: ArrayLike, shape: tuple[int, ...], *, parallel: bool = False, radius_mm: float | None = None
) -> tuple[View, ...]:
    """Return views from (..., 4, 3): the source (or the beam's direction), pixel (0, 0) and the two steps."""
    beams, origins, *steps = np.reshape(vectors, (-1, 4, 3)).astype(np.float64).swapaxes(0, 1)
    with np.errstate(over="ignore", invalid="ignore"):
        # A source may be anywhere, the origin included.
        lengths = np.linalg.norm([beams if parallel else np.ones_like(beams), *steps], axis=-1, keepdims=True)
    for name, own in zip(("beam", "column step", "row step"), lengths, strict=True):
        if (faulty := own[~((own > 0) & (own < np.inf))]).size:
            raise ContractError(f"the {name} has length {faulty[0]:g}; a positive, finite length is needed")
    parts = beams / lengths[0] if parallel else beams, origins, *steps / lengths[1:], lengths[1:, :, 0].T
    return make_views(parts, shape, parallel=parallel, radius_mm=radius_mm)


def views_from_rays(sources: Floats, rays: Floats, shape: tuple[int, ...]) -> tuple[View, ...]:
    """Return cone-beam views. `rays`, (..., 3, 3), take (column, row, 1) to the way from source to pixel."""
    vectors = np.broadcast_arrays(sources, sources + rays[..., 2], rays[..., 0], rays[..., 1])
    return views_from_steps(np.stack(vectors, axis=-2), shape)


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
