"""A loss that compares the components and holes of a predicted segmentation with those of a label.

Each image gets a frame of -inf, and the framed images are laid end to end. The frames keep the components of
different images apart, and are the outside for their holes, so one call of the grid kernel serves a batch.
A bar is a pair of voxels of that mosaic. The frame counts as 0, so the pair (0, 0) adds nothing.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from dpt._arguments import ceil_div, finite_number, flag, instance_of, one_of, whole_number
from dpt.contracts import ContractError
from dpt.persistence._holes import complement
from dpt.torch._bridge import refuse_capture
from dpt.torch._grid_h0 import as_grids, find_pairs
from dpt.torch._indices import index_op


def _framed(images: Tensor, spatial_dims: int) -> Tensor:
    """Return (..., ny, nx) as (B, ny + 2, nx + 2), and volumes likewise."""
    return pad(images.reshape(-1, *images.shape[-spatial_dims:]), (1, 1) * spatial_dims, value=-torch.inf)


def _refuse(name: str, values: Tensor, faulty: Tensor, needed: str) -> None:
    if faulty.any():
        index = tuple(int(i) for i in np.unravel_index(int(faulty.flatten().byte().argmax()), values.shape))
        value = values[index].item()
        shown = "NaN" if math.isnan(value) else f"{value:g}"
        raise ContractError(f"{name}[{', '.join(map(str, index))}] is {shown}; {needed}")


def _require_values(prediction: Tensor, label: Tensor) -> None:
    lowest, highest = prediction.aminmax()
    if not 0 <= lowest <= highest <= 1:
        needed = "probabilities from 0 to 1 are needed, such as the sigmoid of logits"
        _refuse("prediction", prediction, ~((prediction >= 0) & (prediction <= 1)), needed)
    _refuse("label", label, (label != 0) & (label != 1), "0 or 1 is needed, with a channel for each class")


def _bars(framed: Tensor, holes: bool, connectivity: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return each bar's (higher, lower) voxels, its length and its image, in order of image."""
    rule = {"filtration": "superlevel", "connectivity": connectivity}
    pairs = find_pairs(framed.flatten(0, 1), False, **(complement(**rule)[1] if holes else rule))
    # The holes' first bar is the outside. The component that never ends falls to the frame, as others do.
    pairs = (pairs[1:].flip(1) if holes else pairs).clamp(min=0)
    high, low = framed.view(-1).take(pairs).clamp(min=0).unbind(1)
    return pairs, high - low, pairs[:, int(holes)] // framed[0].numel()


def _empty_matches(
    prediction: Tensor, label: Tensor, spatial_dims: int, *options: object
) -> tuple[Tensor, ...]:
    framed = [size + 2 for size in prediction.shape[-spatial_dims:]]
    most = ceil_div(math.prod([*prediction.shape[:-spatial_dims], *framed]), 2)
    pairs = prediction.new_empty((most, 2), dtype=torch.int64)
    return pairs, pairs.new_empty(most, dtype=torch.bool), pairs.new_empty(())


@index_op("match_bars", _empty_matches, waits=True)
def _match_bars(
    prediction: Tensor,
    label: Tensor,
    spatial_dims: int,
    holes: bool,
    connectivity: str,
    validate: bool,
    padded: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the prediction's bars, which of them are wanted, and how many wanted ones it lacks.

    A compiled graph needs the bars `padded` to the most that there can be, which no value decides.
    """
    refuse_capture("TopoSegmentationLoss", prediction)
    if validate:
        _require_values(prediction, label)
    framed = _framed((label != 0).to(prediction.dtype), spatial_dims)
    _, lengths, images = _bars(framed, holes, connectivity)
    needed = images[lengths > 0].bincount(minlength=len(framed))

    pairs, lengths, images = _bars(_framed(prediction, spatial_dims), holes, connectivity)
    counts = images.bincount(minlength=len(framed))
    starts, kept = counts.cumsum(0) - counts, needed.minimum(counts)
    # A row of lengths for each image, so that the longest are selected without sorting them all.
    table = lengths.new_full((len(framed), int(counts.max())), -1.0)
    table[images, torch.arange(len(pairs), device=pairs.device) - starts[images]] = lengths
    longest = starts[:, None] + table.topk(int(kept.max())).indices
    wanted = pairs.new_zeros(len(pairs), dtype=torch.bool)
    wanted[longest[torch.arange(longest.shape[1], device=pairs.device) < kept[:, None]]] = True
    if padded:
        spare = ceil_div(framed.numel(), 2) - len(pairs)
        pairs, wanted = pad(pairs, (0, 0, 0, spare)), pad(wanted, (0, spare))
    return pairs, wanted, (needed - kept).sum()


class TopoSegmentationLoss(torch.nn.Module):
    """A loss that says "this prediction has as many components and holes as its label".

    A bar of the prediction runs from a high probability h down to a low one l; that of its strongest
    component ends at 0. If the label has k components, the k longest bars of components each cost
    (1 - h)^2 + l^2, and all others cost (h - l)^2. A wanted bar that does not exist costs 1 and has no
    gradient. Holes count likewise. The loss is the sum over bars, and the mean over images and channels.

    It compares counts, not places, so add it to a loss on the pixels. The holes of a volume are its
    cavities: tunnels are not computed.

    Args:
        spatial_dims: 2 for images or 3 for volumes. All axes before those are batch axes.
        connectivity: "face" or "full", of the foreground. The background has the other.
        component_weight: The factor of the components' bars. With 0 they are not computed.
        hole_weight: The same for holes.
        validate: Refuse NaN, predictions outside 0 to 1, and labels other than 0 and 1.
    """

    def __init__(
        self,
        spatial_dims: int,
        *,
        connectivity: str = "face",
        component_weight: float = 1.0,
        hole_weight: float = 1.0,
        validate: bool = True,
    ) -> None:
        super().__init__()
        self.spatial_dims = whole_number("spatial_dims", spatial_dims, least=2, most=3)
        self.connectivity = one_of("connectivity", connectivity, ("face", "full"))
        self.component_weight = finite_number("component_weight", component_weight)
        self.hole_weight = finite_number("hole_weight", hole_weight)
        if min(component_weight, hole_weight) < 0 or component_weight == hole_weight == 0:
            raise ContractError(
                f"component_weight is {component_weight} and hole_weight {hole_weight}; "
                "weights that are not negative are needed, and one above 0"
            )
        self.validate = flag("validate", validate)

    def forward(self, prediction: Tensor, label: Tensor) -> Tensor:
        """Return the loss, a scalar of at least FP32.

        Args:
            prediction: Probabilities of the foreground, (..., ny, nx) or (..., nz, ny, nx).
            label: 0 or 1, of the same shape and device and of any real type. It may be empty.
        """
        self._require_tensors(prediction, label)
        values = prediction.to(torch.promote_types(prediction.dtype, torch.float32))
        framed = _framed(values, self.spatial_dims)
        total, validate, padded = values.new_zeros(()), self.validate, torch.compiler.is_compiling()
        for holes, weight in ((False, self.component_weight), (True, self.hole_weight)):
            if weight > 0:
                options = (self.spatial_dims, holes, self.connectivity, validate, padded)
                pairs, wanted, missing = _match_bars(values.detach(), label.detach(), *options)
                high, low = framed.reshape(-1).gather(0, pairs.view(-1)).clamp(min=0).view(-1, 2).unbind(1)
                costs = torch.where(wanted, (1 - high).square() + low.square(), (high - low).square())
                total, validate = total + weight * (costs.sum() + missing), False
        return total / framed.shape[0]

    def _require_tensors(self, prediction: Tensor, label: Tensor) -> None:
        as_grids("prediction", prediction, self.spatial_dims)
        instance_of("label", label, Tensor, "torch.Tensor")
        if label.is_complex():
            raise ContractError(f"label has dtype {label.dtype}; real numbers are needed")
        if label.shape != prediction.shape:
            raise ContractError(
                f"label has shape {tuple(label.shape)}; the prediction's {tuple(prediction.shape)} is needed"
            )
        if label.device != prediction.device:
            raise ContractError(f"label is on {label.device}; the prediction's {prediction.device} is needed")
