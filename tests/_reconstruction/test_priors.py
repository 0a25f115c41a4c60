"""Weights, support, bounds and a first estimate, against SciPy's solvers on the system's matrix."""

from functools import cache

import numpy as np
import pytest
from scipy import optimize
from support.devices import targets
from support.scans import CONE, MU, ball_depths, centred_grid, distances_from

import dpt
from dpt.backends import Formula
from dpt.contracts import ContractError
from dpt.geometry import circular_views

ITERATIVE = ["cgls", "sart", "tv", "poisson"]
VIEWS = circular_views(15 * np.arange(12), shape=(1, 11), spacing_mm=(1.5, 1.5), **CONE)
GRID = centred_grid((1, 5, 6), 1.6)
TRUTH = np.where(distances_from(GRID, (1, 0, 0)) < 3, 0.3, 0)
SUPPORT = distances_from(GRID, (0.5, 0, 0)) < 3.6
RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.uniform(0.2, 3, (12, 1, 11)) * (RANDOM.random((12, 1, 11)) > 0.2)
NOISE = RANDOM.normal(0, 0.05, (12, 1, 11))


@cache
def matrix():
    columns = [dpt.render(dpt.Volume(e.reshape(GRID.shape), GRID, "per_mm"), VIEWS) for e in np.eye(30)]
    return np.reshape(columns, (30, -1)).T.astype(float)


def measured():
    return (matrix() @ TRUTH.ravel()).reshape(12, 1, 11) + NOISE


def solve(method, depths=None, **options):
    depths = measured() if depths is None else depths
    if method == "poisson":
        options |= {"counts": 50 * np.exp(-depths), "open_beam": 50}
    return dpt.reconstruct(depths, VIEWS, GRID, method=method, **{"iterations": 2, **options}).values


def least_squares(weights, support, bounds):
    roots, expected = np.sqrt(weights).ravel(), np.zeros(GRID.shape)
    system = roots[:, None] * matrix()[:, support.ravel()]
    expected[support] = optimize.lsq_linear(system, roots * measured().ravel(), bounds, method="bvls").x
    return expected


@pytest.mark.parametrize(
    ("method", "bounds"),
    [("cgls", None), ("cgls", (0, 0.29)), ("cgls", (0.02, None)), ("tv", (0.02, 0.29)), ("tv", (None, 0.29))],
)
def test_least_squares_reaches_the_weighted_minimum_within_support_and_bounds(method, bounds):
    low, high = bounds or (None, None)
    expected = least_squares(WEIGHTS, SUPPORT, (-np.inf if low is None else low, high or np.inf))
    options = (
        {"iterations": 40} if method == "cgls" else {"iterations": 100, "subsets": 1, "regularisation": 0}
    )
    found = solve(method, weights=WEIGHTS, support=SUPPORT, bounds=bounds, **options)
    np.testing.assert_allclose(found, expected, atol=5e-4)


def test_poisson_reaches_the_weighted_likelihood_s_maximum():
    counts, weights = 50 * np.exp(-measured()).ravel(), WEIGHTS.ravel()

    def objective(x):
        depths = matrix() @ x
        return weights @ (50 * np.exp(-depths) + counts * depths), (
            weights * (counts - 50 * np.exp(-depths))
        ) @ matrix()

    limits = [(0, 0.29 * inside) for inside in SUPPORT.ravel()]
    expected = optimize.minimize(objective, np.zeros(30), jac=True, bounds=limits, options={"ftol": 1e-15}).x
    options = {"weights": WEIGHTS, "support": SUPPORT, "bounds": (0, 0.29), "regularisation": 0, "subsets": 1}
    np.testing.assert_allclose(solve("poisson", iterations=100, **options).ravel(), expected, atol=1e-3)


def test_sart_weights_each_ray_besides_its_length():
    lengths = matrix().sum(axis=1)
    weights = WEIGHTS.ravel() / np.maximum(lengths, 1.6)
    expected = matrix().T @ (weights * measured().ravel()) / (matrix().T @ (weights * lengths))
    np.testing.assert_allclose(
        solve("sart", weights=WEIGHTS, subsets=1, iterations=1).ravel(), expected, atol=1e-6
    )


@pytest.mark.parametrize(("backend", "device"), targets(Formula.TV_STEP))
@pytest.mark.parametrize("method", ITERATIVE)
def test_every_method_and_back_end_keeps_to_the_support_and_the_bounds(method, backend, device):
    options = {"weights": WEIGHTS, "support": SUPPORT, "bounds": (0.0625, 0.25), "initial": TRUTH + 0.1}
    found = solve(method, backend=backend, device=device, **options)
    assert not found[~SUPPORT].any() and found[SUPPORT].min() >= 0.0625 and found.max() == 0.25
    np.testing.assert_allclose(found, solve(method, device="cpu", **options), atol=1e-4)


@pytest.mark.parametrize("method", ITERATIVE)
def test_a_ray_of_no_weight_or_under_a_mask_is_left_out_whatever_its_value(method):
    kept = WEIGHTS > 0
    expected = solve(method, weights=kept)
    for value in (np.nan, np.inf, -40):
        spoilt = np.where(kept, measured(), value)
        np.testing.assert_array_equal(solve(method, spoilt, weights=kept), expected)
    np.testing.assert_array_equal(solve(method, np.ma.array(spoilt, mask=~kept)), expected)
    with pytest.raises(ContractError, match="holds nan in view"):
        solve(method, np.where(kept, np.nan, 0), weights=kept)


@pytest.mark.parametrize("method", ITERATIVE)
def test_the_scale_of_the_weights_does_not_matter(method):
    np.testing.assert_allclose(solve(method, weights=64.0), solve(method), atol=1e-6)


@pytest.mark.parametrize("method", ITERATIVE)
def test_a_start_at_the_solution_stays_there(method):
    options = {"regularisation": 0} if method in ("tv", "poisson") else {}
    found = solve(method, measured() - NOISE, initial=dpt.Volume(TRUTH, GRID, "per_mm"), **options)
    np.testing.assert_allclose(found, TRUTH, atol=1e-5)


@pytest.mark.parametrize("method", ["cgls", "tv"])
def test_a_checkpoint_knows_its_priors(method, tmp_path):
    options = {"weights": WEIGHTS, "support": SUPPORT, "bounds": (0, 0.25), "initial": TRUTH, "device": "cpu"}
    solve(method, checkpoint=tmp_path / "run.npz", **options)
    for name in ("weights", "support", "bounds", "initial"):
        with pytest.raises(ContractError, match=f"differs in its ({name}|images)"):
            solve(method, checkpoint=tmp_path / "run.npz", **{**options, name: None})
    resumed = solve(method, checkpoint=tmp_path / "run.npz", iterations=5, **options)
    np.testing.assert_array_equal(resumed, solve(method, iterations=5, **options))


@pytest.mark.parametrize("method", ["cgls", "tv"])
def test_rays_through_metal_leave_no_streaks_without_weight(method):
    views = circular_views(2 * np.arange(180), shape=(1, 96), spacing_mm=(0.8, 0.8), **CONE)
    grid, pins = centred_grid((1, 44, 44), 1), [(-7, 2, 0), (8, -3, 0)]
    metal = sum(ball_depths(views, pin, 2, mu=1.0) for pin in pins)
    # The beam hardens in metal, and then scatter is all that is left.
    depths = -np.log(np.exp(-ball_depths(views, (0, 0, 0), 20) - metal) + 0.03 * (metal > 0))
    tissue = (distances_from(grid, (0, 0, 0)) < 17) & np.all(
        [distances_from(grid, pin) > 4 for pin in pins], 0
    )
    plain, weighted = (
        np.abs(dpt.reconstruct(depths, views, grid, method=method, weights=weights).values[tissue] / MU - 1)
        for weights in (None, metal == 0)
    )
    assert plain.max() > 0.5 and np.sqrt(np.mean(weighted**2)) < 0.02
    assert method == "cgls" or weighted.max() < 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": -WEIGHTS}, "not negative"),
        ({"weights": np.full(11, np.nan)}, "weights holds nan"),
        ({"weights": 0}, "0 everywhere"),
        ({"weights": np.ones(5)}, "must broadcast"),
        ({"support": TRUTH}, "a boolean array"),
        ({"support": SUPPORT[0]}, r"the grid needs \(1, 5, 6\)"),
        ({"support": TRUTH > 1}, "False everywhere"),
        ({"bounds": 0.1}, r"\(lowest, highest\)"),
        ({"bounds": (0.1, 0)}, "under the highest"),
        ({"bounds": (0, np.nan)}, "under the highest"),
        ({"initial": TRUTH[0]}, "the grid needs"),
        ({"initial": TRUTH + np.inf}, "not finite"),
        ({"initial": dpt.Volume(TRUTH, centred_grid(GRID.shape, 1), "per_mm")}, "another grid"),
        ({"method": "fdk", "weights": WEIGHTS}, "'fdk' takes no weights"),
    ],
)
def test_bad_priors_are_named(options, message):
    with pytest.raises(ContractError, match=message):
        dpt.reconstruct(measured(), VIEWS, GRID, **{"method": "tv", **options})
