"""Every back end against the reference, which draws the same random numbers and so takes the same paths."""

import threading
from functools import cache

import numpy as np
import pytest
import warp as wp
from support.cubins import compiled_resources
from support.devices import targets
from support.scatter import differentiate, follow, on_device

import dpt
from dpt.backends import Formula, coverage
from dpt.geometry import CylindricalGeometry, DetectorGeometry, ParallelGeometry, se3_exp
from dpt.kernels.transport import maps
from dpt.kernels.transport.histories import follow_histories
from dpt.transport import Collimator, TransportSpec, prepare_transport, scatter_signal, scatter_vjp
from dpt.volumes import GridSpec

BEAM = dpt.Spectrum([30, 55, 110], [1, 3, 2])
GRID = GridSpec((9, 6, 11), (9, 14, 10), (-45, -35, -40), (1, 0, 0, 0, -1, 0.28, 0, 0, 0.96))
DETECTOR = (-60, -45, 90), (1, 0, 0), (0, 1, 0), (40, 45), (3, 4)
VIEWS = [
    DetectorGeometry((20, -10, -400), *DETECTOR),
    ParallelGeometry((0.28, 0, 0.96), (60, -45, 90), (-1, 0, 0), (0.28, 0.96, 0), (40, 45), (3, 4)),
    CylindricalGeometry((0, 0, -400), *DETECTOR, 300),
    # The source and the detector are both inside the grid.
    DetectorGeometry((0, 0, -30), (-30, -20, 25), (1, 0, 0), (0, 1, 0), (20, 20), (3, 4)),
]
POSES = [se3_exp(twist) for twist in np.random.default_rng(0).normal(0, (3, 3, 3, 0.1, 0.1, 0.1), (4, 6))]
# Each takes another way through the kernels. Five materials need two rows of four in the tables.
CASES = {
    "analogue": (["water", "bone", "Fe"], {"method": "analogue", "detector": "counting"}, None),
    "forced": (["water", "bone", "Fe"], {"by_kind": True, "batches": 5}, Collimator(90, 200, (20, -5))),
    "five materials": (["water", "bone", "Fe", "Al", "I"], {}, None),
}
HISTORIES = 1501
SEEDS = np.random.default_rng(1).uniform(-0.3, 1, (3, 4))
every_case = pytest.mark.parametrize("case", CASES)


def make_densities(materials):
    """Uneven tissue with a slab of near vacuum, and a few voxels of metal."""
    random = np.random.default_rng(2)
    densities = random.uniform(0, 1, (materials, *GRID.shape)) * (
        random.random((materials, *GRID.shape)) < 0.5
    )
    densities[2:] *= 0.02
    densities[:, :, :, :4] *= 0.01
    densities[0] += 1e-3
    densities[2, 4, 2:4, 6] = 7.9
    return densities


def prepare(case, backend, device):
    materials, options, field = CASES[case]
    spec = TransportSpec(BEAM, materials, **options)
    where = {"backend": backend, "device": device}
    workspace = prepare_transport(GRID, VIEWS, spec, pose=POSES, collimator=field, **where)
    return workspace, make_densities(len(materials))


@cache
def reference(case):
    scene = prepare(case, "reference", "cpu")
    return follow(*scene, HISTORIES), differentiate(*scene, SEEDS, HISTORIES)


def assert_near(found, expected, tolerance):
    assert np.abs(found - expected).sum() <= tolerance * np.abs(expected).sum()


@every_case
@pytest.mark.parametrize(("backend", "device"), targets(Formula.TRANSPORT, reference=False))
def test_images_errors_and_energies_match_the_reference(backend, device, case):
    tolerance = coverage(backend, Formula.TRANSPORT).tolerance["fast"]
    for found, expected in zip(
        follow(*prepare(case, backend, device), HISTORIES), reference(case)[0], strict=True
    ):
        for view in range(len(VIEWS)):
            assert expected[view].any()
            assert_near(found[view], expected[view], tolerance)


@every_case
@pytest.mark.parametrize(("backend", "device"), targets(Formula.TRANSPORT_VJP, reference=False))
def test_gradients_match_the_reference(backend, device, case):
    tolerance = coverage(backend, Formula.TRANSPORT_VJP).tolerance["fast"]
    gradients = differentiate(*prepare(case, backend, device), SEEDS, HISTORIES)
    for found, expected in zip(gradients, reference(case)[1], strict=True):
        assert expected.any()
        assert_near(found, expected, tolerance)


@pytest.mark.parametrize("backend", ["simd", "portable"])
@pytest.mark.parametrize("case", ["analogue", "forced"])
def test_a_seed_gives_the_same_bits_on_any_number_of_threads(backend, case, set_threads):
    scene, results = prepare(case, backend, "cpu"), []
    histories = 50_000 if backend == "simd" else 5000
    for threads in (1, 3):
        set_threads(threads)
        results.append([*follow(*scene, histories, 7), differentiate(*scene, SEEDS, histories, 7)])
    for one, other in zip(*results, strict=True):
        np.testing.assert_array_equal(one, other)
    assert not np.array_equal(follow(*scene, histories, 8).signal, results[0][0])


def test_a_thread_with_a_small_stack_follows_histories():
    scene, results = prepare("forced", "simd", "cpu"), []
    before = threading.stack_size(512 * 1024)
    try:
        thread = threading.Thread(target=lambda: results.append(follow(*scene, 100).signal))
        thread.start()
    finally:
        threading.stack_size(before)
    thread.join()
    np.testing.assert_array_equal(results, [follow(*scene, 100).signal])


@pytest.mark.parametrize(("backend", "device"), targets(Formula.TRANSPORT))
def test_launches_of_any_size_follow_the_same_histories(backend, device, monkeypatch):
    workspace, densities = prepare("forced", backend, device)
    whole = follow(workspace, densities, 103)
    monkeypatch.setattr(workspace._engine, "_CHUNK", 37)
    for found, expected in zip(follow(workspace, densities, 103), whole, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize(("backend", "device"), targets(Formula.TRANSPORT, reference=False))
def test_calls_allocate_nothing_however_many_histories(backend, device, monkeypatch):
    workspace, values = prepare("analogue", backend, device)
    densities, gradient = on_device(values, workspace), on_device(values, workspace)
    signal = on_device(np.zeros(workspace.shape), workspace)
    monkeypatch.setattr(wp.array, "_init_new", lambda *_, **__: pytest.fail("an array was allocated"))
    options = {"workspace": workspace, "histories": 300 if backend == "cuda" else 30_000, "validate": False}
    scatter_signal(densities, out_signal=signal, **options)
    scatter_vjp(densities, adj_signal=signal, out_densities=gradient, **options)
    monkeypatch.undo()
    workspace.check_status()
    assert signal.numpy().any()


@pytest.mark.cuda
def test_a_cuda_graph_captures_the_signal_and_its_vjp():
    workspace, values = prepare("forced", "cuda", "cuda:0")
    densities, gradient = on_device(values, workspace), on_device(values, workspace)
    signal = on_device(np.zeros(workspace.shape), workspace)
    options = {"workspace": workspace, "histories": 100, "validate": False}
    with wp.ScopedCapture("cuda:0", force_module_load=False) as capture:
        scatter_signal(densities, out_signal=signal, **options)
        scatter_vjp(densities, adj_signal=signal, out_densities=gradient, **options)
    wp.capture_launch(capture.graph)
    expected = follow(workspace, values, 100).signal
    np.testing.assert_array_equal(signal.numpy(), expected.ravel())
    np.testing.assert_array_equal(gradient.numpy(), differentiate(workspace, values, expected, 100).ravel())


@pytest.mark.cubin
@pytest.mark.parametrize("kernel", [follow_histories, maps.pool_highest], ids=["histories", "maps"])
def test_the_kernels_compile_for_cuda_without_local_memory(kernel, tmp_path):
    for usage in compiled_resources(kernel, tmp_path):
        assert usage["LOCAL"] == usage["STACK"] == 0
        assert usage["REG"] <= 168
