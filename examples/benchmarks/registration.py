"""Registration: accuracy and trust on spoilt RTK images, speed against nanodrr, and a real wrist."""

import pickle
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import measuring
import numpy as np
import registration_wrist
from registration_cases import distance, make_case, points_of
from scipy.ndimage import zoom
from scipy.stats import chi2

import dpt
from dpt.geometry import se3_log
from dpt.volumes import GridSpec

# The defaults, and the peer's schedule, were chosen on seeds below this.
FIRST_SEED = 100
MARK_MM = {2: 0.5, 1: 1.0}
BONES = [*range(25, 51), *range(69, 79), *range(92, 117)]
PARTS = ("chest", "others", "mistakes", "nanodrr", "wrist")
HEADINGS = (
    "| Case | Views | Success | Error, median; worst | Successes trusted | Trusted, over 10 mm off "
    "| Truth in the 95% region | Median time |"
)


def cases(volume, name, seeds, cache, **detector):
    made = []
    for seed in seeds:
        path = cache and cache / f"{name}-{seed}.pickle"
        if path and not path.exists():
            path.write_bytes(pickle.dumps(make_case(volume, FIRST_SEED + seed, **detector)))
        made.append(
            pickle.loads(path.read_bytes()) if path else make_case(volume, FIRST_SEED + seed, **detector)
        )
    return made


def accuracy(name, volume, problems, device):
    points = points_of(volume.values > 250, volume.grid)
    for count, mark in MARK_MM.items():
        rows, seconds = [], []
        for case in problems:
            began = time.perf_counter()
            result = dpt.register(
                volume, case.images[:count], case.views[:count], initial=case.start, device=device
            )
            seconds.append(time.perf_counter() - began)
            miss = se3_log(np.linalg.inv(result.pose) @ case.truth)
            inside = miss @ np.linalg.solve(result.covariance, miss) < chi2.ppf(0.95, 6)
            rows.append((distance(points, result.pose, case.truth), result.trusted, inside))
        errors, trusted, inside = map(np.array, zip(*rows, strict=True))
        good = errors < mark
        print(
            f"| {name} | {count} | {good.sum()} of {len(good)} "
            f"| {np.median(errors):.3f}; {errors.max():.2f} mm "
            f"| {trusted[good].sum()} | {trusted[errors > 10].sum()} of {(errors > 10).sum()} "
            f"| {inside[good].sum()} of {good.sum()} | {np.median(seconds):.2f} s |",
            flush=True,
        )


def mistaken(case, kind, centre):
    """Spoil the first image or the start, as users do."""
    if kind == "start turned round":
        turn = np.diag([-1.0, -1.0, 1.0, 1.0])
        turn[:2, 3] = 2 * centre[:2]
        return replace(case, start=case.start @ turn)
    first = {"mirrored": np.fliplr, "upside down": np.flipud, "bone dark": np.negative}[kind](case.images[0])
    return replace(case, images=np.array([first, case.images[1]]))


def against_nanodrr(volume, problems, device):
    import registration_peer

    points = points_of(volume.values > 250, volume.grid)
    methods = {
        "dpt": lambda *problem, initial: dpt.register(*problem, initial=initial, device=device).pose,
        "nanodrr, binned volume": partial(registration_peer.register, binned=True, device=device),
        "nanodrr, whole volume": partial(registration_peer.register, binned=False, device=device),
    }
    # The two loops share their code, so the quick one warms both up.
    for method in list(methods.values())[:2]:
        method(volume, problems[0].images, problems[0].views, initial=problems[0].start)
    rows = {name: [] for name in methods}
    for case in problems:
        for name, method in methods.items():
            began = time.perf_counter()
            pose = method(volume, case.images, case.views, initial=case.start)
            rows[name].append((time.perf_counter() - began, distance(points, pose, case.truth)))
        print(
            "; ".join(f"{name} {row[-1][0]:.3f} s, {row[-1][1]:.3f} mm" for name, row in rows.items()),
            flush=True,
        )
    print("\n| Two views | Under 0.5 mm | Median error | Median time | Against dpt |")
    for name, row in rows.items():
        seconds, errors = np.transpose(row)
        print(
            f"| {name} | {(errors < MARK_MM[2]).sum()} of {len(errors)} | {np.median(errors):.3f} mm "
            f"| {np.median(seconds):.2f} s | {np.median(seconds) / np.median(rows['dpt'], axis=0)[0]:.1f}x |"
        )


def main():
    parser = measuring.parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--starts", type=int, default=50, help="for the chest; the other parts take a share")
    parser.add_argument("--peer-starts", type=int, nargs=2, default=(0, 10), metavar=("FIRST", "END"))
    parser.add_argument("--cache", type=Path, help="a folder of your own that keeps the simulated images")
    options = parser.parse_args()
    if options.data is None:
        print("The registration benchmark needs --data or DPT_TEST_DATA, with ct/chest.")
        return
    if options.cache:
        options.cache.mkdir(parents=True, exist_ok=True)
    measuring.print_header("Registration", options.device, "itk-rtk", "nanodrr", "torch")
    folder, device, cache = options.data / "ct" / "chest", options.device, options.cache
    chest = dpt.load_volume(folder / "ct.nii.gz", units="hu")
    small = dpt.load_volume(folder / "ct_small.nii.gz", units="hu")
    # The lower two thirds, at 3 mm and far from the origin: few edges and large cut faces, as in a pelvis.
    values = zoom(np.float32(small.values), np.array(small.grid.spacing_mm[::-1]) / 3, order=1)[:75]
    coarse = dpt.Volume(values, GridSpec(values.shape, (3, 3, 3), (-100, -190, -700)), "hu")
    wide = {"shape": (256, 256), "spacing_mm": (1.6, 1.6)}
    some = range(max(options.starts // 4, 1))

    if {"chest", "others", "mistakes"} & set(options.parts):
        print(f"\n{HEADINGS}")
    if "chest" in options.parts:
        accuracy("Chest", chest, cases(chest, "chest", range(options.starts), cache), device)
    if "others" in options.parts:
        accuracy("Lower chest at 3 mm", coarse, cases(coarse, "coarse", some, cache, **wide), device)
        narrow = {
            "shape": (240, 300),
            "spacing_mm": (1, 1),
            "source_to_isocentre_mm": 700,
            "source_to_detector_mm": 1050,
        }
        accuracy(
            "The same in a 160x200 mm field", coarse, cases(coarse, "narrow", some, cache, **narrow), device
        )
        whole = cases(chest, "chest", some, cache)
        grid = GridSpec(
            (70, 128, 128),
            small.grid.spacing_mm,
            small.grid.affine[:3] @ [0, 0, 15, 1],
            small.grid.orientation,
        )
        accuracy("Half the CT, in images of all", dpt.Volume(small.values[15:85], grid, "hu"), whole, device)
        accuracy(
            "Bones by label, in images of all",
            chest.select(dpt.load_volume(folder / "labels.nii.gz"), BONES),
            whole,
            device,
        )
    if "mistakes" in options.parts:
        problems = cases(coarse, "coarse", some[: max(options.starts // 16, 1)], cache, **wide)
        for kind in ("mirrored", "upside down", "bone dark", "start turned round"):
            accuracy(
                f"Mistake: {kind}",
                coarse,
                [mistaken(case, kind, coarse.grid.centre_mm) for case in problems],
                device,
            )
    if "nanodrr" in options.parts:
        against_nanodrr(chest, cases(chest, "chest", range(*options.peer_starts), cache), device)
    if "wrist" in options.parts:
        registration_wrist.report(
            options.data / "xray" / "wrist_biplane", max(options.starts // 8, 1), device
        )


if __name__ == "__main__":
    main()
