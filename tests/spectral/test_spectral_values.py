import numpy as np
import pytest
import warp as wp
from support.cubins import compiled_resources
from support.devices import targets
from support.physics import assert_within_coverage, buffer, forbid_allocation

from dpt.backends import Backend, Formula
from dpt.contracts import ContractError, NumericalError
from dpt.kernels.spectral import detect_kernel, photon_stripe_kernel
from dpt.spectral import SpectralSpec, expected_signal, prepare_spectral, spectral_vjp
from dpt.transmission import TransmissionSpec, prepare_transmission, transmit

everywhere = pytest.mark.parametrize(("backend", "device"), targets(Formula.SPECTRAL))
every_arithmetic = pytest.mark.parametrize(
    ("precision", "numerics"), [("float32", "fast"), ("float32", "exact"), ("float64", "exact")]
)


def scene(pixels, energies, materials, backend="simd", device="cpu", **spec):
    """Return a workspace, and paths, photons and seeds that FP32 holds exactly."""
    random = np.random.default_rng(pixels)
    kev = np.linspace(20, 120, energies)
    table = random.uniform(0.1, 0.3, (materials, 1)) + random.uniform(0, 3e4, (materials, 1)) / kev**3
    spec = SpectralSpec(kev, table, active_photons=True, **spec)
    paths = random.uniform(0, 200 / materials, (materials, pixels))
    arrays = paths, random.uniform(1, 1e3, energies), random.uniform(-1, 2, pixels)
    workspace = prepare_spectral(pixels, spec, backend=backend, device=device)
    return workspace, *(array.astype(np.float32).astype(np.float64) for array in arrays)


def run(workspace, paths, photons, seeds, start=0.0):
    """Return the signal and both gradients, added to `start` when that is not zero."""
    *inputs, adj = (buffer(values, workspace) for values in (paths, photons, seeds))
    signal, out_paths, out_photons = (
        buffer(np.full(np.size(like), start or np.nan), workspace) for like in (seeds, paths, photons)
    )
    expected_signal(*inputs, workspace=workspace, out_signal=signal)
    outputs = {"out_paths": out_paths, "out_photons": out_photons}
    spectral_vjp(*inputs, adj_signal=adj, workspace=workspace, accumulate=bool(start), **outputs)
    return signal, out_paths, out_photons


@everywhere
@every_arithmetic
@pytest.mark.parametrize(
    ("pixels", "energies", "materials", "detector", "start"),
    [(1, 1, 1, "counting", 0), (77, 300, 16, "counting", 0.5), (4500, 60, 2, "integrating", 0)],
)
def test_signal_and_gradients_match_a_direct_sum(
    backend, device, precision, numerics, pixels, energies, materials, detector, start
):
    options = {"precision": precision, "numerics": numerics, "detector": detector}
    workspace, paths, photons, seeds = scene(pixels, energies, materials, backend, device, **options)
    signal, out_paths, out_photons = run(workspace, paths, photons, seeds, start)
    per_mm = np.array(workspace.spec.mass_attenuation) / 10
    each = np.exp(-paths.T @ per_mm) * (workspace.spec.energies_kev if detector == "integrating" else 1)
    assert_within_coverage(signal, each @ photons, workspace, Formula.SPECTRAL)
    assert_within_coverage(
        out_paths, start - per_mm * photons @ each.T * seeds, workspace, Formula.SPECTRAL_VJP
    )
    assert_within_coverage(out_photons, start + seeds @ each, workspace, Formula.SPECTRAL_VJP)


@everywhere
def test_gradients_match_central_differences(backend, device):
    workspace, paths, photons, seeds = scene(3, 7, 2, backend, device, precision="float64")
    gradients = np.concatenate([a.numpy() for a in run(workspace, paths, photons, seeds)[1:]])
    point = np.concatenate([paths.ravel(), photons])

    def loss(at):
        return run(workspace, at[:6], at[6:], seeds)[0].numpy() @ seeds

    steps = np.diag([1e-3] * 6 + [0.5] * 7)
    differences = [(loss(point + step) - loss(point - step)) / (2 * step.sum()) for step in steps]
    np.testing.assert_allclose(gradients, differences, rtol=1e-6)


@everywhere
@every_arithmetic
def test_signal_and_gradients_fade_to_zero_behind_opaque_metal(backend, device, precision, numerics):
    pytest.importorskip("xraydb")
    kev = np.linspace(5, 120, 24)
    spec = SpectralSpec(kev, ["water", "Pb"], precision=precision, numerics=numerics, active_photons=True)
    lead = np.array([0, 1, 10, 100, 250, 1e3, 1e4, 1e9, 1e30])
    workspace = prepare_spectral(lead.size, spec, backend=backend, device=device)
    paths = np.stack([np.zeros_like(lead), lead])
    signal, out_paths, out_photons = (a.numpy() for a in run(workspace, paths, np.ones(24), np.ones(9)))
    expected = np.exp(-np.outer(lead, spec.mass_attenuation[1]) / 10) @ kev
    np.testing.assert_allclose(signal, expected, rtol=1e-4, atol=1e3 * np.finfo(precision).tiny)
    assert signal[-1] == out_paths[-1] == 0
    assert (out_paths <= 0).all()
    assert (out_photons >= kev).all()


@everywhere
def test_one_energy_reproduces_transmission(backend, device):
    spec = SpectralSpec([70], [[0.2]], detector="counting", precision="float64")
    workspace = prepare_spectral(50, spec, backend=backend, device=device)
    paths = np.linspace(0, 5000, 50)
    signal, plain = buffer(paths, workspace), buffer(paths, workspace)
    expected_signal(
        buffer(paths, workspace), buffer([1e4], workspace), workspace=workspace, out_signal=signal
    )
    single = prepare_transmission(50, TransmissionSpec(precision="float64"), backend=backend, device=device)
    transmit(buffer(0.02 * paths, single), 1e4, workspace=single, out_signal=plain)
    np.testing.assert_allclose(signal.numpy(), plain.numpy(), rtol=1e-13)


@everywhere
def test_overflow_and_nan_reach_the_status(backend, device):
    workspace, paths, photons, seeds = scene(40, 5, 2, backend, device, signed=True, numerics="fast")
    paths[1, 38] = -1e5
    with pytest.raises(NumericalError):
        run(workspace, paths, photons, seeds)
    paths[1, 38] = np.nan
    *inputs, adj = (buffer(values, workspace) for values in (paths, photons, seeds))
    for output in ({"out_paths": buffer(paths, workspace)}, {"out_photons": buffer(photons, workspace)}):
        spectral_vjp(*inputs, adj_signal=adj, workspace=workspace, validate=False, **output)
        with pytest.raises(NumericalError):
            workspace.check_status()


@pytest.mark.parametrize("backend", ["simd", "portable"])
def test_the_bits_do_not_depend_on_the_thread_count(backend, set_threads):
    arguments = scene(20_001, 9, 2, backend, numerics="fast")
    results = set()
    for threads in (1, 2, 5):
        set_threads(threads)
        results.add(b"".join(array.numpy().tobytes() for array in run(*arguments)))
    assert len(results) == 1


@everywhere
def test_memory_grows_by_the_table_alone_and_calls_allocate_nothing(backend, device, monkeypatch):
    few = scene(10, 2, 2, backend, device)[0]
    workspace, *values = scene(5000, 202, 2, backend, device)
    assert workspace.scratch_bytes - few.scratch_bytes == 200 * 3 * 8
    paths, photons, signal, out_paths, out_photons, _ = (buffer(x, workspace) for x in values * 2)
    forbid_allocation(monkeypatch, device)
    expected_signal(paths, photons, workspace=workspace, out_signal=signal)
    outputs = {"out_paths": out_paths, "out_photons": out_photons}
    spectral_vjp(paths, photons, adj_signal=signal, workspace=workspace, **outputs)


def test_simd_declines_more_materials_than_it_has_room_for():
    workspace = scene(4, 2, 17, backend=None)[0]
    assert workspace.backend is Backend.PORTABLE
    assert "16 materials" in workspace.choice.declined[Backend.SIMD]
    with pytest.raises(ContractError, match="16 materials"):
        scene(4, 2, 17, backend="simd")


@pytest.mark.cubin
@pytest.mark.parametrize("factory", [detect_kernel, photon_stripe_kernel])
@pytest.mark.parametrize(
    "types", [(wp.float32, wp.float32), (wp.float32, wp.float64), (wp.float64, wp.float64)]
)
def test_the_cuda_kernels_compile_without_local_memory(factory, types, tmp_path):
    for usage in compiled_resources(factory(*types, 3), tmp_path):
        assert usage["LOCAL"] == 0
        assert usage["REG"] <= 96
