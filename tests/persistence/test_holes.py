import gudhi
import numpy as np
import pytest
from support.devices import targets
from support.persistence import random_values

from dpt.backends import Formula
from dpt.contracts import ContractError
from dpt.persistence import grid_holes, plot_diagram


@pytest.mark.parametrize(("backend", "device"), targets(Formula.GRID_H0_PAIRS))
@pytest.mark.parametrize("connectivity", ["face", "full"])
@pytest.mark.parametrize("filtration", ["sublevel", "superlevel"])
def test_holes_match_gudhi(backend, device, connectivity, filtration):
    sign = -1.0 if filtration == "superlevel" else 1.0
    cells = "vertices" if connectivity == "face" else "top_dimensional_cells"
    options = {"connectivity": connectivity, "filtration": filtration, "backend": backend, "device": device}
    for shape in ((13, 17), (7, 8, 9)):
        for kind in ("smooth", "ties", "infinities"):
            values = random_values(kind, shape)
            # gudhi treats infinite cells as absent, so it gets large ones.
            cubes = gudhi.CubicalComplex(**{cells: sign * values.clip(-99, 99).astype(float)})
            cubes.compute_persistence(homology_coeff_field=2)
            expected = sign * cubes.persistence_intervals_in_dimension(len(shape) - 1)
            bars = grid_holes(values, **options)
            found = np.column_stack([bars.births, bars.deaths])
            assert len(found) or kind != "smooth"
            assert sorted(found.clip(-99, 99).tolist()) == sorted(expected.tolist())
            np.testing.assert_array_equal(values.ravel()[bars.pairs], found)
            assert (bars.lengths[:-1] >= bars.lengths[1:]).all()


def test_a_ring_is_born_at_its_weakest_pixel_and_dies_at_its_darkest():
    image = np.array([[9, 9, 9, 9], [9, 2, 1, 6], [9, 9, 9, 9]], np.uint8)
    bars = grid_holes(image, filtration="superlevel")
    assert bars.pairs.tolist() == [[7, 6]] and bars.lengths.tolist() == [5]
    assert len(grid_holes(image, filtration="superlevel", threshold=5).pairs) == 0


def test_a_diamond_closes_only_under_full_connectivity():
    diamond = [[1, 0, 1], [0, 1, 0], [1, 0, 1]]
    assert [len(grid_holes(diamond, connectivity=c).pairs) for c in ("face", "full")] == [0, 1]


@pytest.mark.parametrize("shape", [(1, 1), (2, 9), (1, 5, 5)])
def test_a_thin_grid_has_no_holes(shape):
    bars = grid_holes(random_values("smooth", shape))
    assert bars.pairs.shape == (0, 2) and bars.lengths.shape == (0,)
    plot_diagram(bars.births, bars.deaths)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: grid_holes([[0, 1], [np.nan, 0]]), r"values\[1, 0\] is NaN"),
        (lambda: grid_holes(np.zeros(4)), "shape of values"),
        (lambda: grid_holes(np.zeros((0, 4))), "shape of values"),
        (lambda: grid_holes(np.zeros((3, 3)), connectivity=8), "connectivity"),
        (lambda: grid_holes(np.zeros((3, 3)), threshold=-1), "threshold"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ContractError, match=message):
        call()
