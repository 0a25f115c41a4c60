"""Views to and from the vector geometries of the ASTRA Toolbox."""

from __future__ import annotations

from collections.abc import Iterable

from numpy.typing import ArrayLike

from dpt._arguments import Floats, checked_shape, finite_array, flag
from dpt.contracts import ContractError
from dpt.geometry._packing import pack_views
from dpt.geometry._steps import all_parallel, require_flat, views_from_steps
from dpt.geometry._views import View, as_views


def views_from_astra(
    vectors: ArrayLike, *, shape: tuple[int, ...], parallel: bool = False
) -> tuple[View, ...]:
    """Return the views of an ASTRA `cone_vec` geometry.

    ASTRA lights the whole line from the source, while dpt's rays end at the detector. The jobs extend them
    through a virtual detector that lies inside the object.

    Args:
        vectors: (V, 12) in mm: the source, the detector's middle, the column step and the row step.
        shape: (rows, columns).
        parallel: Read `parallel3d_vec`, whose rows start with the beam's direction.
    """
    table = finite_array("vectors", vectors)
    if table.ndim not in (1, 2) or table.shape[-1] != 12 or not table.size:
        raise ContractError(f"vectors has shape {table.shape}; (views, 12) is needed")
    rows, columns = checked_shape("shape", shape, ("rows", "columns"), "rays")
    steps = table.reshape(-1, 4, 3)
    steps[:, 1] = steps[:, 1] - (columns - 1) / 2 * steps[:, 2] - (rows - 1) / 2 * steps[:, 3]
    return views_from_steps(steps, (rows, columns), parallel=flag("parallel", parallel))


def views_to_astra(views: View | Iterable[View]) -> Floats:
    """Return the (V, 12) vectors of `cone_vec`, or of `parallel3d_vec` for parallel beams."""
    listed = as_views("views", views)
    all_parallel(listed, "an ASTRA geometry")
    require_flat(listed, "an ASTRA geometry")
    table = pack_views(listed)
    table[:, 3:6] = [view.centre_mm for view in listed]
    return table
