"""One run of the corrections, which lays each over the last."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dpt._calibration.job import LIKELIER, calibrate_scan
from dpt._calibration.result import ERRORS, Calibration
from dpt._model import rings
from dpt._model.alignment import is_circular, realign
from dpt._model.beam import Beam, measure_bow_tie
from dpt._model.finding import Finding, absent, undetermined
from dpt._model.flux import level_flux
from dpt._model.hardening import linearise
from dpt._model.materials import STRETCH, fit_materials, make_beam
from dpt._model.outside import extend_rows
from dpt._model.scatter import subtract_scatter
from dpt._model.trials import NEEDS_CIRCLE, suits_fdk
from dpt._model.zingers import remove_zingers
from dpt._motion.breathing import FEWEST_BREATHS, count_breaths, look_for_breathing
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._scan import Images, Scan, map_images
from dpt.contracts import ContractError, ResultNotice, warn
from dpt.corrections._recipe import Recipe
from dpt.corrections._result import CorrectedScan, lay_over
from dpt.transport import Collimator


class Run:
    """Works on images whose columns are counted along the orbit, if there is one.

    Args:
        names: The flaws that are looked for, as far as the settings allow.
        recipe: It has the settings, and the corrections of the scanner that are taken over.
        for_fdk: Whether views that FDK refuses must not be made.
    """

    def __init__(
        self,
        given: Scan,
        names: tuple[str, ...],
        device: DeviceLike,
        recipe: Recipe | None = None,
        callback: Callable[[Finding], None] | None = None,
        for_fdk: bool = True,
    ) -> None:
        inputs = {"shape": given.depths.shape, "identity": getattr(given.depths, "fingerprint", None)}
        self._recipe = recipe = replace(recipe or Recipe(), findings=(), inputs=inputs, command=())
        self._given, self._callback, self._for_fdk = given, callback, for_fdk
        self._device, self._asserted = resolve_device(device), set(recipe.only or ())
        self._sought = set(names if recipe.only is None else recipe.only) - set(recipe.skip)
        self._is_sideways = is_circular(given.trajectory) and given.trajectory.axis.transposed
        self._measured = given.transpose() if self._is_sideways else given
        self._scan, self._added = Scan(self._measured.depths, self._measured.views), (0, 0)
        self._beam = recipe.exposure and Beam.of_spectrum(recipe.exposure.spectrum, recipe.exposure.detector)
        self._fluence = measure_bow_tie(self._measured.open_beam if self._beam else None)
        if recipe.exposure:
            recipe.exposure.find_field(given.views[0])

    def _note(self, scan: Scan, *findings: Finding) -> None:
        self._scan = scan
        for finding in findings:
            if finding.name in self._sought:
                self._recipe = replace(self._recipe, findings=(*self._recipe.findings, finding))
                if self._callback:
                    self._callback(finding)

    def _mask(self, is_kept: Images) -> None:
        earlier = np.broadcast_to(True, is_kept.shape) if self._measured.mask is None else self._measured.mask
        mask = replace(map_images(np.logical_and, is_kept, earlier), dtype=np.dtype(bool))
        self._measured = replace(self._measured, mask=mask)

    def finish(self) -> CorrectedScan:
        if "zingers" in self._sought:
            self._note(*remove_zingers(self._scan, "zingers" in self._asserted))
            if self._scan.depths is not self._measured.depths:
                self._mask(map_images(np.equal, self._scan.depths, self._measured.depths))
        if self._sought & {"bad pixels", "rings"}:
            self._correct_detector()
        if self._sought & {"geometry", "motion"}:
            self._correct_geometry()
        if "drift" in self._sought:
            self._note(*level_flux(self._scan, "drift" in self._asserted))
        if (exposure := self._recipe.exposure) and "scatter" in self._sought:
            if self._is_sideways and (field := exposure.collimator):
                turned = Collimator(field.height_mm, field.width_mm, field.centre_mm[::-1])
                exposure = replace(exposure, collimator=turned)
            self._note(*subtract_scatter(self._scan, self._fluence, exposure, self._device))
        is_moved = self._measured.views != self._scan.views
        self._measured = replace(self._measured, views=self._scan.views)
        if self._sought & {"hardening", "truncation"}:
            self._correct_materials()
        result = lay_over(self._measured, self._scan.depths, self._recipe.findings, self._added)
        if self._is_sideways:
            views = self._measured.transpose().views if is_moved else self._given.views
            result = replace(result.transpose(), measured_views=views, padding=((0, 0), self._added, (0, 0)))
        if self._beam:
            result = replace(result, energy_kev=self._beam.energy_kev, water_per_mm=self._beam.water_per_mm)
        return replace(result, original=self._given, recipe=self._recipe)

    def _correct_detector(self) -> None:
        found = rings.examine_detector(self._scan, self._recipe.pixels, "rings" in self._asserted)
        if found is None:
            self._note(self._scan, *(undetermined(name, rings.NEEDS) for name in ("bad pixels", "rings")))
            return
        fills, levels = "bad pixels" in self._sought, "rings" in self._sought
        found = rings.Detector(found.bad & fills, found.errors * levels)
        if found.bad.any():
            self._mask(np.broadcast_to(~found.bad, self._scan.depths.shape))
        self._recipe = replace(self._recipe, pixels=found if found.bad.any() or found.errors.any() else None)
        self._note(found.correct(self._scan), *found.report())

    def _calibrate(self, scan: Scan, sought: set[str]) -> tuple[Calibration, Finding]:
        """Also return the finding on motion."""
        try:
            found = calibrate_scan(scan, sought, self._asserted, self._device, for_fdk=self._for_fdk)
        except ContractError as refusal:
            found = Calibration(scan.views, False, str(refusal))
        size, may_breathe = found.motion_pixels, found.motion_pixels is None
        if found.motion is not None:
            rises = found.motion[:, :3, 3] @ scan.trajectory.axis.direction
            may_breathe = (count_breaths(rises) or 0) >= FEWEST_BREATHS
        is_sought = may_breathe and "motion" in sought - self._asserted
        if breathing := is_sought and look_for_breathing(scan, self._device):
            # A rigid motion would take up part of a breath, and blur what keeps still.
            found = self._calibrate(scan, sought - {"motion"})[0] if size else found
            return found, undetermined("motion", breathing)
        if size:
            return found, Finding("motion", True, size, f"{size:.2f} pixels on average")
        return found, undetermined("motion", "see the geometry") if size is None else absent("motion")

    def _correct_geometry(self) -> None:
        scan, recipe, aligns = self._scan, self._recipe, "geometry" in self._sought
        units, lines = np.array([scan.views[0].spacing_mm[0], 1, 1, 1]), []
        sizes = shift, roll, tilt, slant = recipe.alignment / units
        if aligns and (sizes.any() or recipe.reversed):
            scan = replace(scan, views=realign(scan.trajectory, sizes, is_reversed=recipe.reversed))
            angles = f"a roll, tilt and slant of {roll:+.2f}, {tilt:+.2f} and {slant:+.2f} degrees"
            turn = "; reversed" * recipe.reversed
            lines.append(f"from the recipe, a shift of {shift:+.2f} pixels, and {angles}{turn}. Beyond that:")
        found, motion = self._calibrate(scan, self._sought)
        more = np.array([getattr(found, name) or 0.0 for name in ERRORS])
        error = found.standard_errors.get("axis_shift_pixels")
        # A part of this sample's motion is no error of the scanner.
        more[0] *= not motion.applied or abs(more[0]) > LIKELIER * (error or 0)
        sizes, is_reversed = sizes + more, recipe.reversed != bool(found.reversed)
        self._recipe = replace(recipe, alignment=tuple((units * sizes).tolist()), reversed=is_reversed)
        size = float(sizes[0]) if error or sizes[0] else None
        lines += (line for line in str(found).splitlines() if not line.startswith("Motion"))
        geometry = Finding("geometry", bool(sizes.any() or is_reversed), size, "\n  ".join(lines), error)
        if not (found.trusted or geometry.applied):
            warn(ResultNotice(f"the geometry stays as it was given: {found.reason}"))
            geometry = undetermined("geometry", found.reason)
        if aligns and size is not None:
            self._measured = replace(self._measured, places_axis=True)
        self._note(replace(scan, views=found.views), geometry, motion)

    def _correct_materials(self) -> None:
        beam, shape, hardens = self._beam, self._recipe.beam, "hardening" in self._sought
        if hardens and (beam or shape):
            source = "from the recipe"
            if beam:
                source = f"the values are those at {beam.energy_kev:.1f} keV, the mean detected energy"
            if (passed := self._fluence.min()) < 1:
                source += f"; the flat field shows a bow-tie that passes {passed:.0%} at its thickest"
            self._linearise(beam or make_beam(np.array(shape)), 0, Finding("hardening", True, None, source))
        fits = hardens and not (beam or shape)
        point, found = fit_materials(self._scan, self._device, fits, "hardening" in self._asserted)
        if found.applied:
            self._recipe = replace(self._recipe, beam=tuple(point[:STRETCH].tolist()))
            self._linearise(make_beam(point), point[STRETCH], found)
        elif fits:
            self._note(self._scan, found)
        views = self._scan.trajectory
        if "truncation" in self._sought and is_circular(views) and suits_fdk(views):
            extended, finding, self._added = extend_rows(self._scan, point[STRETCH])
            self._note(extended, finding)
        else:
            self._note(self._scan, undetermined("truncation", NEEDS_CIRCLE))

    def _linearise(self, beam: Beam, stretch: float, found: Finding) -> None:
        """Correct the hardening. The finding's text says how the beam is known."""
        filtered = beam.find_filter(self._fluence)
        linear, gain, has_metal = linearise(self._scan, beam, stretch, filtered, self._device)
        gain, error = found.size or gain, found.standard_error
        size = f"{gain:.0%}" if error is None else f"{100 * gain:.0f} +- {error:.0%}"
        level = ", and kept the object's mean" * (beam.energy_kev is None)
        metal = "; took the rays through metal from the others, so its own value and inside are not measured"
        text = f"raised the deepest rays by {size} against the thinnest{level}; {found.text}"
        self._note(linear, replace(found, size=gain, text=text + metal * has_metal))
