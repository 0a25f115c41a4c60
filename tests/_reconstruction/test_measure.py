"""Region means and their standard errors, against analytic scans with many draws of the noise."""

import numpy as np
import pytest
from support.scans import CONE, ball_depths, centred_grid, distances_from, rod_depths

import dpt
from dpt._scan import as_scan
from dpt.contracts import ContractError, ResultNotice
from dpt.geometry import circular_views

GRID = centred_grid((1, 48, 48), 1)
VIEWS = circular_views(4.0 * np.arange(45), shape=(1, 48), spacing_mm=(1, 1), parallel=True)
DISCS = [((0, 0, 0), 22, 0.03), ((8, 3, 0), 6, 0.01), ((-9, -4, 0), 5, -0.01)]
REGIONS = np.array([distances_from(GRID, at) < 4 for at in ((0, 12, 0), (8, 3, 0), (-9, -4, 0))])
MEANS = np.array([0.03, 0.04, 0.02])


def draw(seed, views=VIEWS):
    depths = sum(ball_depths(views, *disc) for disc in DISCS)
    return as_scan(
        None, views, counts=np.random.default_rng(seed).poisson(2e3 * np.exp(-depths)), open_beam=2e3
    )


@pytest.mark.parametrize("has_counts", [True, False])
def test_the_errors_are_as_stated_though_the_volume_is_smoothed_too_much(has_counts):
    volume, scores = dpt.reconstruct(draw(99), GRID, method="tv", regularisation=8), []
    for scan in map(draw, range(8)):
        found = dpt.measure(scan if has_counts else dpt.io.Scan(scan.depths[:], scan.views), volume, REGIONS)
        scores.append((found.mean - MEANS) / found.standard_error)
    assert 0.67 < np.sqrt(np.mean(np.square(scores))) < 1.3
    assert abs(volume.values[REGIONS[2]].mean() - MEANS[2]) > 5 * found.standard_error[2]


def test_labels_name_the_same_regions_as_masks():
    volume = dpt.reconstruct(draw(0), GRID)
    labelled = dpt.measure(draw(0), volume, np.tensordot([2, 5, 7], REGIONS, 1))
    assert labelled.labels.tolist() == [2, 5, 7]
    assert labelled.mean[1] == dpt.measure(draw(0), volume, REGIONS[1]).mean[0]


def test_matter_outside_the_volume_is_not_counted_in():
    views = circular_views(6.0 * np.arange(60), shape=(10, 48), spacing_mm=(1.6, 1.6), **CONE)
    counts = np.random.default_rng(0).poisson(1e4 * np.exp(-rod_depths(views, (1, 0), 20)))
    scan, grid = as_scan(None, views, counts=counts, open_beam=1e4), centred_grid((4, 20, 20), 1)
    found = dpt.measure(scan, dpt.reconstruct(scan, grid), distances_from(grid, (0, 0, 0)) < 4)
    assert abs(found.mean[0] - 0.02) < 3 * found.standard_error[0] < 0.05 * 0.02


def test_a_short_arc_widens_the_errors_and_says_so():
    scan = draw(0, VIEWS[:18])
    with pytest.warns(ResultNotice, match="do not determine every region"):
        found = dpt.measure(scan, dpt.reconstruct(scan, GRID, method="tv", regularisation=1), REGIONS)
    assert (np.abs(found.mean - MEANS) < 3 * found.standard_error).all()


@pytest.mark.parametrize(
    ("regions", "message"),
    [
        (REGIONS[..., 1:], r"shape \(1, 48, 48\) are needed"),
        (0.5 * REGIONS[0], "whole labels"),
        (REGIONS & [[[[True]]], [[[False]]], [[[True]]]], "region 1 is empty"),
        (np.zeros(GRID.shape, int), "is empty"),
        (dpt.Volume(1 * REGIONS[0], centred_grid(GRID.shape, 2), "unknown"), "another grid"),
    ],
)
def test_bad_regions_are_named(regions, message):
    with pytest.raises(ContractError, match=message):
        dpt.measure(draw(0), dpt.Volume(np.zeros(GRID.shape), GRID, "per_mm"), regions)
