"""Cards, drivers, streams, forks and memory, on the emulator."""

import sys
import threading

import numpy as np
import pytest
import warp as wp
from support.processes import run_python
from support.scans import centred_grid, small_scan
from support.scenes import assert_close, random_scene

import dpt
from dpt.cli import main
from dpt.projection import ProjectionSpec, prepare_projection, project_optical_depth, projection_vjp

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("driver")]
SCENE = random_scene(0, shape=(6, 6, 6))
VOLUME = dpt.Volume(SCENE.mu.reshape(6, 6, 6), SCENE.grid, "per_mm")
RENDER = """
    import os, dpt
    from support.scenes import random_scene
    scene = random_scene(0, shape=(6, 6, 6))
    volume = dpt.Volume(scene.mu.reshape(6, 6, 6), scene.grid, "per_mm")

    def render(**options):
        try:
            print(dpt.render(volume, scene.views, **options).max(), flush=True)
        except dpt.contracts.ContractError as error:
            print(error, flush=True)
"""


def assert_cpu_by_default(run, need):
    by_default, again, by_device, by_backend = run.stdout.splitlines()
    assert float(by_default) == float(again) == pytest.approx(dpt.render(VOLUME, SCENE.views).max(), abs=1e-4)
    assert run.stderr.count("Notice: running on the CPU") == 1
    assert all(need in text for text in (run.stderr, by_device, by_backend))


@pytest.mark.parametrize(
    ("card", "need"), [("arch=70", "needs 7.5 or later"), ("version=12040", "R580 or later")]
)
def test_an_old_card_or_driver_gives_the_cpu_by_default_and_an_error_on_request(card, need):
    install = f"from support import emulator; emulator.install({card})"
    run = run_python(install, RENDER, "render(), render(), render(device='cuda'), render(backend='cuda')")
    assert_cpu_by_default(run, need)


def test_a_forked_child_uses_the_cpu():
    fork = """
        assert dpt.render(volume, scene.views).any()
        if not os.fork():
            render(), render(), render(device="cuda:0"), render(backend="cuda")
            os._exit(0)
        os.wait()
    """
    assert_cpu_by_default(
        run_python("from support import emulator; emulator.install()", RENDER, fork), "spawn"
    )


def test_a_call_on_another_card_keeps_the_callers_current():
    calls = """
        import warp as wp
        driver.wp_cuda_context_set_current(1)
        render(device="cuda:1")
        print(wp.get_device("cuda"))
        # This is what Warp does by itself.
        driver.restores = False
        wp.zeros(1, device="cuda:1")
        print(wp.get_device("cuda"))
    """
    run = run_python("from support import emulator; driver = emulator.install(cards=2)", RENDER, calls)
    assert run.returncode == 0, run.stderr
    depth, after_dpt, after_warp = run.stdout.splitlines()
    assert float(depth) == pytest.approx(dpt.render(VOLUME, SCENE.views).max(), abs=1e-4)
    assert (after_dpt, after_warp) == ("cuda:0", "cuda:1")


def test_threads_on_their_own_streams_never_cross(driver):
    """Work on these streams waits for the host, so whatever goes to another stream runs out of order."""
    spec = ProjectionSpec(1, active_volume=True, integration="joseph", numerics="fast")
    buffers = SCENE.on("cuda", "cuda", integration="joseph", numerics="fast", precision="float32")
    expected, current, wrong = buffers.vjp(np.ones(35), "out_mu"), wp.get_stream("cuda"), []

    def work(workspace, depths, seeds, gradient):
        for _ in range(100):
            for validate in (False, True):
                project_optical_depth(
                    buffers.mu, buffers.pose, workspace=workspace, out_L=depths, validate=validate
                )
                projection_vjp(
                    None, buffers.pose, adj_L=seeds, workspace=workspace, out_mu=gradient, validate=validate
                )
            if wp.get_stream("cuda") is not current or not np.allclose(
                workspace._run.download(gradient), expected, atol=1e-4
            ):
                wrong.append(workspace)
        finished.append(workspace)

    finished, threads = [], []
    for _ in range(2):
        stream = wp.Stream("cuda", cuda_stream=driver.create_non_blocking_stream())
        workspace = prepare_projection(SCENE.grid, SCENE.views, spec, stream=stream)
        arrays = buffers.blank(35), buffers.array(np.ones(35)), buffers.blank(216)
        threads.append(threading.Thread(target=work, args=(workspace, *arrays)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for action in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                action(thread)
    finally:
        sys.setswitchinterval(interval)
    assert (len(finished), wrong) == (2, [])


def test_a_second_large_reconstruction_fits_where_the_first_did(driver, monkeypatch):
    depths, views, _ = small_scan(4)
    grid = centred_grid((48,) * 3, 0.5)
    monkeypatch.setattr(driver, "memory", driver.used + int(1.8 * 4 * grid.voxels))
    first, second = (dpt.reconstruct(depths, views, grid).values for _ in range(2))
    assert_close(second, first, 0)


def test_a_full_card_is_a_memory_error_and_one_line_from_the_command(driver, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(driver, "memory", driver.used)
    with pytest.raises(MemoryError, match="cuda:0 has no room"):
        dpt.render(VOLUME, SCENE.views)
    assert main(["demo", "-o", str(tmp_path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "cuda:0 has no room" in line
