"""A small trial of every formula, on each back end and device that is present, against the reference."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product, zip_longest
from typing import Any, NamedTuple

import numpy as np
import warp as wp
from numpy.typing import ArrayLike, NDArray

import dpt
from dpt import deformation, persistence, projection, spectral, transmission, transport
from dpt._reconstruction.fbp.backprojector import Backprojector
from dpt._registration.engines import PatchSettings
from dpt._registration.operators import Derivatives, DeviceVolume, NormalEquations
from dpt._runtime.devices import resolve_device
from dpt._runtime.launcher import CUDA_LANES
from dpt._runtime.operators import OperatorWorkspace
from dpt._runtime.startup import load_side_by_side, start_warp
from dpt._runtime.threads import get_num_threads
from dpt._solvers.total_variation import TotalVariation
from dpt.backends import Backend, Coverage, Formula, coverage
from dpt.geometry import carm_view, pack_pose, pack_views, se3_exp, view_to_matrix
from dpt.kernels.projection import simd, threads
from dpt.volumes import GridSpec

# Sizes are odd and unequal, so that vectors and blocks have remainders and no two axes can be swapped.
_GRID = GridSpec((19, 22, 29), (4, 5, 6), (-56, -52, -54))
_VIEWS = [carm_view(angle, angle / 4, shape=(17, 11), spacing_mm=(19, 9)) for angle in (10, 75)]
_RAYS = 2 * 17 * 11
_POSE = se3_exp((3, -2, 1, 0.1, -0.05, 0.2))
_ROUNDING = {"float32": 2 * float(np.finfo(np.float32).eps), "float64": 0}
# Each rule of the projector, with the numerics in which it is mostly used.
_USUAL = {"joseph": "fast", "midpoint": "exact", "cell_gauss": "exact"}


class Variant(NamedTuple):
    """How a formula is tried. Only the projector's have a rule."""

    numerics: str
    precision: str
    rule: str = ""


def _returning(outputs: Any, function: Callable, /, *arguments: Any, **keywords: Any) -> Callable[[], Any]:
    return lambda: function(*arguments, **keywords) or outputs


class _Bench:
    """One variant of a formula on one back end. Its random inputs are the same for every back end."""

    def __init__(self, formula: Formula, variant: Variant, backend: Backend, device: str) -> None:
        self.formula, self.variant, self.backend = formula, variant, backend
        self.device, self._random = resolve_device(device), np.random.default_rng(0)
        self.where: dict[str, Any] = {"device": self.device, "backend": backend}
        self.dtype = getattr(wp, variant.precision)

    def put(self, values: ArrayLike, dtype: type = wp.float32) -> wp.array:
        return wp.array(np.ascontiguousarray(values), dtype=dtype, device=self.device)

    def draw(self, shape: int | tuple[int, ...], most: float = 1.0) -> NDArray:
        return most * self._random.random(shape)

    def random(self, shape: int | tuple[int, ...], most: float = 1.0, dtype: type = wp.float32) -> wp.array:
        return self.put(self.draw(shape, most), dtype)

    def operate(self, workspace: OperatorWorkspace, *inputs: wp.array, **options: Any) -> Callable[[], Any]:
        """Return a call for an operator's result or, for a VJP, the cotangents of its active inputs."""
        values = self.random(workspace._size, dtype=workspace.dtype)
        if not self.formula.endswith("vjp"):
            return _returning(values, workspace._apply, inputs, values, validate=True, **options)
        outs = {
            each.name: wp.zeros_like(each.array) if getattr(workspace.spec, each.setting) else None
            for each in workspace._describe(inputs)
        }
        wanted = tuple(out for out in outs.values() if out is not None)
        return _returning(wanted, workspace._pull_back, inputs, values, outs, validate=True, **options)

    def call(
        self, function: Callable, *inputs: object, out: tuple, **keywords: object
    ) -> Callable[[], wp.array]:
        """Return a call that returns its output, which `out` describes by keyword, shape and type."""
        output = wp.zeros(out[1], dtype=out[2], device=self.device)
        return _returning(output, function, *inputs, **keywords, **{out[0]: output})


# Prepares a formula, and returns a call for its array or tuple of arrays. Its second run is timed.
_Trial = Callable[[_Bench], Callable[[], Any]]
_TRIALS: dict[Formula, _Trial] = {}


def _tries(*formulas: str) -> Callable[[_Trial], _Trial]:
    def register(trial: _Trial) -> _Trial:
        _TRIALS.update(dict.fromkeys(map(Formula, formulas), trial))
        return trial

    return register


_PROJECTOR = (
    *("projection", "projection_pose_vjp", "projection_volume_vjp", "projection_view_vjp", "projection_jvp"),
    *("projection_sensitivities", "label_projection", "ray_projection", "ray_ends_vjp", "ray_volume_vjp"),
)


@_tries(*_PROJECTOR)
def _projection(on: _Bench) -> Callable[[], Any]:
    (numerics, precision, rule), mu = on.variant, on.random(_GRID.voxels, 0.02)
    if on.formula is Formula.LABEL_PROJECTION:
        volume = dpt.Volume(on.draw(_GRID.shape, 0.02), _GRID, "per_mm")
        labels = dpt.Volume(on.draw(_GRID.shape, 4).astype(np.uint8), _GRID, "unknown")
        options = {"integration": rule, "samples_per_ray": 40, "numerics": numerics, **on.where}
        return partial(dpt.render, volume, _VIEWS, _POSE, labels=labels, **options)
    # Only the input whose derivative is tried is active, so that no other kernel is loaded.
    by_pose, by_volume = on.formula.endswith(("pose_vjp", "sensitivities")), on.formula.endswith("volume_vjp")
    by_views = on.formula.endswith(("view_vjp", "jvp", "ends_vjp"))
    spec = projection.ProjectionSpec(40, by_pose, by_volume, precision, rule, numerics, active_views=by_views)
    if on.formula.startswith("ray"):
        rays = on.put(on.draw(6 * _RAYS, 200) - 100, wp.float64)
        return on.operate(projection.prepare_rays(_GRID, _RAYS, spec, **on.where), mu, rays)
    workspace = projection.prepare_projection(_GRID, _VIEWS, spec, **on.where)
    pose, call = on.put(pack_pose(_POSE), wp.float64), partial(on.call, workspace=workspace)
    if on.formula is Formula.PROJECTION_SENSITIVITIES:
        seeds, out = on.random(_RAYS, dtype=on.dtype), ("out_jacobian", 6 * _RAYS, wp.float64)
        return call(projection.projection_pose_sensitivities, mu, pose, seeds, out=out)
    if on.formula is Formula.PROJECTION_JVP:
        change = on.random(12 * len(_VIEWS), dtype=wp.float64)
        return call(projection.projection_jvp, mu, pose, d_views=change, out=("out_L", _RAYS, on.dtype))
    return on.operate(workspace, mu, on.put(pack_views(_VIEWS), wp.float64), pose)


@_tries("projection_normal_equations", "projection_shift_scores")
def _similarity(on: _Bench) -> Callable[[], Any]:
    volume, poses = DeviceVolume(_GRID, on.random(_GRID.voxels, 0.02), on.backend), np.array([_POSE, _POSE])
    if on.formula is Formula.PROJECTION_SHIFT_SCORES:
        return partial(volume.score_shifts, _VIEWS, poses, on.draw((2, 23, 19)).astype(np.float32) - 0.5, 0.1)
    targets, weights = on.draw((2, 2, *_VIEWS[0].shape))
    settings = PatchSettings((0.3, 0.2), 4, 0.6)
    return partial(
        NormalEquations(Derivatives(volume, _VIEWS), targets, weights, settings),
        poses,
    )


@_tries("transmission", "transmission_vjp")
def _transmission(on: _Bench) -> Callable[[], Any]:
    spec = transmission.TransmissionSpec(active_beam=True, precision=on.variant.precision)
    workspace = transmission.prepare_transmission(_RAYS // 2, spec, views=2, **on.where)
    return on.operate(workspace, on.random(_RAYS, 8, on.dtype), on.random(_RAYS // 2, 1e4, on.dtype))


@_tries("spectral", "spectral_vjp")
def _spectral(on: _Bench) -> Callable[[], Any]:
    settings: dict[str, Any] = {"numerics": on.variant.numerics, "precision": on.variant.precision}
    spec = spectral.SpectralSpec(np.linspace(20, 120, 21), on.draw((2, 21)), active_photons=True, **settings)
    workspace = spectral.prepare_spectral(_RAYS, spec, **on.where)
    return on.operate(workspace, on.random(2 * _RAYS, 50, on.dtype), on.random(21, 1e3, on.dtype))


@_tries("transport", "transport_vjp")
def _transport(on: _Bench) -> Callable[[], Any]:
    spec = transport.TransportSpec(dpt.Spectrum([40, 80], [1e3, 1e3]), ["water"])
    workspace = transport.prepare_transport(_GRID, _VIEWS[0], spec, **on.where)
    run = on.operate(workspace, on.random(_GRID.voxels, 2), histories=500, seed=0)
    # Rounding sends a few histories another way, so the table's tolerance is for the sum.
    return lambda: np.abs(_download(run())).sum()


@_tries("fdk_backprojection", "fdk_backprojection_vjp")
@_tries("parallel_backprojection", "parallel_backprojection_vjp")
def _backprojection(on: _Bench) -> Callable[[], Any]:
    matrices = np.array([view_to_matrix(view) @ _GRID.affine for view in _VIEWS])
    if on.formula.startswith("parallel"):
        matrices = np.array(
            [[[np.cos(a), np.sin(a), 0, 3], [0, 0, 0.9, 1.3], [0, 0, 0, 1]] for a in (0.2, 0.9)]
        )
    is_vjp = on.formula.endswith("vjp")
    operator = Backprojector(_GRID.shape, matrices, (11, 17), with_transpose=is_vjp, **on.where)
    if is_vjp:
        return on.call(operator.splat, on.random(_GRID.voxels), 0, 2, out=("out_images", _RAYS, wp.float32))
    # Filtered images have a border of zeros.
    images = on.put(np.pad(on.draw((2, 9, 15)), ((0, 0), (1, 1), (1, 1))).ravel())
    return on.call(operator.add, images, 0, 2, out=("out_volume", _GRID.voxels, wp.float32))


@_tries("deformation", "deformation_vjp", "deformation_jvp")
def _deformation(on: _Bench) -> Callable[[], Any]:
    spec = deformation.DeformationSpec(active_volume=True, precision=on.variant.precision)
    workspace = deformation.prepare_deformation(_GRID, (4, 5, 6), spec, **on.where)
    volume, field, change = (on.random(*each, on.dtype) for each in ((_GRID.voxels, 1), (360, 9), (360, 1)))
    return on.operate(workspace, volume, field, *[change] * (on.formula is Formula.DEFORMATION_JVP))


@_tries("tv_step")
def _total_variation(on: _Bench) -> Callable[[], Any]:
    volume, steps, gradient, *dual = (on.random(_GRID.voxels, most) for most in (1, 1, 0.1, 0, 0, 0))
    operator = TotalVariation(_GRID, dual, on.backend)
    return _returning(volume, operator.descend, volume, steps, gradient, 0.1, 2)


@_tries("h0_edges", "h0_point_edges", "grid_h0_pairs")
def _persistence(on: _Bench) -> Callable[[], Any]:
    # Whole numbers make distances exact, and give ties that every back end must break alike.
    points, edges = np.floor(on.draw((3, 70, 3), 30)), ("out_edges", (3, 69, 2), wp.int32)
    settings = {"precision": on.variant.precision, **on.where}
    if on.formula is Formula.H0_POINT_EDGES:
        workspace: Any = persistence.prepare_h0_points(3, 70, 3, **settings)
        return on.call(persistence.h0_point_edges, on.put(points, on.dtype), workspace=workspace, out=edges)
    if on.formula is Formula.H0_EDGES:
        distances = on.put(np.abs(points[:, None] - points[:, :, None]).sum(axis=-1), on.dtype)
        workspace = persistence.prepare_h0(3, 70, **settings)
        return on.call(persistence.h0_edges, distances, workspace=workspace, out=edges)
    workspace, count = persistence.prepare_grid_h0(_GRID.shape, **settings), on.put([0], wp.int32)
    values, pairs = on.random(_GRID.shape, 1, on.dtype), ("out_pairs", (workspace.max_bars, 2), wp.int32)
    return on.call(persistence.grid_h0_pairs, values, workspace=workspace, out_count=count, out=pairs)


@dataclass
class Outcome:
    """One variant of a formula on one back end and device.

    Attributes:
        error: The largest difference from the reference, as a share of its largest value.
        allowed: The table's tolerance, and the rounding of FP32 storage.
        seconds: Of a second call, which compiles nothing.
        fault: What kept the trial from running, if anything.
    """

    variant: Variant
    backend: Backend
    device: str
    allowed: float
    error: float = np.nan
    seconds: float = np.nan
    fault: Exception | None = None


def _download(result: Any) -> list[NDArray]:
    parts = result if isinstance(result, tuple) else [result]
    return [np.array(each.numpy() if isinstance(each, wp.array) else each, np.float64) for each in parts]


def _run(bench: _Bench) -> tuple[list[NDArray], float]:
    if bench.formula not in _TRIALS:
        raise LookupError(f"{bench.formula} has no trial")
    call = _TRIALS[bench.formula](bench)
    values, start = _download(call()), time.perf_counter()
    if bench.backend is not Backend.REFERENCE:
        call()
        wp.synchronize_device(bench.device)
    return values, time.perf_counter() - start


def find_devices() -> list[str]:
    """Return every device, including a card that cannot be used, whose trials then say why."""
    start_warp()
    return [str(device) for device in wp.get_devices()]


def compile_projector(devices: list[str]) -> None:
    """Compile the projector's usual kernels side by side, since they take most of a first run."""
    variants = [(rule, wp.float32 if numerics == "fast" else wp.float64) for rule, numerics in _USUAL.items()]
    factories = (
        threads.depth_kernel,
        threads.partials_kernel,
        threads.ray_derivative_kernel,
        threads.volume_kernel,
    )
    for device in devices:
        kernels = [factory(*variant) for factory in factories for variant in variants]
        for variant in variants if device == "cpu" else ():
            kernels += [
                simd.tile_kernel(f"{name}_tiles", *variant) for name in ("project", "label", "differentiate")
            ]
            kernels.append(simd.tile_kernel("scatter_tiles", *variant, wp.float32))
        # Whatever fails here fails again in its trial, which reports it.
        with suppress(Exception):
            load_side_by_side(
                kernels, resolve_device(device), 1 if device == "cpu" else CUDA_LANES, get_num_threads()
            )


def _list_variants(formula: Formula, cell: Coverage, thorough: bool) -> list[Variant]:
    """Each numerics and each precision of a cell is tried: fast numerics in FP32, and exact ones in FP64."""
    modes = sorted(cell.numerics, reverse=True)
    pairs = list(zip_longest(modes, map(str, cell.precisions), fillvalue=modes[0]))
    if formula not in _PROJECTOR:
        return [Variant(*pair) for pair in pairs]
    return [Variant(*pair, rule) for rule in _USUAL for pair in pairs if thorough or pair[0] == _USUAL[rule]]


def check_formula(formula: Formula, devices: list[str], thorough: bool) -> Iterator[Outcome]:
    """Try a formula wherever it is served. `thorough` tries the projector's rules in both numerics."""
    expected = {}
    cells = {backend: coverage(backend, formula) for backend in Backend if backend is not Backend.REFERENCE}
    for device, (backend, cell) in product(devices, cells.items()):
        runs_here = cell.served and (backend is Backend.CUDA) == (device != "cpu")
        for variant in _list_variants(formula, cell, thorough) if runs_here else ():
            allowed = cell.tolerance[variant.numerics]
            outcome = Outcome(variant, backend, device, allowed and allowed + _ROUNDING[variant.precision])
            try:
                if variant not in expected:
                    expected[variant] = _run(_Bench(formula, variant, Backend.REFERENCE, "cpu"))[0]
                found, outcome.seconds = _run(_Bench(formula, variant, backend, device))
                # A reference of zeros would pass anything that does nothing, so it gives NaN.
                pairs = zip(found, expected[variant], strict=True)
                outcome.error = np.max([np.abs(x - y).max() / (np.abs(y).max() or np.nan) for x, y in pairs])
            # A driver or a compiler may raise anything, and the other trials must still run.
            except Exception as error:
                outcome.fault = error
            yield outcome
