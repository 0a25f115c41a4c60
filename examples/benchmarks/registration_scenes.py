"""Hard registration problems: organs that have moved, small fields, wrong distances and distortion."""

import pickle
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from registration_cases import make_case, points_of
from scipy import ndimage

import dpt
from dpt.volumes import GridSpec

BONES = [*range(25, 51), *range(69, 79), *range(92, 117)]
SPINE = range(25, 51)
KINDS = ("block", "gradual", "vertebra", "small field", "distances", "distortion")
PATIENTS = ("chest", "upper abdomen", "chest", "upper abdomen", "abdomen slab")
VERTEBRA_MM = 25
WIDE = {"shape": (256, 256), "spacing_mm": (1.6, 1.6)}
SMALL = {
    "shape": (192, 192),
    "spacing_mm": (1.1, 1.1),
    "source_to_isocentre_mm": 700,
    "source_to_detector_mm": 1050,
}


@dataclass
class Patient:
    """`body` casts the X-rays and `ct`, which may be a part of it, is registered. `skeleton` masks `body`."""

    body: dpt.Volume
    ct: dpt.Volume
    skeleton: np.ndarray
    bone_points: np.ndarray
    spine_points: np.ndarray


def binned(volume):
    """Average 2x2 voxels in each slice."""
    planes, rows, columns = volume.grid.shape
    values = np.maximum(volume.values, -1000).reshape(planes, rows // 2, 2, columns // 2, 2)
    values = values.mean(axis=(2, 4), dtype=np.float32)
    spacing, origin = (
        np.multiply(volume.grid.spacing_mm, (2, 2, 1)),
        volume.grid.affine[:3] @ [0.5, 0.5, 0, 1],
    )
    return dpt.Volume(values, GridSpec(values.shape, spacing, origin, volume.grid.orientation), "hu")


@cache
def load_chest(data):
    folder = data / "ct" / "chest"
    labels = dpt.load_volume(folder / "labels.nii.gz").values[:, ::2, ::2]
    return binned(dpt.load_volume(folder / "ct.nii.gz", units="hu")), labels


@cache
def load_patient(data, name):
    if name == "abdomen slab":
        body = binned(dpt.load_volume(data / "ct" / "abdomen_dicom"))
        bones = body.values > 200
        # The couch is no bone.
        bones[:, 210:] = False
        spine = np.zeros_like(bones)
        spine[:, 160:200, 112:140] = bones[:, 160:200, 112:140]
        bones |= ndimage.binary_closing(spine, np.ones((1, 9, 9)))
    else:
        body, labels = load_chest(data)
        bones, spine = np.isin(labels, BONES), np.isin(labels, SPINE)
    planes = 64 if name == "upper abdomen" else len(bones)
    grid = GridSpec(
        (planes, *bones.shape[1:]), body.grid.spacing_mm, body.grid.origin_mm, body.grid.orientation
    )
    ct = dpt.Volume(body.values[:planes], grid, "hu")
    points = (points_of(mask[:planes], grid, 3000) for mask in (bones, spine))
    return Patient(body, ct, ndimage.binary_dilation(bones), *points)


def move_organs(patient, shift_mm, how, rng):
    """Move all but the skeleton, contrast agent included: as a block, by a ramp, or more far from bone."""
    import torch
    from torch.nn.functional import affine_grid, grid_sample, interpolate

    body, grid = patient.body, patient.body.grid
    bone = np.maximum(body.values - 40, 0) * patient.skeleton
    coarse = ndimage.maximum_filter(patient.skeleton[::2, ::2, ::2], 2)[::2, ::2, ::2]
    share = np.ones(coarse.shape)
    if how == "ramp":
        axis = rng.integers(3)
        share = np.indices(coarse.shape)[axis] / (coarse.shape[axis] - 1)
        share = np.flip(share, axis) if rng.random() < 0.5 else share
    elif how == "inside":
        away = ndimage.distance_transform_edt(~coarse, 4 * np.array(grid.spacing_mm[::-1]))
        share = ndimage.gaussian_filter(1 - np.exp(-np.square(away / 25)), 1.5)
    share = interpolate(torch.tensor(np.float32(share))[None, None], grid.shape, mode="trilinear")
    step = 2 * np.linalg.solve(grid.affine[:3, :3], shift_mm) / grid.shape[::-1]
    places = affine_grid(torch.eye(4)[None, :3], (1, 1, *grid.shape), align_corners=False)
    places -= share[0, ..., None] * torch.tensor(np.float32(step))
    soft = torch.from_numpy(body.values - bone)[None, None]
    soft = grid_sample(soft, places, padding_mode="border", align_corners=False)[0, 0].numpy()
    return dpt.Volume(soft + bone, grid, "hu")


def distort(image, rng, limits=(0.01, 0.02)):
    """An image intensifier's pincushion and S distortion, each between `limits` at the middle of an edge."""
    half = (len(image) - 1) / 2
    place = (np.indices(image.shape) - half) / half
    squared = np.square(place).sum(axis=0)
    pincushion, twist = rng.uniform(min(limits), max(limits), 2) * (1, rng.choice([-1, 1]))
    place += squared * (twist * np.array([place[1], -place[0]]) - pincushion * place)
    return ndimage.map_coordinates(image, half + half * place, order=3, mode="nearest")


def with_wrong_distances(view, isocentre_mm, detector_error, source_error):
    """Return the view as stated by one who has the source's two distances wrong by these shares."""
    beam = view.centre_mm - view.source_mm
    source = isocentre_mm + (1 + source_error) * (view.source_mm - isocentre_mm)
    origin = source + (1 + detector_error) * beam + (view.origin_mm - view.centre_mm)
    return replace(view, source_mm=source, origin_mm=origin)


def describe(seed):
    """Return the patient and the kind of trouble. Every 30 seeds hold each pairing."""
    return PATIENTS[seed % len(PATIENTS)], KINDS[seed % len(KINDS)]


def make_scene(data, seed):
    """Return a `Case` with the true views, and its isocentre. Organs have moved by 10 to 30 mm in most."""
    name, kind = describe(seed)
    patient, rng = load_patient(data, name), np.random.default_rng([seed, 1])
    direction = rng.normal(size=3) * (1, 1, 2)
    shift = rng.uniform(10, 30) * direction / np.linalg.norm(direction)
    how = rng.choice(["still", "block", "ramp", "inside"])
    if kind in ("block", "vertebra"):
        how = "block"
    if kind == "gradual":
        how = rng.choice(["ramp", "inside"])
    if kind == "vertebra":
        shift = np.array([0, 0, rng.choice([-1, 1]) * VERTEBRA_MM])
    body = patient.body if how == "still" else move_organs(patient, shift, how, rng)

    centre, detector = patient.ct.grid.centre_mm, WIDE
    if name == "abdomen slab":
        centre = patient.bone_points.mean(axis=0)
    if kind == "small field":
        near = patient.spine_points[
            np.abs(patient.spine_points[:, 2] - centre[2]) < 0.2 * np.ptp(patient.spine_points[:, 2])
        ]
        centre, detector = rng.choice(near) + rng.uniform(-15, 15, 3), SMALL
    case = make_case(body, seed, centre=centre, degrees=15, mm=30, **detector)
    if kind == "vertebra":
        # The start, the organs and the next vertebra all agree with each other.
        case.start = case.truth.copy()
        case.start[:3, 3] += case.truth[:3, :3] @ shift
    if kind == "distortion":
        case.images = np.array([distort(image, rng) for image in case.images])
    return case, centre, str(how)


def load_scene(data, seed, folder=None):
    """`make_scene`, kept in `folder` if there is one."""
    path = folder and folder / f"hard-{seed}.pickle"
    if path and path.exists():
        return pickle.loads(path.read_bytes())
    scene = make_scene(data, seed)
    if path:
        path.write_bytes(pickle.dumps(scene))
    return scene
