from concurrent.futures import ThreadPoolExecutor

import numpy as np
import persist0
import pytest
import warp as wp
from hypothesis import given
from hypothesis import strategies as st
from ripser import ripser
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import cdist
from support.cubins import compiled_resources
from support.devices import targets
from support.persistence import KINDS, dense_call, edges_of, symmetric

from dpt.backends import Backend, Formula, chain
from dpt.contracts import ContractError, NumericalError
from dpt.kernels.h0_prim import prim_kernel, sort_edges
from dpt.kernels.h0_symmetry import symmetry_kernel
from dpt.persistence import h0_batched, h0_edges, prepare_h0

everywhere = pytest.mark.parametrize(("backend", "device"), targets(Formula.H0_EDGES))
in_kernels = pytest.mark.parametrize(("backend", "device"), targets(Formula.H0_EDGES, reference=False))
both_types = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def kruskal(matrix):
    i, j = np.triu_indices(len(matrix), 1)
    order = np.lexsort((j, i, ~np.signbit(matrix[i, j]), matrix[i, j]))
    components = DisjointSet(range(len(matrix)))
    return [[i[edge], j[edge]] for edge in order if components.merge(i[edge], j[edge])]


@everywhere
@pytest.mark.parametrize("kind", KINDS)
def test_edges_equal_those_of_persist0(backend, device, kind):
    for points in (2, 3, 7, 31, 32, 33, 65, 130):
        matrices = symmetric(kind, 5, points)
        np.testing.assert_array_equal(edges_of(matrices, backend, device), persist0.h0_batched(matrices))


@in_kernels
@pytest.mark.parametrize("kind", KINDS)
def test_edges_equal_those_of_persist0_at_1500_points(backend, device, kind):
    matrices = symmetric(kind, 2, 1500)
    np.testing.assert_array_equal(edges_of(matrices, backend, device), persist0.h0_batched(matrices))


@everywhere
@both_types
@given(
    kind=st.sampled_from(KINDS), points=st.integers(2, 70), seed=st.integers(0, 999), checked=st.booleans()
)
def test_edges_equal_those_of_kruskal(backend, device, dtype, kind, points, seed, checked):
    matrices = symmetric(kind, 1, points, dtype, seed)
    assert edges_of(matrices, backend, device, checked)[0].tolist() == kruskal(matrices[0])


@pytest.mark.parametrize(("points", "dtype"), [(5, np.float32), (100, np.float32), (300, np.float64)])
def test_cooperating_lanes_give_the_same_edges(cooperating_lanes, points, dtype):
    matrices = np.concatenate([symmetric(kind, 1, points, dtype) for kind in ("smooth", "ties")])
    assert edges_of(matrices, "portable").tolist() == [kruskal(matrix) for matrix in matrices]


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_deaths_match_ripser_and_totals_match_scipy(metric):
    cloud = np.random.default_rng(1).normal(size=(120, 8))
    matrix = cdist(cloud, cloud, metric).astype(np.float32)
    np.fill_diagonal(matrix, 0)
    deaths = matrix[tuple(h0_batched(matrix[None])[0].T)]
    np.testing.assert_array_equal(deaths, ripser(matrix, maxdim=0, distance_matrix=True)["dgms"][0][:-1, 1])
    assert deaths.sum(dtype=float) == pytest.approx(
        minimum_spanning_tree(matrix.astype(float)).sum(), rel=1e-12
    )


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
def test_a_batch_equals_its_items_for_any_number_of_threads(set_threads, threads):
    matrices = symmetric("ties", 7, 290)
    alone = [h0_batched(matrix[None])[0] for matrix in matrices]
    set_threads(threads)
    np.testing.assert_array_equal(h0_batched(matrices), alone)


def test_callers_on_several_threads_do_not_disturb_each_other():
    batches = [symmetric("smooth", 4, 200, seed=seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(h0_batched, batches)), [h0_batched(b) for b in batches])


@everywhere
def test_fp64_values_that_differ_by_1e_12_pick_the_right_tree(backend, device):
    matrices = 1 + 1e-12 * np.array([[[0, 3, 2], [3, 0, 1], [2, 1, 0]]])
    assert edges_of(matrices, backend, device).tolist() == [[[1, 2], [0, 2]]]


@everywhere
@pytest.mark.parametrize("shape", [(3, 0), (3, 1), (0, 4)])
def test_no_edges_is_an_empty_result(backend, device, shape):
    batch, points = shape
    matrices = np.zeros((batch, points, points), np.float32)
    assert (
        edges_of(matrices, backend, device).shape
        == h0_batched(matrices).shape
        == (batch, max(points - 1, 0), 2)
    )


def test_h0_batched_takes_lists_integers_views_and_read_only_arrays():
    matrices = np.array([[[0, 2**24 + 1, 2**24], [2**24 + 1, 0, 1], [2**24, 1, 0]]])
    frozen = np.broadcast_to(matrices.astype(float), (1, 3, 3))
    for given_as in (matrices, matrices.tolist(), matrices.mT, matrices.astype(">f8"), frozen):
        edges = h0_batched(given_as)
        assert edges.dtype == np.uint32 and edges.tolist() == [[[1, 2], [0, 2]]]


def test_out_edges_may_be_unsigned():
    matrices = symmetric("smooth", 2, 9)
    distances, call = dense_call(matrices)
    unsigned = wp.zeros((2, 8, 2), dtype=wp.uint32, device="cpu")
    h0_edges(distances, workspace=call["workspace"], out_edges=unsigned)
    np.testing.assert_array_equal(unsigned.numpy(), h0_batched(matrices))


@everywhere
@both_types
@given(
    data=st.data(), points=st.sampled_from([2, 7, 8, 13, 141]), fault=st.sampled_from([np.nan, np.inf, 9.0])
)
def test_one_bad_entry_anywhere_is_named_and_nothing_is_written(backend, device, dtype, data, points, fault):
    i, j = data.draw(st.lists(st.integers(0, points - 1), min_size=2, max_size=2, unique=True))
    matrices = symmetric("smooth", 2, points, dtype)
    matrices[1, i, j] = fault
    distances, call = dense_call(matrices, backend, device)
    with pytest.raises(ContractError, match="NaN" if np.isnan(fault) else "asymmetry") as error:
        h0_edges(distances, **call)
    assert f"distances[1, {i}, {j}]" in str(error.value)
    assert (call["out_edges"].numpy() == -7).all()
    call["workspace"].check_status()


@everywhere
@both_types
@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_rounding_is_accepted_and_a_hundredth_is_not_at_any_scale(backend, device, dtype, scale):
    matrices = symmetric("ties", 2, 40, dtype) * dtype(scale)
    nudged = np.where(np.tri(40, dtype=bool), np.nextafter(matrices, dtype(np.inf)), matrices)
    edges = edges_of(nudged, backend, device)
    np.testing.assert_array_equal(edges, edges_of(nudged, "reference"))
    assert (np.diff(nudged[0][tuple(edges[0].T)]) >= 0).all()
    with pytest.raises(ContractError, match="asymmetry"):
        edges_of(np.where(np.tri(40, dtype=bool), matrices * dtype(1.01), matrices), backend, device)


def test_fp64_is_held_to_its_own_rounding_unless_it_was_widened_from_fp32():
    matrices = symmetric("smooth", 1, 20)
    matrices[0, 3, 4] *= np.float32(1 + 1e-6)
    np.testing.assert_array_equal(h0_batched(matrices.astype(float)), h0_batched(matrices))
    with pytest.raises(ContractError, match="asymmetry"):
        h0_batched(matrices.astype(float) / 3)


@everywhere
@pytest.mark.parametrize("diagonal", [np.nan, -np.inf, 1e30])
def test_the_diagonal_is_ignored(backend, device, diagonal):
    matrices = symmetric("smooth", 2, 21)
    expected = edges_of(matrices)
    matrices[:, np.eye(21, dtype=bool)] = diagonal
    distances, call = dense_call(matrices, backend, device)
    for validate in (True, False):
        h0_edges(distances, validate=validate, **call)
        np.testing.assert_array_equal(call["out_edges"].numpy(), expected)
    call["workspace"].check_status()
    matrices[0, 1, 2] += 1
    with pytest.raises(ContractError, match="asymmetry"):
        edges_of(matrices, backend, device)


@everywhere
@both_types
@pytest.mark.parametrize("share", [0.3, 1.0])
def test_an_unchecked_call_on_nan_gives_a_spanning_tree_and_a_fault(backend, device, dtype, share):
    matrices = symmetric("smooth", 5, 37, dtype)
    bits = matrices.view(f"i{matrices.itemsize}")
    # The NaNs that are first and last in total order, and the ordinary one.
    for item, nan in enumerate((-1, np.iinfo(bits.dtype).max, dtype(np.nan).view(bits.dtype))):
        bits[item, np.random.default_rng(item).random((37, 37)) < share] = nan
    distances, call = dense_call(matrices, backend, device)
    with np.errstate(invalid="ignore"):
        h0_edges(distances, validate=False, **call)
    for tree in call["out_edges"].numpy().tolist():
        components = DisjointSet(range(37))
        assert all(0 <= i < j < 37 and components.merge(i, j) for i, j in tree)
    with pytest.raises(NumericalError, match="NaN"):
        call["workspace"].check_status()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: h0_batched(np.zeros((4, 4))), r"shape \(4, 4\); shape \(B, N, N\)"),
        (lambda: h0_batched(np.zeros((1, 4, 5))), r"shape \(1, 4, 5\)"),
        (lambda: h0_batched(np.zeros((1, 2, 2), complex)), "complex"),
        (lambda: h0_batched([[[0, 1], [1]]]), "distances is a list"),
        (lambda: prepare_h0(-1, 4), "batch"),
        (lambda: prepare_h0(1, 2.5), "points"),
        (lambda: prepare_h0(2**20, 2**20), "limit"),
        (lambda: prepare_h0(1, 4, precision="float16"), "precision"),
        (lambda: prepare_h0(1, 70000, backend="simd"), "at most 65,535 points"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ContractError, match=message):
        call()


def test_wrong_buffers_and_tapes_are_refused():
    distances, call = dense_call(symmetric("smooth", 2, 4))
    with pytest.raises(ContractError, match="distances has shape"):
        h0_edges(distances[:1], **call)
    with pytest.raises(ContractError, match="out_edges has dtype"):
        h0_edges(distances, workspace=call["workspace"], out_edges=wp.zeros((2, 3, 2), device="cpu"))
    with wp.Tape(), pytest.raises(ContractError, match="cannot be recorded"):
        h0_edges(distances, **call)


def test_simd_is_the_cpu_default_until_it_declines():
    assert chain(Formula.H0_EDGES, "float64") == (Backend.CUDA, Backend.SIMD, Backend.PORTABLE)
    assert prepare_h0(1, 65535, device="cpu").backend is Backend.SIMD
    assert prepare_h0(1, 65536, device="cpu").backend is Backend.PORTABLE


@pytest.mark.cubin
@pytest.mark.parametrize(
    ("kernel", "lanes"),
    [(sort_edges, 128)]
    + [(symmetry_kernel(dtype), 128) for dtype in (wp.float32, wp.float64)]
    + [(prim_kernel(dtype), lanes) for dtype in (wp.float32, wp.float64) for lanes in (64, 256)],
)
def test_kernels_compile_for_cuda_without_local_memory(kernel, lanes, tmp_path):
    for usage in compiled_resources(kernel, tmp_path, lanes):
        assert usage["LOCAL"] == 0 and usage["STACK"] <= 64 and usage["REG"] <= 80
