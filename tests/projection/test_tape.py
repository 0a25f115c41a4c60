"""Recording on wp.Tape, and every misuse of it."""

import numpy as np
import pytest
import warp as wp
from support.devices import targets
from support.scenes import assert_close, random_scene

from dpt.backends import Formula
from dpt.contracts import ContractError
from dpt.projection import project_optical_depth

SCENE = random_scene(1, kinds=["outside", "source_inside"])


@wp.kernel
def half_square_sum(depths: wp.array[wp.float64], loss: wp.array[wp.float64]):
    depth = depths[wp.tid()]
    wp.atomic_add(loss, 0, wp.float64(0.5) * depth * depth)


class Recorder:
    def __init__(self, backend=None, device="cpu", retain=False, **spec):
        self.projector = SCENE.on(backend, device, **spec)
        self.workspace, self.mu, self.pose = self.projector.workspace, self.projector.mu, self.projector.pose
        self.mu.requires_grad = self.pose.requires_grad = True
        self.depths = self.projector.array(np.zeros(70), requires_grad=True, retain_grad=retain)
        self.loss = self.projector.array([0.0], requires_grad=True)

    def forward(self, tape):
        project_optical_depth(self.mu, self.pose, workspace=self.workspace, out_L=self.depths, tape=tape)

    def record(self):
        with wp.Tape() as tape:
            self.forward(tape)
            wp.launch(half_square_sum, 70, [self.depths], [self.loss], device=self.workspace.device)
        return tape


@pytest.mark.parametrize(("backend", "device"), targets(Formula.PROJECTION_POSE_VJP))
def test_the_step_adds_both_gradients_and_zeroes_its_seed(backend, device):
    recorder = Recorder(backend, device)
    for count in (1, 2):
        recorder.record().backward(recorder.loss)
        seeds = recorder.depths.numpy()
        assert_close(
            recorder.pose.grad.numpy(), count * recorder.projector.vjp(seeds, "out_pose_matrix"), 1e-12
        )
        assert_close(recorder.mu.grad.numpy(), count * recorder.projector.vjp(seeds, "out_mu"), 1e-5)
        assert not recorder.depths.grad.numpy().any()


def test_a_retained_seed_is_kept_and_tape_zero_clears_everything():
    recorder = Recorder(retain=True)
    tape = recorder.record()
    tape.backward(recorder.loss)
    assert_close(recorder.depths.grad.numpy(), recorder.depths.numpy(), 1e-15)
    tape.zero()
    assert not any(array.grad.numpy().any() for array in (recorder.mu, recorder.pose, recorder.depths))


def test_a_fixed_input_gets_no_gradient():
    recorder = Recorder(active_volume=False)
    recorder.record().backward(recorder.loss)
    assert recorder.pose.grad.numpy().any() and not recorder.mu.grad.numpy().any()


def test_warp_can_verify_array_access(monkeypatch, capfd, recwarn):
    monkeypatch.setattr(wp.config, "verify_autograd_array_access", True)
    recorder = Recorder()
    recorder.record().backward(recorder.loss)
    assert "has already been read" not in "".join(capfd.readouterr()) + str([w.message for w in recwarn])
    with wp.Tape() as tape:
        recorder.forward(tape)
        wp.copy(recorder.mu, wp.zeros_like(recorder.mu))
    assert "has already been read" in "".join(capfd.readouterr()) + str([w.message for w in recwarn])


def test_an_active_tape_must_be_passed():
    recorder = Recorder()
    for passed in (None, wp.Tape()):
        with wp.Tape(), pytest.raises(ContractError, match="active but was not passed"):
            recorder.forward(passed)
    assert not recorder.depths.numpy().any()


@pytest.mark.parametrize(("attribute", "name"), [("mu", "mu"), ("pose", "pose"), ("depths", "out_L")])
def test_active_arrays_need_gradients(attribute, name):
    recorder = Recorder()
    getattr(recorder, attribute).requires_grad = False
    with pytest.raises(ContractError, match=f"{name} has requires_grad=False"):
        recorder.record()


def test_a_gradient_may_not_share_its_arrays_memory():
    recorder = Recorder()
    recorder.mu.grad = wp.array(ptr=recorder.mu.ptr, shape=recorder.mu.shape, dtype=wp.float32, device="cpu")
    with pytest.raises(ContractError, match=r"mu\.grad overlaps mu"):
        recorder.record()


def test_a_recording_needs_an_active_input():
    with pytest.raises(ContractError, match="no active input"):
        Recorder(active_pose=False, active_volume=False).record()


def test_a_workspace_with_an_outstanding_recording_is_refused():
    recorder = Recorder()
    recorder.record()
    projector, seeds = recorder.projector, np.ones(70)
    for use in (
        recorder.record,
        projector.depths,
        lambda: projector.vjp(seeds),
        lambda: projector.sensitivities(seeds),
    ):
        with pytest.raises(ContractError, match="outstanding"):
            use()


def test_explicit_derivatives_are_refused_under_a_tape():
    projector = SCENE.on()
    for call in (projector.vjp, projector.sensitivities):
        with wp.Tape(), pytest.raises(ContractError, match="cannot be recorded"):
            call(np.ones(70))


def test_discarding_needs_the_same_tape_after_its_reset():
    recorder = Recorder()
    tape = recorder.record()
    with pytest.raises(ContractError, match=r"tape\.reset"):
        recorder.workspace.discard_recording(tape)
    tape.reset()
    with pytest.raises(ContractError, match="not the one"):
        recorder.workspace.discard_recording(wp.Tape())
    with pytest.raises(ContractError, match="outstanding"):
        recorder.projector.depths()
    recorder.workspace.discard_recording(tape)
    assert recorder.projector.depths().any()


def test_a_seed_that_is_not_finite_is_refused_and_frees_the_workspace():
    recorder = Recorder()
    tape = recorder.record()
    with pytest.raises(ContractError, match=r"out_L\.grad\[0\] is nan"):
        tape.backward(grads={recorder.depths: recorder.projector.blank(70)})
    assert not recorder.mu.grad.numpy().any()
    assert recorder.projector.depths().any()
