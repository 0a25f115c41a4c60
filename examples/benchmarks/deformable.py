"""`dpt.register_deformable` on a breathing chest and a bent spine, from two X-rays that RTK makes.

The motions are not splines: the organs slide past a skeleton that stays, and each vertebra is rigid.
The images have a spectrum, scatter, noise, steel rods, and an unknown gain and offset. The start is up to
10° and 20 mm off. The stated uncertainty is tested on points all over the lungs or the vertebrae.
"""

import pickle
import time
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
from measuring import parser, print_header
from registration_cases import make_case, points_of
from registration_scenes import BONES, WIDE, load_chest
from scipy import ndimage
from scipy.spatial.transform import Rotation

import dpt

# T12 to T4. Those beyond lie where the rays leave through the CT's ends.
LUNGS, LOWER_LOBES, VERTEBRAE = range(10, 15), (11, 14), range(32, 41)
TUMOUR_RADIUS_MM, TUMOUR_TRAVEL_MM, BEND_DEG = 10, 15, 2
FAULTS = {"degrees": 10, "mm": 20, **WIDE}


def find_places(grid):
    return np.float32(
        np.moveaxis(np.indices(grid.shape)[::-1], 0, -1) @ grid.affine[:3, :3].T + grid.origin_mm
    )


def read_at(values, grid, places):
    indices = (places - grid.origin_mm) @ np.linalg.inv(grid.affine[:3, :3]).T
    return ndimage.map_coordinates(values, np.moveaxis(indices, -1, 0)[::-1], order=1, mode="nearest")


@cache
def prepare_breath(data):
    """Return the skeleton, places for a tumour, points of the lungs, and each voxel's share of a breath."""
    chest, labels = load_chest(data)
    places, pitch = find_places(chest.grid), np.array(chest.grid.spacing_mm[::-1])
    skeleton = ndimage.binary_dilation(np.isin(labels, BONES))
    # The motion grows from the apex down, and dies away within about 15 mm of the ribs.
    away = ndimage.gaussian_filter(ndimage.distance_transform_edt(~skeleton, pitch), 4 / pitch)
    height = (places[..., 2].max() - places[..., 2]) / np.ptp(places[..., 2])
    body = ndimage.gaussian_filter(np.float32(np.isin(labels, range(1, 25)) | (labels == 51)), 8 / pitch)
    share = (1 - np.exp(-np.square(away / 15))) * np.minimum(1.5 * height, 1) * np.minimum(2 * body, 1)
    deep = places[ndimage.distance_transform_edt(np.isin(labels, LOWER_LOBES), pitch) > 17]
    return skeleton, deep, points_of(np.isin(labels, LUNGS), chest.grid, 2000), np.float32(share)


def breathe(data, rng):
    """Return the CT with a tumour, the patient after a breath, no bodies, and points before and after.

    Those are the tumour's centre, and then the points on which the uncertainty is tested.
    """
    chest, (skeleton, deep, lungs, share) = load_chest(data)[0], prepare_breath(data)
    grid, places, centre = chest.grid, find_places(chest.grid), rng.choice(deep)
    inside = np.clip(0.5 + (TUMOUR_RADIUS_MM - np.linalg.norm(places - centre, axis=-1)) / 2, 0, 1)
    values = np.float32(chest.values + inside * (30 - chest.values))
    direction = np.array([rng.normal(0, 0.15), rng.normal(-0.25, 0.15), -1]) * rng.choice([-1, 1])
    moved = centre + TUMOUR_TRAVEL_MM * direction / np.linalg.norm(direction)
    shift, bone = (
        np.float32((centre - moved) / read_at(share, grid, moved[None])),
        np.maximum(values - 40, 0) * skeleton,
    )
    after = read_at(values - bone, grid, places + share[..., None] * shift) + bone
    marks = [(centre[None], moved[None]), (lungs + read_at(share, grid, lungs)[:, None] * shift, lungs)]
    return dpt.Volume(values, grid, "hu"), dpt.Volume(after, grid, "hu"), None, marks


def bend(data, rng):
    """Return the CT, the patient bent at every disc, the vertebrae, and their points before and after."""
    chest, labels = load_chest(data)
    grid, places, pitch = chest.grid, find_places(chest.grid), np.array(chest.grid.spacing_mm[::-1])
    points = [points_of(labels == label, grid, 200) for label in VERTEBRAE]
    angle, middle = rng.uniform(0, 2 * np.pi), len(points) // 2
    turn = Rotation.from_rotvec(
        BEND_DEG * np.array([np.cos(angle), np.sin(angle), 0]), degrees=True
    ).as_matrix()
    poses = [np.eye(4)]
    for lower, upper in pairwise(points):
        disc = (lower.mean(0) + upper.mean(0)) / 2
        poses.append(poses[-1] @ np.block([[turn, (disc - turn @ disc)[:, None]], [0, 0, 0, 1]]))
    poses = np.linalg.inv(poses[middle]) @ poses
    bodies, owners = np.where(np.isin(labels, VERTEBRAE), labels, 0), np.full(grid.shape, -1)
    for index, pose in enumerate(np.linalg.inv(poses)):
        owners[
            read_at(np.float32(labels == VERTEBRAE[index]), grid, places @ pose[:3, :3].T + pose[:3, 3]) > 0.5
        ] = index
    # Tissue moves with the nearest vertebra, and more smoothly the further it is from one.
    away, nearest = ndimage.distance_transform_edt(owners < 0, pitch, return_indices=True)
    back = np.float32(np.linalg.inv(poses) - np.eye(4))[owners[tuple(nearest)], :3]
    shifts = np.einsum("...ij,...j->...i", back[..., :3], places) + back[..., 3]
    smooth = ndimage.gaussian_filter(shifts, (*12 / pitch, 0))
    shifts += (1 - np.exp(-away / 5))[..., None] * (smooth - shifts)
    after = dpt.Volume(read_at(chest.values, grid, places + shifts), grid, "hu")
    marks = [(own, own @ pose[:3, :3].T + pose[:3, 3]) for own, pose in zip(points, poses, strict=True)]
    return chest, after, bodies, [*marks, tuple(map(np.vstack, zip(*marks, strict=True)))]


def load_case(data, motion, seed, cache):
    path = cache and cache / f"{motion.__name__}_{seed}.pickle"
    if path and path.exists():
        return pickle.loads(path.read_bytes())
    ct, patient, bodies, marks = motion(data, np.random.default_rng(seed))
    made = ct, bodies, marks, make_case(patient, seed, **FAULTS)
    if path:
        path.write_bytes(pickle.dumps(made))
    return made


def report(motion, seed, arguments):
    ct, bodies, marks, case = load_case(arguments.data, motion, seed, arguments.cache)
    began = time.perf_counter()
    result = dpt.register_deformable(
        ct, case.images, case.views, initial=case.start, bodies=bodies, device=arguments.device
    )
    seconds, rows = time.perf_counter() - began, []
    for before, after in marks:
        truth, rigid = (
            points @ pose[:3, :3].T + pose[:3, 3]
            for points, pose in ((after, case.truth), (before, result.pose))
        )
        errors = [np.linalg.norm(found - truth, axis=1) for found in (rigid, result.map_points(before))]
        rows.append([*errors, result.uncertainty_mm(before)])
    *targets, (_, errors, stated) = rows
    worst = " | ".join(
        f"{length:.2f} mm" for length in np.max([np.mean(row, axis=1) for row in targets], axis=0)
    )
    bars = f"{np.mean(errors < 2 * stated):.0%} | {np.linalg.norm(stated) / np.linalg.norm(errors):.2f}"
    verdict = f"{min(result.similarity):.3f} | {'yes' if result.trusted else 'no'}"
    print(f"| {motion.__name__} | {seed} | {worst} | {bars} | {verdict} | {seconds:.1f} s |", flush=True)
    return result, rows


if __name__ == "__main__":
    options = parser(__doc__.splitlines()[0])
    options.add_argument("--seeds", nargs="+", type=int, default=range(100, 106))
    options.add_argument("--motions", nargs="+", choices=["breathe", "bend"], default=["breathe", "bend"])
    options.add_argument("--cache", type=Path, help="a folder that keeps the cases between runs")
    arguments = options.parse_args()
    if arguments.data is None:
        raise SystemExit("This benchmark needs the labelled chest CT: pass --data.")
    print_header("Deformable registration", arguments.device, "itk-rtk")
    columns = "Motion | Seed | Rigid | Deformable | Stated | Within twice that | Stated over RMS error"
    print(f"| {columns} | Correlation | Trusted | Time |\n" + "|---" * 10 + "|")
    for name in arguments.motions:
        for seed in arguments.seeds:
            report({"breathe": breathe, "bend": bend}[name], seed, arguments)
