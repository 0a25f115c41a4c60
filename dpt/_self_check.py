"""A small trial of every formula, on each back end and device that is present, against the reference."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import warp as wp
from numpy.typing import ArrayLike, NDArray

import dpt
from dpt import deformation, persistence, projection, spectral, transmission, transport
from dpt._reconstruction.fbp.backprojector import Backprojector
from dpt._registration.engines import PatchSettings
from dpt._registration.operators import DeviceVolume, NormalEquations
from dpt._runtime.devices import resolve_device
from dpt._runtime.startup import start_warp
from dpt._solvers.total_variation import TotalVariation
from dpt.backends import Backend, Formula, coverage
from dpt.geometry import carm_view, se3_exp, view_to_matrix
from dpt.volumes import GridSpec

# Sizes are odd and unequal, so that vectors and blocks have remainders and no two axes can be swapped.
_GRID = GridSpec((19, 22, 29), (4, 5, 6), (-56, -52, -54))
_VIEWS = [carm_view(angle, angle / 4, shape=(21, 37), spacing_mm=(7, 8)) for angle in (10, 75)]
_RAYS = 2 * 21 * 37
_POSE = se3_exp((3, -2, 1, 0.1, -0.05, 0.2))
_DEPTHS, _BY_VOXEL = ("out_L", _RAYS, wp.float32), ("out_mu", _GRID.voxels, wp.float32)
_ROUNDING = 2 * float(np.finfo(np.float32).eps)


class _Bench:
    """One formula on one back end. Its random inputs are the same for every back end."""

    def __init__(self, formula: Formula, backend: Backend, device: str, numerics: str) -> None:
        self.formula, self.backend, self.numerics = formula, backend, numerics
        self.device, self._random = resolve_device(device), np.random.default_rng(0)
        self.where: dict[str, Any] = {"device": self.device, "backend": backend}

    def put(self, values: ArrayLike, dtype: type = wp.float32) -> wp.array:
        return wp.array(np.ascontiguousarray(values), dtype=dtype, device=self.device)

    def draw(self, shape: int | tuple[int, ...], most: float = 1.0) -> NDArray:
        return most * self._random.random(shape)

    def random(self, shape: int | tuple[int, ...], most: float = 1.0, dtype: type = wp.float32) -> wp.array:
        return self.put(self.draw(shape, most), dtype)

    def call(
        self, function: Callable, *inputs: object, out: tuple, **keywords: object
    ) -> Callable[[], wp.array]:
        """Return a call that returns its output, which `out` describes by keyword, shape and type."""
        output = wp.zeros(out[1], dtype=out[2], device=self.device)
        return lambda: function(*inputs, **keywords, **{out[0]: output}) or output


# Prepares a formula, and returns the call whose result is compared and whose second run is timed.
_Trial = Callable[[_Bench], Callable[[], Any]]
_TRIALS: dict[Formula, _Trial] = {}


def _tries(*formulas: str) -> Callable[[_Trial], _Trial]:
    def register(trial: _Trial) -> _Trial:
        _TRIALS.update(dict.fromkeys(map(Formula, formulas), trial))
        return trial

    return register


def _describe_rule(on: _Bench) -> projection.ProjectionSpec:
    """Only the input whose derivative is tried is active, so that no other kernel is compiled."""
    by_pose, by_volume = on.formula.endswith(("pose_vjp", "sensitivities")), on.formula.endswith("volume_vjp")
    by_views = on.formula.endswith(("view_vjp", "jvp", "ends_vjp"))
    return projection.ProjectionSpec(
        1, by_pose, by_volume, "float32", "joseph", on.numerics, active_views=by_views
    )


@_tries("projection", "projection_pose_vjp", "projection_volume_vjp", "projection_view_vjp")
@_tries("projection_sensitivities", "projection_jvp")
def _projection(on: _Bench) -> Callable[[], Any]:
    workspace = projection.prepare_projection(_GRID, _VIEWS, _describe_rule(on), **on.where)
    inputs = on.random(_GRID.voxels, 0.02), on.put([*_POSE[:3, :3].ravel(), *_POSE[:3, 3]], wp.float64)
    call, seeds = partial(on.call, workspace=workspace), on.random(_RAYS)
    vjp = partial(call, projection.projection_vjp, *inputs, adj_L=seeds)
    change, jacobian = on.random(12 * len(_VIEWS), dtype=wp.float64), ("out_jacobian", 6 * _RAYS, wp.float64)
    return {
        "projection": call(projection.project_optical_depth, *inputs, out=_DEPTHS),
        "pose_vjp": vjp(out=("out_pose", 6, wp.float64)),
        "volume_vjp": vjp(out=_BY_VOXEL),
        "view_vjp": vjp(out=("out_views", change.size, wp.float64)),
        "sensitivities": call(projection.projection_pose_sensitivities, *inputs, seeds, out=jacobian),
        "jvp": call(projection.projection_jvp, *inputs, d_views=change, out=_DEPTHS),
    }[on.formula.removeprefix("projection_")]


@_tries("label_projection")
def _labels(on: _Bench) -> Callable[[], Any]:
    volume = dpt.Volume(on.draw(_GRID.shape, 0.02), _GRID, "per_mm")
    labels = dpt.Volume(on.draw(_GRID.shape, 4).astype(np.uint8), _GRID, "unknown")
    return lambda: dpt.render(volume, _VIEWS, _POSE, labels=labels, numerics=on.numerics, **on.where)[1]


@_tries("ray_projection", "ray_ends_vjp", "ray_volume_vjp")
def _rays(on: _Bench) -> Callable[[], Any]:
    call = partial(on.call, workspace=projection.prepare_rays(_GRID, _RAYS, _describe_rule(on), **on.where))
    inputs = on.random(_GRID.voxels, 0.02), on.put(on.draw(6 * _RAYS, 200) - 100, wp.float64)
    if on.formula is Formula.RAY_PROJECTION:
        return call(projection.project_rays, *inputs, out=_DEPTHS)
    out = ("out_rays", 6 * _RAYS, wp.float64) if on.formula is Formula.RAY_ENDS_VJP else _BY_VOXEL
    return call(projection.rays_vjp, *inputs, adj_L=on.random(_RAYS), out=out)


@_tries("projection_normal_equations", "projection_shift_scores")
def _similarity(on: _Bench) -> Callable[[], Any]:
    volume, poses = DeviceVolume(_GRID, on.random(_GRID.voxels, 0.02), on.backend), np.array([_POSE, _POSE])
    if on.formula is Formula.PROJECTION_SHIFT_SCORES:
        return partial(volume.score_shifts, _VIEWS, poses, on.draw((2, 27, 45)).astype(np.float32) - 0.5, 0.1)
    targets, weights = on.draw((2, 2, *_VIEWS[0].shape))
    settings = PatchSettings((0.3, 0.2), 4, 0.6)
    return partial(NormalEquations(volume, _VIEWS, targets, weights, settings), poses)


@_tries("transmission", "transmission_vjp")
def _transmission(on: _Bench) -> Callable[[], Any]:
    call = partial(on.call, workspace=transmission.prepare_transmission(_RAYS, **on.where))
    inputs, image = (on.random(_RAYS, 8), 1e4), (_RAYS, wp.float32)
    if on.formula is Formula.TRANSMISSION:
        return call(transmission.transmit, *inputs, out=("out_signal", *image))
    return call(transmission.transmission_vjp, *inputs, adj_signal=on.random(_RAYS), out=("out_L", *image))


@_tries("spectral", "spectral_vjp")
def _spectral(on: _Bench) -> Callable[[], Any]:
    spec = spectral.SpectralSpec(np.linspace(20, 120, 21), on.draw((2, 21)), numerics=on.numerics)
    call = partial(on.call, workspace=spectral.prepare_spectral(_RAYS, spec, **on.where))
    inputs, by_paths = (on.random(2 * _RAYS, 50), on.random(21, 1e3)), ("out_paths", 2 * _RAYS, wp.float32)
    if on.formula is Formula.SPECTRAL:
        return call(spectral.expected_signal, *inputs, out=("out_signal", _RAYS, wp.float32))
    return call(spectral.spectral_vjp, *inputs, adj_signal=on.random(_RAYS), out=by_paths)


@_tries("transport", "transport_vjp")
def _transport(on: _Bench) -> Callable[[], Any]:
    spec = transport.TransportSpec(dpt.Spectrum([40, 80], [1e3, 1e3]), ["water"])
    workspace = transport.prepare_transport(_GRID, _VIEWS[0], spec, **on.where)
    call, densities = partial(on.call, workspace=workspace, histories=500), on.random(_GRID.voxels, 2)
    if on.formula is Formula.TRANSPORT:
        run = call(transport.scatter_signal, densities, out=("out_signal", _RAYS // 2, wp.float32))
    else:
        out = ("out_densities", _GRID.voxels, wp.float32)
        run = call(transport.scatter_vjp, densities, adj_signal=on.random(_RAYS // 2), out=out)
    # Rounding sends a few histories another way, so the table's tolerance is for the sum.
    return lambda: np.abs(run().numpy()).sum()


@_tries("fdk_backprojection", "fdk_backprojection_vjp")
@_tries("parallel_backprojection", "parallel_backprojection_vjp")
def _backprojection(on: _Bench) -> Callable[[], Any]:
    matrices = np.array([view_to_matrix(view) @ _GRID.affine for view in _VIEWS])
    if on.formula.startswith("parallel"):
        matrices = np.array(
            [[[np.cos(a), np.sin(a), 0, 3], [0, 0, 0.9, 1.3], [0, 0, 0, 1]] for a in (0.2, 0.9)]
        )
    is_vjp = on.formula.endswith("vjp")
    operator = Backprojector(_GRID.shape, matrices, (37, 21), with_transpose=is_vjp, **on.where)
    if is_vjp:
        return on.call(operator.splat, on.random(_GRID.voxels), 0, 2, out=("out_images", _RAYS, wp.float32))
    # Filtered images have a border of zeros.
    images = on.put(np.pad(on.draw((2, 35, 19)), ((0, 0), (1, 1), (1, 1))).ravel())
    return on.call(operator.add, images, 0, 2, out=("out_volume", _GRID.voxels, wp.float32))


@_tries("deformation", "deformation_vjp", "deformation_jvp")
def _deformation(on: _Bench) -> Callable[[], Any]:
    call = partial(on.call, workspace=deformation.prepare_deformation(_GRID, (4, 5, 6), **on.where))
    inputs, out = (on.random(_GRID.voxels), on.random(360, 9)), ("out_deformed", _GRID.voxels, wp.float32)
    if on.formula is Formula.DEFORMATION:
        return call(deformation.deform, *inputs, out=out)
    if on.formula is Formula.DEFORMATION_JVP:
        return call(deformation.deformation_jvp, *inputs, d_coefficients=on.random(360), out=out)
    out = ("out_coefficients", 360, wp.float32)
    return call(deformation.deformation_vjp, *inputs, adj_deformed=on.random(_GRID.voxels), out=out)


@_tries("tv_step")
def _total_variation(on: _Bench) -> Callable[[], Any]:
    volume, steps, gradient, *dual = (on.random(_GRID.voxels, most) for most in (1, 1, 0.1, 0, 0, 0))
    operator = TotalVariation(_GRID, dual, on.backend)
    return lambda: operator.descend(volume, steps, gradient, 0.1, 2) or volume  # type: ignore[func-returns-value]


@_tries("h0_edges", "h0_point_edges", "grid_h0_pairs")
def _persistence(on: _Bench) -> Callable[[], Any]:
    # Whole numbers make distances exact, and give ties that every back end must break alike.
    points, edges = np.floor(on.draw((3, 70, 3), 30)), ("out_edges", (3, 69, 2), wp.int32)
    if on.formula is Formula.H0_POINT_EDGES:
        workspace: Any = persistence.prepare_h0_points(3, 70, 3, **on.where)
        return on.call(persistence.h0_point_edges, on.put(points), workspace=workspace, out=edges)
    if on.formula is Formula.H0_EDGES:
        distances = on.put(np.abs(points[:, None] - points[:, :, None]).sum(axis=-1))
        workspace = persistence.prepare_h0(3, 70, **on.where)
        return on.call(persistence.h0_edges, distances, workspace=workspace, out=edges)
    workspace, count = persistence.prepare_grid_h0(_GRID.shape, **on.where), on.put([0], wp.int32)
    values, pairs = on.random(_GRID.shape), ("out_pairs", (workspace.max_bars, 2), wp.int32)
    return on.call(persistence.grid_h0_pairs, values, workspace=workspace, out_count=count, out=pairs)


@dataclass
class Outcome:
    """One formula on one back end and device.

    Attributes:
        error: The largest difference from the reference, as a share of its largest value.
        allowed: The table's tolerance, and the rounding of FP32.
        seconds: Of a second call, which compiles nothing.
        fault: What kept the trial from running, if anything.
    """

    formula: Formula
    backend: Backend
    device: str
    allowed: float
    error: float = np.nan
    seconds: float = np.nan
    fault: Exception | None = None


def _run(formula: Formula, backend: Backend, device: str, numerics: str) -> tuple[NDArray, float]:
    if formula not in _TRIALS:
        raise LookupError(f"{formula} has no trial")
    bench = _Bench(formula, backend, device, numerics)
    call = _TRIALS[formula](bench)
    result = call()
    values = np.array(result.numpy() if isinstance(result, wp.array) else result, np.float64)
    start = time.perf_counter()
    if backend is not Backend.REFERENCE:
        call()
        wp.synchronize_device(bench.device)
    return values, time.perf_counter() - start


def find_devices() -> list[str]:
    """Return every device, including a card that cannot be used, whose trials then say why."""
    start_warp()
    return [str(device) for device in wp.get_devices()]


def check_formula(formula: Formula, devices: list[str]) -> Iterator[Outcome]:
    """Try a formula as the jobs run it: in FP32, with fast numerics where it has them."""
    expected = None
    cells = {backend: coverage(backend, formula) for backend in Backend if backend is not Backend.REFERENCE}
    for device, (backend, cell) in product(devices, cells.items()):
        if cell.served and (backend is Backend.CUDA) == (device != "cpu"):
            numerics = "fast" if "fast" in cell.numerics else "exact"
            allowed = cell.tolerance[numerics]
            outcome = Outcome(formula, backend, device, allowed and allowed + _ROUNDING)
            try:
                if expected is None:
                    expected = _run(formula, Backend.REFERENCE, "cpu", numerics)[0]
                found, outcome.seconds = _run(formula, backend, device, numerics)
                # A reference of zeros would pass anything that does nothing, so it gives NaN.
                outcome.error = float(np.abs(found - expected).max() / (np.abs(expected).max() or np.nan))
            # A driver or a compiler may raise anything, and the other trials must still run.
            except Exception as error:
                outcome.fault = error
            yield outcome
