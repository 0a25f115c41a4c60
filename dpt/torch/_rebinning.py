"""The rebinning of cylindrical images to flat ones that FDK begins with, and its transpose, on tensors."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dpt._reconstruction.rebinning import Rebinning


class TensorRebinning:
    """Applies the maps of a `Rebinning` to the images (views, rows, columns) of a slice of its views."""

    def __init__(self, rebinning: Rebinning, upload: Callable[[NDArray], Tensor]) -> None:
        maps = [rebinning.map_view(view) for view in range(len(rebinning.views))]
        self._columns = maps[0].across.shape[1]
        # Both are (taps, views, 1, flat columns).
        self._taps, self._weights = (
            upload(np.reshape(table, (len(maps), 1, len(maps[0].first), -1)).transpose(3, 0, 1, 2))
            for table in (
                [one.across.indices.astype(np.int64) for one in maps],
                [one.across.data for one in maps],
            )
        )
        self._first = upload(np.array([[one.first] for one in maps]))
        self._step = upload(np.array([[one.step] for one in maps]))

    def _locate(self, views: slice, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the cylinder's rows above and below each flat pixel, and the share of the one below."""
        flat_rows = torch.arange(rows, device=self._first.device)[:, None]
        places = (self._first[views] + flat_rows * self._step[views]).clamp_(0, rows - 1)
        above = places.long()
        return above, (above + 1).clamp_(max=rows - 1), places.frac_()

    def apply(self, curved: Tensor, views: slice) -> Tensor:
        above, below, share = self._locate(views, curved.shape[1])
        fanned = torch.zeros_like(share)
        for taps, weights in zip(self._taps[:, views], self._weights[:, views], strict=True):
            fanned.addcmul_(curved.gather(2, taps.expand_as(fanned)), weights)
        return fanned.gather(1, above).lerp_(fanned.gather(1, below), share)

    def transpose(self, flat: Tensor, views: slice) -> Tensor:
        above, below, share = self._locate(views, flat.shape[1])
        lower = share * flat
        fanned = torch.zeros_like(lower).scatter_add_(1, above, flat - lower).scatter_add_(1, below, lower)
        curved = flat.new_zeros(*flat.shape[:2], self._columns)
        for taps, weights in zip(self._taps[:, views], self._weights[:, views], strict=True):
            curved.scatter_add_(2, taps.expand_as(fanned), fanned * weights)
        return curved
