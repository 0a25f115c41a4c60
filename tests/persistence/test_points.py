import numpy as np
import pytest
import warp as wp
from hypothesis import given
from hypothesis import strategies as st
from ripser import ripser
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse import coo_array
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial import Delaunay
from scipy.spatial.distance import cdist
from support.cubins import compiled_resources
from support.devices import targets

from dpt.backends import Backend, Formula
from dpt.contracts import ContractError, NumericalError
from dpt.kernels import h0_boruvka, h0_kd_tree
from dpt.kernels.h0_clouds import cloud_kernels
from dpt.kernels.h0_prim import prim_kernel
from dpt.kernels.h0_sorting import merge_runs
from dpt.persistence import h0_batched, h0_point_edges, h0_points, prepare_h0_points
from dpt.persistence._points import point_method

everywhere = pytest.mark.parametrize(("backend", "device"), targets(Formula.H0_POINT_EDGES))
in_kernels = pytest.mark.parametrize(("backend", "device"), targets(Formula.H0_POINT_EDGES, reference=False))
both_methods = pytest.mark.parametrize("method", ["prim", "boruvka"])
both_metrics = pytest.mark.parametrize("metric", ["euclidean", "cosine"])


def gaussian(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def lengths(cloud, edges):
    return np.linalg.norm(np.subtract(*cloud.astype(float)[edges.T]), axis=1)


def scipy_edges(graph):
    tree = minimum_spanning_tree(graph).tocoo()
    return np.sort(tree.coords, axis=0).T[np.argsort(tree.data)]


def assert_spans(edges):
    components = DisjointSet(range(len(edges) + 1))
    assert all(0 <= i < j <= len(edges) and components.merge(i, j) for i, j in edges.tolist())


def point_call(clouds, device="cpu", **options):
    """Return the points and the keywords for `h0_point_edges`, with the output filled with -7."""
    workspace = prepare_h0_points(*clouds.shape, precision=clouds.dtype.name, device=device, **options)
    out_edges = wp.full((len(clouds), clouds.shape[1] - 1, 2), -7, dtype=wp.int32, device=device)
    points = wp.array(clouds, dtype=workspace.dtype, device=device)
    return points, {"workspace": workspace, "out_edges": out_edges}


@everywhere
@both_methods
@both_metrics
def test_edges_equal_scipys_and_deaths_ripsers(backend, device, method, metric):
    for points, dimensions in ((2, 3), (3, 2), (16, 4), (17, 2), (70, 9), (150, 3)):
        clouds = gaussian(2, points, dimensions)
        found = h0_points(clouds, metric=metric, method=method, backend=backend, device=device)
        for cloud, edges in zip(clouds, found, strict=True):
            distances = cdist(cloud, cloud, metric)
            np.fill_diagonal(distances, 0)
            # SciPy takes dense entries under 1e-8 for missing edges.
            np.testing.assert_array_equal(edges, scipy_edges(coo_array(distances)))
            deaths = ripser(distances, maxdim=0, distance_matrix=True)["dgms"][0][:-1, 1]
            np.testing.assert_allclose(distances[tuple(edges.T)], deaths, rtol=1e-6)


@in_kernels
@both_methods
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@given(
    shape=st.tuples(st.integers(1, 2), st.integers(2, 70), st.integers(1, 4)),
    levels=st.sampled_from([1, 2, 5, 300]),
)
def test_ties_and_repeated_points_are_settled_as_in_h0_batched(backend, device, method, dtype, shape, levels):
    clouds = np.random.default_rng(shape).integers(levels, size=shape).astype(dtype)
    expected = h0_batched([cdist(cloud, cloud) for cloud in clouds])
    np.testing.assert_array_equal(h0_points(clouds, method=method, backend=backend, device=device), expected)


@everywhere
@both_methods
def test_the_total_of_a_doubled_lattice_whose_spacing_rounds(backend, device, method):
    lattice = 0.1 * np.indices((4, 5, 3)).reshape(3, -1).T
    cloud = np.random.default_rng(0).permutation(np.vstack([lattice, lattice])).astype(np.float32)
    (edges,) = h0_points(cloud[None], method=method, backend=backend, device=device)
    assert_spans(edges)
    assert not lengths(cloud, edges[:60]).any()
    assert lengths(cloud, edges).sum() == pytest.approx(5.9, rel=1e-6)


@pytest.mark.parametrize("kind", ["gaussian", "clusters", "outlier"])
def test_a_large_cloud_has_the_tree_of_its_delaunay_graph_on_any_threads(set_threads, kind):
    cloud = gaussian(7001, 2, dtype=np.float64)
    if kind == "clusters":
        cloud = cloud * 10.0 ** (np.arange(7001) % 3)[:, None] + 900 * (np.arange(7001) % 7)[:, None]
    starts, neighbours = Delaunay(cloud).vertex_neighbor_vertices
    pairs = np.column_stack([np.repeat(np.arange(7001), np.diff(starts)), neighbours])
    expected = scipy_edges(coo_array((lengths(cloud, pairs), pairs.T)))
    if kind == "outlier":
        expected = np.vstack([expected, [cloud[:, 0].argmax(), 7001]])
        cloud = np.vstack([cloud, [1e9, cloud[cloud[:, 0].argmax(), 1]]])
    for threads in (1, 5):
        set_threads(threads)
        for method in ("prim", "boruvka"):
            np.testing.assert_array_equal(h0_points(cloud[None], method=method)[0], expected)


@pytest.mark.parametrize(("shape", "levels"), [((3, 1100, 70), 2), ((1, 5000, 3), 12), ((2, 3000, 1), 1)])
def test_threads_that_share_tied_clouds_agree_with_one_thread(set_threads, shape, levels):
    clouds = np.random.default_rng(0).integers(levels, size=shape).astype(np.float32)
    set_threads(1)
    expected = h0_points(clouds, method="prim")
    set_threads(7)
    for options in ({"method": "prim"}, {"method": "boruvka"}):
        np.testing.assert_array_equal(h0_points(clouds, **options), expected)


def test_racing_portable_threads_agree_with_simd(set_threads):
    clouds = gaussian(1, 20000, 2).round(2)
    set_threads(5)
    # One back end fuses multiplies and adds, so only whole numbers tie alike.
    found = (
        h0_points((100 * clouds).round(), method="boruvka", backend=name) for name in ("portable", "simd")
    )
    np.testing.assert_array_equal(*found)


@everywhere
@both_metrics
@pytest.mark.parametrize(("dtype", "exponent"), [(np.float32, 110), (np.float64, 1000)])
def test_the_scale_of_each_cloud_does_not_matter(backend, device, metric, dtype, exponent):
    cloud = gaussian(40, 3, dtype=dtype)
    clouds = np.stack([np.ldexp(cloud, power) for power in (0, exponent, -exponent)])
    plain, huge, tiny = h0_points(clouds, metric=metric, method="prim", backend=backend, device=device)
    assert plain.tolist() == huge.tolist() == tiny.tolist()


@everywhere
def test_points_far_from_the_origin_keep_their_small_gaps(backend, device):
    cloud = 4096 + gaussian(1, 50, 3)
    expected = h0_batched(cdist(cloud[0], cloud[0])[None])
    np.testing.assert_array_equal(h0_points(cloud, backend=backend, device=device), expected)


def test_fp64_and_integers_are_compared_in_fp64():
    assert h0_points([[[0.0], [1 + 1e-12], [-1.0]]]).tolist() == [[[0, 2], [0, 1]]]
    assert h0_points(np.array([[[3], [0], [2]]]) + 2**40).tolist() == [[[0, 2], [1, 2]]]


@pytest.mark.parametrize("shape", [(0, 5, 2), (3, 0, 2), (3, 1, 2)])
def test_clouds_without_edges_give_an_empty_result(shape):
    assert h0_points(np.ones(shape)).shape == (shape[0], max(shape[1] - 1, 0), 2)


@everywhere
@both_methods
@pytest.mark.parametrize(
    ("value", "metric", "message", "fault"),
    [
        (np.nan, "euclidean", r"points\[1, 4, 0\] is NaN", "NaN"),
        (-np.inf, "cosine", r"points\[1, 4, 0\] is -inf", "infinity"),
        (0.0, "cosine", r"points\[1, 4\] is a zero vector", "zero vector"),
    ],
)
def test_faulty_points_are_refused_or_give_a_tree_and_a_fault(
    backend, device, method, value, metric, message, fault
):
    clouds = gaussian(3, 37, 2)
    clouds[1, 4::3] = clouds[2] = value
    points, call = point_call(clouds, device, metric=metric, method=method, backend=backend)
    with pytest.raises(ContractError, match=message):
        h0_point_edges(points, **call)
    assert (call["out_edges"].numpy() == -7).all()
    h0_point_edges(points, validate=False, **call)
    for edges in call["out_edges"].numpy():
        assert_spans(edges)
    with pytest.raises(NumericalError, match=fault):
        call["workspace"].check_status()

    # Nothing of those calls stays in the workspace.
    points.assign(1e-9 * gaussian(3, 37, 2))
    h0_point_edges(points, **call)
    expected = h0_points(points.numpy(), metric=metric, backend="reference")
    np.testing.assert_array_equal(call["out_edges"].numpy(), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: h0_points(np.zeros((4, 3))), r"shape \(4, 3\); shape \(B, N, d\) .* points\[None\]"),
        (lambda: h0_points(np.zeros((1, 4, 0))), "d at least 1"),
        (lambda: h0_points(np.zeros((1, 2, 2), complex)), "complex"),
        (lambda: h0_points([[[np.nan]]]), "NaN"),
        (lambda: h0_points(np.ones((1, 2, 2)), metric="manhattan"), "metric is 'manhattan'"),
        (lambda: h0_points(np.ones((1, 2, 2)), method="kruskal"), "method is 'kruskal'"),
        (lambda: prepare_h0_points(1, 2.5, 3), "points"),
        (lambda: prepare_h0_points(2**10, 2**20, 3), "limit"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ContractError, match=message):
        call()


def test_wrong_buffers_and_tapes_are_refused():
    points, call = point_call(gaussian(2, 4, 3))
    with pytest.raises(ContractError, match="points has shape"):
        h0_point_edges(points[:1], **call)
    with wp.Tape(), pytest.raises(ContractError, match="cannot be recorded"):
        h0_point_edges(points, **call)


def test_the_method_follows_the_sizes():
    assert prepare_h0_points(16, 1024, 16, device="cpu").method == "prim"
    assert prepare_h0_points(1, 200_000, 3, device="cpu").method == "boruvka"
    assert point_method(Backend.SIMD, 1, 50_000, 128) == "prim"
    assert point_method(Backend.CUDA, 1, 50_000, 128) == "boruvka"


@both_methods
def test_the_scratch_is_linear_in_the_points(set_threads, method):
    set_threads(2)
    for points in (20_000, 200_000):
        assert prepare_h0_points(1, points, 3, method=method, device="cpu").scratch_bytes < 200 * points


@pytest.mark.cuda
@both_methods
def test_a_graph_captures_an_unchecked_call(driver, method):
    clouds = gaussian(2, 40, 2)
    stream = wp.Stream("cuda", cuda_stream=driver.create_non_blocking_stream())
    points, call = point_call(np.zeros_like(clouds), "cuda", method=method, stream=stream)
    wp.synchronize()
    with driver.capturing(stream.cuda_stream) as work:
        h0_point_edges(points, validate=False, **call)
    points.assign(clouds)
    for step in 2 * work:
        step()
    np.testing.assert_array_equal(call["out_edges"].numpy(), h0_points(clouds, device="cpu"))


@pytest.mark.cubin
@pytest.mark.parametrize(
    "kernel_of",
    [
        pytest.param(lambda: merge_runs, id="sorting"),
        pytest.param(lambda: cloud_kernels(wp.float32).survey, id="clouds"),
        pytest.param(lambda: prim_kernel(wp.float32, of_clouds=True), id="prim"),
        pytest.param(lambda: h0_kd_tree.tree_kernels(wp.float32).key_points, id="tree"),
        pytest.param(lambda: h0_kd_tree.bounding_kernel(wp.float32), id="boxes"),
        pytest.param(lambda: h0_boruvka.round_kernels(wp.float32).join, id="rounds"),
        pytest.param(lambda: h0_boruvka.search_kernel(wp.float64), id="search"),
    ],
)
def test_kernels_compile_for_cuda_without_local_memory(kernel_of, tmp_path):
    for usage in compiled_resources(kernel_of(), tmp_path):
        assert usage["LOCAL"] == 0 and usage["STACK"] <= 64 and usage["REG"] <= 80


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("points", "dimensions"), [(2, 1), (5, 3), (33, 8), (63, 19), (64, 16)])
def test_batches_of_small_clouds_and_their_matrices_equal_scipy(dtype, points, dimensions):
    clouds = gaussian(7, points, dimensions, dtype=dtype)
    matrices = np.stack([cdist(cloud, cloud) for cloud in clouds])
    expected = [scipy_edges(matrix) for matrix in matrices]
    np.testing.assert_array_equal(h0_batched(matrices.astype(dtype)), expected)
    for scale in (1.0, 2.0**-100, 2.0**100):
        np.testing.assert_array_equal(h0_points(clouds * scale), expected)
