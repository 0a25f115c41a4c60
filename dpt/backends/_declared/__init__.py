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
from dpt.backends._names import BUILT_IN, Declaration, Formula, served_by

ROWS: dict[Formula, Declaration] = {
    **projection.ROWS,
    Formula.LABEL_PROJECTION: served_by(BUILT_IN, exact=1e-4, fast=1e-4),
    **physics.ROWS,
    **transport.ROWS,
    **registration.ROWS,
    **reconstruction.ROWS,
    **deformation.ROWS,
    **persistence.ROWS,
}
