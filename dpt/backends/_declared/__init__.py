"""The rows of the table, a module for each family of formulas."""

from dpt.backends._declared import (
    deformation,
    persistence,
    physics,
    projection,
    reconstruction,
    registration,
    transport,
)
from dpt.backends._names import Declaration, Formula

ROWS: dict[Formula, Declaration] = {
    **projection.ROWS,
    **physics.ROWS,
    **transport.ROWS,
    **registration.ROWS,
    **reconstruction.ROWS,
    **deformation.ROWS,
    **persistence.ROWS,
}
