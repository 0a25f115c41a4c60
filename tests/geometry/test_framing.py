import numpy as np
import pytest

from dpt.contracts import ContractError
from dpt.geometry import framing_views
from dpt.volumes import GridSpec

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
