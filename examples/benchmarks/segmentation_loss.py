"""TopoSegmentationLoss against torch-topological, forward and backward, on 256x256 images."""

from types import SimpleNamespace

import gudhi
import measuring
import numpy as np
import torch
from scipy import ndimage
from torch_topological.nn import CubicalComplex, SummaryStatisticLoss, cubical_complex

import dpt
from dpt.torch import TopoSegmentationLoss, grid_h0_persistence, grid_hole_persistence

SIZE = 256
# The peer takes pixels as squares, which touch at their corners.
OPTIONS = {"filtration": "superlevel", "connectivity": "full"}
CUBES = CubicalComplex(superlevel=True, dim=2)
# The peer's cheapest loss: it matches no bars, which its Wasserstein distance would.
TOTALS = SummaryStatisticLoss("total_persistence", p=2)


def make_complex(dimensions, top_dimensional_cells):
    cells = top_dimensional_cells.numpy(force=True)
    return gudhi.CubicalComplex(dimensions=list(dimensions), top_dimensional_cells=cells)


# The peer hands gudhi a tensor, which gudhi 3.13 refuses. An array is also quicker for it to read.
cubical_complex.gudhi = SimpleNamespace(CubicalComplex=make_complex)


def draw_membranes(batch, blur):
    """Return predictions and labels (batch, 1, SIZE, SIZE). The noise is blurred by `blur` pixels."""
    field, noise = np.random.default_rng(0).standard_normal((2, batch, 1, SIZE, SIZE), np.float32)
    field, noise = (ndimage.gaussian_filter(a, s, axes=(2, 3)) for a, s in ((field, 6), (noise, blur)))
    labels = torch.from_numpy(np.abs(field) < 0.3 * field.std()).float()
    return torch.sigmoid(4 * labels - 2 + torch.from_numpy(noise / noise.std())), labels


def count_equal_bars(image):
    """Check that the finite bars of an image are the peer's, and return how many there are."""
    components, holes = (-found.diagram for found in CUBES(image))
    ours = grid_h0_persistence(image, **OPTIONS)[1][1:], grid_hole_persistence(image, **OPTIONS)[1]
    for bars, theirs in zip(ours, (components[:-1], holes), strict=True):
        assert sorted(bars.tolist()) == sorted(theirs.tolist())
    return sum(map(len, ours))


def peer_loss(predictions, labels):
    pairs = zip(CUBES(predictions[:, 0]), CUBES(labels[:, 0]), strict=True)
    return torch.stack([TOTALS(*pair) for pair in pairs]).mean()


def compare(batch, blur, device):
    predictions, labels = draw_membranes(batch, blur)
    bars = count_equal_bars(predictions[0, 0])
    loss = TopoSegmentationLoss(2, connectivity="full")
    moved = predictions.to(device).requires_grad_(), labels.to(device)

    def step_on(threads):
        dpt.set_num_threads(threads)
        torch.set_num_threads(dpt.get_num_threads())
        torch.autograd.grad(loss(*moved), moved[0])

    calls = {
        "torch-topological": lambda: torch.autograd.grad(
            peer_loss(predictions.requires_grad_(), labels), predictions
        ),
        "dpt on one thread, as the peer is": lambda: step_on(1),
        "dpt": lambda: step_on(None),
    }
    (peer, baseline), *ours = measuring.alternate(calls, rounds=max(16 // batch, 3)).items()
    figures = "; ".join(f"{name} {1e3 * time:.1f} ms ({baseline / time:.1f}x)" for name, time in ours)
    print(f"B = {batch}, {bars:,} bars an image: {peer} {1e3 * baseline:.1f} ms; {figures}", flush=True)


def main():
    device = measuring.parser(__doc__).parse_args().device
    measuring.print_header("The segmentation loss", device, "torch", "torch-topological", "gudhi")
    for batch in (1, 8):
        for blur in (2, 0):
            compare(batch, blur, device)


if __name__ == "__main__":
    main()
