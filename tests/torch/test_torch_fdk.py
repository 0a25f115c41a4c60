"""FDK in torch: the volumes of `dpt.reconstruct`, and its exact transpose."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.scans import CONE, MU, centred_grid, rod_depths
from support.scenes import assert_close
from support.torch_card import LentCard

import dpt
from dpt.contracts import ContractError, NumericalError, ResultNotice
from dpt.geometry import circular_views, helical_views
from dpt.torch import Projector

GRID, FULL = centred_grid((9, 7, 8), 1.0), 15.0 * np.arange(24)
WIDE_FAN = {"source_to_isocentre_mm": 18, "source_to_detector_mm": 30}


def scan(angles=FULL, shape=(12, 20), beam=CONE, **options):
    return circular_views(angles, shape=shape, spacing_mm=(1.3, 1.3), **beam, **options)


SCANS = {
    "full": (scan(), GRID),
    "short": (scan(10.0 * np.arange(24)), GRID),
    "offset": (scan(shape=(12, 40), offset_mm=(13, 0)), GRID),
    "cylindrical": (scan(beam=WIDE_FAN, detector_radius_mm=30), GRID),
    "parallel": (scan(FULL / 2, beam={"parallel": True}), GRID),
    "helical": (
        helical_views(
            15.0 * np.arange(60), rise_per_turn_mm=7, shape=(12, 20), spacing_mm=(1.3, 1.3), **CONE
        ),
        GRID,
    ),
    "stacked": ([*scan(isocentre_mm=(0, 0, -3)), *scan(isocentre_mm=(0, 0, 3))], GRID),
    "past the field": (scan(shape=(8, 10)), GRID),
    "fan": (scan(shape=(1, 20)), centred_grid((1, 9, 8), 1.0)),
    "thick voxels": (scan(), centred_grid((4, 5, 3), 2.9)),
    "orbit along the rows": ([replace(v, u=v.v, v=v.u, shape=(20, 12)) for v in scan()], GRID),
}


def random_depths(views, *batch):
    return torch.randn(
        *batch, len(views), *views[0].shape, generator=torch.manual_seed(0), requires_grad=True
    )


@pytest.mark.parametrize("name", SCANS)
def test_it_equals_reconstruct_and_its_backward_is_its_transpose(name, monkeypatch):
    # Several batches, of which the last is shorter.
    monkeypatch.setattr("dpt._reconstruction.fbp.fdk._BATCH_BYTES", 0)
    views, grid = SCANS[name]
    depths, window = random_depths(views, 2), "hann" if name == "short" else "ramp"
    volumes = Projector(grid, views).fdk(depths, filter=window)
    expected = dpt.reconstruct(depths[1].detach().numpy(), views, grid, filter=window, device="cpu")
    assert_close(volumes[1].detach(), expected.values, 1e-5)
    # <F d, F d'> = <d, F^T F d'> for unrelated d and d', to within rounding of the norms.
    (back,) = torch.autograd.grad(volumes, depths, volumes.detach().flip(0))
    assert abs((back * depths).sum() - (volumes * volumes.flip(0)).sum()) < 1e-6 * volumes.square().sum()


@pytest.mark.parametrize(("radius", "tolerance"), [(21, 0.0), (25, 0.12), (30, 0.55)])
def test_an_object_wider_than_the_detector_has_no_bright_rim(radius, tolerance):
    views = circular_views(radius + np.arange(0, 360, 3), shape=(1, 96), spacing_mm=(0.64, 0.64), **CONE)
    depths = torch.from_numpy(rod_depths(views, (0.5, -1), radius))
    with pytest.warns(ResultNotice, match="wider than the detector"):
        values = Projector(centred_grid((1, 96, 96), 0.4), views).fdk(depths).numpy() / MU
    # Rows that end at the edge give rims of 3.3, 5.2 and 7.2.
    assert values.max() < 1 + tolerance and values[0, 48, 48] == pytest.approx(1, abs=0.07)


def test_forward_and_reverse_jacobians_and_the_hessian_agree():
    views = scan(45.0 * np.arange(8), (3, 8))
    fdk, depths = Projector(centred_grid((2, 3, 2), 1.5), views).fdk, random_depths(views).detach()
    matrix = torch.func.jacrev(fdk)(depths).view(12, -1)
    assert_close(torch.func.jacfwd(fdk)(depths).view(12, -1), matrix.numpy(), 1e-5)
    mu = torch.rand(2, 3, 2, generator=torch.manual_seed(0), requires_grad=True)
    (back,) = torch.autograd.grad(fdk(depths.requires_grad_()), depths, mu, create_graph=True)
    (again,) = torch.autograd.grad(back.square().sum() / 2, mu)
    assert_close(again.ravel(), (matrix @ matrix.T @ mu.detach().ravel()).numpy(), 1e-5)


def value_and_gradient(fdk, depths):
    volume = fdk(depths)
    return volume.detach(), torch.autograd.grad(volume.square().sum(), depths)[0]


def test_it_compiles_to_one_graph():
    fdk, depths = Projector(GRID, scan()).fdk, random_depths(scan())
    compiled = torch.compile(fdk, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(value_and_gradient(compiled, depths), value_and_gradient(fdk, depths))


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["cylindrical", "helical"])
def test_the_card_agrees_with_the_cpu_and_owns_up_to_atomics(name, driver, request):
    views, grid = SCANS[name]
    fdk, depths = Projector(grid, views).fdk, random_depths(views)
    expected = value_and_gradient(fdk, depths)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    with LentCard(driver).installed():
        for actual, wanted in zip(value_and_gradient(fdk, depths), expected, strict=True):
            assert_close(actual, wanted.numpy(), 1e-4)
        torch.use_deterministic_algorithms(True)
        with pytest.raises(RuntimeError, match="FDK does not have a deterministic"):
            value_and_gradient(fdk, depths)


def test_bad_input_is_named():
    fdk, depths = Projector(GRID, scan()).fdk, random_depths(scan()).detach()
    with pytest.raises(ContractError, match="filter is 'box'"):
        fdk(depths, filter="box")
    with pytest.raises(ContractError, match=r"needs \(24, 12, 20\)"):
        fdk(depths.mT)
    with pytest.raises(ContractError, match="one view"):
        Projector(GRID, scan()[0]).fdk(depths[0])
    helix = [replace(v, source_mm=np.add(v.source_mm, (0, 0, i * i))) for i, v in enumerate(scan())]
    with pytest.raises(ContractError, match="circular orbit"):
        Projector(GRID, helix).fdk(depths)
    with pytest.raises(NumericalError, match="overflowed"):
        fdk(3e38 * depths.sign())
    depths[3, 0, 1] = torch.nan
    with pytest.raises(ContractError, match=r"depths\[3, 0, 1\] is nan"):
        fdk(depths)
