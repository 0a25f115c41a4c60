"""TV with an outline and bounds on the four training discs of HTC2022, from arcs of 90, 60 and 30 degrees.

The score is the challenge's: the Matthews correlation with the published 512x512 segmentation. All twelve
cases have one setting. Nothing is timed.
"""

import numpy as np
import torch
from measuring import parser, print_header
from scipy import ndimage
from scipy.io import loadmat

import dpt
from dpt.io import load_scan
from dpt.torch import GridH0Loss, Projector
from dpt.volumes import GridSpec

DISCS, ARCS = ("ta", "tb", "tc", "td"), (90, 60, 30)
CIL = np.array([[0.988, 0.963, 0.916], [0.933, 0.892, 0.785], [0.956, 0.918, 0.830], [0.967, 0.960, 0.940]])
# The discs are reconstructed on half the segmentation's resolution, in units of solid acrylic.
SIDE, PIXEL_MM = 256, 2 * 0.1483223
GRID = GridSpec((1, SIDE, SIDE), (PIXEL_MM,) * 3, (*[-PIXEL_MM * (SIDE - 1) / 2] * 2, 0))
SETTING = {"method": "tv", "iterations": 200, "subsets": 10, "regularisation": 0.12, "bounds": (0, 0.99)}
# A ray of this depth grazes a disc, further out than any hole.
GRAZING_DEPTH = 0.25
ACRYLIC_PER_MM = 0.033


def read_disc(folder, name):
    """Return depths and views, with pairs of columns averaged and air at 0."""
    scan = load_scan(folder / f"htc2022_{name}_full.mat", binning=2)
    return scan.depths - scan.depths[..., [0, 1, -2, -1]].mean(), scan.views


def measure_offsets(view, columns):
    """Return the rays' unit normals, and their offsets from the origin along those."""
    starts, rays = view.rays(np.zeros_like(columns), columns)
    normals = rays[:, [1, 0]] * (1, -1) / np.linalg.norm(rays, axis=1, keepdims=True)
    return normals, np.sum(normals * starts[:, :2], axis=1)


def fit_outline(depths, views, half_chord_mm):
    """Return the centre and the radius of the circle in which the grazing rays have a given chord."""
    equations, targets = [], []
    for (row,), view in zip(depths, views, strict=True):
        first, last = np.flatnonzero(row > GRAZING_DEPTH)[[0, -1]]
        pairs = ([first - 1, first], [last + 1, last])
        # Near the edge, the square of a chord is linear in the ray's offset.
        columns = [np.interp(GRAZING_DEPTH**2, row[pair] ** 2, pair) for pair in pairs]
        normals, offsets = measure_offsets(view, np.array(columns))
        equations.append(np.column_stack([normals, np.sign(offsets)]))
        targets.append(offsets)
    *centre, distance = np.linalg.lstsq(np.vstack(equations), np.concatenate(targets))[0]
    return np.array(centre), np.hypot(distance, half_chord_mm)


def fit_hardening(depths, views):
    """Return the cubic from a depth to mm of acrylic, from the scan of the disc without holes."""
    half_chord_mm, columns = 0, np.arange(depths.shape[2], dtype=float)
    for _ in range(3):
        centre, radius = fit_outline(depths, views, half_chord_mm)
        misses = [
            offsets - normals @ centre for normals, offsets in (measure_offsets(v, columns) for v in views)
        ]
        chords = 2 * np.sqrt(np.maximum(radius**2 - np.square(misses), 0))
        powers = depths.reshape(-1, 1).astype(float) ** [1, 2, 3]
        to_mm = np.polynomial.Polynomial([0, *np.linalg.lstsq(powers, chords.ravel())[0]])
        half_chord_mm = to_mm(GRAZING_DEPTH) / 2
    return to_mm


def draw_outline(centre, radius):
    """Return the pixels that the circle touches."""
    y, x = np.indices(GRID.shape[1:]) * PIXEL_MM + GRID.origin_mm[0]
    return np.hypot(x - centre[0], y - centre[1])[None] < radius + PIXEL_MM / 2


def read_truth(folder, name):
    variables = loadmat(folder / f"htc2022_{name}_full_recon_fbp_seg.mat")
    return next(value for key, value in variables.items() if not key.startswith("_"))[::-1] > 0


def score(solid, truth):
    """The Matthews correlation of two masks is their plain correlation."""
    found = ndimage.zoom(solid[0], 2, order=1, mode="nearest", grid_mode=True) > 0.5
    return np.corrcoef(found.ravel(), truth.ravel())[0, 1]


def refine(start, chords, views, outline, holes, prior_weight, steps=60):
    """Go on as `examples/topological_prior.py` does, within the outline and the bounds."""
    project, measured = Projector(GRID, views), torch.tensor(chords, dtype=torch.float32)
    one_piece = GridH0Loss(1, connectivity="full")
    air_pockets = GridH0Loss(holes + 1, contrast=1.0, filtration="sublevel")
    solid, highest = torch.tensor(start[0], requires_grad=True), SETTING["bounds"][1] * outline[0]
    optimiser = torch.optim.Adam([solid], lr=0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        optimiser.zero_grad()
        error = ACRYLIC_PER_MM * (project(solid[None]) - measured)
        slopes = torch.stack([solid.diff(dim=0)[:, :-1], solid.diff(dim=1)[:-1]])
        loss = error.square().sum() / 2 + 2e-4 * (slopes.square().sum(0) + 1e-4).sqrt().sum()
        if prior_weight:
            loss = loss + prior_weight * (one_piece(solid) + air_pockets(solid))
        loss.backward()
        optimiser.step()
        schedule.step()
        np.clip(values := solid.detach().numpy(), 0, highest, out=values)
    return solid.detach().numpy()[None]


def count_holes(truth):
    """Specks in the published segmentation do not count."""
    labels = ndimage.label(ndimage.binary_fill_holes(truth) & ~truth)[0]
    return int(np.sum(np.bincount(labels.ravel())[1:] > 20))


def main():
    options = parser(__doc__)
    options.add_argument("--start", type=int, default=0, help="the arcs' first angle, in degrees")
    options.add_argument("--prior", action="store_true", help="also refine with the topological prior")
    arguments = options.parse_args()
    if arguments.data is None:
        print("This comparison needs --data, with scans/htc2022.")
        return
    print_header("Limited angles on HTC2022", arguments.device)
    folder = arguments.data / "scans" / "htc2022"
    to_mm, rows = fit_hardening(*read_disc(folder, "solid_disc")), []
    headings = ["CIL", "TV", *(["Refined", "Refined with the prior"] if arguments.prior else [])]
    print("\n| Disc | Arc |", " | ".join(headings), "|\n" + "|---" * (2 + len(headings)) + "|")
    for disc, published in zip(DISCS, CIL, strict=True):
        (all_depths, all_views), truth = read_disc(folder, disc), read_truth(folder, disc)
        for arc, theirs in zip(ARCS, published, strict=True):
            # Every other view: one for each degree.
            chosen = slice(2 * arguments.start, 2 * (arguments.start + arc) + 1, 2)
            depths, views = all_depths[chosen], all_views[chosen]
            outline = draw_outline(*fit_outline(depths, views, to_mm(GRAZING_DEPTH) / 2))
            scan = (to_mm(depths), views)
            results = [
                dpt.reconstruct(*scan, GRID, support=outline, device=arguments.device, **SETTING).values
            ]
            if arguments.prior:
                results += [refine(results[0], *scan, outline, count_holes(truth), w) for w in (0, 0.1)]
            rows.append([theirs, *(score(solid, truth) for solid in results)])
            print(f"| {disc} | {arc}° |", " | ".join(f"{value:.3f}" for value in rows[-1]), "|", flush=True)
    print("| Mean | |", " | ".join(f"{value:.4f}" for value in np.mean(rows, axis=0)), "|")


if __name__ == "__main__":
    main()
