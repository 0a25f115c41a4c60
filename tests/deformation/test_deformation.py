"""The deformation operator, against its reference, ITK and finite differences."""

import numpy as np
import pytest
import warp as wp
from scipy.spatial.transform import Rotation
from support.cubins import compiled_resources
from support.devices import DEVICES, targets
from support.scenes import assert_close

from dpt.backends import Formula
from dpt.contracts import ContractError, NumericalError
from dpt.deformation import (
    DeformationSpec,
    control_grid,
    deform,
    deformation_jvp,
    deformation_vjp,
    displacements,
    prepare_deformation,
)
from dpt.kernels import deformation as kernels
from dpt.volumes import GridSpec

TURNED = Rotation.from_rotvec([0.3, -0.2, 0.5]).as_matrix()
GRID = GridSpec((9, 11, 21), (1.0, 1.5, 2.5), (3, -8, 5), TURNED)
# A grid, its control points, and the spread of their shifts in mm.
CASES = {
    "turned": (GRID, (5, 6, 7), 3),
    "mirrored and sheared": (
        GridSpec((6, 7, 30), (1, 2, 3), orientation=(1, 0, 0, 0, -1, 0.6, 0, 0, 0.8)),
        (4, 4, 4),
        3,
    ),
    "one slice": (GridSpec((1, 12, 10), (1, 1, 1)), (4, 6, 5), 2),
    "one column": (GridSpec((7, 1, 1), (1, 1, 1)), (5, 4, 4), 2),
    "more controls than voxels": (GridSpec((3, 4, 5), (1, 1, 1)), (8, 9, 13), 1),
    "far outside": (GRID, (4, 5, 4), 60),
}


class Bench:
    def __init__(self, grid, controls, spread, precision="float32", backend=None, device="cpu", **active):
        spec = DeformationSpec(**{"active_volume": True} | active, precision=precision)
        self.workspace = prepare_deformation(grid, controls, spec, device=device, backend=backend)
        random = np.random.default_rng(0)
        self.volume, self.seeds = map(self.put, random.normal(size=(2, *grid.shape)))
        self.field, self.changes = map(self.put, random.normal(0, spread, (2, *controls, 3)))

    def put(self, values):
        return wp.array(
            np.ravel(values), self.workspace.dtype, device=self.workspace.device, requires_grad=True
        )

    def deform(self, field=None, **options):
        out = wp.full_like(self.volume, np.nan)
        deform(self.volume, field or self.field, workspace=self.workspace, out_deformed=out, **options)
        return out

    def run_all(self):
        tangent, of_volume, of_field = (
            wp.full_like(a, np.nan) for a in (self.volume, self.volume, self.field)
        )
        inputs, shared = (self.volume, self.field), {"workspace": self.workspace}
        deformation_jvp(*inputs, d_coefficients=self.changes, out_deformed=tangent, **shared)
        deformation_vjp(
            *inputs, adj_deformed=self.seeds, out_volume=of_volume, out_coefficients=of_field, **shared
        )
        return [array.numpy() for array in (self.deform(), tangent, of_volume, of_field)]


@pytest.mark.parametrize(("backend", "device"), targets(Formula.DEFORMATION, reference=False))
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("float64", 1e-12)])
def test_every_result_agrees_with_the_reference(backend, device, name, precision, tolerance):
    if backend == "simd" and (precision == "float64" or name == "one column"):
        assert Bench(*CASES[name], precision).workspace.backend == "portable"
        return
    expected = Bench(*CASES[name], precision, "reference").run_all()
    for found, wanted in zip(
        Bench(*CASES[name], precision, backend, device).run_all(), expected, strict=True
    ):
        assert_close(found, wanted, tolerance)


@pytest.mark.parametrize("backend", ["reference", None])
def test_the_transposes_are_exact_and_the_tangent_is_the_derivative(backend):
    bench = Bench(*CASES["turned"], "float64", backend)
    deformed, tangent, of_volume, of_field = bench.run_all()
    volume, seeds, field, changes = (
        a.numpy() for a in (bench.volume, bench.seeds, bench.field, bench.changes)
    )
    assert of_volume @ volume == pytest.approx(deformed @ seeds, rel=1e-12)
    assert of_field @ changes == pytest.approx(tangent @ seeds, rel=1e-12)
    after, before = (bench.deform(bench.put(field + step * changes)).numpy() for step in (1e-7, -1e-7))
    assert_close(tangent, (after - before) / 2e-7, 1e-6)


def test_itk_gives_the_same_control_points_field_and_volume():
    sitk = pytest.importorskip("SimpleITK")
    controls = control_grid(GRID, (6, 7, 12))
    bench = Bench(GRID, controls.shape, 2, "float64")
    image, field = sitk.GetImageFromArray(bench.volume.numpy().reshape(GRID.shape)), bench.field.numpy()
    image.SetSpacing(GRID.spacing_mm)
    image.SetOrigin(GRID.origin_mm)
    image.SetDirection(GRID.orientation)
    transform = sitk.BSplineTransform(3)
    transform.SetFixedParameters(
        [*controls.shape[::-1], *controls.origin_mm, *controls.spacing_mm, *controls.orientation]
    )
    transform.SetParameters(field.reshape(-1, 3).T.ravel().tolist())
    assert transform.GetTransformDomainOrigin() == pytest.approx((GRID.affine @ [-0.5, -0.5, -0.5, 1])[:3])
    points = GRID.centre_mm + np.random.default_rng(1).uniform(-4, 4, (5, 3))
    moved = points + displacements(GRID, field.reshape(*controls.shape, 3), points)
    np.testing.assert_allclose(
        moved, [transform.TransformPoint(point) for point in points.tolist()], atol=1e-12
    )
    theirs = sitk.Resample(image, transform, useNearestNeighborExtrapolator=False, defaultPixelValue=np.nan)
    theirs = sitk.GetArrayFromImage(theirs).ravel()
    inside = np.isfinite(theirs)
    assert inside.mean() > 0.7
    assert_close(bench.deform().numpy()[inside], theirs[inside], 1e-12)


def test_equal_coefficients_shift_the_volume_which_holds_its_edge():
    bench = Bench(*CASES["turned"])
    found = bench.deform(bench.put(np.tile(GRID.affine[:3, :3] @ (2, 0, -1), 5 * 6 * 7))).numpy()
    padded = np.pad(bench.volume.numpy().reshape(GRID.shape), 2, mode="edge")
    assert_close(found, padded[1:-3, 2:-2, 4:].ravel(), 1e-4)


def test_the_bits_are_the_same_on_any_number_of_threads(set_threads):
    results = []
    for threads in (1, 5):
        set_threads(threads)
        results.append(Bench(GridSpec((23, 60, 70), (1, 1, 1)), (6, 7, 8), 4).run_all())
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("device", DEVICES)
def test_the_tape_adds_into_both_gradients(device):
    bench = Bench(*CASES["turned"], device=device)
    expected = bench.run_all()[2:]
    for array in (bench.volume, bench.field):
        array.grad.fill_(1.0)
    with wp.Tape() as tape:
        out = bench.deform(tape=tape)
    tape.backward(grads={out: bench.seeds})
    for array, gradient in zip((bench.volume, bench.field), expected, strict=True):
        assert_close(array.grad.numpy(), gradient + 1, 1e-5)


@pytest.mark.parametrize(("backend", "device"), targets(Formula.DEFORMATION))
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_field_that_is_not_finite_is_refused_or_reported(backend, device, value):
    bench = Bench(*CASES["turned"], backend=backend, device=device)
    field = bench.put(np.where(np.arange(bench.field.size) == 301, value, 0))
    with pytest.raises(ContractError, match=r"coefficients\[301\] is"):
        bench.deform(field)
    with np.errstate(invalid="ignore"):
        bench.deform(field, validate=False)
    with pytest.raises(NumericalError, match="deformed volume"):
        bench.workspace.check_status()


def test_bad_arguments_are_named():
    bench = Bench(*CASES["turned"], active_volume=False)
    inputs, shared = (bench.volume, bench.field), {"workspace": bench.workspace, "adj_deformed": bench.seeds}
    calls = {
        "at least 4 along each axis": lambda: prepare_deformation(GRID, (4, 3, 4)),
        "spacing_mm": lambda: control_grid(GRID, 1e-9),
        "coefficients has shape": lambda: bench.deform(bench.volume),
        "points_mm": lambda: displacements(GRID, np.zeros((4, 4, 4, 3)), [[0, 0]]),
        "out_deformed overlaps volume": lambda: deform(
            *inputs, workspace=bench.workspace, out_deformed=bench.volume
        ),
        "active_volume=True is needed": lambda: deformation_vjp(*inputs, out_volume=bench.deform(), **shared),
        "no gradient was asked for": lambda: deformation_vjp(*inputs, **shared),
    }
    for message, call in calls.items():
        with pytest.raises(ContractError, match=message):
            call()


@pytest.mark.cubin
@pytest.mark.parametrize("mode", range(4))
def test_the_cuda_kernels_need_no_local_memory(mode, tmp_path):
    for usage in compiled_resources(kernels.voxels_kernel(wp.float32, mode), tmp_path):
        assert usage["STACK"] == usage["LOCAL"] == 0
