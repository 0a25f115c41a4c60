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

from dpt._arguments import Floats, ceil_div
from dpt._scan import map_images
from dpt._solvers.solver import Block, Solver, System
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


class PrimalDual(Solver):
    """Minimises weighted squares or, if the system has photons, minus their log likelihood; plus TV.

    Args:
        balance: That of the first passes. By default it follows the data.
    """

    _NUMBERS = ("gain", "in_rays", "in_volume", "length", "dual_move", "misfit")
    # The balance, and the last pass's change as a share of the volume's norm: infinite before the first.
    _CARRIED = "pace"
    _sample: Floats | None = None

    def __init__(self, system: System, balance: float | None = None) -> None:
        self._tv_duals, self._first_balance = _TV_DUALS * bool(system.regularisation), balance
        kept = ["volume", "back_projection", *self._tv_duals]
        beam = system.photons and system.photons[1]
        optional = ["weights"] * (system.weights is not None) + ["open_beam"] * (
            getattr(beam, "ndim", 0) == 3
        )
        super().__init__(
            system,
            system.cut_subsets(),
            volumes=[*kept, "gradient", "steps"],
            rays=["measured", "ray_duals", *optional],
            scratch=["residuals", "roots", "direction"],
            saved=[*kept, "ray_duals"],
        )
        if beam is not None and beam.ndim == 2:
            self.layout["open_beam"] = beam.size, np.float32
        self._regularisation, self._stride = system.regularisation, system.grid.voxels // _SAMPLED_VOXELS | 1
        # A sample of the volume follows the numbers, so that one wait for the device brings both.
        self.layout["numbers"] = len(self._NUMBERS) + ceil_div(system.grid.voxels, self._stride), np.float64

    def _set_up(self) -> None:
        system, buffers, group = self._system, self._buffers, self._group
        self._misfits, self._shared_sums = Vectors(group.device), buffers["numbers"][:2]
        if system.photons and system.photons[1].ndim == 2:
            buffers["open_beam"].assign(system.photons[1][:].ravel())
        # The first subset's rays stand for all in their lengths.
        self._fill_support("volume")
        self._blocks[0].apply("volume", out="residuals")
        lengths = self._blocks[0]["residuals"].numpy()
        total, count = (group.total(each.sum(dtype=np.float64)) for each in (lengths, lengths > 0))
        chord = total / max(count, 1) or voxel_size_mm(system.grid)
        buffers["residuals"].zero_()
        for block in self._blocks:
            self._load(block)
            block.transpose("direction", out="steps", accumulate=True)
            self._compare(block)
            block["residuals"].zero_()
        self._first_misfit = group.total(self._misfits.read_sum())
        group.all_reduce(buffers["steps"])
        steps = buffers["steps"].numpy()
        exposure = self._fill_steps(steps, len(system.depths) / system.subsets / chord)
        self._sampled_steps = np.where(steps[:: self._stride] > 0, steps[:: self._stride], 1)
        # The noise suggests as the weight of TV the standard deviation that it gives a voxel's gradient.
        # A ray's squared weights in the voxels add up to about half its length times a voxel's size.
        self._tv_weight = system.noise * math.sqrt(
            (system.exposure or exposure) * voxel_size_mm(system.grid) / 2
        )
        if duals := [buffers[name] for name in self._tv_duals]:
            self._tv = TotalVariation(system.grid, duals, system.backend, self._bounds)
        # The clearer the data are of noise and of smoothing, the higher the balance that they need.
        signal = math.sqrt(self._first_misfit / system.depths.size)
        clarity = signal / (system.noise * system.regularisation or 1e-30)
        self._carried[:] = (
            self._first_balance or min(max(0.2 * math.sqrt(clarity), _LEAST_BALANCE), 1.75),
            math.inf,
        )
        self._load_initial()

    def _load(self, block: Block) -> None:
        """Load a subset's data, and make the direction the curvature of each ray's term near the solution."""
        system, curvatures = self._system, np.ones(block["direction"].size, np.float32)
        if system.photons is None:
            block.load("measured", system.depths)
        else:
            counts, beam = system.photons
            block.load("measured", map_images(lambda values: np.maximum(values, 0), counts))
            if beam.ndim == 3:
                block.load("open_beam", beam)
            np.maximum(block["measured"].numpy(), 1, out=curvatures)
        if system.weights is not None:
            block.load("weights", system.weights)
            curvatures *= block["weights"].numpy()
        block["direction"].assign(curvatures)

    def _compare(self, block: Block) -> None:
        """Turn a subset's projected depths into its residuals, and sum their misfit."""
        data = map(block.get, ("measured", "open_beam", "weights", "ray_duals", "roots"))
        self._misfits.add_to_sum(kernels.dual_residuals, block["residuals"], *data)

    def _filter(self, rays: wp.array, balance: float, *, out: wp.array) -> None:
        """Divide by a bound on a subset's curvature, whose views overlap as one over the frequency."""
        system = self._system
        views, length = len(system.depths) / system.subsets, system.depths.shape[system.across]
        overlap = 1 + (views - 1) * balance / (1 + balance)
        decay = math.exp(-math.sqrt(views * overlap) / length)
        taps = wp.vec3(decay, (1 - 1 / overlap) * (1 - decay) / (1 + decay), 1 / (1 + balance))
        stride = system.depths.shape[2] if system.across == 1 else 1
        self._vectors.run.each(
            kernels.high_pass(), rays.size // length, rays, length, stride, taps, out, grain=256
        )

    # region book:primal-dual-step
    def _step(self, block: Block, balance: float, *, is_first_pass: bool) -> None:
        vectors, numbers, subsets = self._vectors, self._numbers, len(self._blocks)
        direction, gradient, steps = block["direction"], block["gradient"], block["steps"]
        block.apply("volume", out="residuals")
        self._compare(block)
        self._filter(block["residuals"], balance, out=direction)
        vectors.store(kernels.dot, direction, block["residuals"], out=numbers["gain"])
        vectors.store(kernels.square, direction, out=numbers["in_rays"])
        vectors.map(kernels.multiply, direction, block["roots"], direction)
        block.transpose("direction", out="gradient")
        self._group.all_reduce(gradient)
        self._group.all_reduce(self._shared_sums)
        vectors.store(kernels.square, gradient, steps, out=numbers["in_volume"])
        vectors.run.each(kernels.line_search(), 1, subsets * balance, block["numbers"])
        # The first pass is far from the data. Its duals would take long to forget, so they are not kept.
        how = numbers["length"], float(subsets), float(not is_first_pass), balance
        vectors.map(kernels.ascend, *how, direction, block["ray_duals"])
        vectors.map(kernels.ascend, *how, gradient, block["back_projection"])
        if weight := self._regularisation * self._tv_weight * balance:
            self._tv.descend(block["volume"], steps, gradient, weight, ceil_div(_TV_ROUNDS, subsets))
        else:
            vectors.map(kernels.descend, steps, gradient, wp.vec2(*self._bounds), block["volume"])

    # endregion book:primal-dual-step

    def _read_numbers(self) -> list[Floats]:
        """Return the numbers, and a sample of the volume."""
        numbers, count = self._buffers["numbers"], len(self._NUMBERS)
        self._vectors.map(kernels.take_sample, self._buffers["volume"], self._stride, numbers[count:])
        return np.split(numbers.numpy().copy(), [count])

    def iterate(self, done: int) -> float:
        before = self._read_numbers()[1] if self._sample is None else self._sample
        balance, is_first_pass = float(self._carried[0]), self.count_remaining(done) is None
        self._numbers["dual_move"].zero_()
        for index in np.random.default_rng(done).permutation(len(self._blocks)):
            self._step(self._blocks[index], balance, is_first_pass=is_first_pass)
        self._misfits.store_sum(self._numbers["misfit"])
        self._group.all_reduce(self._numbers["misfit"])
        (*_, dual_move, misfit), self._sample = self._read_numbers()
        if not math.isfinite(size := np.square(self._sample).sum()):
            return math.nan
        squares = np.square(self._sample - before)
        if dual_move and not is_first_pass and done < _STEERED_PASSES:
            balance = self._steer(balance, (squares / self._sampled_steps).sum() * self._stride / dual_move)
        self._carried[:] = balance, math.sqrt(squares.sum() / (size or 1))
        return math.sqrt(max(misfit, 0) / (self._first_misfit or 1))

    def _steer(self, last: float, moves: float) -> float:
        """Return the next balance."""
        subsets = len(self._blocks)
        factor = math.sqrt(moves / (_MOVE_RATIO * last * math.sqrt(subsets)))
        # Past this, the volume and the duals swing against each other, and the more so with few subsets.
        most = min(1 + 0.75 * subsets, 10)
        balance = min(max(last * min(max(factor, 2 / 3), 1.5), _LEAST_BALANCE), most)
        # The steps stay as they are. The gradient scales instead, and so do the weight of TV and its duals.
        self._scale(self._tv_duals, balance / last)
        return balance

    def _scale(self, names: list[str], factor: float) -> None:
        for values in map(self._buffers.get, names):
            self._vectors.map(kernels.combine, factor, values, 0.0, values, values)

    def change_regularisation(self, factor: float) -> None:
        """Go on with another factor on the weight of TV, from duals that are nearer to its minimum."""
        ratio, self._regularisation = factor / self._regularisation, factor
        self._scale(self._tv_duals, ratio)
        # The residuals are partly noise, which stays, and partly the pull of TV, which grows with its weight.
        self._scale(["ray_duals", "back_projection"], math.sqrt(ratio))

    def count_remaining(self, done: int) -> int | None:
        if math.isinf(change := self._carried[1]):
            return None
        # The changes fall geometrically, by about four factors of e in all the passes that a run needs.
        passes_per_factor = max(done / 4, 2)
        return math.ceil(passes_per_factor * math.log(max(change * passes_per_factor / _TOLERANCE, 1)))
