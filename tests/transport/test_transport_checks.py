"""What the transport operator refuses, and what it survives."""

import numpy as np
import pytest
from support.devices import targets
from support.scatter import LAYERED, differentiate, follow, on_device

import dpt
from dpt.backends import Formula
from dpt.contracts import ContractError, NumericalError
from dpt.geometry import ParallelGeometry
from dpt.transport import Collimator, TransportSpec, prepare_transport, scatter_signal, scatter_vjp

BEAM = dpt.Spectrum([60], [1])
every_target = pytest.mark.parametrize(("backend", "device"), targets(Formula.TRANSPORT))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            {"spectrum": dpt.Spectrum([60, 1250], [1, 1])},
            "1250 keV is outside the scatter tables; 0.5 to 800",
        ),
        ({"spectrum": dpt.Spectrum([0.1], [1])}, "0.1 keV is outside"),
        ({"spectrum": [60]}, "a dpt.Spectrum is needed"),
        ({"materials": []}, "one or more"),
        ({"materials": "water"}, "one or more"),
        ({"materials": ["unobtainium"]}, "unobtainium"),
        ({"method": "analog"}, "'analogue'"),
        ({"detector": "film"}, "'integrating'"),
        ({"batches": 1}, "batches is 1"),
    ],
)
def test_a_bad_spec_is_named_in_one_line(arguments, words):
    with pytest.raises(ContractError, match=words) as caught:
        TransportSpec(**{"spectrum": BEAM, "materials": ["water"]} | arguments)
    assert "\n" not in str(caught.value)


def test_an_energy_without_photons_may_lie_outside_the_tables():
    assert TransportSpec(dpt.Spectrum([0.1, 60], [0, 1]), ["water"]).energies_kev == (60,)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"grid": (2, 2, 2)}, "a GridSpec is needed"),
        ({"spec": BEAM}, "a TransportSpec is needed"),
        ({"collimator": (10, 10)}, "Collimator is needed"),
        ({"pose": 2 * np.eye(4)}, "pose"),
        ({"views": []}, "views"),
    ],
)
def test_a_bad_scene_is_named(arguments, words):
    scene = {"grid": LAYERED.grid, "views": LAYERED.view, "spec": TransportSpec(BEAM, ["water"])}
    with pytest.raises(ContractError, match=words):
        prepare_transport(**scene | arguments)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"histories": 0}, "histories is 0"),
        ({"histories": 1}, "histories is 1"),
        ({"histories": 2.5}, "histories is 2.5"),
        ({"histories": 10**12}, "histories is 1"),
        ({"seed": -1}, "seed is -1"),
        ({"densities": np.ones(5)}, "densities has shape"),
        ({"densities": -LAYERED.densities}, r"densities\[0\] is -"),
        ({"densities": np.nan * LAYERED.densities}, r"densities\[0\] is nan"),
        ({"out_standard_error": np.ones(5)}, "out_standard_error has shape"),
        ({"out_energies": np.ones(4)}, "out_energies has shape"),
    ],
)
def test_a_bad_call_is_named_and_writes_nothing(arguments, words):
    workspace = LAYERED.prepare("forced", device="cpu")
    signal = on_device(np.full(workspace.shape, 7), workspace)
    arguments = {"densities": LAYERED.densities, "histories": 10} | arguments
    arguments = {k: on_device(v, workspace) if isinstance(v, np.ndarray) else v for k, v in arguments.items()}
    with pytest.raises(ContractError, match=words):
        scatter_signal(workspace=workspace, out_signal=signal, **arguments)
    assert (signal.numpy() == 7).all()


def test_outputs_may_not_overlap_and_fixed_densities_have_no_gradient():
    spec = TransportSpec(BEAM, ["water", "bone"], active_densities=False)
    workspace = prepare_transport(LAYERED.grid, LAYERED.view, spec, device="cpu")
    densities, signal = (
        on_device(LAYERED.densities, workspace),
        on_device(np.ones(workspace.shape), workspace),
    )
    options = {"workspace": workspace, "histories": 10}
    with pytest.raises(ContractError, match="overlap"):
        scatter_signal(densities, out_signal=signal, out_standard_error=signal, **options)
    with pytest.raises(ContractError, match="active_densities=True is needed"):
        scatter_vjp(densities, adj_signal=signal, out_densities=densities, **options)


@every_target
@pytest.mark.parametrize("value", [np.nan, np.inf, -1.0])
def test_an_unchecked_call_ends_and_reports_a_bad_density_later(backend, device, value):
    workspace, values = LAYERED.prepare("forced", backend=backend, device=device), LAYERED.densities
    values[0, 1] = value
    densities, signal = on_device(values, workspace), on_device(np.ones(workspace.shape), workspace)
    options = {"workspace": workspace, "histories": 100, "validate": False}
    scatter_vjp(densities, adj_signal=signal, out_densities=on_device(values, workspace), **options)
    scatter_signal(densities, out_signal=signal, **options)
    with pytest.raises(NumericalError, match="a density is negative or not finite"):
        workspace.check_status()
    workspace.check_status()


@every_target
@pytest.mark.parametrize(("scale", "fate"), [(0, 1), (1e-42, 1), (1e37, None)])
def test_vacuum_and_absurd_densities_keep_the_energy(backend, device, scale, fate):
    workspace = LAYERED.prepare("forced", backend=backend, device=device)
    images = follow(workspace, scale * LAYERED.densities, 64)
    assert images.energies.sum() == pytest.approx(LAYERED.kev, rel=1e-5)
    assert images.energies[0, 1] == pytest.approx(LAYERED.kev * (fate == 1), rel=1e-5)
    assert not images.signal.any()


@every_target
def test_a_beam_that_misses_the_grid_or_runs_in_a_face_of_it_is_harmless(backend, device):
    view = ParallelGeometry((0, 0, 1), (0, 0, 100), (1, 0, 0), (0, 1, 0), (10, 10), (1, 1))
    spec, edge = TransportSpec(BEAM, ["water", "bone"]), LAYERED.block_mm[0] / 2
    for x, scatters in ((0, True), (edge - 1e-3, True), (edge + 1e-3, False), (1e6, False)):
        field = Collimator(1e-6, 1e-6, (x, 0))
        workspace = prepare_transport(
            LAYERED.grid, view, spec, collimator=field, backend=backend, device=device
        )
        assert (follow(workspace, LAYERED.densities, 64).energies[0, 2] > 0) == scatters
        assert np.isfinite(differentiate(workspace, LAYERED.densities, 1, 64)).all()
