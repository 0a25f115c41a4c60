"""The signal against published values, a quadrature, the energy balance and its own spread."""

import numpy as np
import pytest
import xraydb
from support.scatter import LAYERED, PUBLISHED, follow, published_case

import dpt
from dpt.geometry import CylindricalGeometry, DetectorGeometry, ParallelGeometry, se3_exp
from dpt.spectral import Material
from dpt.transport import Collimator, TransportSpec, prepare_transport
from dpt.volumes import GridSpec

both_methods = pytest.mark.parametrize("method", ["forced", "analogue"])
PUBLISHED_KINDS = [PUBLISHED[kind] for kind in ("compton", "rayleigh", "multiple")]
HISTORIES = {"forced": 800_000, "analogue": 4_000_000}
BEAM = dpt.Spectrum([35, 60, 100], [2, 5, 3])
BLOCK = GridSpec((8, 8, 8), (15, 15, 15), (-52.5, -52.5, -52.5))
DETECTOR = (-75, -75, 100), (1, 0, 0), (0, 1, 0), (50, 50), (4, 4)
VIEW = DetectorGeometry((0, 0, -600), *DETECTOR)


def body_with_metal():
    densities = np.zeros((2, *BLOCK.shape))
    densities[0] = np.random.default_rng(0).uniform(0.2, 1.2, BLOCK.shape)
    densities[1, 5, 2:6, 3] = 4.5
    return densities


def run(method, histories, views=VIEW, seed=0, beam=BEAM, pose=None, collimator=None, **spec):
    spec = TransportSpec(beam, ["water", "Ti"], method=method, **spec)
    workspace = prepare_transport(BLOCK, views, spec, pose=pose, collimator=collimator, device="cpu")
    return follow(workspace, body_with_metal(), histories, seed)


def assert_agree(one, other):
    """Within their standard errors, pixel by pixel and in sum, and those errors are small enough to tell."""
    gap, error = one.signal - other.signal, np.hypot(one.error, other.error)
    assert np.abs(gap / error).max() < 4.5
    assert abs(gap.sum()) < 5 * np.linalg.norm(error) < 0.03 * one.signal.sum()


def test_the_published_case_by_the_forced_estimator():
    kinds = published_case("forced", 1_200_000, device="cpu")
    np.testing.assert_allclose(kinds.sum(axis=0), PUBLISHED["all"], rtol=0.03)
    np.testing.assert_allclose(kinds, PUBLISHED_KINDS, rtol=0.06)


def test_the_published_case_by_the_analogue_estimator():
    """A region's single Rayleigh scatter takes 240 million histories, so the benchmark checks each alone."""
    kinds = published_case("analogue", 12_000_000, device="cpu")
    np.testing.assert_allclose(kinds.sum(axis=0), PUBLISHED["all"], rtol=0.03)
    np.testing.assert_allclose(kinds.sum(axis=1), np.sum(PUBLISHED_KINDS, axis=1), rtol=0.06)


@both_methods
def test_single_scatter_matches_a_quadrature(method):
    images = follow(LAYERED.prepare(method, device="cpu"), LAYERED.densities, HISTORIES[method])
    found, error, expected = images.signal[0, :2], images.error[0, :2], LAYERED.integrate(LAYERED.layers)
    assert (np.abs(found - expected) < 4 * error + 0.003 * expected).all()
    np.testing.assert_allclose(found.sum(axis=(1, 2)), expected.sum(axis=(1, 2)), rtol=0.012)


@both_methods
def test_energy_is_conserved(method):
    energies = run(method, 10_000, beam=dpt.Spectrum([70], [1])).energies
    assert energies.min() > 5
    assert energies.sum() == pytest.approx(70, rel=1e-5)


@pytest.mark.parametrize(
    ("formula", "kev"), [("H2O", 15), ("H2O", 60), ("Ti", 100), ("Pb", 90), ("H2O", 700)]
)
def test_a_slab_lets_through_what_other_tables_say(formula, kev):
    per_mm = xraydb.material_mu(formula, 1000.0 * kev, density=1) / 10
    spec = TransportSpec(dpt.Spectrum([kev], [1]), [Material(formula, 1)], method="analogue")
    view = ParallelGeometry((0, 0, 1), (0, 0, 100), (1, 0, 0), (0, 1, 0), (50, 50), (1, 1))
    workspace = prepare_transport(BLOCK, view, spec, device="cpu")
    unscattered = follow(workspace, np.full(BLOCK.shape, 1 / (120 * per_mm)), 400_000).energies[0, 1]
    assert -np.log(unscattered / kev) == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize(
    "options",
    [
        {"detector": "counting"},
        {
            "views": ParallelGeometry(
                (0.28, 0, 0.96), (75, -75, 100), (-1, 0, 0), (0.28, 0.96, 0), (50, 50), (4, 4)
            )
        },
        {"views": CylindricalGeometry((0, 0, -600), *DETECTOR, 250)},
        {"views": DetectorGeometry((0, 0, -50), (-30, -30, 40), (1, 0, 0), (0, 1, 0), (20, 20), (4, 4))},
        {"collimator": Collimator(30, 400, (40, 0)), "pose": se3_exp([5, 0, -20, 0.3, 0.2, 0.5])},
        {"beam": dpt.Spectrum([20, 800], [1, 1])},
    ],
    ids=["counting", "skewed parallel", "cylinder", "inside", "collimated", "hard"],
)
def test_both_estimators_have_one_mean(options):
    assert_agree(run("forced", 400_000, **options), run("analogue", 1_500_000, seed=1, **options))


@both_methods
def test_the_spread_over_thirty_seeds_is_the_stated_error(method):
    runs = [run(method, 10_000, seed=seed) for seed in range(30)]
    spread = np.var([one.signal for one in runs], axis=0, ddof=1)
    stated = np.mean([one.error**2 for one in runs], axis=0)
    assert np.sqrt(np.mean(spread / stated)) == pytest.approx(1, abs=0.1)


def test_the_kinds_add_up_to_the_whole():
    whole, kinds = run("forced", 5000), run("forced", 5000, by_kind=True)
    np.testing.assert_allclose(kinds.signal.sum(axis=1), whole.signal, rtol=1e-6)


def test_two_halves_of_a_field_add_up_to_the_whole():
    left, right = (
        run("forced", 200_000, seed=x + 50, collimator=Collimator(100, 200, (x, 0))) for x in (-50, 50)
    )
    both = left._replace(signal=left.signal + right.signal, error=np.hypot(left.error, right.error))
    assert_agree(both, run("forced", 400_000))
    assert left.signal[..., 0].sum() > 1.5 * left.signal[..., -1].sum()


def test_the_signal_does_not_depend_on_how_a_body_is_cut_into_voxels():
    """The fine grid is mirrored and has vacuum around it, so every cell and bound differs."""
    fine = np.pad(np.kron(body_with_metal(), np.ones((1, 3, 2, 5))), [(0, 0), (2, 1), (0, 9), (3, 3)])
    grid = GridSpec(fine.shape[1:], (3, 7.5, 5), (67.5, -56.25, -67.5), (-1, 0, 0, 0, 1, 0, 0, 0, 1))
    workspace = prepare_transport(grid, VIEW, TransportSpec(BEAM, ["water", "Ti"]), device="cpu")
    assert_agree(follow(workspace, fine[..., ::-1], 400_000, 1), run("forced", 400_000))


def test_metal_adds_few_steps_to_a_flight(monkeypatch):
    """Against one bound for the whole volume, gold at 40 keV would take 900 times the steps."""
    grid = GridSpec((48, 48, 48), (2, 2, 2), (-47, -47, -47))
    spec = TransportSpec(dpt.Spectrum([40], [1]), ["water", "Au"], method="analogue")
    workspace = prepare_transport(grid, VIEW, spec, backend="reference")
    uniform, draws = dpt._reference.transport._uniform, []
    monkeypatch.setattr(
        dpt._reference.transport, "_uniform", lambda s, i: draws.append(len(s)) or uniform(s, i)
    )
    densities, counts = np.stack([np.ones(grid.shape), np.zeros(grid.shape)]), []
    for gold in (0, 19.3):
        densities[1, 20:26, 20:26, 20:26] = densities[1, 5:43, 30, 11] = gold
        follow(workspace, densities, 4000)
        counts.append(sum(draws) - sum(counts))
    assert counts[0] < counts[1] < 1.5 * counts[0]
