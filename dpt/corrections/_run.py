"""One run of the corrections, which lays each over the last."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dpt._arguments import Floats
from dpt._calibration.findings import LIKELIER
from dpt._calibration.job import calibrate_scan
from dpt._calibration.result import Calibration
from dpt._flaws import FLAWS
from dpt._model import rings
from dpt._model.alignment import realign
from dpt._model.beam import Beam, measure_bow_tie
from dpt._model.finding import Finding, absent, undetermined
from dpt._model.flux import level_flux
from dpt._model.hardening import linearise
from dpt._model.materials import BEAM, OUTSIDE, MaterialFit, make_beam
from dpt._model.outside import extend_rows, is_circular
from dpt._model.scatter import prepare_scatter
from dpt._model.trials import NEEDS_CIRCLE, suits_fdk
from dpt._model.zingers import remove_zingers
from dpt._motion.breathing import look_for_breathing
from dpt._runtime.devices import DeviceLike, resolve_device
from dpt._scan import Images, Scan, map_images
from dpt.contracts import ContractError, ResultNotice
from dpt.corrections._recipe import Recipe, Settings
from dpt.corrections._result import CorrectedScan, lay_over


class Run:
    """Works on images whose columns are counted along the orbit, if there is one.

    Args:
        names: The flaws that are looked for, as far as the settings allow.
        earlier: Its corrections of the scanner are taken over.
        for_fdk: Whether views that FDK refuses must not be made.
    """

    def __init__(
        self,
        given: Scan,
        settings: Settings,
        names: tuple[str, ...] = FLAWS,
        device: DeviceLike = None,
        earlier: Recipe | None = None,
        callback: Callable[[Finding], None] | None = None,
        for_fdk: bool = True,
    ) -> None:
        self._given, self._settings, self._callback, self._for_fdk = given, settings, callback, for_fdk
        self._device, self._asserted = resolve_device(device), set(settings.only or ())
        self._sought = set(names if settings.only is None else settings.only) - set(settings.skip)
        self._subtract_scatter = None
        if settings.spectrum is not None and "scatter" in self._sought:
            exposure = settings.spectrum, settings.detector, settings.collimator, settings.grid_transmission
            self._subtract_scatter = prepare_scatter(given.views[0], *exposure, self._device)
        self._is_sideways = is_circular(given.trajectory) and given.trajectory.axis.transposed
        self._upright = given.transpose() if self._is_sideways else given
        self._scan = Scan(self._upright.depths, self._upright.views)
        inputs = {"shape": given.depths.shape, "identity": getattr(given.depths, "fingerprint", None)}
        self._recipe = replace(earlier or Recipe(), settings=settings, findings=(), inputs=inputs, command=())
        self._masks: list[Images] = []
        self._added, self._places_axis = (0, 0), given.places_axis
        self._beam = settings.spectrum and Beam.of_spectrum(settings.spectrum, settings.detector)
        self._fluence = measure_bow_tie(self._upright.open_beam if self._beam else None)

    def _note(self, scan: Scan, *findings: Finding) -> None:
        self._scan = scan
        for finding in findings:
            if finding.name in self._sought:
                self._recipe = replace(self._recipe, findings=(*self._recipe.findings, finding))
                if self._callback:
                    self._callback(finding)

    def finish(self) -> CorrectedScan:
        if "zingers" in self._sought:
            before = self._scan.depths
            self._note(*remove_zingers(self._scan, "zingers" in self._asserted))
            if self._scan.depths is not before:
                self._masks.append(map_images(np.equal, self._scan.depths, before))
        if self._sought & {"bad pixels", "rings"}:
            self._correct_detector()
        if self._sought & {"geometry", "motion"}:
            self._correct_geometry()
        if "drift" in self._sought:
            self._note(*level_flux(self._scan, "drift" in self._asserted))
        if self._subtract_scatter:
            self._note(*self._subtract_scatter(self._scan, self._fluence))
        measured = replace(self._upright, views=self._scan.views, places_axis=self._places_axis)
        if self._sought & {"hardening", "truncation"}:
            self._correct_materials()
        for mask in self._masks:
            both = mask if measured.mask is None else map_images(np.logical_and, measured.mask, mask)
            measured = replace(measured, mask=replace(map_images(np.asarray, both), dtype=np.dtype(bool)))
        result = lay_over(measured, self._scan.depths, self._recipe.findings, self._added)
        if self._is_sideways:
            is_moved = measured.views != self._upright.views
            views = measured.transpose().views if is_moved else self._given.views
            result = replace(result.transpose(), measured_views=views, padding=((0, 0), self._added, (0, 0)))
        if self._beam:
            result = replace(result, energy_kev=self._beam.energy_kev, water_per_mm=self._beam.water_per_mm)
        return replace(result, original=self._given, recipe=self._recipe)

    def _correct_detector(self) -> None:
        found = rings.examine_detector(self._scan, self._recipe.pixels, "rings" in self._asserted)
        if found is None:
            self._note(self._scan, *(undetermined(name, rings.NEEDS) for name in ("bad pixels", "rings")))
            return
        found = rings.Detector(
            found.bad & ("bad pixels" in self._sought), found.errors * ("rings" in self._sought)
        )
        if found.bad.any():
            self._masks.append(np.broadcast_to(~found.bad, self._scan.depths.shape))
        self._recipe = replace(self._recipe, pixels=found if found.bad.any() or found.errors.any() else None)
        self._note(found.correct(self._scan), *found.report())

    def _correct_geometry(self) -> None:
        scan, recipe, aligns = self._scan, self._recipe, "geometry" in self._sought
        units, lines = np.array([scan.views[0].spacing_mm[0], 1, 1, 1]), []
        if aligns and (any(recipe.alignment) or recipe.reversed):
            known = shift, roll, tilt, slant = recipe.alignment / units
            scan = replace(scan, views=realign(scan.trajectory, known, is_reversed=recipe.reversed))
            angles = f"a roll, tilt and slant of {roll:+.2f}, {tilt:+.2f} and {slant:+.2f} degrees"
            sizes = f"a shift of {shift:+.2f} pixels, and {angles}"
            lines.append(f"from the recipe, {sizes}{'; reversed' * recipe.reversed}. Beyond that:")
        # A rigid motion would take up part of a breath, and blur what keeps still.
        breathing = (
            look_for_breathing(scan, self._device) if "motion" in self._sought - self._asserted else None
        )
        sought = self._sought - {"motion"} if breathing else self._sought
        try:
            found = calibrate_scan(scan, sought, self._asserted, self._device, for_fdk=self._for_fdk)
        except ContractError as refusal:
            found = Calibration(scan.views, False, str(refusal))
        if not (found.trusted or lines):
            warnings.warn(ResultNotice(f"the geometry stays as it was given: {found.reason}"), stacklevel=4)
            self._note(
                scan,
                undetermined("geometry", found.reason),
                undetermined("motion", breathing or found.reason),
            )
            return
        more = [
            size or 0.0 for size in (found.axis_shift_pixels, found.roll_deg, found.tilt_deg, found.slant_deg)
        ]
        if found.motion_pixels and abs(more[0]) < LIKELIER * found.standard_errors.get(
            "axis_shift_pixels", 0
        ):
            more[0] = 0.0
        alignment, is_reversed = units * more + recipe.alignment, recipe.reversed != bool(found.reversed)
        self._recipe = replace(recipe, alignment=tuple(alignment.tolist()), reversed=is_reversed)
        lines += (line for line in str(found).splitlines() if not line.startswith("Motion"))
        size = (
            None if found.axis_shift_pixels is None and not alignment[0] else float(alignment[0] / units[0])
        )
        error = found.standard_errors.get("axis_shift_pixels")
        geometry = Finding("geometry", bool(alignment.any() or is_reversed), size, "\n  ".join(lines), error)
        motion = (
            absent("motion")
            if found.motion_pixels == 0
            else undetermined("motion", breathing or "see the geometry")
        )
        if found.motion_pixels:
            motion = Finding(
                "motion", True, found.motion_pixels, f"{found.motion_pixels:.2f} pixels on average"
            )
        self._places_axis |= aligns and size is not None
        self._note(replace(scan, views=found.views), geometry, motion)

    def _correct_materials(self) -> None:
        beam, shape = self._beam, self._recipe.beam
        hardens, extends = "hardening" in self._sought, "truncation" in self._sought
        is_known = hardens and (beam is not None or shape is not None)
        if is_known:
            beam, source = beam or make_beam(np.array(shape)), "from the recipe"
            if beam.energy_kev:
                source = f"the values are those at {beam.energy_kev:.1f} keV, the mean detected energy"
            if (passed := self._fluence.min()) < 1:
                source += f"; the flat field shows a bow-tie that passes {passed:.0%} at its thickest"
            self._linearise(beam, np.zeros(3), source)
        fit = MaterialFit(self._scan, self._device, extends=extends)
        verdict = fit.run(hardens=hardens and not is_known, is_asserted="hardening" in self._asserted)
        stretch = verdict.point[OUTSIDE]
        if verdict.gain:
            self._recipe = replace(self._recipe, beam=tuple(verdict.point[BEAM].tolist()))
            self._linearise(make_beam(verdict.point), stretch, verdict.reason, verdict.gain, verdict.error)
        elif not is_known:
            self._note(
                self._scan,
                absent("hardening") if verdict.gain == 0 else undetermined("hardening", verdict.reason),
            )
        if extends and is_circular(self._scan.trajectory) and suits_fdk(self._scan.trajectory):
            extended, finding, self._added = extend_rows(self._scan, stretch)
            self._note(extended, finding)
        else:
            self._note(self._scan, undetermined("truncation", NEEDS_CIRCLE))

    def _linearise(
        self, beam: Beam, stretch: Floats, source: str, gain: float = 0, error: float | None = None
    ) -> None:
        linear, deepest_gain, clause = linearise(
            self._scan, beam, stretch, self._device, beam.find_filter(self._fluence)
        )
        gain = gain or deepest_gain
        size = f"{gain:.0%}" if error is None else f"{100 * gain:.0f} +- {error:.0%}"
        level = ", and kept the object's mean" * (beam.energy_kev is None)
        text = f"raised the deepest rays by {size} against the thinnest{level}; {source}{clause}"
        self._note(linear, Finding("hardening", True, gain, text, error))
