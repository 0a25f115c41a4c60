"""A data term with total variation, by the stochastic primal-dual hybrid gradient method (SPDHG).

Each ray has a dual variable, which becomes the data term's derivative there. A step moves the duals of one
subset of the views, and then the volume against the back projection of all of them. So it is as cheap as a
step of ordered subsets, but converges to the minimum itself.

The views of a subset overlap only at the lowest frequencies, which would limit the step. A high-pass filter
along the detector takes them down, so that a subset of many views moves the volume as far as its views would
one by one. A line search shortens the step wherever the filter misjudges the overlap.
"""

import math

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import ceil_div
from dpt._scan import map_images
from dpt._solvers.solver import Block, Layout, Solver, System
from dpt._solvers.total_variation import TotalVariation, voxel_size_mm
from dpt._solvers.vectors import Vectors
from dpt.kernels import solvers as kernels

# The estimated distance from the minimum, as a share of the volume's norm, at which a run has converged.
_TOLERANCE = 0.005
# The volume's change is measured on about this many of its voxels.
_SAMPLED_VOXELS = 1 << 16
# The balance of the two steps is a pass of the volume's, times the curvature of one view. Clean or sparse
# data need a high one. It is steered by the volume's squared move over the duals', each in its step's norm.
_LEAST_BALANCE, _MOVE_RATIO, _STEERED_PASSES = 0.3, 1.8, 30
# Dual steps of TV in a pass, at least. They are spread over the subsets.
_TV_ROUNDS = 6
_TV_DUALS = ["dual_x", "dual_y", "dual_z"]
_DATA = ("measured", "open_beam", "weights", "ray_duals")
_SCRATCH, _SAMPLES = ("residuals", "roots", "direction"), ("sample", "change", "scaled")
_NUMBERS = ("gain", "in_rays", "in_volume", "length", "dual_move", "misfit", "change", "move", "size")


class PrimalDual(Solver):
    """Minimises weighted squares or, if the system has photons, minus their log likelihood; plus TV.

    Attributes:
        regularisation: The factor on the weight of TV that the noise suggests. It may change between passes.
    """

    saved_rays = "ray_duals"

    def __init__(self, system: System) -> None:
        super().__init__(system, system.cut_subsets())
        self.regularisation, self.set_up_bytes = system.regularisation, 2 * 4 * self._block_rays[0]
        self._stride = system.grid.voxels // _SAMPLED_VOXELS | 1
        # The change is that of the last pass, as a share of the volume's norm.
        self._balance, self._change, self._is_fresh = 1.0, 0.0, True

    def declare_buffers(self) -> Layout:
        system, none = self._system, (0, np.float32)
        beam = none if system.photons is None else (self._pixels, np.float32)
        return {
            **dict.fromkeys((*self._list_volumes(), "gradient", "steps"), self._all_voxels),
            **dict.fromkeys(("measured", "ray_duals"), self._all_rays),
            **dict.fromkeys(_SCRATCH, self._block_rays),
            "open_beam": self._all_rays if system.photons and system.photons[1].ndim == 3 else beam,
            "weights": none if system.weights is None else self._all_rays,
            **dict.fromkeys(_SAMPLES, (ceil_div(system.grid.voxels, self._stride), np.float32)),
            "numbers": (len(_NUMBERS), np.float64),
        }

    def _list_volumes(self) -> list[str]:
        return ["volume", "back_projection"] + _TV_DUALS * bool(self._system.regularisation)

    def state_layout(self) -> Layout:
        rays = {"ray_duals": (self._system.depths.size, np.float32)}
        return {**dict.fromkeys(self._list_volumes(), self._all_voxels), **rays, "pace": (2, np.float64)}

    def _export(self, name: str) -> NDArray:
        return np.array([self._balance, self._change]) if name == "pace" else super()._export(name)

    def restore_state(self, name: str, values: NDArray) -> None:
        if name == "pace":
            (self._balance, self._change), self._is_fresh = values.tolist(), False
            self._take_sample()
        else:
            super().restore_state(name, values)

    def _set_up(self) -> None:
        system, buffers, group = self._system, self._buffers, self._group
        self._misfits = Vectors(group.device)
        self._numbers = {name: buffers["numbers"][index : index + 1] for index, name in enumerate(_NUMBERS)}
        self._shared_sums = buffers["numbers"][:2]
        self._parts = [self._cut_parts(block) for block in self._blocks]
        if system.photons and system.photons[1].ndim == 2:
            buffers["open_beam"].assign(system.photons[1][:].ravel())
        # The first subset's rays stand for all in their lengths.
        lengths = self._blocks[0].leading_part(buffers["residuals"])
        self._blocks[0].apply(self._fill_support(), out=lengths)
        total, count = (float(each.sum(dtype=np.float64)) for each in (lengths.numpy(), lengths.numpy() > 0))
        chord = group.total(total) / max(group.total(count), 1) or voxel_size_mm(system.grid)
        for block, part in zip(self._blocks, self._parts, strict=True):
            block.transpose(self._load(block), out=buffers["steps"], accumulate=True)
            buffers["residuals"].zero_()
            self._compare(part)
        self._first_misfit = group.total(self._misfits.read_sum())
        group.all_reduce(buffers["steps"])
        scale = len(system.depths) / system.subsets / chord
        exposure = self._fill_steps(buffers["steps"].numpy(), scale)
        # The noise suggests as the weight of TV the standard deviation that it gives a voxel's gradient.
        # A ray's squared weights in the voxels add up to about half its length times a voxel's size.
        exposure = system.exposure or exposure
        self._tv_weight = system.noise * math.sqrt(exposure * voxel_size_mm(system.grid) / 2)
        if system.regularisation:
            duals = [buffers[name] for name in _TV_DUALS]
            self._tv = TotalVariation(system.grid, duals, system.backend, self._bounds)
        # The clearer the data are of noise and of smoothing, the higher the balance that they need.
        signal = math.sqrt(self._first_misfit / system.depths.size)
        clarity = signal / (system.noise * system.regularisation or 1e-30)
        self._balance = min(max(0.2 * math.sqrt(clarity), _LEAST_BALANCE), 1.75)
        self._load_initial()
        self._take_sample()

    def _cut_parts(self, block: Block) -> dict[str, wp.array]:
        """Return a subset's part of each buffer. One that all views share, or that is empty, stays whole."""
        parts = {name: block.leading_part(self._buffers[name]) for name in _SCRATCH}
        for name in _DATA:
            whole = self._buffers[name]
            parts[name] = block.own_part(whole) if whole.size == self._all_rays[0] else whole
        return parts

    def _load(self, block: Block) -> wp.array:
        """Load a subset's data. Returns the curvature of each ray's term near the solution."""
        system, buffers = self._system, self._buffers
        curvatures = np.ones(block.rays, np.float32)
        if system.photons is None:
            block.load(system.depths, out=buffers["measured"])
        else:
            counts, beam = system.photons
            block.load(map_images(lambda values: np.maximum(values, 0), counts), out=buffers["measured"])
            if beam.ndim == 3:
                block.load(beam, out=buffers["open_beam"])
            np.maximum(block.own_part(buffers["measured"]).numpy(), 1, out=curvatures)
        if system.weights is not None:
            block.load(system.weights, out=buffers["weights"])
            curvatures *= block.own_part(buffers["weights"]).numpy()
        return self._vectors.to_device(curvatures)

    def _compare(self, part: dict[str, wp.array]) -> None:
        """Turn a subset's projected depths into its residuals, and sum their misfit."""
        data = (part[name] for name in _DATA)
        self._misfits.add_to_sum(kernels.dual_residual_kernel(), part["residuals"], *data, part["roots"])

    def _filter(self, rays: wp.array, *, out: wp.array) -> None:
        """Divide by a bound on a subset's curvature, whose views overlap as one over the frequency."""
        system, balance = self._system, self._balance
        views, length = len(system.depths) / system.subsets, system.depths.shape[system.across]
        overlap = 1 + (views - 1) * balance / (1 + balance)
        decay = math.exp(-math.sqrt(views * overlap) / length)
        taps = wp.vec3(decay, (1 - 1 / overlap) * (1 - decay) / (1 + decay), 1 / (1 + balance))
        stride = system.depths.shape[2] if system.across == 1 else 1
        self._vectors.each(
            kernels.high_pass_kernel(), rays.size // length, rays, length, stride, taps, out, grain=256
        )

    # region book:primal-dual-step
    def _step(self, block: Block, part: dict[str, wp.array]) -> None:
        vectors, numbers, subsets = self._vectors, self._numbers, len(self._blocks)
        volume, gradient, steps = (self._buffers[name] for name in ("volume", "gradient", "steps"))
        block.apply(volume, out=part["residuals"])
        self._compare(part)
        direction = part["direction"]
        self._filter(part["residuals"], out=direction)
        vectors.store_dot(direction, part["residuals"], out=numbers["gain"])
        vectors.store_dot(direction, direction, out=numbers["in_rays"])
        vectors.multiply(direction, part["roots"], out=direction)
        block.transpose(direction, out=gradient)
        self._group.all_reduce(gradient)
        self._group.all_reduce(self._shared_sums)
        vectors.store_dot(gradient, gradient, steps, out=numbers["in_volume"])
        vectors.each(kernels.line_search_kernel(), 1, subsets * self._balance, self._buffers["numbers"])
        # The first pass is far from the data. Its duals would take long to forget, so they are not kept.
        how = numbers["length"], float(subsets), float(not self._is_fresh)
        for step, total in ((direction, part["ray_duals"]), (gradient, self._buffers["back_projection"])):
            vectors.each(kernels.ascend_kernel(), total.size, *how, self._balance, step, total)
        if weight := self.regularisation * self._tv_weight * self._balance:
            self._tv.descend(volume, steps, gradient, weight, ceil_div(_TV_ROUNDS, subsets))
        else:
            vectors.descend(volume, steps, gradient, self._bounds, out=volume)

    # endregion book:primal-dual-step

    def _take_sample(self) -> None:
        vectors, numbers, buffers = self._vectors, self._numbers, self._buffers
        sample, change, scaled = (buffers[name] for name in _SAMPLES)
        source = buffers["volume"], buffers["steps"], self._stride
        vectors.each(kernels.sample_kernel(), sample.size, *source, sample, change, scaled)
        vectors.store_dot(change, change, out=numbers["change"])
        vectors.store_dot(change, scaled, out=numbers["move"])
        vectors.store_dot(sample, sample, out=numbers["size"])

    def iterate(self, done: int) -> float:
        self._numbers["dual_move"].zero_()
        for index in np.random.default_rng(done).permutation(len(self._blocks)):
            self._step(self._blocks[index], self._parts[index])
        self._misfits.store_sum(self._numbers["misfit"])
        self._group.all_reduce(self._numbers["misfit"])
        self._take_sample()
        dual_move, misfit, change, move, size = self._buffers["numbers"].numpy()[4:].tolist()
        if dual_move and not self._is_fresh and done < _STEERED_PASSES:
            self._steer(move * self._stride / dual_move)
        self._change, self._is_fresh = math.sqrt(change / (size or 1)), False
        return math.sqrt(max(misfit, 0) / (self._first_misfit or 1)) if math.isfinite(size) else math.nan

    def _steer(self, moves: float) -> None:
        subsets = len(self._blocks)
        factor = math.sqrt(moves / (_MOVE_RATIO * self._balance * math.sqrt(subsets)))
        # Past this, the volume and the duals swing against each other, and the more so with few subsets.
        most = min(1 + 0.75 * subsets, 10)
        balance = min(max(self._balance * min(max(factor, 2 / 3), 1.5), _LEAST_BALANCE), most)
        # The steps stay as they are. The gradient scales instead, and so do the weight of TV and its duals.
        for name in _TV_DUALS * bool(self._system.regularisation):
            dual = self._buffers[name]
            self._vectors.combine(balance / self._balance, dual, 0.0, dual, out=dual)
        self._balance = balance

    def count_remaining(self, done: int) -> int | None:
        if self._is_fresh:
            return None
        # The changes fall geometrically, by about four factors of e in all the passes that a run needs.
        passes_per_factor = max(done / 4, 2)
        distance = self._change * passes_per_factor
        return math.ceil(passes_per_factor * math.log(max(distance / _TOLERANCE, 1)))
