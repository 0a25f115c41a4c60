"""The hard scenes as an operating theatre would show them, and with the other faults that are met there."""

import pickle
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from registration_cases import exposure, make_case, motion, points_of, project_tissue
from registration_hard import stated_views
from registration_implants import COBALT_CHROME, chords_mm, hip_stem, voxels_of
from registration_scenes import SMALL, describe, distort, load_chest, load_patient, load_scene
from scipy import ndimage, special
from scipy.spatial.transform import Rotation

import dpt
from dpt.geometry import carm_view
from dpt.volumes import GridSpec

# Their number shares no factor with the 30 pairings of the hard scenes.
ROWS = (
    "as before",
    "50 mm slab",
    "second view aside",
    "intensifier",
    "as before",
    "bent spine",
    "one vertebra",
    "from the truth",
    "voxelised stem",
    "tumour",
    "as before",
)
NEED_LABELS = ("50 mm slab", "bent spine", "one vertebra", "tumour")
LUNGS, T12, LEVEL_MM = range(10, 15), 32, 24


@dataclass
class Scene:
    """`points` are in the volume's frame, and `placed` is where they really are, which may not be rigid."""

    row: str
    volume: dpt.Volume
    images: np.ndarray
    views: list
    truth: np.ndarray
    points: np.ndarray
    placed: np.ndarray
    options: dict


def place(pose, points):
    return points @ pose[:3, :3].T + pose[:3, 3]


def collimator(rng, shape):
    """Return the share of the beam that passes: all, or a round, rectangular, turned or combined opening."""
    kind = rng.choice(["none", "round", "rectangular", "turned", "both"])
    y, x = np.moveaxis(
        np.moveaxis(np.indices(shape), 0, -1) / shape * 2 - 1 + rng.uniform(-0.08, 0.08, 2), -1, 0
    )
    outside = [np.full(shape, -1.0)]
    if kind in ("round", "both"):
        outside.append(np.hypot(x, y) - rng.uniform(0.75, 1))
    if kind not in ("none", "round"):
        angle = 0 if kind == "rectangular" else rng.uniform(0, np.pi)
        sides = (x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle))
        outside += [np.abs(side) - rng.uniform(0.55, 0.9) for side in sides]
    leak = rng.choice([0, 0.001, 0.01])
    return leak + (1 - leak) * special.ndtr(-np.max(outside, axis=0) / rng.uniform(0.002, 0.02))


def burn_text(rng, image):
    """Write white or black lines into two corners."""
    page, size = Image.new("L", image.shape[::-1]), max(len(image) // 22, 9)
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(size)
    draw.fontmode = rng.choice(["1", "L"])
    draw.multiline_text((4, 4), "DOE^JANE 1961\n78 kV 3.1 mA", 255, font)
    draw.text((0.6 * image.shape[1], len(image) - 3 * size), "LAO 12  R", 255, font)
    cover = np.asarray(page) / np.float32(255)
    return image * (1 - cover) + cover * rng.choice([image.min(), image.max()])


def photograph(rng, paths, view, distortion=None):
    image = exposure(rng, *np.float64(paths), view.spacing_mm[0], collimator(rng, view.shape))
    image = image if distortion is None else distort(image, rng, distortion)
    return burn_text(rng, image) if rng.random() < 0.5 else image


def cut_out(volume, mask):
    """Return the box round a mask, with air where the mask is not."""
    box = tuple(
        slice(max(part.start - 2, 0), part.stop + 2) for part in ndimage.find_objects(np.int8(mask))[0]
    )
    grid, values = volume.grid, np.where(mask[box], volume.values[box], -1000)
    origin = grid.affine[:3] @ [*(part.start for part in box[::-1]), 1]
    return dpt.Volume(values, GridSpec(values.shape, grid.spacing_mm, origin, grid.orientation), "hu")


@cache
def vertebrae(data, first, count):
    body, labels = load_chest(data)
    mask = (labels >= first) & (labels < first + count)
    return cut_out(body, mask), points_of(mask, body.grid, 3000)


def bend(points, centre, axis, per_mm):
    """Curve the z axis through `centre` toward `axis`. Planes across it stay flat."""
    offsets, radius = points - centre, 1 / per_mm
    lever, angle = radius - offsets[..., axis], offsets[..., 2] / radius
    offsets[..., axis], offsets[..., 2] = radius - lever * np.cos(angle), lever * np.sin(angle)
    return centre + offsets


def bent_case(data, seed, centre, axis, per_mm):
    body = load_chest(data)[0]
    grid, radius = body.grid, 1 / per_mm
    offsets = (
        place(np.float32(grid.affine), np.moveaxis(np.indices(grid.shape, np.float32)[::-1], 0, -1)) - centre
    )
    aside, along = 1 - offsets[..., axis] / radius, offsets[..., 2] / radius
    offsets[..., axis], offsets[..., 2] = (
        radius * (1 - np.hypot(aside, along)),
        radius * np.arctan2(along, aside),
    )
    indices = np.moveaxis(place(np.linalg.inv(grid.affine), offsets + centre), -1, 0)[::-1]
    bent = replace(body, values=ndimage.map_coordinates(body.values, indices, order=1, cval=-1000))
    return make_case(bent, seed, centre=centre, degrees=10, mm=10, **SMALL)


def tumour_balls(rng):
    """Return the centres and radii of a ball of 18 mm and three lobes that reach 2 mm beyond it."""
    lobes = 6 * Rotation.random(3, rng=rng).apply([0, 0, 1])
    return np.vstack([np.zeros(3), lobes]), np.array([9, 5, 5, 5])


def tumour_volume(balls, centre):
    offsets = np.moveaxis(np.indices((56,) * 3)[::-1], 0, -1)[..., None, :] / 2 - 13.75
    inside = (np.linalg.norm(offsets - balls[0], axis=-1) < balls[1]).any(axis=-1)
    hu = 1030 * inside.reshape(28, 2, 28, 2, 28, 2).mean(axis=(1, 3, 5)) - 1000
    return dpt.Volume(hu, GridSpec(hu.shape, (1, 1, 1), centre - 13.5), "hu")


def tumour_path(balls, view, centre, turn):
    """Return the g/cm^2 that the tumour adds to the lung that it replaces."""
    rays = view.pixel_centre(*np.indices(view.shape)) - view.source_mm
    offsets = centre + balls[0] @ turn.T - view.source_mm
    middles = rays / np.linalg.norm(rays, axis=-1, keepdims=True) @ offsets.T
    halves = np.sqrt(np.maximum(balls[1] ** 2 - np.square(offsets).sum(axis=1) + middles**2, 0))
    order = (middles - halves).argsort(axis=-1)
    near, far = (np.take_along_axis(middles + sign * halves, order, -1) for sign in (-1, 1))
    far = np.maximum.accumulate(far, axis=-1)
    return 0.085 * (far - np.maximum(near, np.dstack([near[..., :1], far[..., :-1]]))).sum(axis=-1)


@cache
def lung_points(data):
    body, labels = load_chest(data)
    deep = ndimage.minimum_filter(np.isin(labels, LUNGS), (13, 21, 21))
    return points_of(deep, body.grid, 3000)


def cached(path, make):
    if path is None or not path.exists():
        made = make()
        if path is None:
            return made
        path.write_bytes(pickle.dumps(made))
    return pickle.loads(path.read_bytes())


def row_of(seed):
    row = ROWS[seed % len(ROWS)]
    return "as before" if row in NEED_LABELS and describe(seed)[0] == "abdomen slab" else row


def make_scene(data, seed, folder=None):
    (case, centre, _), (name, kind) = load_scene(data, seed, folder), describe(seed)
    patient, rng, row = load_patient(data, name), np.random.default_rng([seed, 4]), row_of(seed)
    volume, points, truth, options = patient.ct, patient.bone_points, case.truth, {"initial": case.start}
    paths, views, placed = case.paths.copy(), case.views, None

    def nearest(candidates):
        return candidates[np.linalg.norm(place(truth, candidates) - centre, axis=1).argmin()]

    if row == "50 mm slab":
        grid = patient.body.grid
        first = int(
            np.clip((centre[2] - grid.origin_mm[2]) / 2.5 + rng.uniform(-25, 5), 0, grid.shape[0] - 20)
        )
        grid = GridSpec(
            (20, *grid.shape[1:]), grid.spacing_mm, grid.affine[:3] @ [0, 0, first, 1], grid.orientation
        )
        volume = dpt.Volume(patient.body.values[first : first + 20], grid, "hu")
        points = points_of(patient.skeleton[first : first + 20] & (volume.values > 200), grid, 3000)
        options["initial"] = truth @ motion(rng, grid.centre_mm, 10, 20)
    elif row in ("one vertebra", "bent spine"):
        middles = np.array([vertebrae(data, T12 + index, 1)[1].mean(axis=0) for index in range(8)])
        index = int((middles == nearest(middles)).all(axis=1).argmax())
        volume, points = vertebrae(data, T12 + index, 1)
        options["initial"] = truth @ motion(rng, points.mean(axis=0), 10, 8)
        options |= {"search_deg": 10, "search_mm": 10}
        if row == "bent spine":
            volume, points = vertebrae(data, T12 + max(index, 2) - 2, 5)
            centre = points.mean(axis=0)
            curve = (centre, rng.integers(2), rng.choice([-1, 1]) * np.radians(2) / LEVEL_MM)
            case = cached(folder and folder / f"bent-{seed}.pickle", lambda: bent_case(data, seed, *curve))
            paths, views, truth, options = case.paths, case.views, case.truth, {"initial": case.start}
            placed = place(truth, bend(points, *curve))
    elif row == "from the truth":
        options = {"initial": truth, "search_deg": 0, "search_mm": 0}
    elif row == "voxelised stem":
        volume, truth = voxels_of(hip_stem), motion(rng, np.zeros(3), 25, 10)
        truth[:3, 3] += np.add(centre, (0, 0, 30))
        points = points_of(volume.values > 0, volume.grid, 3000)
        paths[:, 2] += [COBALT_CHROME * chords_mm(hip_stem, view, truth) for view in views]
        options["initial"] = truth @ motion(rng, points.mean(axis=0), *[rng.choice([0, 10])] * 2)
    elif row == "tumour":
        balls, middle = tumour_balls(rng), nearest(lung_points(data))
        volume = tumour_volume(balls, middle)
        points = points_of(volume.values > -500, volume.grid, 3000)
        paths[:, 0] += [tumour_path(balls, view, place(truth, middle), truth[:3, :3]) for view in views]
        options = {"initial": motion(rng, middle, 0, 15) @ truth, "search_mm": 20, "free": "translation"}

    distortion = (
        (0.04, np.radians(2)) if row == "intensifier" else (0.01, 0.02) if kind == "distortion" else None
    )
    images = [photograph(rng, *pair, distortion) for pair in zip(paths, views, strict=True)]
    # A view that is out of place and wrong distances explain each other, so they are not put together.
    stated = stated_views(
        replace(case, views=views), centre, seed + (row == "second view aside" and kind == "distances")
    )
    if row == "second view aside":
        angle = rng.choice([0, np.pi, rng.uniform(0, 2 * np.pi)])
        aside = 10 * (np.cos(angle) * np.array(views[1].u) + np.sin(angle) * np.array(views[1].v))
        stated[1] = replace(
            stated[1], source_mm=stated[1].source_mm + aside, origin_mm=stated[1].origin_mm + aside
        )
    placed = place(truth, points) if placed is None else placed
    return Scene(row, volume, np.array(images), stated, truth, points, placed, options)


def gantry_case(data, seed):
    """Ten views round the chest while a tumour breathes. Returns it, the frames, views and true centres."""
    rng, body = np.random.default_rng([seed, 5]), load_chest(data)[0]
    balls, middle = tumour_balls(rng), rng.choice(lung_points(data))
    views = [
        carm_view(angle, isocentre_mm=middle, **SMALL) for angle in rng.uniform(0, 36) + 36 * np.arange(10)
    ]
    centres = middle + np.outer(np.sin(rng.uniform(0, 6) + 1.1 * np.arange(10)), (2, 4, 8))
    frames = []
    for view, centre, water, bone in zip(
        views, centres, *project_tissue(body, views, np.eye(4)), strict=True
    ):
        paths = (water + tumour_path(balls, view, centre, np.eye(3)), bone, 0 * bone)
        frames.append(photograph(rng, paths, view))
    return tumour_volume(balls, middle), frames, views, centres - middle
