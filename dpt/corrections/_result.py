"""A corrected scan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from numpy.typing import ArrayLike

from dpt._reconstruction.field_of_view import grid_for
from dpt._scan import Scan
from dpt.geometry import View
from dpt.volumes import GridSpec

# A corrected geometry sets the grid only if it widens the field of view by more than this.
_WIDER_FIELD = 1.15


@dataclass(frozen=True)
class Finding:
    """What the data showed of one flaw.

    Attributes:
        name: "bad pixels", "rings", "drift", "geometry", "scatter", "hardening" or "truncation".
        applied: Whether the scan was corrected for it.
        size: How large it is, in the unit that the function which corrects it names; None if the scan
            cannot tell.
        text: The same in words.
    """

    name: str
    applied: bool
    size: float | None
    text: str

    def __str__(self) -> str:
        return f"{self.name}: {self.text}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CorrectedScan(Scan):
    """A scan with its corrections, ready for `dpt.reconstruct`. Printing it lists the findings.

    Its `depths` are corrected when they are indexed, so an open scan must stay open; `numpy.asarray` reads
    them all. They have more columns if the object was wider than the detector.

    Attributes:
        original: The scan as it was given.
        measured_views: The geometry that was found, for the images as they were measured.
        padding: What was added to the three axes of the depths, as `numpy.pad` takes it, such as for weights.
        findings: One for each flaw that was looked for.
    """

    original: Scan
    measured_views: tuple[View, ...]
    padding: tuple[tuple[int, int], ...] = ((0, 0), (0, 0), (0, 0))
    findings: tuple[Finding, ...] = ()

    def _add_finding(self, name: str, size: float | None, text: str, *, applied: bool = False) -> Self:
        return replace(self, findings=(*self.findings, Finding(name, applied, size, text)))

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings))

    def choose_grid(
        self,
        *,
        voxel_mm: float | None = None,
        sizes: Sequence[int] | None = None,
        centre_mm: ArrayLike | None = None,
    ) -> GridSpec:
        """Return the grid that `dpt.grid_for` chooses for the scan as it was given, with the same options.

        It leaves out what only the added columns see. If the axis was found so far off centre that the field
        of view is much wider than was stated, the grid holds that field.
        """
        given, found = (
            grid_for(views, voxel_mm=voxel_mm, sizes=sizes, centre_mm=centre_mm)
            for views in (self.original.views, self.measured_views)
        )
        return found if found.voxels > _WIDER_FIELD**2 * given.voxels else given
