"""A corrected scan."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace

import numpy as np
from numpy.typing import ArrayLike

from dpt._model.finding import Finding
from dpt._reconstruction.field_of_view import grid_for
from dpt._scan import Images, Scan, Stack
from dpt._version import __version__
from dpt.corrections._recipe import Recipe
from dpt.geometry import View
from dpt.volumes import GridSpec

# A corrected geometry sets the grid only if it widens the field of view by more than this.
_WIDER_FIELD = 1.15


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
        recipe: The record of the run, which `correct_scan` takes for the next sample.
        water_per_mm: Water's attenuation, if the values are those at a known spectrum's mean energy.
    """

    original: Scan
    measured_views: tuple[View, ...]
    padding: tuple[tuple[int, int], ...] = ((0, 0), (0, 0), (0, 0))
    findings: tuple[Finding, ...] = ()
    recipe: Recipe = field(default_factory=Recipe)
    water_per_mm: float | None = None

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


def lay_over(
    scan: Scan, depths: Images, findings: tuple[Finding, ...], added_columns: tuple[int, int] = (0, 0)
) -> CorrectedScan:
    """Return a scan with corrected depths, which have `added_columns` before and after the measured ones."""
    # With a fingerprint, a run that was stopped can resume without reading the whole scan to recognise it.
    source = getattr(scan.depths, "fingerprint", None)
    applied = [str(finding) for finding in findings if finding.applied]
    stack = replace(Stack.of(depths), fingerprint=source and f"{source} {__version__} {applied}")
    changed = replace(scan, depths=stack) if depths is scan.depths else scan.with_depths(stack, added_columns)
    if any(added_columns):
        views, fan = scan.trajectory, np.median(np.abs(scan.trajectory.fan_edges()).max(axis=0))
        radius = fan if views.parallel else np.median(views.radii) * np.sin(fan)
        changed = replace(changed, field_radius_mm=float(radius))
    return CorrectedScan(
        **{part.name: getattr(changed, part.name) for part in fields(Scan)},
        original=scan,
        measured_views=scan.views,
        padding=((0, 0), (0, 0), added_columns),
        findings=findings,
    )
