"""What lies at the detector's side and is no wide object must not be continued as one."""

import numpy as np
import pytest
from support.scans import MU, rod_depths

import dpt
from dpt.contracts import ResultNotice
from dpt.geometry import circular_views

VIEWS = circular_views(np.arange(0, 180, 2), shape=(1, 128), spacing_mm=(0.3, 0.3), parallel=True)
COLUMNS = np.arange(128)
EDGES = {
    "dark column": lambda: 0.5 * (COLUMNS == 127),
    "bright column": lambda: -0.5 * (COLUMNS == 127),
    "collimator": lambda: 0.15 * (COLUMNS > 117),
    "tube": lambda: 2 * (rod_depths(VIEWS, (0, 0), 20) - rod_depths(VIEWS, (0, 0), 18.4)),
}


@pytest.mark.parametrize("name", EDGES)
def test_the_level_of_a_rod_inside_stays(name):
    with pytest.warns(ResultNotice, match="do not fall to zero"):
        values = dpt.reconstruct(rod_depths(VIEWS, (0, 0), 12) + EDGES[name](), VIEWS).values
    assert values[0, 44:84, 44:84].mean() == pytest.approx(MU, rel=0.02)
