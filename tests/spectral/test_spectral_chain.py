"""Gradients through the projector and the spectral operator on one tape."""

import numpy as np
import pytest
import warp as wp
from support.devices import targets
from support.physics import buffer

from dpt.backends import Formula
from dpt.geometry import DetectorGeometry, pack_pose, se3_exp
from dpt.projection import ProjectionSpec, prepare_projection, project_optical_depth
from dpt.spectral import SpectralSpec, expected_signal, prepare_spectral
from dpt.volumes import GridSpec

GRID = GridSpec((3, 4, 5), (6, 7, 8), (-12, -10, -8))
VIEW = DetectorGeometry((3, 1, -90), (-14, -11, 50), (1, 0, 0), (0, 1, 0), (7, 9), (3, 4))


@pytest.mark.parametrize(("backend", "device"), targets(Formula.SPECTRAL_VJP))
def test_gradients_reach_densities_pose_and_spectrum(backend, device):
    where = {"backend": backend, "device": device}
    rule = ProjectionSpec(1, active_volume=True, precision="float64", integration="joseph")
    projectors = [prepare_projection(GRID, VIEW, rule, **where) for _ in range(2)]
    table = [[0.3, 0.2, 0.1], [0.9, 0.4, 0.2]]
    spec = SpectralSpec([40, 60, 80], table, precision="float64", active_photons=True)
    detector = prepare_spectral(VIEW.pixels, spec, **where)
    random = np.random.default_rng(0)
    seeds = random.uniform(0.5, 1, VIEW.pixels)

    def loss(densities, twist, weights, tape=None):
        volumes = [wp.array(row, dtype=wp.float32, device=device, requires_grad=True) for row in densities]
        pose, photons, paths, signal = (
            buffer(values, detector, grad=True)
            for values in (pack_pose(se3_exp(twist)), weights, [seeds, seeds], seeds)
        )
        for index, (volume, projector) in enumerate(zip(volumes, projectors, strict=True)):
            own = paths[index * VIEW.pixels : (index + 1) * VIEW.pixels]
            project_optical_depth(volume, pose, workspace=projector, out_L=own, tape=tape)
        expected_signal(paths, photons, workspace=detector, out_signal=signal, tape=tape)
        if tape is None:
            return signal.numpy() @ seeds
        tape.backward(grads={signal: buffer(seeds, detector)})
        return np.array([volume.grad.numpy() for volume in volumes]), pose.grad.numpy(), photons.grad.numpy()

    # The densities and their steps are exact in FP32.
    densities, step = random.integers(64, 256, (2, 2, GRID.voxels)) / 2.0 ** np.array([[[7]], [[20]]])
    twist, turn = np.array([1, -2, 3, 0.1, 0.2, -0.1]), 1e-7 * random.normal(size=6)
    weights, shift = np.array([300.0, 500, 200]), np.array([1.0, -2, 3])
    to_densities, to_pose, to_weights = loss(densities, twist, weights, wp.Tape())
    moved = (pack_pose(se3_exp(twist + turn)) - pack_pose(se3_exp(twist - turn))) / 2
    for slope, (a, b, c) in [
        (np.sum(to_densities * step), (step, 0, 0)),
        (to_pose @ moved, (0, turn, 0)),
        (to_weights @ shift, (0, 0, shift)),
    ]:
        change = loss(densities + a, twist + b, weights + c) - loss(densities - a, twist - b, weights - c)
        assert slope == pytest.approx(change / 2, rel=1e-6)
