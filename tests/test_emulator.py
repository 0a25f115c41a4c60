"""The emulator catches the faults that it is there for, and counts rightly."""

import numpy as np
import pytest
import warp as wp
from support.emulator.translate import translate
from support.scenes import assert_close, random_scene

from dpt._runtime.launcher import Launcher

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("driver")]
wp.set_module_options({"enable_backward": False})


@wp.kernel
def gather(values: wp.array[float], stride: int, out: wp.array[float]):
    out[wp.tid()] = values[stride * wp.tid()]


@wp.func_native(
    """
    __shared__ int row[64];
    row[lane] = lane;
    if (synchronise) __syncthreads();
    return row[63 - lane];
    """
)
def mirror(lane: int, synchronise: bool) -> int: ...


@wp.kernel
def reverse(synchronise: bool, out: wp.array[int]):
    out[wp.tid()] = mirror(wp.tid(), synchronise)


def launch(kernel, *arguments):
    wp.launch(kernel, 64, arguments, device="cuda", block_dim=64)


def test_a_read_out_of_bounds_is_caught():
    out = wp.empty(64, dtype=float, device="cuda")
    launch(gather, wp.ones(64, device="cuda"), 1, out)
    assert (out.numpy() == 1).all()
    with pytest.raises(RuntimeError, match="gather: illegal memory access"):
        launch(gather, wp.ones(63, device="cuda"), 1, out)


def test_a_missing_barrier_is_caught():
    out = wp.empty(64, dtype=int, device="cuda")
    launch(reverse, True, out)
    assert out.numpy().tolist() == list(range(63, -1, -1))
    with pytest.raises(RuntimeError, match="without a barrier"):
        launch(reverse, False, out)


def test_a_write_through_numpy_is_caught(monkeypatch):
    def upload_through_numpy(self, array, values):
        array.numpy()[...] = values

    scene = random_scene(77, shape=(3, 4, 5))
    expected = scene.on(None, "cpu").depths()
    monkeypatch.setattr(Launcher, "upload", upload_through_numpy)
    assert_close(scene.on(None, "cpu").depths(), expected, 1e-11)
    with pytest.raises(AssertionError):
        assert_close(scene.on(None, "cuda").depths(), expected, 1e-11)


@pytest.mark.parametrize(("stride", "sectors"), [(0, 1), (1, 4), (2, 8), (8, 32)])
def test_sectors_are_counted_as_a_card_moves_them(driver, stride, sectors):
    values, out = wp.ones(512, device="cuda"), wp.empty(64, dtype=float, device="cuda")
    with driver.counting() as counts:
        launch(gather, values, stride, out)
    assert (counts["load_requests"], counts["load_sectors"], counts["store_sectors"]) == (2, 2 * sectors, 8)


@pytest.mark.parametrize("statement", ["tanh.approx.f32 %f1, %f0", "add.rz.f32 %f1, %f0, %f0"])
def test_an_unknown_instruction_or_modifier_is_an_error(statement):
    with pytest.raises(NotImplementedError, match=f"does not know `{statement}`"):
        translate(f".visible .entry k() {{ .reg .f32 %f<2>; {statement}; ret; }}")


def test_new_memory_is_not_zero():
    assert np.isnan(wp.empty(4, dtype=float, device="cuda").numpy()).all()
