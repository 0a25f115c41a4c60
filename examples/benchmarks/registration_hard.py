"""Registration under real conditions: organs that have moved, wrong calibration, no start, and real scans."""

import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import measuring
import numpy as np
import registration_real
from registration_scenes import KINDS, describe, load_patient, load_scene, with_wrong_distances
from scipy.spatial.transform import Rotation

import dpt
from dpt.volumes import GridSpec

# The thresholds were chosen on seeds below 100.
FIRST_SEED = 1020
PARTS = ("hard", "anywhere", "cylinder", "wrist")
AS_STATED = ("block", "gradual", "vertebra", "small field")


def across_mm(points, views, pose, truth):
    """Return the RMS error of the points across the beam, in the view where it is largest."""
    placed = points @ truth[:3, :3].T + truth[:3, 3]
    errors = points @ pose[:3, :3].T + pose[:3, 3] - placed
    beams = np.array([placed.mean(axis=0) - view.source_mm for view in views])
    along = np.square(errors @ beams.T / np.linalg.norm(beams, axis=1)).mean(axis=0)
    return np.sqrt(np.square(errors).sum(axis=1).mean() - along.min())


def stated_views(case, centre, seed):
    """Return the views as the user states them: distances off by 2 to 5% in that kind, else by 0.5% RMS."""
    rng = np.random.default_rng([seed, 2])
    errors = rng.normal(0, 0.005, (2, 2))
    if describe(seed)[1] == "distances":
        errors[:, rng.integers(2)] = rng.uniform(0.02, 0.05, 2) * rng.choice([-1, 1], 2)
    return [with_wrong_distances(view, centre, *own) for view, own in zip(case.views, errors, strict=True)]


def scrambled(volume, views, points, truth, seed):
    """Return the same scene with the volume's frame and the world each turned at random and moved far off."""
    rng, (own, world) = np.random.default_rng([seed, 3]), np.tile(np.eye(4), (2, 1, 1))
    for change in (own, world):
        change[:3, :3], change[:3, 3] = Rotation.random(rng=rng).as_matrix(), rng.uniform(-500, 500, 3)
    placed, spacing, turn = own @ volume.grid.affine, volume.grid.spacing_mm, world[:3, :3]
    grid = GridSpec(volume.grid.shape, spacing, placed[:3, 3], placed[:3, :3] / spacing)
    moved = [
        replace(
            view,
            source_mm=world[:3] @ [*view.source_mm, 1],
            origin_mm=world[:3] @ [*view.origin_mm, 1],
            u=turn @ view.u,
            v=turn @ view.v,
        )
        for view in views
    ]
    points = points @ own[:3, :3].T + own[:3, 3]
    return replace(volume, grid=grid), moved, points, world @ truth @ np.linalg.inv(own)


def run_case(data, cache, seed, count, **options):
    """Register one scene in `count` views, and return what there is to know of it."""
    (case, centre, organs), (name, kind) = load_scene(data, seed, cache), describe(seed)
    patient, views = load_patient(data, name), stated_views(case, centre, seed)[:count]
    volume, points, truth = patient.ct, patient.bone_points, case.truth
    if options.get("initial") == "anywhere":
        volume, views, points, truth = scrambled(volume, views, points, truth, seed)
    wall, cpu = time.perf_counter(), time.process_time()
    result = dpt.register(volume, case.images[:count], views, **{"initial": case.start} | options)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    row = {"seed": seed, "views": count, "patient": name, "kind": kind, "organs": organs, "result": result}
    row |= {"off": across_mm(points, views, result.pose, truth), "wall": wall, "cpu": cpu}
    row["errors"] = registration_real.split_error_mm(points, views, result, truth)
    print(
        f"{seed}, {count} views, {name}, {kind}, organs {organs}: {row['off']:.2f} mm, "
        f"{'trusted' if result.trusted else 'untrusted'}, {cpu:.1f} s of CPU in {wall:.1f} s",
        flush=True,
    )
    return row


def print_outcomes(rows):
    print("\n| Cases | Within 3 mm | Of those, trusted | Over 10 mm, trusted | Worst trusted | CPU; wall |")
    groups = {"All": rows}
    for key in ("views", "patient", "kind"):
        for value in sorted(
            {row[key] for row in rows}, key=lambda one: (one in KINDS and KINDS.index(one), one)
        ):
            groups[f"{key}: {value}"] = [row for row in rows if row[key] == value]
    for name, group in groups.items():
        off, cpu, wall = (np.array([row[key] for row in group]) for key in ("off", "cpu", "wall"))
        trusted = np.array([row["result"].trusted for row in group])
        print(
            f"| {name} | {(off < 3).sum()} of {len(off)} | {trusted[off < 3].sum()} "
            f"| {trusted[off > 10].sum()} of {(off > 10).sum()} | {off[trusted].max(initial=0):.1f} mm "
            f"| {np.median(cpu):.1f}; {np.median(wall):.1f} s |"
        )


def main():
    parser = measuring.parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--scenes", type=int, default=51, help="each is registered in one view and in two")
    parser.add_argument("--cache", type=Path, help="a folder of your own that keeps the simulated images")
    options = parser.parse_args()
    if options.data is None:
        print("The hard registration cases need --data or DPT_TEST_DATA, with ct, scans and xray.")
        return
    if options.cache:
        options.cache.mkdir(parents=True, exist_ok=True)
    measuring.print_header("Registration under real conditions", options.device, "itk-rtk")
    data, device = options.data, options.device
    cases = [(FIRST_SEED + index, count) for index in range(options.scenes) for count in (1, 2)]
    if "hard" in options.parts:
        rows = [run_case(data, options.cache, *case, device=device) for case in cases]
        print_outcomes(rows)
        print(f"\n{registration_real.ERROR_HEADINGS}")
        for count in (1, 2):
            kept = [row for row in rows if row["views"] == count and row["kind"] in AS_STATED]
            pairs = [(row["errors"], row["result"]) for row in kept if row["result"].trusted]
            registration_real.print_error_bars(f"Simulated, {count} views", pairs)
    if "anywhere" in options.parts:
        cases = [case for case in cases if describe(case[0])[0] != "abdomen slab"][:24]
        print_outcomes(
            [run_case(data, options.cache, *case, device=device, initial="anywhere") for case in cases]
        )
    if "cylinder" in options.parts:
        registration_real.report_cylinder(data / "scans" / "lab_cylinder", device)
    if "wrist" in options.parts:
        with TemporaryDirectory() as scratch:
            folder, output = data / "xray" / "wrist_biplane", Path(options.cache or scratch) / "wrist"
            registration_real.run_wrist(folder, output, device)
            registration_real.report_metacarpal(folder, output, device)


if __name__ == "__main__":
    main()
