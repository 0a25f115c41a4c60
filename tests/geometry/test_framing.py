import numpy as np
import pytest

from dpt.contracts import ContractError
from dpt.geometry import carm_view, framing_views
from dpt.geometry._placement import has_virtual_detector
from dpt.volumes import GridSpec, Volume

GRID = GridSpec((20, 24, 28), (4, 4, 5), (-100, -190, -400))


def test_one_pair_of_angles_and_one_pitch_frame_the_whole_grid():
    (view,) = framing_views(GRID, (30, 10), spacing_mm=2)
    shares = (view.project(GRID.corners_mm) + 0.5) / view.shape
    assert view.spacing_mm == (2, 2) and 0.47 < np.abs(shares - 0.5).max() < 0.5
    np.testing.assert_allclose(view.project(GRID.centre_mm), view.project(view.centre_mm), atol=1e-9)


@pytest.mark.parametrize("angles", [[], [0, 90, 180], 5, [[0, 0, 0]]])
def test_angles_come_in_pairs(angles):
    with pytest.raises(ContractError, match=r"\(V, 2\)"):
        framing_views(GRID, angles)


@pytest.mark.parametrize("behind_mm", [0, 10, 21])
def test_a_detector_through_a_ball_is_taken_for_a_virtual_one(behind_mm):
    inside = np.sum((np.indices((64,) * 3) - 31.5) ** 2, axis=0) < 20**2
    ball = Volume(np.where(inside, 0, -1000), GridSpec(inside.shape, (1, 1, 1), (-31.5,) * 3), "hu")
    view = carm_view(30, 20, source_to_detector_mm=850 + behind_mm)
    assert has_virtual_detector(ball, [view], np.eye(4)[None]) == (behind_mm < 21)
