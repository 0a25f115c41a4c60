import gudhi
import numpy as np
import pytest
import warp as wp
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from support.cubins import compiled_resources
from support.devices import targets
from support.persistence import KINDS, grid_call, pairs_of, random_values

import dpt
from dpt.backends import Formula
from dpt.contracts import ContractError, NumericalError
from dpt.kernels.h0_bars import counts_to_offsets, listing_kernel
from dpt.kernels.h0_grid import descent_kernel, merge_kernel
from dpt.persistence import grid_h0, grid_h0_pairs, prepare_grid_h0

everywhere = pytest.mark.parametrize(("backend", "device"), targets(Formula.GRID_H0_PAIRS))
in_kernels = pytest.mark.parametrize(("backend", "device"), targets(Formula.GRID_H0_PAIRS, reference=False))
both_connectivities = pytest.mark.parametrize("connectivity", ["face", "full"])
both_filtrations = pytest.mark.parametrize("filtration", ["sublevel", "superlevel"])


def assert_matches_gudhi(values, connectivity, filtration, **options):
    sign = -1.0 if filtration == "superlevel" else 1.0
    cells = "vertices" if connectivity == "face" else "top_dimensional_cells"
    cubes = gudhi.CubicalComplex(**{cells: sign * values.astype(float)})
    cubes.compute_persistence(homology_coeff_field=2)
    bars = grid_h0(values, connectivity=connectivity, filtration=filtration, **options)
    expected = sorted(map(tuple, sign * cubes.persistence_intervals_in_dimension(0)))
    assert sorted(zip(bars.births, bars.deaths, strict=True)) == expected


@everywhere
@both_connectivities
@both_filtrations
def test_bars_match_gudhi(backend, device, connectivity, filtration):
    for shape in ((23, 37), (9, 11, 13)):
        for kind in ("smooth", "ties"):
            assert_matches_gudhi(
                random_values(kind, shape), connectivity, filtration, backend=backend, device=device
            )


@both_connectivities
def test_bars_of_a_real_ct_match_gudhi(data, connectivity):
    chest = dpt.load_volume(data / "ct/chest/ct_small.nii.gz").values
    assert_matches_gudhi(chest[::4, ::3, ::3], connectivity, "superlevel")


@in_kernels
@both_connectivities
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@given(
    shape=st.lists(st.integers(1, 6), min_size=1, max_size=2),
    width=st.integers(1, 35),
    kind=st.sampled_from(KINDS),
    filtration=st.sampled_from(["sublevel", "superlevel"]),
    threshold=st.sampled_from([0.0, 1.0]),
)
def test_voxels_equal_the_reference(
    backend, device, connectivity, dtype, shape, width, kind, filtration, threshold
):
    values = random_values(kind, (*shape, width), dtype)
    options = {"connectivity": connectivity, "filtration": filtration, "threshold": threshold}
    expected = pairs_of(values, "reference", **options)
    np.testing.assert_array_equal(pairs_of(values, backend, device, **options), expected)


@in_kernels
@both_connectivities
@pytest.mark.parametrize("kind", ["smooth", "ties"])
def test_racing_threads_agree_and_bars_count_components(set_threads, backend, device, connectivity, kind):
    values = random_values(kind, (83, 81, 85))
    set_threads(1)
    alone = pairs_of(values, "simd", connectivity=connectivity)
    set_threads(7)
    np.testing.assert_array_equal(pairs_of(values, backend, device, connectivity=connectivity), alone)
    births, deaths = np.append(values.ravel(), np.inf)[alone.T]
    structure = ndimage.generate_binary_structure(3, 1 if connectivity == "face" else 3)
    for level in (-1.5, -1.0, -0.5):
        assert np.sum((births <= level) & (level < deaths)) == ndimage.label(values <= level, structure)[1]


@pytest.mark.parametrize("shape", [(5, 9), (40, 41, 42)])
def test_cooperating_lanes_list_the_same_bars(request, shape):
    values = random_values("smooth", shape)
    expected = pairs_of(values)
    request.getfixturevalue("cooperating_lanes")
    np.testing.assert_array_equal(pairs_of(values, "portable"), expected)


@everywhere
@both_filtrations
def test_ties_go_to_the_lower_index_and_bars_come_longest_first(backend, device, filtration):
    sign = -1 if filtration == "superlevel" else 1
    values = sign * np.array([[0, 0, 2, 2, 1, 5, 0, 2, 1]])
    bars = grid_h0(values, filtration=filtration, backend=backend, device=device)
    assert bars.pairs.tolist() == [[0, -1], [6, 5], [4, 3], [8, 7]]
    assert (sign * bars.births).tolist() == [0, 0, 1, 1]
    assert (sign * bars.deaths).tolist() == [np.inf, 5, 2, 2]
    assert bars.lengths.tolist() == [np.inf, 5, 1, 1]
    assert len(grid_h0(values, filtration=filtration, threshold=1, backend=backend, device=device).pairs) == 2


@everywhere
def test_fp64_is_paired_in_fp64(backend, device):
    assert pairs_of(1 + 1e-12 * np.array([[1, 2, 0]]), backend, device).tolist() == [[0, 1], [2, -1]]


@everywhere
@pytest.mark.parametrize("shape", [(1, 1), (5, 7), (3, 4, 5)])
def test_the_densest_minima_fill_out_pairs_exactly(backend, device, shape):
    odd = np.indices(shape) % 2
    for connectivity, values in (("face", odd.sum(axis=0) % 2), ("full", odd.max(axis=0))):
        most = prepare_grid_h0(shape, connectivity=connectivity).max_bars
        assert len(pairs_of(values.astype(np.float32), backend, device, connectivity=connectivity)) == most


def test_grid_h0_takes_masks_views_and_read_only_arrays():
    mask = np.random.default_rng(0).random((12, 13)) < 0.4
    frozen = np.broadcast_to(mask.astype(np.float32), mask.shape)
    for values in (mask, mask.T, mask[::-1].astype(">i2"), mask.tolist(), frozen):
        assert len(grid_h0(values, filtration="superlevel").pairs) == ndimage.label(mask)[1]


def test_scratch_is_16_bytes_a_voxel():
    assert prepare_grid_h0((64, 64, 64)).scratch_bytes == pytest.approx(16 * 64**3, rel=2e-3)


@everywhere
def test_nan_is_named_and_nothing_is_written(backend, device):
    values = random_values("infinities", (4, 5, 6))
    values[1, 2, 3] = np.nan
    grid, call = grid_call(values, backend, device)
    with pytest.raises(ContractError, match=r"values\[1, 2, 3\] is NaN"):
        grid_h0_pairs(grid, **call)
    assert (call["out_pairs"].numpy() == -7).all() and call["out_count"].numpy() == -7


@everywhere
@both_filtrations
def test_an_unchecked_call_on_nan_stays_in_range_and_leaves_a_fault(backend, device, filtration):
    values = np.random.default_rng(0).integers(-(2**31), 2**31, (6, 7, 19), np.int32)
    values[::2, :, ::3], values[1::2, ::2] = -1, 2**31 - 1
    grid, call = grid_call(values.view(np.float32), backend, device, filtration=filtration)
    with np.errstate(invalid="ignore"):
        grid_h0_pairs(grid, validate=False, **call)
    pairs = call["out_pairs"].numpy()[: call["out_count"].numpy()[0]]
    assert pairs[:, 0].min() >= 0 and pairs.max() < values.size and np.sum(pairs < 0) == 1
    with pytest.raises(NumericalError, match="NaN"):
        call["workspace"].check_status()


@everywhere
def test_a_workspace_keeps_nothing_between_calls(backend, device):
    grid, call = grid_call(random_values("smooth", (5, 6, 20)), backend, device)
    grid_h0_pairs(grid, **call)
    second = random_values("ties", (5, 6, 20), seed=1)
    grid_h0_pairs(wp.array(second.ravel(), device=device), **call)
    np.testing.assert_array_equal(call["out_pairs"].numpy()[: call["out_count"].numpy()[0]], pairs_of(second))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((5,), {}, r"\(ny, nx\) or \(nz, ny, nx\)"),
        ((2, 2, 2, 2), {}, r"\(2, 2, 2, 2\)"),
        ((0, 3), {}, "ny in the shape of values"),
        ((3, 3), {"filtration": "up"}, "filtration"),
        ((3, 3), {"connectivity": 8}, "connectivity"),
        ((3, 3), {"threshold": -1}, "threshold"),
        ((3, 3), {"threshold": np.nan}, "threshold"),
    ],
)
def test_bad_arguments_are_named(shape, options, message):
    with pytest.raises(ContractError, match=message):
        grid_h0(np.zeros(shape), **options)


@pytest.mark.cubin
@pytest.mark.parametrize(
    "kernel",
    [counts_to_offsets]
    + [
        make(dtype)
        for make in (descent_kernel, merge_kernel, listing_kernel)
        for dtype in (wp.float32, wp.float64)
    ],
)
def test_kernels_compile_for_cuda_without_local_memory(kernel, tmp_path):
    for usage in compiled_resources(kernel, tmp_path):
        assert usage["LOCAL"] == 0 and usage["STACK"] <= 64 and usage["REG"] <= 80
