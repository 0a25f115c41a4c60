import tracemalloc

import numpy as np
import pytest

from dpt._counts import counts_to_depths
from dpt.contracts import ContractError


def make_scan(dtype, shape=(5, 131, 257)):
    rng = np.random.default_rng(0)
    flat, dark = rng.uniform(3000, 4000, shape[1:]), rng.uniform(90, 110, shape[1:])
    return rng.integers(80, 4000, shape).astype(dtype), flat, dark


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "i8", "f4", "f8"])
def test_depths_follow_the_formula_whatever_the_chunks_and_the_layout(dtype):
    counts, flat, dark = make_scan(dtype)
    depths, lit = counts_to_depths(counts, flat, dark), counts > dark + 5
    np.testing.assert_allclose(depths[lit], -np.log(((counts - dark) / (flat - dark))[lit]), atol=3e-6)
    for rows in (slice(0, 1), slice(7, 90), slice(None, None, -3)):
        assert np.array_equal(counts_to_depths(counts[:, rows], flat[rows], dark[rows]), depths[:, rows])
    assert np.array_equal(counts_to_depths(np.asfortranarray(counts), flat, dark), depths)
    assert counts_to_depths(counts[1, 2, 3], flat[2, 3], dark[2, 3]) == depths[1, 2, 3]


@pytest.mark.parametrize(
    ("counts", "flat", "options", "transmission"),
    [
        (0, 1000, {}, 0.5 / 1000),
        (-3.0, 20, {}, 0.5 / 20),
        (100, 1099.99, {"dark": 99.99}, 0.5 / 1000),
        (0.01, 1000, {}, 1e-5),
        (0.05, 1, {}, 0.05),
        (0.0, 1, {}, 1e-6),
        (0.0, 6000, {"floor": 30}, 30 / 6000),
        (1e-38, 1e6, {}, 1 / np.finfo(np.float32).max),
    ],
)
def test_only_what_counted_nothing_meets_the_floor(counts, flat, options, transmission):
    assert counts_to_depths(counts, flat, **options) == pytest.approx(-np.log(transmission), rel=1e-6)


def test_a_scan_is_converted_in_place_with_little_scratch():
    counts, flat, dark = make_scan("f4", (200, 131, 257))
    expected = counts_to_depths(counts, flat, dark)
    tracemalloc.start()
    assert counts_to_depths(counts, flat, dark, out=counts) is counts
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(counts, expected) and peak < counts.nbytes / 8


def test_a_dead_pixel_gets_no_depth_and_a_warning():
    with pytest.warns(UserWarning, match="at 1 pixels"):
        np.testing.assert_allclose(
            counts_to_depths([[20, 20]] * 2, [110, 10], 10), [[np.log(10), 0]] * 2, 1e-6
        )


@pytest.mark.parametrize(
    ("counts", "flat", "dark", "words"),
    [
        (np.pad([[np.nan]], (300, 2)), 1, 0, r"counts holds nan at \(300, 300\)"),
        ([1, 2], [9, np.inf], 0, "flat holds inf"),
        (np.ones((4, 2, 3)), np.ones((2, 2, 3)), 0, r"flat.mean\(axis=0\)"),
        ([1, 2], 3, 100, "swapped"),
        (np.ma.masked_equal([1, 2], 1), 3, 0, "masked"),
        ([1, 2], None, 0, "flat is None"),
    ],
)
def test_bad_input_is_named(counts, flat, dark, words):
    with pytest.raises(ContractError, match=words):
        counts_to_depths(counts, flat, dark)
