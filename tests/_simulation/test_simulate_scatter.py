"""`simulate_scatter`: its units, binning and smoothing, its stated error, and what it says of its limits."""

import numpy as np
import pytest
from support.scatter import follow

import dpt
from dpt._simulation import scatter as job
from dpt._simulation.scatter_voxels import bin_densities, choose_factors
from dpt.contracts import ContractError
from dpt.geometry import DetectorGeometry, MissWarning, ParallelGeometry, carm_view, se3_exp
from dpt.spectral import basis_densities
from dpt.spectral._densities import Decomposition
from dpt.transport import Collimator, TransportSpec, prepare_transport
from dpt.volumes import GridSpec

BEAM = dpt.Spectrum([40, 70, 100], [300, 500, 200])
GRID = GridSpec((5, 7, 6), (25, 20, 20), (-62.5, -60, -40))
BODY = dpt.Volume(np.random.default_rng(0).integers(-1000, 900, GRID.shape, np.int16), GRID, "hu")
VIEW = DetectorGeometry((0, 0, -800), (-99, -79, 90), (1, 0, 0), (0, 1, 0), (2, 2), (80, 100))


def rms(values):
    return np.sqrt(np.mean(np.square(values, dtype=float)))


def in_blocks(image, side):
    return image.reshape(image.shape[0] // side, side, -1, side).mean(axis=(1, 3))


@pytest.mark.parametrize(("method", "histories"), [("forced", 100_000), ("analogue", 1_500_000)])
def test_the_signal_is_the_operators_in_each_pixel(method, histories):
    scene = {"pose": se3_exp([10, 0, -5, 0.2, 0.1, 0]), "collimator": Collimator(120, 100, (20, 0))}
    materials, densities = basis_densities(BODY)
    workspace = prepare_transport(GRID, VIEW.bin(20), TransportSpec(BEAM, materials), device="cpu", **scene)
    expected = follow(workspace, densities, 200_000, 1).signal[0]
    found = dpt.simulate_scatter(BODY, VIEW, BEAM, method=method, histories=histories, **scene)
    assert found.signal.shape == found.standard_error.shape == VIEW.shape
    assert rms(in_blocks(found.signal, 20) - expected) < 0.025 * expected.mean()


@pytest.mark.parametrize(("method", "binning"), [("forced", 1), ("analogue", 20)])
def test_the_spread_over_thirty_seeds_is_the_stated_error(method, binning):
    options = {"method": method, "histories": 8000}
    runs = [dpt.simulate_scatter(BODY, VIEW.bin(binning), BEAM, seed=seed, **options) for seed in range(30)]
    spread = np.std([one.signal for one in runs], axis=0, ddof=1)
    assert rms(spread) == pytest.approx(rms([one.standard_error for one in runs]), rel=0.2)


def test_the_stated_error_covers_what_smoothing_removes():
    field = {"collimator": Collimator(90, 70)}
    runs = [dpt.simulate_scatter(BODY, VIEW, BEAM, histories=20_000, seed=seed, **field) for seed in range(8)]
    long = dpt.simulate_scatter(BODY, VIEW, BEAM, histories=1_500_000, seed=99, **field)
    error = rms([one.signal - long.signal for one in runs])
    assert error == pytest.approx(rms([one.standard_error for one in runs]), rel=0.15)


def test_the_chest_by_default_reaches_its_error_and_a_long_analogue_run():
    chest = dpt.io.load_demo_ct()
    view = carm_view(isocentre_mm=chest.grid.centre_mm, shape=(128, 128), spacing_mm=(3, 3))
    found = dpt.simulate_scatter(chest, view, BEAM)
    long = dpt.simulate_scatter(chest, view.bin(16), BEAM, method="analogue", histories=5_000_000, seed=1)
    assert rms(found.standard_error) < 0.0126 * found.signal.mean()
    # A run that a test can afford has a noise of 2% itself, which is taken out.
    excess = rms(in_blocks(found.signal, 16) - long.signal) ** 2 - rms(long.standard_error) ** 2
    assert excess < (0.02 * long.signal.mean()) ** 2
    assert found.energy_kev == pytest.approx(long.energy_kev, rel=0.01)
    assert found.energy_spread_kev == pytest.approx(long.energy_spread_kev, rel=0.02)


def test_the_mean_energy_is_the_ratio_of_the_two_detectors():
    options = {"method": "analogue", "histories": 50_000}
    kev, photons = (
        dpt.simulate_scatter(BODY, VIEW.bin(20), BEAM, detector=one, **options)
        for one in ("integrating", "counting")
    )
    assert kev.energy_kev == pytest.approx(kev.signal.sum() / photons.signal.sum(), rel=1e-4)


def test_each_view_has_its_own_histories_and_threads_change_nothing(set_threads):
    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append(dpt.simulate_scatter(BODY, [VIEW.bin(10)] * 2, BEAM, seed=3))
    np.testing.assert_array_equal(results[0].signal, results[1].signal)
    assert results[0].histories.shape == (2,)
    assert 0 < rms(np.diff(results[0].signal, axis=0)) < 0.03 * results[0].signal.mean()


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_binning_keeps_each_materials_mass_and_place(dtype):
    labels = dpt.Volume(
        np.ones((1, 1, 2), np.uint8), GridSpec((1, 1, 2), (25, 20, 20), (12.5, 0, 0)), "unknown"
    )
    body, metal = dpt.Volume(BODY.values.astype(dtype), GRID, "hu"), {1: "Ti"}
    grid, materials, binned = bin_densities(Decomposition(body, labels, metal), GRID, np.array([4, 2, 3]))
    whole = [one for one in basis_densities(body, labels=labels, materials=metal)[1] if one.any()]
    padded = np.pad(whole, [(0, 0), (0, 1), (0, 1), (0, 2)])
    assert len(materials) == 3
    expected = padded.reshape(3, 2, 3, 4, 2, 2, 4).mean(axis=(2, 4, 6))
    np.testing.assert_allclose(binned.reshape(expected.shape), expected, rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose(grid.origin_mm, (-25, -50, -20))


@pytest.mark.parametrize("axis", range(3))
def test_blocks_are_longest_along_a_rod(axis):
    across = np.delete(np.indices((60, 60, 60)) - 29.5, axis, 0)
    hu = np.where(np.linalg.norm(across, axis=0) % 12 < 6, 0, -1000)
    factors = choose_factors(dpt.Volume(hu, GridSpec(hu.shape, (1, 1, 1)), "hu"), 4000)[::-1]
    assert factors[axis] >= 2 * np.delete(factors, axis).max()
    assert 2000 < np.prod(-(-60 // factors)) <= 4000


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"histories": 0}, "histories is 0"),
        ({"spectrum": dpt.Spectrum([2000], [1])}, "2000 keV is outside the scatter tables"),
        ({"method": "exact"}, "'forced'"),
        ({"seed": None}, "seed is None"),
        ({"volume": dpt.Volume(BODY.values, GRID, "per_mm")}, "per_mm"),
        ({"volume": dpt.Volume(np.full(GRID.shape, np.nan), GRID, "hu")}, "finite"),
    ],
)
def test_a_bad_argument_gives_one_clear_line(arguments, words):
    with pytest.raises(ContractError, match=words) as caught:
        dpt.simulate_scatter(**{"volume": BODY, "views": VIEW, "spectrum": BEAM} | arguments)
    assert "\n" not in str(caught.value)


def test_limits_are_told(monkeypatch):
    with pytest.warns(UserWarning, match="no scattered photon reached"):
        dpt.simulate_scatter(BODY, VIEW, BEAM, method="analogue", histories=1000)
    through = ParallelGeometry((0, 0, 1), (-75, -75, 0), (1, 0, 0), (0, 1, 0), (50, 50), (4, 4))
    with pytest.warns(UserWarning, match="put it where it really is"):
        dpt.simulate_scatter(BODY, through, BEAM, histories=1000)
    with pytest.warns(MissWarning):
        assert not dpt.simulate_scatter(BODY, VIEW, BEAM, pose=se3_exp([5000, 0, 0, 0, 0, 0])).signal.any()
    monkeypatch.setattr(job, "_MOST_BY_DEFAULT", 100_000)
    with pytest.warns(UserWarning, match="standard error is still"):
        dpt.simulate_scatter(BODY, VIEW.bin(5), BEAM, method="analogue")


@pytest.mark.cuda
def test_cuda_gives_the_cpus_image():
    on_cuda, on_cpu = (
        dpt.simulate_scatter(BODY, VIEW, BEAM, histories=500, device=d) for d in ("cuda:0", "cpu")
    )
    assert rms(on_cuda.signal - on_cpu.signal) < 0.01 * on_cpu.signal.mean()
