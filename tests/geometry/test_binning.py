"""Binning by 2 moves nothing. A ramp shows it: its mean over a block is its value at the centre."""

import numpy as np
import pytest
import warp as wp
from support.foreign_files import affine_of, field, sampled

from dpt import Volume
from dpt._registration.anatomy import Anatomy
from dpt._registration.targets import Target
from dpt.geometry import carm_view
from dpt.volumes import GridSpec


@pytest.mark.parametrize("shape", [(40, 48), (41, 47)])
def test_a_binned_image_keeps_its_place_on_the_detector(shape):
    view = carm_view(30, -20, shape=shape, spacing_mm=(0.5, 0.5))
    ramp = field(view.pixel_centre(*np.indices(shape))).astype(np.float32)
    binned = Target(ramp, np.ones_like(ramp), view).downsample(np.full(2, 0.5), 1.0, 0.0)
    assert binned.view.shape == (shape[0] // 2, shape[1] // 2)
    expected = field(binned.view.pixel_centre(*np.indices(binned.view.shape)))
    # The smoothing reaches past the edge for the outermost pixels.
    np.testing.assert_allclose(binned.image[2:-2, 2:-2], expected[2:-2, 2:-2], atol=0.01)


@pytest.mark.parametrize("shape", [(8, 10, 12), (9, 11, 13)])
def test_a_binned_volume_keeps_its_place_in_the_patient(shape):
    affine = affine_of(((0, 1, 0), (0.6, 0, 0.8), (-0.8, 0, 0.6)), (2, 2, 2))
    ramp = sampled(affine, shape) + 1000
    grid = GridSpec(shape, (2, 2, 2), affine[:3, 3], affine[:3, :3] / 2)
    binned = Anatomy(Volume(ramp, grid, "per_mm"), wp.get_device("cpu")).volume_at(4.0, np.zeros(3))
    assert binned.grid.spacing_mm == (4, 4, 4)
    # Registration scales attenuation to a maximum of 1, and pairs an odd last voxel with air.
    found = binned.mu.numpy().reshape(binned.grid.shape) * ramp.max()
    expected = sampled(binned.grid.affine, binned.grid.shape) + 1000
    np.testing.assert_allclose(found[:4, :5, :6], expected[:4, :5, :6], atol=0.01)
