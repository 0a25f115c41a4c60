"""Every check of the contract: a clear error, and outputs left alone."""

import tracemalloc

import numpy as np
import pytest
import warp as wp
from support.devices import DEVICES, targets
from support.scenes import IDENTITY, RULES, cube_scene, one_ray, random_scene

from dpt.backends import Backend, Formula
from dpt.contracts import ContractError, NumericalError
from dpt.geometry import carm_view
from dpt.projection import (
    ProjectionSpec,
    prepare_projection,
    project_optical_depth,
    projection_pose_sensitivities,
    projection_vjp,
)

everywhere = pytest.mark.parametrize(("backend", "device"), targets(Formula.PROJECTION))
on_kernels = pytest.mark.parametrize(("backend", "device"), targets(Formula.PROJECTION, reference=False))
SCENE = random_scene(0, shape=(3, 4, 5))
CALLS = {
    project_optical_depth: ("mu", "pose", "out_L"),
    projection_vjp: ("mu", "pose", "adj_L", "out_pose", "out_mu"),
    projection_pose_sensitivities: ("mu", "pose", "depth_seeds", "out_jacobian"),
}
each_buffer = pytest.mark.parametrize(
    ("call", "name"), [(call, name) for call in CALLS for name in CALLS[call]]
)


def arguments(call, projector):
    sizes = {"out_pose": 6, "out_jacobian": 6 * projector.workspace.rays, "out_mu": projector.mu.size}
    made = {"mu": projector.mu, "pose": projector.pose, "workspace": projector.workspace}
    for name in CALLS[call][2:]:
        dtype = wp.float32 if name == "out_mu" else wp.float64
        made[name] = projector.array(np.full(sizes.get(name, projector.workspace.rays), 7.0), dtype)
    return made


def assert_refused(call, given, match, **changes):
    with pytest.raises(ContractError, match=match):
        call(**given | changes)
    assert all((array.numpy() == 7).all() for name, array in given.items() if name.startswith("out_"))


@each_buffer
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("validate", [True, False])
def test_buffers_are_always_checked(call, name, device, validate):
    given = arguments(call, SCENE.on(None, device)) | {"validate": validate}
    good = given[name]
    faults = {
        "wp.array is needed": good.numpy(),
        "dtype": wp.zeros(good.size, dtype=wp.int32, device=device),
        "shape": wp.zeros(good.size + 1, dtype=good.dtype, device=device),
        "contiguous": wp.zeros(2 * good.size, dtype=good.dtype, device=device)[::2],
    }
    for other in set(DEVICES) - {device}:
        faults["device"] = good.to(other)
    for cause, bad in faults.items():
        assert_refused(call, given, f"^{name} .*{cause}", **{name: bad})


@pytest.mark.parametrize("call", CALLS)
def test_a_foreign_stream_or_workspace_is_refused(call):
    given = arguments(call, SCENE.on())
    assert_refused(call, given, "stream", stream=object())
    assert_refused(call, given, "ProjectionWorkspace is needed", workspace=None)


def test_a_buffer_on_another_device_is_refused():
    given = arguments(project_optical_depth, SCENE.on())
    given["workspace"].device = "cuda:7"
    assert_refused(project_optical_depth, given, "mu is on device cpu")


def test_outputs_may_not_overlap_inputs_or_each_other():
    given = arguments(projection_vjp, SCENE.on())
    assert_refused(projection_vjp, given, "out_mu overlaps mu", out_mu=given["mu"])
    assert_refused(projection_vjp, given, "out_pose overlaps adj_L", out_pose=given["adj_L"][29:])
    inside = wp.array(ptr=given["out_mu"].ptr + 8, shape=6, dtype=wp.float64, device="cpu")
    assert_refused(projection_vjp, given, "out_mu overlaps out_pose", out_pose=inside)


@everywhere
@pytest.mark.parametrize("call", CALLS)
def test_checked_calls_refuse_bad_values(backend, device, call):
    projector = SCENE.on(backend, device)
    given = arguments(call, projector)

    def spoiled(name, index, value):
        values = given[name].numpy().copy()
        values[index] = value
        return {name: projector.array(values, given[name].dtype)}

    for value in (np.nan, np.inf, -1e-3):
        assert_refused(call, given, r"mu\[59\] is", **spoiled("mu", 59, value))
    assert_refused(call, given, "pose holds nan", **spoiled("pose", 10, np.nan))
    assert_refused(call, given, "not rigid", **spoiled("pose", slice(9), 1.001 * SCENE.pose[:9]))
    assert_refused(call, given, "reflection", **spoiled("pose", slice(9), -SCENE.pose[:9]))
    for name in {"adj_L", "depth_seeds"} & set(given):
        assert_refused(call, given, rf"{name}\[3\] is inf", **spoiled(name, 3, np.inf))


@everywhere
def test_a_signed_spec_accepts_negative_mu(backend, device):
    negative = SCENE.with_(mu=-SCENE.mu).on(backend, device, signed=True).depths()
    np.testing.assert_array_equal(negative, -SCENE.on(backend, device).depths())


def test_the_vjp_needs_an_active_output_and_one_form_of_the_pose():
    given = arguments(projection_vjp, SCENE.on())
    assert_refused(projection_vjp, given, "no output", out_pose=None, out_mu=None)
    assert_refused(projection_vjp, given, "at most one", out_pose_matrix=wp.zeros(12, dtype=wp.float64))
    assert_refused(projection_vjp, given, "active_volume", workspace=SCENE.on(active_volume=False).workspace)
    fixed = SCENE.on(active_pose=False)
    assert_refused(projection_vjp, given, "active_pose", workspace=fixed.workspace)
    assert_refused(
        projection_pose_sensitivities, arguments(projection_pose_sensitivities, fixed), "active_pose"
    )


@everywhere
def test_depths_that_overflow_their_storage_are_reported(backend, device):
    projector = cube_scene([one_ray((0, 0, -50), (0, 0, 50))], 1e38).on(backend, device, precision="float32")
    with pytest.raises(NumericalError, match="optical depth"):
        projector.depths()
    projector.workspace.check_status()


@everywhere
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("numerics", ["exact", "fast"])
def test_unchecked_calls_survive_any_pose_and_collect_faults(backend, device, rule, numerics):
    projector = SCENE.on(backend, device, integration=rule, numerics=numerics)
    workspace, seeds = projector.workspace, np.ones(35)
    calls = [
        lambda: projector.depths(validate=False),
        lambda: projector.vjp(seeds, validate=False),
        lambda: projector.vjp(seeds, "out_mu", validate=False),
        lambda: projector.sensitivities(seeds, validate=False),
    ]
    for index, value in [
        (0, np.nan),
        (11, np.nan),
        (4, np.inf),
        (9, -np.inf),
        (9, 1e300),
        (0, 1e30),
        (slice(9), 0),
    ]:
        pose = SCENE.pose.copy()
        pose[index] = value
        projector.pose.assign(pose)
        for call in calls:
            call()
            if not np.isfinite(value):
                with pytest.raises(NumericalError):
                    workspace.check_status()
            workspace.clear_status()


def test_faults_wait_for_check_status_across_good_calls():
    projector = SCENE.with_(mu=SCENE.mu * np.nan).on()
    projector.depths(validate=False)
    projector.mu.assign(SCENE.mu)
    projector.depths(validate=False)
    projector.depths()
    with pytest.raises(NumericalError):
        projector.workspace.check_status()
    projector.workspace.check_status()


@pytest.mark.parametrize(
    "fault",
    [
        {"samples_per_ray": 0},
        {"samples_per_ray": 2.5},
        {"samples_per_ray": True},
        {"precision": "half"},
        {"integration": "siddon"},
        {"numerics": "quick"},
        {"active_pose": "yes"},
    ],
)
def test_a_bad_spec_names_its_field(fault):
    with pytest.raises(ContractError, match=next(iter(fault))):
        ProjectionSpec(**{"samples_per_ray": 8} | fault)


@pytest.mark.parametrize(
    ("fault", "match"),
    [
        ({"grid": (3, 4, 5)}, "GridSpec"),
        ({"spec": 8}, "ProjectionSpec"),
        ({"geometry": []}, "empty"),
        ({"geometry": [carm_view(), carm_view(shape=(3, 3))]}, "one shape"),
        ({"geometry": [carm_view(shape=(40_000, 40_000))] * 2}, "limit"),
        ({"device": "cuda:99"}, "this machine has"),
        ({"stream": 0}, "stream"),
        ({"backend": "opencl"}, "one of"),
        ({"backend": "cuda", "device": "cpu"}, "declines: it needs a CUDA device"),
    ],
)
def test_prepare_refuses(fault, match):
    with pytest.raises(ContractError, match=match):
        prepare_projection(**{"grid": SCENE.grid, "geometry": SCENE.views, "spec": ProjectionSpec(8)} | fault)


def test_the_workspace_keeps_its_choice_and_the_reasons():
    spec = ProjectionSpec(8)
    workspace = prepare_projection(SCENE.grid, SCENE.views[0], spec, device="cpu")
    assert (workspace.grid, workspace.geometry, workspace.spec) == (SCENE.grid, SCENE.views[0], spec)
    assert (workspace.backend, workspace.dtype, workspace.stream) == (Backend.SIMD, wp.float32, None)
    assert workspace.choice.declined == {Backend.CUDA: "it needs a CUDA device"}


@on_kernels
def test_scratch_is_small_and_does_not_depend_on_the_samples(backend, device):
    scene = cube_scene([carm_view(shape=(1536, 1536))])
    sizes = {scene.on(backend, device, samples).workspace.scratch_bytes for samples in (1, 100_000)}
    assert len(sizes) == 1
    assert sizes.pop() < 1.01 * 12 * 8 * 1536**2 / 128


@on_kernels
@pytest.mark.parametrize("call", CALLS)
def test_calls_allocate_nothing_and_unchecked_ones_never_wait(backend, device, call, monkeypatch):
    scene = cube_scene([carm_view(shape=(200, 200), spacing_mm=(0.3, 0.3))], side=40).with_(pose=IDENTITY)
    given = arguments(call, scene.on(backend, device))
    call(**given)

    def forbidden(*_, **__):
        raise AssertionError("a prepared call allocated, copied or synchronised")

    def allocate_on_the_host_alone(array, dtype, shape, strides, where, *rest, **options):
        # A checked call on CUDA reads its status into host memory.
        assert str(where) == "cpu" != device, "a prepared call allocated on its device"
        return allocate(array, dtype, shape, strides, where, *rest, **options)

    allocate = wp.array._init_new
    monkeypatch.setattr(wp.array, "_init_new", allocate_on_the_host_alone)
    tracemalloc.start()
    try:
        call(**given)
        monkeypatch.setattr(wp.array, "_init_new", forbidden)
        monkeypatch.setattr(wp.array, "numpy", forbidden)
        for name in ("copy", "synchronize", "synchronize_device", "synchronize_stream"):
            monkeypatch.setattr(wp, name, forbidden)
        call(**given, validate=False)
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


@pytest.mark.cuda
@pytest.mark.parametrize("call", CALLS)
def test_a_cuda_graph_captures_an_unchecked_call(call):
    direct, captured = (arguments(call, SCENE.on("cuda", "cuda")) for _ in range(2))
    with wp.ScopedCapture("cuda", force_module_load=False) as capture:
        call(**captured, validate=False)
    wp.capture_launch(capture.graph)
    call(**direct)
    for name in CALLS[call]:
        np.testing.assert_allclose(captured[name].numpy(), direct[name].numpy(), rtol=1e-5)
