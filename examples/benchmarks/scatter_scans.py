"""Scatter correction of cone-beam scans, and the chords of meshes: errors against the truth, and times."""

import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from measuring import alternate, parser, print_header

import dpt
from dpt.corrections import correct_scatter
from dpt.geometry import carm_view, helical_views
from dpt.spectral import Material
from dpt.transport import Collimator

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.meshes import cut_ball, cut_cylinder, make_ball, make_wire
from support.scattered_scans import make_body, make_orbit, measure_cupping, reconstruct_plane, to_depths


def report_cupping(device):
    """The body is round, so one long analogue run serves every view. Each gets quantum noise of its own."""
    beam, body = dpt.Spectrum.from_tube(120, photons=1e6), make_body(voxel_mm=1.5)
    views = make_orbit(np.arange(180) * 2.0, (60, 104), 5.0)
    one = dpt.simulate_scatter(
        body, views[0], beam, method="analogue", histories=1 << 29, seed=7, device=device
    )
    scatter = dpt.Scatter(*(np.array([part] * len(views)) for part in vars(one).values()))
    clean, flawed = (
        to_depths(dpt.simulate(body, views, beam, scatter=added, seed=1, device=device), beam)
        for added in (False, scatter)
    )
    print(f"scatter over primary, in the middle: {np.expm1(clean - flawed)[:, 25:35, 47:57].mean():.2f}")
    planes = [reconstruct_plane(depths, views) for depths in (clean, flawed)]
    floor, before = map(measure_cupping, planes)
    print(f"cupping {floor:.2%} without scatter and {before:.2%} with it")
    for label, stated in (("120 kVp", beam), ("100 kVp", dpt.Spectrum.from_tube(100))):
        start = time.process_time()
        corrected = correct_scatter(flawed, views, stated, device=device)
        seconds, plane = time.process_time() - start, reconstruct_plane(corrected.depths, views)
        after = measure_cupping(plane)
        middles = [one[34:47, 34:47].mean() for one in (*planes, plane)]
        print(
            f"corrected as {label}: {after:.2%}, {(after - floor) / (before - floor):+.1%} of the scatter's; "
            f"middle {middles[1] / middles[0] - 1:+.1%} -> {middles[2] / middles[0] - 1:+.1%}; "
            f"{seconds:.0f} CPU-s",
            flush=True,
        )


def list_scans():
    turn, chest = np.arange(48) * 7.5, dpt.io.load_demo_ct()
    pelvis, wide = make_body(320, 220, 500, bones=True), make_body(380, 260, 500, bones=True)
    helix = helical_views(
        np.arange(96) * 11.25 - 540,
        rise_per_turn_mm=60,
        shape=(12, 52),
        spacing_mm=(10, 10),
        source_to_isocentre_mm=1000,
        source_to_detector_mm=1500,
        detector_radius_mm=1500,
    )
    shuttered = {"collimator": Collimator(520, 100), "grid_transmission": (0.7, 0.3)}
    return {
        "chest CT": (chest, make_orbit(turn, (30, 60), isocentre_mm=chest.grid.centre_mm), 120, {}),
        "two bones, 80 kVp": (pelvis, make_orbit(turn), 80, {}),
        "cut off": (wide, make_orbit(turn, (30, 38)), 120, {}),
        "offset detector": (wide, make_orbit(turn, (30, 40), offset_mm=(140, 0)), 120, {}),
        "short scan of a head": (make_body(180, 200, 120), make_orbit(turn * 205 / 360, (30, 40)), 100, {}),
        "collimator and grid": (make_body(), make_orbit(turn), 120, shuttered),
        "helix": (make_body(), helix, 120, {}),
    }


def report_scans(device):
    for name, (body, views, kvp, model) in list_scans().items():
        beam, shared = dpt.Spectrum.from_tube(kvp), {"collimator": model.get("collimator"), "device": device}
        primary = dpt.simulate(body, views, beam, **shared)
        scatter = dpt.simulate_scatter(body, views, beam, histories=1 << 17, seed=7, **shared).signal
        passed, leaked = model.get("grid_transmission", (1, 1))
        clean, flawed = to_depths(primary, beam), to_depths(primary + leaked / passed * scatter, beam)
        corrected = correct_scatter(flawed, views, beam, device=device, **model).depths[:]
        before, after = (np.sqrt(np.mean((one - clean)[primary > 0] ** 2)) for one in (flawed, corrected))
        print(f"{name}: RMS error in depth {before:.3f} -> {after:.3f} ({after / before:.0%})", flush=True)


def report_chords(device):
    chest = dpt.io.load_demo_ct()
    vacuum, centre = dpt.Volume(np.full_like(chest.values, -1000), chest.grid, "hu"), chest.grid.centre_mm
    view = carm_view(isocentre_mm=centre, shape=(512, 512), spacing_mm=(0.4, 0.4))
    ends, titanium = centre + np.outer((-1, 1), (50, 60, 40)), Material("Ti")
    (ball, inner_ball), (wire, inner_wire) = make_ball(20, 5), make_wire(0.8, *ends, sides=64)
    ball = dpt.Mesh(ball.vertices_mm + centre, ball.triangles)
    for name, mesh, cut, radii in (
        ("ball", ball, partial(cut_ball, view, centre), (inner_ball, 20)),
        ("wire", wire, partial(cut_cylinder, view, *ends), (inner_wire, 0.8)),
    ):
        one = dpt.Instrument(mesh, titanium)
        signal = dpt.simulate(vacuum, view, dpt.Spectrum(70, 1), instruments=one, device=device)
        per_mm = titanium.mass_attenuation(70) * titanium.density_g_cm3 / 10
        chords, (least, most) = -np.log(signal / 70.0, dtype=float) / per_mm, map(cut, radii)
        print(
            f"{name} of {len(mesh.triangles):,} triangles: RMS error "
            f"{np.sqrt(np.mean((chords - most)[most > 0] ** 2)):.2g} mm; the mesh allows "
            f"{np.sqrt(np.mean((least - most)[most > 0] ** 2)):.2g}; furthest outside its bounds "
            f"{np.maximum(least - chords, chords - most).max():.2g} mm; {np.count_nonzero(most):,} rays"
        )
    simulate = partial(dpt.simulate, chest, view, dpt.Spectrum.from_tube(80), device=device)
    cases = {"none": (), "wire": dpt.Instrument(wire, "steel"), "ball": dpt.Instrument(ball, "steel")}
    seconds = alternate({name: partial(simulate, instruments=one) for name, one in cases.items()})
    print("; ".join(f"{name} {1000 * value:.0f} ms" for name, value in seconds.items()))


if __name__ == "__main__":
    reports = {"cupping": report_cupping, "scans": report_scans, "chords": report_chords}
    options = parser(__doc__)
    options.add_argument("--only", choices=reports)
    arguments = options.parse_args()
    print_header("Scatter correction and meshes", arguments.device, "xraylib", "trimesh")
    for name in [arguments.only] if arguments.only else reports:
        reports[name](arguments.device)
