"""Registration in the operating theatre: collimators, text, faulty views, implants, and a turning gantry."""

import time
from pathlib import Path

import measuring
import numpy as np
from registration_cases import motion
from registration_hard import across_mm, scrambled
from registration_implants import COBALT_CHROME, chords_mm, hip_stem, knee_component, mesh_of
from registration_real import BONES, FRAMES, SPACING_MM
from registration_scenes import describe, load_chest, load_scene
from registration_theatre_scenes import (
    ROWS,
    cached,
    gantry_case,
    make_scene,
    photograph,
    place,
    row_of,
)
from registration_wrist import load_frame
from scipy.ndimage import zoom
from scipy.spatial.transform import Rotation

import dpt

# Nothing was tuned on these seeds.
FIRST_SEED = 2400
PARTS = ("mixed", "implants", "spine", "tumour", "wrist")
IMPLANTS = ((hip_stem, "wide"), (hip_stem, "small"), (knee_component, "small"))


def turn_deg(first, second):
    return np.degrees(Rotation.from_matrix(first[:3, :3].T @ second[:3, :3]).magnitude())


def run_mixed(data, cache, seed, count, **options):
    scene = make_scene(data, seed, cache)
    began = time.process_time()
    result = dpt.register(scene.volume, scene.images[:count], scene.views[:count], **scene.options | options)
    seconds, errors = time.process_time() - began, place(result.pose, scene.points) - scene.placed
    beams = np.array([scene.placed.mean(axis=0) - view.source_mm for view in scene.views[:count]])
    along = np.square(errors @ beams.T / np.linalg.norm(beams, axis=1)).mean(axis=0)
    whole = np.square(errors).sum(axis=1).mean()
    row = {"seed": seed, "views": count, "row": scene.row, "patient": describe(seed)[0], "cpu": seconds}
    row |= {"trusted": result.trusted, "across": np.sqrt(whole - along.min()), "error": np.sqrt(whole)}
    row |= {
        "sigma": result.uncertainty_mm,
        "across sigma": result.across_mm,
        "turn": turn_deg(result.pose, scene.truth),
    }
    row["turn sigma"] = np.degrees(np.sqrt(np.trace(result.covariance[3:, 3:])))
    # One view states its depth apart, so its error across the beam must also suit that bar.
    row["false"] = result.trusted and (
        row["error"] > max(2, 4 * row["sigma"])
        or (count == 1 and row["across"] > max(2, 4 * result.across_mm))
    )
    verdict = "FALSELY " * bool(row["false"]) + ("trusted" if result.trusted else result.reason)
    print(
        f"{seed}, {count}, {scene.row}, {', '.join(describe(seed))}: {row['across']:.2f} across "
        f"({result.across_mm:.2f}), {row['error']:.2f} mm ({row['sigma']:.2f}), {row['turn']:.2f} degrees "
        f"({row['turn sigma']:.2f}), {seconds:.1f} s, {verdict}",
        flush=True,
    )
    return row


def print_mixed(rows):
    print(
        "\n| Cases | Within 3 mm | Of those, trusted | Falsely trusted | Trusted: RMS error; stated, mm "
        "| The same in degrees | Median CPU |"
    )
    groups = {"All": rows}
    for key, values in (
        ("views", (1, 2)),
        ("row", ROWS),
        ("patient", sorted({row["patient"] for row in rows})),
    ):
        groups |= {f"{key}: {value}": [row for row in rows if row[key] == value] for value in values}
    for name, group in groups.items():
        columns = {key: np.array([row[key] for row in group]) for key in rows[0]}
        good, trusted = columns["across"] < 3, columns["trusted"].astype(bool)
        rms = [
            np.sqrt(np.square(columns[key][trusted]).sum() / max(trusted.sum(), 1))
            for key in ("error", "sigma", "turn", "turn sigma")
        ]
        print(
            f"| {name} | {good.sum()} of {len(good)} | {trusted[good].sum()} | {columns['false'].sum()} "
            f"| {rms[0]:.2f}; {rms[1]:.2f} | {rms[2]:.2f}; {rms[3]:.2f} | {np.median(columns['cpu']):.1f} s |"
        )


def run_implant(data, cache, seed, shape, field, **options):
    """One view at 0.55 mm of an implant in the trunk, from exactly 10 degrees and 10 mm off.

    A "small" field is 140 mm wide before it is collimated, so it cuts off both ends of a hip stem.
    """
    factor, scene = {"small": (2, seed + (3 - seed) % 6), "wide": (3, seed + (seed % 6 == 3))}[field]
    (case, centre, _), rng = load_scene(data, scene, cache), np.random.default_rng([seed, 6])
    first, side = (1 / factor - 1) / 2, factor * case.views[0].shape[0]
    view, mesh = case.views[0]._resample(first, first, (side, side), 1 / factor), mesh_of(shape)
    paths = zoom(case.paths[0], (1, factor, factor), order=1, grid_mode=True, mode="nearest")
    middle = (mesh.vertices_mm.min(axis=0) + mesh.vertices_mm.max(axis=0)) / 2
    truth = motion(rng, middle, 25, 5)
    truth[:3, :3] = (
        truth[:3, :3] @ Rotation.from_euler("z", 90 * (shape is knee_component), degrees=True).as_matrix()
    )
    truth[:3, 3] = centre - truth[:3, :3] @ middle + rng.uniform(-5, 5, 3)
    paths[2] += COBALT_CHROME * chords_mm(shape, view, truth)
    start, (axis, shift) = np.eye(4), 10 * Rotation.random(2, rng=rng).apply([0, 0, 1])
    start[:3, :3] = Rotation.from_rotvec(axis, degrees=True).as_matrix()
    start[:3, 3] = middle - start[:3, :3] @ middle + shift
    image, began = photograph(rng, paths, view), time.process_time()
    result = dpt.register(mesh, image, view, initial=truth @ start, **options)
    row = turn_deg(result.pose, truth), across_mm(mesh.vertices_mm, [view], result.pose, truth)
    stated = np.degrees(np.sqrt(np.trace(result.covariance[3:, 3:]))), result.across_mm
    seconds = time.process_time() - began
    print(f"{seed}: {np.round(row, 2)} ({np.round(stated, 2)}), {seconds:.1f} s, {result.reason}", flush=True)
    return (*row, *stated, result.trusted)


def run_spine(data, cache, seed, **options):
    """Register each of a bent spine's five vertebrae in two views, and return their errors and verdicts."""
    scene, (body, labels) = make_scene(data, seed, cache), load_chest(data)
    voxels = np.rint(place(np.linalg.inv(body.grid.affine), scene.points)).astype(int)
    owners = labels[tuple(voxels.T[::-1])]
    bones = [body.select(dpt.Volume(labels, body.grid, "unknown"), [int(one)]) for one in np.unique(owners)]
    began = time.process_time()
    results = dpt.register_bodies(bones, scene.images, scene.views, **scene.options | options)
    rows = []
    for label, result in zip(np.unique(owners), results, strict=True):
        errors = (place(result.pose, scene.points) - scene.placed)[owners == label]
        rows.append((np.sqrt(np.square(errors).sum(axis=1).mean()), result.trusted, result.uncertainty_mm))
    listed = " ".join(f"{off:.1f}" + "?" * (not trusted) for off, trusted, _ in rows)
    print(f"{seed}: {listed}, {time.process_time() - began:.0f} s", flush=True)
    return rows


def run_tumour(data, cache, seed, **options):
    tumour, frames, views, shifts = cached(
        cache and cache / f"gantry-{seed}.pickle", lambda: gantry_case(data, seed)
    )
    results = dpt.register_sequence(
        tumour, frames, [[view] for view in views], free="translation", search_mm=20, **options
    )
    rows = []
    for result, view, shift in zip(results, views, shifts, strict=True):
        beam = tumour.grid.centre_mm + shift - view.source_mm
        rows.append(
            (
                np.linalg.norm(np.cross(result.pose[:3, 3] - shift, beam)) / np.linalg.norm(beam),
                result.trusted,
            )
        )
    print(f"{seed}: {' '.join(f'{off:.1f}' + '?' * (not trusted) for off, trusted in rows)}", flush=True)
    return rows


def run_wrist(folder, frame, seed, **options):
    """Turn each bone's volume at random, and return where its corners end, and whether it is trusted."""
    images, views = load_frame(folder, frame)
    bones = [dpt.load_volume(folder / f"{bone}_dcm_cropped.tif", spacing_mm=SPACING_MM) for bone in BONES]
    turned = [
        scrambled(bone, [], bone.grid.corners_mm, np.eye(4), 3 * seed + index)
        for index, bone in enumerate(bones)
    ]
    began = time.process_time()
    results = dpt.register_bodies([own[0] for own in turned], images, views, initial="anywhere", **options)
    seconds, verdicts = time.process_time() - began, [one.trusted or one.reason for one in results]
    print(f"{frame}, {seed}: {verdicts}, {seconds:.0f} s", flush=True)
    corners = [place(result.pose, own[2]) for result, own in zip(results, turned, strict=True)]
    return corners, [result.trusted for result in results]


def main():
    parser = measuring.parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--scenes", type=int, default=100, help="each is registered in one view and in two")
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--cache", type=Path, help="a folder of your own that keeps the simulated images")
    options = parser.parse_args()
    if options.data is None:
        print("The theatre's registration cases need --data or DPT_TEST_DATA, with ct and xray.")
        return
    if options.cache:
        options.cache.mkdir(parents=True, exist_ok=True)
    measuring.print_header("Registration in the operating theatre", options.device, "itk-rtk")
    data, cache, device = options.data, options.cache, options.device
    seeds = range(options.first_seed, options.first_seed + options.scenes)
    some = seeds[: max(len(seeds) // 10, 1)]
    if "mixed" in options.parts:
        print_mixed(
            [run_mixed(data, cache, seed, count, device=device) for seed in seeds for count in (1, 2)]
        )
    for shape, field in IMPLANTS if "implants" in options.parts else ():
        rows = np.array([run_implant(data, cache, seed, shape, field, device=device) for seed in some])
        middle, worst = np.median(rows, axis=0), rows.max(axis=0)
        print(
            f"| {shape.__name__}, {field} field | {middle[0]:.2f}; {worst[0]:.2f} degrees "
            f"| {middle[1]:.2f}; {worst[1]:.2f} mm | stated {middle[2]:.2f} degrees, {middle[3]:.2f} mm "
            f"| {rows[:, 4].sum():.0f} of {len(rows)} trusted |"
        )
    if "spine" in options.parts:
        bent = [seed for seed in range(seeds[0], seeds[0] + 7 * len(some)) if row_of(seed) == "bent spine"]
        off, trusted, stated = np.vstack([run_spine(data, cache, seed, device=device) for seed in bent]).T
        print(
            f"| Vertebrae | {(off < 3).sum()} of {len(off)} within 3 mm | median {np.median(off):.2f} mm "
            f"| {trusted.sum():.0f} trusted, the worst {(off / stated * trusted).max():.1f} sigmas |"
        )
    if "tumour" in options.parts:
        off, trusted = np.vstack([run_tumour(data, cache, seed, device=device) for seed in some]).T
        print(
            f"| Tumour | {(off < 1.5).sum()} of {len(off)} within 1.5 mm | median {np.median(off):.2f} mm "
            f"| {trusted.sum():.0f} trusted, the worst {off[trusted > 0].max(initial=0):.1f} mm |"
        )
    for frame in FRAMES if "wrist" in options.parts else ():
        runs = [run_wrist(data / "xray" / "wrist_biplane", frame, seed, device=device) for seed in some]
        corners, trusted = map(np.array, zip(*runs, strict=True))
        spread = np.linalg.norm(corners - np.median(corners, axis=0), axis=-1).mean(axis=-1)
        print(
            f"| Wrist, frame {frame} | trusted {trusted.sum(axis=0)} of {len(runs)} "
            f"| spread {spread.max(axis=0).round(2)} mm |"
        )


if __name__ == "__main__":
    main()
