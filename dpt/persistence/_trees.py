"""What the workspaces for the spanning trees of matrices and of point clouds share."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import flag
from dpt._runtime.buffers import Buffer, allocate, to_device
from dpt._runtime.workspace import Workspace
from dpt.persistence._arrays import share


class TreeWorkspace(Workspace, ABC):
    """Its input is (batch, points, `_width`), and its edges are (batch, points - 1, 2)."""

    batch: int
    points: int
    dtype: type
    _width: int

    @abstractmethod
    def _span(self, name: str, values: wp.array, edges: wp.array, validate: bool, rounding: str) -> None:
        """Write int32 edges, given buffers that are known to fit.

        Messages call the values `name`. They were once stored in the type `rounding`.
        """

    def _span_buffers(self, name: str, values: wp.array, edges: wp.array, stream: Any, check: bool) -> None:
        """`_span` a caller's buffers."""
        kind = wp.uint32 if getattr(edges, "dtype", None) is wp.uint32 else wp.int32
        given = Buffer(name, values, self.dtype, [(self.batch, self.points, self._width)])
        out = Buffer("out_edges", edges, kind, [(self.batch, max(self.points - 1, 0), 2)])
        self._check_call(stream, [given], [out])
        signed = edges.view(wp.int32) if kind is wp.uint32 and edges.size else edges
        self._span(name, values, signed, flag("validate", check), self.dtype.__name__)

    def _span_array(self, name: str, values: NDArray, validate: bool, rounding: str) -> NDArray[np.uint32]:
        """Return the edges of a contiguous NumPy array of the workspace's shape and type."""
        edges = np.empty((self.batch, max(self.points - 1, 0), 2), np.int32)
        flag("validate", validate)
        if values.size and self.device.is_cpu:
            self._span(name, share(values), share(edges), validate, rounding)
        elif values.size:
            found = allocate(edges.shape, wp.int32, self.device)
            self._span(name, to_device(values, self.device).reshape(values.shape), found, validate, rounding)
            edges = found.numpy()
        return edges.view(np.uint32)
