"""Scans of random objects on random scanners, with random flaws and a known truth.

The counts come from exact chords through ellipsoids, so dpt's projector plays no part. Pixels are 1 mm wide
at the axis.
"""

from dataclasses import dataclass

import numpy as np
import warp as wp
from scipy.spatial.transform import Rotation

import dpt
from dpt.geometry import circular_views, pack_views
from dpt.volumes import GridSpec

ORBITS = {"parallel half": 180, "parallel": 360, "cone": 360, "cone short": 210, "cone offset": 360}
FLAWS = ("axis", "roll", "motion", "rings", "bad pixels", "zingers", "drift", "hardening", "truncation")
LONG = 1e4


@wp.kernel(enable_backward=False)
def _add_chords(
    views: wp.array2d[wp.vec3], parallel: bool, solids: wp.array2d[wp.vec3], out: wp.array3d[wp.vec2]
):
    view, row, half_column = wp.tid()
    column = 0.5 * float(half_column) - 0.25
    pixel = views[view, 1] + column * views[view, 2] + float(row) * views[view, 3]
    ray = wp.normalize(wp.where(parallel, views[view, 0], pixel - views[view, 0]))
    pixel -= wp.dot(pixel, ray) * ray
    depths = wp.vec2()
    for index in range(solids.shape[0]):
        start, step = wp.cw_mul(pixel - solids[index, 0], solids[index, 1]), wp.cw_mul(ray, solids[index, 1])
        inside = wp.length_sq(step) - wp.length_sq(wp.cross(start, step))
        if inside > 0.0:
            depths += (
                2.0 * wp.sqrt(inside) / wp.length_sq(step) * wp.vec2(solids[index, 2][0], solids[index, 2][1])
            )
    out[view, row, half_column] = depths


def solid(centre, radii, light=0.0, dense=0.0):
    """An ellipsoid that adds so much of a light and of a dense material, in 1/mm."""
    return np.array([centre, np.broadcast_to(radii, 3), (light, dense, 0)], float)


def _pack(rng, host, count, sizes, height=8):
    """Return the centres and radii of balls that lie in the host and do not touch."""
    centres, radii = np.zeros((0, 3)), np.zeros(0)
    for _ in range(30 * count):
        radius, turn, reach = rng.uniform(*sizes) * host[1, 0], rng.uniform(0, 7), 0.9 * rng.random() ** 0.5
        across = reach * (host[1, :2] - radius) * (np.cos(turn), np.sin(turn))
        centre = host[0] + (*across, rng.uniform(-height, height))
        if len(radii) < count and (np.linalg.norm(centres - centre, axis=1) > radii + radius).all():
            centres, radii = np.vstack([centres, centre]), np.append(radii, radius)
    return list(zip(centres, radii, strict=True))


def _foam(rng, host, mu):
    return [host, *(solid(*ball, -mu) for ball in _pack(rng, host, 40, (0.04, 0.12)))]


def _inclusions(rng, host, mu):
    return [host, *(solid(*ball, -mu, mu * rng.uniform(2, 5)) for ball in _pack(rng, host, 5, (0.08, 0.16)))]


def _foils(rng, host, mu):
    centre, radii = host[0] * (rng.random() < 0.5), np.arange(host[1, 1], 4, -rng.uniform(2.5, 5))
    return [solid(centre, (r, r, LONG), -mu if index % 2 else mu) for index, r in enumerate(radii)]


def _wires(rng, host, mu):
    return [solid(centre, (1.5, 1.5, LONG), 0, 8 * mu) for centre, _ in _pack(rng, host, 4, (0.2, 0.3))]


def _gradient(rng, host, mu):
    """The density really rises outwards, as hardening only makes it seem to."""
    shells = [solid(host[0], host[1] * (s, s, 1), -mu / 56) for s in np.linspace(1 / 15, 14 / 15, 14) ** 0.5]
    return [host, *shells, *(solid(*ball, mu) for ball in _pack(rng, host, 4, (0.06, 0.1)))]


def _thorax(rng, host, mu):
    centre, radii = host[:2]
    ribs = [(np.cos(turn), np.sin(turn), rng.uniform(-7, 7) / LONG) for turn in np.arange(0.2, 6.2, 0.5)]
    return [
        host,
        *(
            solid(centre + radii * (side, 0.1, 0), radii * (0.29, 0.52, 1), -0.75 * mu)
            for side in (-0.45, 0.45)
        ),
        *(solid(centre + 0.88 * radii * rib, (2, 2, 5), -mu, 2 * mu) for rib in ribs),
        solid(centre - radii * (0, 0.6, 0), (5, 5, LONG), -mu, 1.7 * mu),
    ]


def _granules(rng, host, mu):
    """Loose grains of two kinds in a tube."""
    bore = solid(host[0], host[1] * (0.92, 0.92, 1), -mu)
    grains = _pack(rng, bore, 36, (0.09, 0.16), height=5)
    return [
        host,
        bore,
        *(solid(*ball, *((1.5 * mu, 0) if k % 4 else (0, 3 * mu))) for k, ball in enumerate(grains)),
    ]


def _fibres(rng, host, mu):
    """Short fibres of little contrast, and one crack, in a body that ends just above the detector."""
    fibres = [
        solid(centre, (r, r, 9), 0.25 * mu) for centre, r in _pack(rng, host, 14, (0.04, 0.07), height=0)
    ]
    crack = solid(host[0] + host[1] * (0, 0.3, 0), (0.4 * host[1, 0], 0.8, 12), -mu)
    return [solid(host[0], (*host[1, :2], 60), mu), *fibres, crack]


OBJECTS = {
    make.__name__[1:]: make
    for make in (_foam, _inclusions, _foils, _wires, _gradient, _thorax, _granules, _fibres)
}


def trace(solids, vectors, shape, parallel):
    """Return (V, rows, columns, 2, 2): both materials' depths along two rays of each pixel."""
    table = np.array(solids)
    table[:, 1] = 1 / table[:, 1]
    out = wp.empty((len(vectors), shape[0], 2 * shape[1]), dtype=wp.vec2, device="cpu")
    arrays = [wp.array(values, dtype=wp.vec3, device="cpu") for values in (vectors, table)]
    wp.launch(_add_chords, out.shape, [arrays[0], parallel, arrays[1], out], device="cpu")
    return out.numpy().reshape(len(vectors), *shape, 2, 2)


@dataclass(frozen=True)
class RandomScan:
    """Depths with their stated views. `flawless` is the FDK of the same scan without its flaws.

    `sizes` are the flaws' true ones, as the findings count them.
    """

    name: str
    flaws: frozenset
    sizes: dict
    depths: np.ndarray
    views: tuple
    grid: GridSpec
    truth: np.ndarray
    flawless: np.ndarray

    def compare(self, values):
        """Return the relative RMS error after a small shift, and the object's mean.

        No scan shows the scale of a hardened object, so that is fitted too.
        """
        size = values.shape[1]
        seen = np.broadcast_to(
            np.hypot(*np.indices((size, size)) - (size - 1) / 2) < 0.45 * size, values.shape
        )
        free = [*np.gradient(values, axis=(1, 2)), *[values] * ("hardening" in self.flaws)]
        columns, errors = np.array(free)[:, seen].T, (values - self.truth)[seen]
        errors -= columns @ np.linalg.lstsq(columns, errors)[0]
        return np.linalg.norm(errors) / np.linalg.norm(self.truth[seen]), values[
            seen & (self.truth > 1e-6)
        ].mean()


def _draw_beam(rng):
    """Return five energies' shares, and each material's attenuation there over its mean."""
    energies, shares = np.geomspace(1, rng.uniform(2, 2.8), 5), np.array([0.15, 0.25, 0.28, 0.2, 0.12])
    photoelectric = energies**-3 / (shares @ energies**-3)
    parts = np.array([rng.uniform(0.3, 0.55), rng.uniform(0.75, 0.95)])
    return shares, 1 + parts[:, None] * (photoelectric - 1)


def sample(solids, grid):
    """Return the sum of both materials on a centred grid, averaged over nine points in each voxel."""
    axes = zip(grid.shape, (1, 3, 3), grid.spacing_mm[::-1], strict=True)
    z, y, x = np.ix_(*(((np.arange(n * k) + 0.5) / k - n / 2) * step for n, k, step in axes))
    values = np.zeros((z.size, y.size, x.size), np.float32)
    for centre, radii, materials in solids:
        terms = [
            np.float32((place - c) / r) ** 2 for place, c, r in zip((x, y, z), centre, radii, strict=True)
        ]
        values += np.float32(materials.sum()) * (terms[0] + terms[1] < 1 - terms[2])
    return values.reshape(z.size, -1, 3, x.size // 3, 3).mean(axis=(2, 4))


def random_scan(seed, **given):
    """Draw a scan. `kind`, `orbit`, `rows`, `columns`, `views` and `flaws` may be given instead."""
    rng = np.random.default_rng([seed, 26])
    drawn = {"orbit": list(ORBITS), "rows": (2, 4, 16, 24), "columns": (96, 128), "views": (120, 180)}
    drawn = {"kind": list(OBJECTS)[seed % len(OBJECTS)]} | {
        k: v[rng.integers(len(v))] for k, v in drawn.items()
    }
    kind, orbit, rows, columns, count = ((drawn | given)[name] for name in drawn)
    chances = rng.random(len(FLAWS)) + (rng.random() < 0.25)
    flaws = {flaw for flaw, chance in zip(FLAWS, chances, strict=True) if chance < 0.4}
    flaws -= {"roll", "motion"} if rows < 8 else set()
    flaws = frozenset(given.get("flaws", flaws if orbit in ("parallel", "cone") else flaws - {"truncation"}))

    parallel, offset = "parallel" in orbit, 0.3 * columns * ("offset" in orbit)
    cone = {"source_to_isocentre_mm": 400, "source_to_detector_mm": 800, "offset_mm": (2 * offset, 0)}
    beam = {"spacing_mm": (1, 1), "parallel": True} if parallel else {"spacing_mm": (2, 2), **cone}
    times, field, is_wide = np.arange(count) / count, columns / 2 + offset, "truncation" in flaws
    views, whole = (
        circular_views(ORBITS[orbit] * times, shape=(rows, width), **beam)
        for width in (columns, columns + is_wide * columns // 2)
    )
    radius = field * (1.3 if is_wide else 0.75)
    mu, photons = rng.uniform(0.5, 1.2) / radius, 10 ** rng.uniform(3.5, 4.6)
    host = solid(
        (*rng.uniform(-0.06, 0.06, 2) * field, 0), (radius, radius * rng.uniform(0.7, 0.9), LONG), mu
    )
    solids = OBJECTS[kind](rng, host, mu)

    shift, roll = (
        rng.uniform((2, 0.7), (6, 1.5)) * rng.choice((-1, 1), 2) * ("axis" in flaws, "roll" in flaws)
    )
    sway = 1.2 * np.sin(times[:, None] * rng.uniform(9, 20, 3) + rng.uniform(0, 7, 3)) * ("motion" in flaws)
    vectors = pack_views(views).reshape(-1, 4, 3)
    middles = vectors[:, 1] + (columns - 1) / 2 * vectors[:, 2] + (rows - 1) / 2 * vectors[:, 3]
    middles -= shift * vectors[:, 2]
    normals = np.cross([view.u for view in views], [view.v for view in views])
    vectors[:, 2:] = vectors[:, 2:] @ Rotation.from_rotvec(-roll * normals, degrees=True).as_matrix()
    vectors[:, 1] = middles - (columns - 1) / 2 * vectors[:, 2] - (rows - 1) / 2 * vectors[:, 3]
    vectors[:, int(parallel) : 2] -= sway[:, None]

    shares, attenuation = _draw_beam(rng)
    if "hardening" not in flaws:
        shares, attenuation = np.ones(1), np.ones((2, 1))
    paths = trace(solids, vectors, (rows, columns), parallel)
    expected = photons * (np.exp(-paths @ attenuation.astype("f4")) @ shares.astype("f4")).mean(axis=-1)
    # The commonest material's path over its measured depth, where few rays are deeper.
    lengths, deepest = np.geomspace(1e-3, 30, 999), np.quantile(np.log(photons / expected), 0.995)
    measured = -np.log(np.exp(-np.outer(lengths, attenuation[int(kind == "wires")])) @ shares)
    sizes = {"axis": shift, "roll": roll, "hardening": np.interp(deepest, measured, lengths / measured) - 1}
    flux = 1 + 0.06 * np.sin(5 * times) + rng.normal(0, 0.01, count) if "drift" in flaws else np.ones(count)
    signal = np.maximum(rng.poisson(expected * flux[:, None, None]), 0.5) / photons
    signal *= (gains := 1 + rng.normal(0, 0.02, (rows, columns)) * ("rings" in flaws))
    signal[are_hit := rng.random(signal.shape) < 0.002 * ("zingers" in flaws)] = rng.uniform(1.5, 4)
    sizes |= {"drift": 1 - flux.min() / flux.max(), "rings": np.log(gains).std(), "zingers": are_hit.mean()}
    for level in (1e-3, 1.4) * ("bad pixels" in flaws):
        signal[:, rng.integers(rows), rng.integers(columns)] = level

    shape = (1 if rows < 8 else 6, int(2 * field), int(2 * field))
    grid = GridSpec(shape, (1, 1, 1), (1 - np.array(shape[::-1])) / 2)
    paths = trace(solids, pack_views(whole).reshape(-1, 4, 3), whole[0].shape, parallel).sum(axis=-1)
    clean = dpt.counts_to_depths(rng.poisson(photons * np.exp(-paths).mean(axis=-1)), photons)
    return RandomScan(
        f"{kind}, {orbit}, {count}x{rows}x{columns}",
        flaws,
        sizes,
        -np.log(signal, dtype=np.float32),
        views,
        grid,
        sample(solids, grid),
        dpt.reconstruct(clean, whole, grid, device="cpu").values,
    )
