import numpy as np
import pytest
from matplotlib.figure import Figure

from dpt.contracts import ContractError
from dpt.persistence import plot_barcode, plot_diagram


@pytest.fixture
def ax():
    return Figure().subplots()


def test_a_barcode_draws_the_longest_bars_and_says_how_many_it_left_out(ax):
    plot_barcode(0, [1.0, np.inf, 10.0, 3.0], most=3, ax=ax)
    segments = np.array(ax.collections[0].get_segments())
    assert segments[:, :, 0].tolist() == [[0, 11], [0, 10], [0, 3]]
    assert ax.lines[0].get_xydata().tolist() == [[11, 0]]
    assert ax.get_ylabel() == "longest 3 of 4 bars" and ax.yaxis_inverted()


def test_a_diagram_puts_an_infinite_death_on_its_own_line(ax):
    plot_diagram([10.0, 4.0], [-np.inf, 0.0], ax=ax)
    assert ax.collections[0].get_offsets().tolist() == [[10, -1], [4, 0]]
    assert list(ax.lines[1].get_ydata()) == [-1, -1]


@pytest.mark.parametrize("plot", [plot_barcode, plot_diagram])
def test_no_bars_give_empty_axes_and_bad_bars_are_refused(ax, plot):
    assert np.isfinite(plot([], [], ax=ax).get_xlim()).all()
    with pytest.raises(ContractError, match="shape"):
        plot([0, 1], [1, 2, 3], ax=ax)
    with pytest.raises(ContractError, match="NaN"):
        plot(0, [np.nan], ax=ax)
