"""Rebinning a cylindrical detector's images to a flat detector, which is what FDK's filter is derived for."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from dpt._arguments import Floats
from dpt._reconstruction.images import BLOCK_PIXELS, Images, LazyImages, split_views
from dpt._reconstruction.orbit import UnfitTrajectoryError, fit_orbit, normalise
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._steps import view_from_steps

# A flat detector's width grows as the tangent of the fan angle: here it has three times the columns.
_WIDEST_FAN = np.radians(75)
# The pixels that are interpolated at a time, so that they stay in the cache.
_CHUNK_PIXELS = 1 << 15


def _span_fan(view: View, toward: Floats | None) -> tuple[Floats, float]:
    """Return the ends (2, 3) of row 0 on a plane that touches the cylinder, and the finest pitch there.

    The plane is square to `toward`, or by default to the middle of the fan.
    """
    last = view.shape[1] - 0.5
    columns = np.linspace(-0.5, last, 17)
    sources, rays = view.rays(0, columns)
    level = rays - np.outer(rays @ view.v, view.v)
    toward = normalise(level[[0, -1]]).sum(axis=0) if toward is None else toward
    normal = normalise(toward - (toward @ view.v) * np.array(view.v))
    if (normalise(level) @ normal).min() < np.cos(_WIDEST_FAN):
        raise UnfitTrajectoryError(
            f"the cylindrical detector reaches over {np.degrees(_WIDEST_FAN):.0f} degrees to one side of the "
            "beam, too far to be rebinned to a flat one"
        )
    hits = rays * ((rays @ normal).max() / (rays @ normal))[:, None]
    pitch = np.linalg.norm(np.diff(hits - np.outer(hits @ view.v, view.v), axis=0), axis=1).min()
    # Row 0 keeps its height where the plane touches, and is straight.
    ends = hits[[0, -1]]
    ends += np.outer((rays[np.argmax(rays @ normal)] - ends) @ view.v, view.v)
    return sources[0] + ends, float(pitch / (columns[1] - columns[0]))


def _lay_planes(views: Sequence[View], towards: Sequence[Floats | None]) -> list[View]:
    spans = [_span_fan(view, toward) for view, toward in zip(views, towards, strict=True)]
    columns = max(math.ceil(np.linalg.norm(last - first) / pitch - 1e-6) for (first, last), pitch in spans)
    flat = []
    for view, ((first, last), _) in zip(views, spans, strict=True):
        step, row_step = (last - first) / columns, view.spacing_mm[1] * np.array(view.v)
        flat.append(view_from_steps(view._beam, first + step / 2, step, row_step, (view.shape[0], columns)))
    return flat


def flatten_views(views: Sequence[View]) -> Sequence[View]:
    """Return flat views with the sources, the fans and the rows of cylindrical ones, and no coarser pixels.

    On a circular orbit they face the axis. The cylinder's corners reach above and below them, but see only
    voxels that other views miss. Views that are all flat are returned as they are.
    """
    if not any(view.curvature for view in views):
        return views
    if not all(view.curvature for view in views):
        raise UnfitTrajectoryError("the views mix flat and cylindrical detectors")
    flat = _lay_planes(views, [None] * len(views))
    try:
        orbit = fit_orbit(flat)
    except UnfitTrajectoryError:
        return flat
    return _lay_planes(views, list(orbit.inward))


def _interpolate_cubically(places: Floats, size: int) -> sparse.csr_array:
    """Return the matrix of Keys' cubic convolution at `places` among `size` samples, whose ends are held."""
    taps = np.floor(places)[:, None] + np.arange(-1, 3)
    gaps = np.abs(places[:, None] - taps)
    weights = np.where(gaps < 1, (1.5 * gaps - 2.5) * gaps**2 + 1, ((2.5 - 0.5 * gaps) * gaps - 4) * gaps + 2)
    indices = np.clip(taps, 0, size - 1).astype(np.int32).ravel()
    starts = np.arange(0, indices.size + 1, 4, dtype=np.int32)
    return sparse.csr_array((weights.astype(np.float32).ravel(), indices, starts), (len(places), size))


class ViewMap:
    """Where some columns of a flat view fall on the cylinder. Each is a column there too, but stretched.

    Attributes:
        across: (flat columns, the cylinder's columns), with four taps in each of its rows.
        first: For each flat column, the cylinder's row that its row 0 falls on.
        step: For each flat column, the cylinder's rows per flat row.
    """

    def __init__(self, curved: View, flat: View, columns: NDArray) -> None:
        top, below = curved.project(flat.pixel_centre([[0], [1]], columns))
        self.across = _interpolate_cubically(top[:, 1], curved.shape[1])
        self.first, self.step = top[:, 0].astype(np.float32), (below - top)[:, 0].astype(np.float32)
        self._last = curved.shape[0] - 1

    def locate(self, rows: NDArray) -> NDArray[np.float32]:
        """Return the cylinder's fractional rows, (rows, columns). Beyond its ends, the end rows are held."""
        return np.clip(self.first + rows.astype(np.float32)[:, None] * self.step, 0, self._last)

    def find_rows(self, rows: NDArray) -> range:
        """Return the cylinder's rows that flat `rows` are made from."""
        ends = self.locate(rows[[0, -1]])
        return range(int(ends.min()), min(int(ends.max()) + 1, self._last) + 1)

    def apply(self, image: NDArray, first_row: int, rows: NDArray, out_image: NDArray) -> None:
        """Rebin `image`, which holds the cylinder's rows from `first_row` on."""
        columns = out_image.shape[1]
        # The spare row is only ever given a weight of zero.
        fanned = np.zeros((len(image) + 1, columns), np.float32)
        fanned[:-1] = (self.across @ image.T.astype(np.float32, order="C")).T
        count, offsets = max(_CHUNK_PIXELS // columns, 1), np.arange(columns) - first_row * columns
        for first in range(0, len(rows), count):
            places = self.locate(rows[first : first + count])
            above = np.floor(places)
            indices = above.astype(np.intp) * columns + offsets
            upper, lower = fanned.take(indices), fanned[1:].take(indices)
            out_image[first : first + count] = upper + (places - above) * (lower - upper)


class Rebinning:
    """The linear map from cylindrical views' images to those of `views`, which are flat.

    It is cubic along the rows, since the ramp filter would show any blur there, and linear between them.
    """

    def __init__(self, views: Sequence[View]) -> None:
        self._curved = views
        try:
            self.views = flatten_views(views)
        except UnfitTrajectoryError as reason:
            raise ContractError(
                f"method 'fdk' cannot be used, because {reason}; the methods 'cgls', 'sart', 'tv' and "
                "'poisson' serve any views"
            ) from None

    def map_view(self, view: int, columns: slice = slice(None)) -> ViewMap:
        flat = self.views[view]
        return ViewMap(self._curved[view], flat, np.arange(flat.shape[1])[columns])

    def wrap(self, depths: Images) -> LazyImages:
        """Return the flat images, made on demand from the rows needed. Any band gives the same bits."""
        shape = (len(self.views), *self.views[0].shape)

        def read(views: slice, rows: slice, columns: slice) -> NDArray:
            chosen, wanted = range(shape[0])[views], np.arange(shape[1])[rows]
            flat = np.empty((len(chosen), len(wanted), len(range(shape[2])[columns])), np.float32)
            if not flat.size:
                return flat
            # A view's map takes as much memory as some twenty rows.
            pixels = (len(self.map_view(chosen[0], columns).find_rows(wanted)) + 20) * shape[2]
            for block in split_views(chosen, pixels):
                maps = {view: self.map_view(view, columns) for view in range(shape[0])[block]}
                bands = [one.find_rows(wanted) for one in maps.values()]
                first, end = min(band.start for band in bands), max(band.stop for band in bands)
                for (view, one), image in zip(maps.items(), depths[block, first:end], strict=True):
                    one.apply(image, first, wanted, flat[chosen.index(view)])
            return flat

        return LazyImages(shape, read)

    def count_bytes(self) -> int:
        """Return the memory that one thread takes while it reads from `wrap`, besides the result."""
        pixels = self.views[0].pixels
        return 8 * min(max(BLOCK_PIXELS, pixels), len(self.views) * pixels) + 12 * pixels
