from functools import cache

import numpy as np
import pytest
from scipy import optimize, sparse
from scipy.sparse.linalg import lsqr
from support.devices import targets
from support.scans import CONE, MU, ball_depths, centred_grid, distances_from, small_scan

import dpt
from dpt._reconstruction import memory
from dpt._scan import as_scan
from dpt.backends import Formula
from dpt.contracts import ContractError, NumericalError
from dpt.geometry import circular_views, helical_views
from dpt.io import load_demo_scan

ITERATIVE = ["cgls", "sart", "tv", "poisson"]


def photons(depths, method):
    return {"counts": 1e5 * np.exp(-depths), "open_beam": 1e5} if method == "poisson" else {}


def projected(volume, views):
    """dpt.render refuses negative values, so the two signs are projected apart."""
    above, below = (dpt.Volume(np.maximum(s * volume.values, 0), volume.grid, "per_mm") for s in (1, -1))
    return dpt.render(above, views) - dpt.render(below, views)


@cache
def tiny_system():
    """Views, a grid, their matrix, and a true volume."""
    views = circular_views(15 * np.arange(12), shape=(1, 11), spacing_mm=(1.5, 1.5), **CONE)
    grid = centred_grid((1, 5, 6), (1.6, 1.6, 1.6))
    columns = [dpt.render(dpt.Volume(e.reshape(grid.shape), grid, "per_mm"), views) for e in np.eye(30)]
    truth = np.where(distances_from(grid, (1, 0, 0)) < 3, 0.3, 0).ravel()
    return views, grid, np.reshape(columns, (30, -1)).T.astype(float), truth


def noisy_depths():
    _, _, matrix, truth = tiny_system()
    return matrix @ truth + np.random.default_rng(0).normal(0, 0.05, len(matrix))


def solved(depths, **options):
    views, grid, _, _ = tiny_system()
    return dpt.reconstruct(
        None if depths is None else depths.reshape(12, 1, 11), views, grid, **options
    ).values.ravel()


@pytest.mark.parametrize("iterations", [1, 3, 200])
def test_cgls_follows_scipy_s_lsqr_and_stays_at_the_minimum(iterations):
    expected = lsqr(sparse.csr_array(tiny_system()[2]), noisy_depths(), atol=0, btol=0, iter_lim=iterations)[
        0
    ]
    np.testing.assert_allclose(
        solved(noisy_depths(), method="cgls", iterations=iterations), expected, atol=2e-5
    )


def test_one_subset_of_sart_is_the_textbook_update():
    matrix, depths = tiny_system()[2], noisy_depths()
    weights, expected = 1 / np.maximum(matrix.sum(axis=1), 1.6), np.zeros(30)
    for _ in range(3):
        change = matrix.T @ (weights * (depths - matrix @ expected))
        expected = np.maximum(expected + change / (matrix.T @ (weights * matrix.sum(axis=1))), 0)
    np.testing.assert_allclose(solved(depths, method="sart", subsets=1, iterations=3), expected, atol=1e-6)


def test_without_regularisation_tv_is_non_negative_least_squares():
    found = solved(noisy_depths(), method="tv", regularisation=0, subsets=1, iterations=250)
    np.testing.assert_allclose(found, optimize.nnls(tiny_system()[2], noisy_depths())[0], atol=2e-4)


def least(objective):
    options = {"ftol": 1e-15, "gtol": 1e-10, "maxfun": 10**5}
    return optimize.minimize(objective, np.full(30, 0.1), bounds=[(0, None)] * 30, options=options).x


def test_tv_reaches_the_minimum_of_its_documented_objective():
    (views, _, matrix, _), depths = tiny_system(), noisy_depths()
    noise = as_scan(depths.reshape(12, 1, 11), views).noise(weighted=False)
    weight = noise * np.sqrt(matrix.sum() * 1.6 / 2 / 30)

    def objective(x, smoothing=1e-9):
        image = x.reshape(5, 6)
        across, down = np.diff(image, axis=1, append=image[:, -1:]), np.diff(image, axis=0, append=image[-1:])
        return (
            np.sum((matrix @ x - depths) ** 2) / 2 + weight * np.sqrt(across**2 + down**2 + smoothing).sum()
        )

    found, expected = (
        solved(depths, method="tv", regularisation=1, subsets=1, iterations=150),
        least(objective),
    )
    assert objective(found, 0) <= objective(expected, 0)
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_subsets_reach_the_same_minimum_as_one():
    options = {"method": "tv", "regularisation": 1, "iterations": 150}
    np.testing.assert_allclose(
        solved(noisy_depths(), subsets=4, **options),
        solved(noisy_depths(), subsets=1, **options),
        atol=2e-4,
    )


@cache
def noisy_discs(photons):
    views = circular_views(3.0 * np.arange(60), shape=(1, 64), spacing_mm=(1, 1), parallel=True)
    grid, discs = centred_grid((1, 64, 64), 1), [((0, 0, 0), 28, 0.04), ((9, 4, 0), 8, 0.03)]
    truth = sum(mu * np.clip(radius + 0.5 - distances_from(grid, at), 0, 1) for at, radius, mu in discs)
    counts = np.random.default_rng(4).poisson(photons * np.exp(-sum(ball_depths(views, *d) for d in discs)))
    return {"depths": None, "views": views, "grid": grid, "counts": counts, "open_beam": photons}, truth


def test_by_default_poisson_stops_soon_and_within_a_percent_of_its_minimum():
    options, seen = noisy_discs(2000)[0] | {"method": "poisson", "regularisation": 1.5}, []
    found = dpt.reconstruct(**options, callback=seen.append).values
    minimum = dpt.reconstruct(**options, iterations=60).values
    assert seen[-1].done == seen[-1].total <= 12
    assert np.linalg.norm(found - minimum) < 0.01 * np.linalg.norm(minimum)


@pytest.mark.parametrize(("method", "photons"), [("tv", 3000), ("poisson", 200)])
def test_held_out_views_choose_a_weight_that_is_as_good_as_the_best(method, photons):
    scan, truth = noisy_discs(photons)
    chosen, *others = (
        np.linalg.norm(dpt.reconstruct(**scan, method=method, regularisation=factor).values - truth)
        for factor in (None, 0.5, 1, 1.4, 2, 4)
    )
    assert chosen < 1.05 * min(others) < max(others)


@pytest.mark.parametrize("beam_shape", [(), (1, 11), (12, 1, 1)])
def test_poisson_reaches_the_most_likely_volume_though_some_pixels_count_nothing(beam_shape):
    matrix, truth = tiny_system()[2:]
    random = np.random.default_rng(1)
    beam = random.uniform(8, 12, beam_shape)
    beams = np.broadcast_to(beam, (12, 1, 11)).ravel()
    counts = random.poisson(beams * np.exp(-matrix @ truth))
    assert (counts == 0).any()
    expected = least(lambda x: np.sum(beams * np.exp(-matrix @ x) + counts * (matrix @ x)))
    options = {"method": "poisson", "regularisation": 0, "subsets": 1, "iterations": 250}
    found = solved(None, counts=counts.reshape(12, 1, 11), open_beam=beam, **options)
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("method", ITERATIVE)
def test_the_defaults_reconstruct_a_ball_from_a_helix(method):
    views = helical_views(
        15 * np.arange(60), rise_per_turn_mm=14, shape=(14, 32), spacing_mm=(1.6, 1.6), **CONE
    )
    grid, depths = centred_grid((18, 20, 22), (1.3, 1.4, 1.5)), ball_depths(views, (1, -1, 0), 11)
    values = dpt.reconstruct(depths, views, grid, method=method, **photons(depths, method)).values
    distances = distances_from(grid, (1, -1, 0))
    assert values[distances < 8].mean() == pytest.approx(MU, rel=0.02)
    assert values[distances < 8].std() < 0.1 * MU
    assert abs(values[distances > 13].mean()) < 0.01 * MU
    assert method == "cgls" or values.min() >= 0


@pytest.mark.parametrize(("backend", "device"), targets(Formula.TV_STEP))
def test_every_back_end_gives_the_same_volume(backend, device):
    counts = 100 * np.exp(-noisy_depths()).reshape(12, 1, 11)
    options = {"method": "poisson", "counts": counts, "open_beam": 100, "iterations": 3}
    found = solved(None, backend=backend, device=device, **options)
    np.testing.assert_allclose(found, solved(None, **options), atol=1e-4)


@pytest.mark.parametrize("method", ["cgls", "sart", "tv"])
def test_the_defaults_do_not_depend_on_the_scale_of_the_data(method):
    expected = solved(noisy_depths(), method=method, iterations=4)
    np.testing.assert_allclose(
        solved(noisy_depths() / 1024, method=method, iterations=4) * 1024, expected, atol=1e-6
    )


@pytest.mark.parametrize("method", ITERATIVE)
def test_an_empty_scan_gives_an_empty_volume(method):
    depths = np.zeros((12, 1, 11))
    assert not solved(depths, method=method, iterations=2, **photons(depths, method)).any()


def test_poisson_beats_least_squares_on_few_photons_through_a_dense_object():
    _, views, grid = small_scan()
    truth = 10 * MU * (distances_from(grid, (1, -1, 0)) < 11)
    counts = np.random.default_rng(0).poisson(
        60 * np.exp(-dpt.render(dpt.Volume(truth, grid, "per_mm"), views))
    )
    errors = [
        np.linalg.norm(
            dpt.reconstruct(None, views, grid, method=m, counts=counts, open_beam=60).values - truth
        )
        for m in ("poisson", "cgls", "fdk")
    ]
    assert errors[0] < 0.6 * min(errors[1:])


def test_from_thirty_views_of_the_walnut_tv_predicts_the_others_best():
    scan = load_demo_scan()
    depths = scan.depths.reshape(120, 64, 2, 64, 2).mean(axis=(2, 4))
    views = [view.bin(2) for view in scan.views]
    errors = {
        method: np.std(
            projected(dpt.reconstruct(depths[::4], views[::4], method=method), views[2::4]) - depths[2::4]
        )
        for method in ("fdk", "cgls", "tv")
    }
    assert errors["tv"] < 0.7 * min(errors["fdk"], errors["cgls"])


def test_a_scan_stands_for_its_depths_and_views():
    options, _ = noisy_discs(2000)
    scan = as_scan(None, options["views"], counts=options["counts"], open_beam=2000)
    found = dpt.reconstruct(scan, options["grid"], method="poisson", iterations=1)
    np.testing.assert_array_equal(
        found.values, dpt.reconstruct(**options, method="poisson", iterations=1).values
    )
    with pytest.raises(TypeError, match="iteration'"):
        dpt.reconstruct(scan, iteration=3)


@pytest.mark.parametrize("method", ["cgls", "tv"])
def test_a_callback_sees_each_iteration_and_can_end_the_run(method):
    seen = []

    def watch(progress):
        seen.append((progress.done, progress.total, progress.misfit, progress.volume().values.ravel()))
        return progress.done == 3

    found = solved(noisy_depths(), method=method, iterations=9, callback=watch)
    assert [entry[:2] for entry in seen] == [(1, 9), (2, 9), (3, 9)]
    assert 1 > seen[0][2] > seen[2][2] > 0
    np.testing.assert_array_equal(found, seen[2][3])
    np.testing.assert_array_equal(seen[1][3], solved(noisy_depths(), method=method, iterations=2))


@pytest.mark.parametrize("method", ["fdk", *ITERATIVE])
def test_the_images_are_left_as_they_were_and_may_be_read_only(method):
    depths, views, grid = small_scan()
    before = depths.copy()
    depths.flags.writeable = False
    options = {} if method == "fdk" else {"iterations": 1}
    dpt.reconstruct(depths, views, grid, method=method, **options, **photons(depths, method))
    np.testing.assert_array_equal(depths, before)


@pytest.mark.parametrize("method", ["fdk", "tv"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e300])
def test_a_value_that_is_not_finite_is_refused_by_its_view(method, bad):
    depths, views, grid = small_scan()
    depths = depths.astype(float)
    depths[17, 3, 5] = bad
    with pytest.raises(ContractError, match="in view 17, at row 3 and column 5"):
        dpt.reconstruct(depths, views, grid, method=method)


ONES = np.ones((24, 20, 24))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"depths": ONES[:23]}, "23 images, but the geometry has 24 views"),
        ({"depths": ONES.swapaxes(1, 2)}, r"shape \(24, 20\), but the views have \(20, 24\)"),
        ({"depths": None}, "depths is None"),
        ({"depths": ONES + 1j}, "real numbers"),
        ({"grid": (8, 8, 8)}, "GridSpec"),
        ({"grid": dpt.volumes.GridSpec((4, 4, 4), (1, 1, 1), (0, 0, 400))}, "no view sees the grid"),
        ({"method": "mlem"}, "one of 'fdk'"),
        ({"filter": "box"}, "one of 'ramp'"),
        ({"iterations": 3}, "'fdk' takes no iterations"),
        ({"method": "cgls", "regularisation": 1}, "an option of 'tv', 'poisson'"),
        ({"method": "cgls", "iterations": 0}, "iterations is 0"),
        ({"method": "sart", "iterations": 10**9}, "from 1 to 100,000"),
        ({"method": "sart", "subsets": 25}, "from 1 to 24"),
        ({"method": "tv", "regularisation": -1}, "not negative"),
        ({"method": "poisson"}, "needs raw counts"),
        ({"method": "poisson", "counts": ONES}, "without open_beam"),
        ({"method": "poisson", "counts": ONES, "open_beam": 0}, "above zero"),
        ({"method": "poisson", "counts": ONES, "open_beam": np.ones(7)}, "must broadcast"),
        ({"callback": 3}, "a function"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    _, views, grid = small_scan()
    with pytest.raises(ContractError, match=message):
        dpt.reconstruct(**{"depths": ONES, "views": views, "grid": grid, **arguments})


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("method", ["fdk", "cgls", "tv"])
def test_overflow_is_an_error_not_a_volume(method):
    views = circular_views(15 * np.arange(24), shape=(20, 24), spacing_mm=(1e-3, 1e-3), **CONE)
    with pytest.raises(NumericalError):
        dpt.reconstruct(3e38 * ONES, views, method=method)


@pytest.mark.parametrize(("method", "estimate"), [("fdk", 4), ("cgls", 20), ("sart", 12), ("tv", 28)])
def test_a_job_that_will_not_fit_is_refused_with_its_estimate(method, estimate, monkeypatch):
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 2e9)
    depths, views, _ = small_scan()
    with pytest.raises(ContractError, match=f"needs about {estimate} GB of memory, but 2 GB is free"):
        dpt.reconstruct(depths, views, centred_grid((1000,) * 3, 0.03), method=method, device="cpu")
