import subprocess
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from scipy.ndimage import center_of_mass

from dpt import Volume, plot
from dpt.contracts import ContractError
from dpt.geometry import carm_view, circular_views, se3_exp
from dpt.io import load_radiograph
from dpt.volumes import GridSpec

GRID = GridSpec((4, 5, 6), (1, 2, 3), (10, 20, 30), np.diag([-1, -1, 1]))
DISC = np.sqrt(np.maximum(1 - np.sum((np.indices((30, 40)) - 14.5) ** 2, axis=0) / 100, 0))


def test_the_scene_puts_each_thing_in_its_place():
    pose, panels = se3_exp([100, 0, 0, 0, 0, 0]), Figure().subplots(2, 2)
    drawn = plot.scene(carm_view(shape=(10, 20), spacing_mm=(1, 2)), GRID, pose, ax=panels)
    lines = {line.get_label(): line.get_xydata() for line in drawn if line.axes is panels[0, 0]}
    assert lines["source"].tolist() == [[0, 850]]
    assert np.unique(lines["detector"], axis=0).tolist() == [[-10, -170], [10, -170]]
    assert np.nanmin(lines["volume"], axis=0).tolist() == [104.5, 11]


def test_a_parallel_beam_is_drawn_without_a_source():
    views = circular_views([0, 90], shape=(4, 4), spacing_mm=(1, 1), parallel=True)
    drawn = plot.scene(views, ax=Figure().subplots(4))
    assert {"edge rays", "source"} & {line.get_label() for line in drawn} == {"edge rays"}


def test_a_radiograph_has_air_black_and_the_shape_of_its_pixels():
    image = plot.radiograph(DISC, carm_view(shape=DISC.shape, spacing_mm=(1, 2)), ax=Figure().subplots())
    assert (image.get_array()[0, 0], image.get_array().max(), image.axes.get_aspect()) == (0, 255, 2)


def test_slices_are_the_middle_ones_in_mm():
    values = np.arange(120.0).reshape(GRID.shape)
    volume = Volume(values, GridSpec(GRID.shape, (1, 2, 3), (10, 20, 30)), "hu")
    xy, xz, yz = plot.slices(volume, ax=Figure().subplots(3))
    for image, plane in ((xy, values[2]), (xz, values[:, 2]), (yz, values[:, :, 3])):
        np.testing.assert_array_equal(image.get_array(), plane)
    assert list(xz.get_extent()) == [9.5, 15.5, 28.5, 40.5] and yz.colorbar.ax.get_ylabel() == "HU"


@pytest.mark.parametrize(
    ("radii", "levels", "white"),
    [
        ((0.5, 0.9, 0.95, 1), (0.03, 0.02, 0.2, 3), 0.03),
        ((0.88, 0.95), (0, 0.05), 0.05),
        ((0.025,), (0.05,), 0.05),
    ],
    ids=["a bright rim", "a pipe", "a wire"],
)
def test_the_grey_window_comes_from_the_object(radii, levels, white):
    radius = np.hypot(*np.meshgrid(*[np.linspace(-1, 1, 900)] * 2))
    values = np.select([radius < each for each in radii], levels)
    values += np.random.default_rng(0).normal(0, 5e-4, values.shape)
    volume = Volume(values[None], GridSpec((1, 900, 900), (1, 1, 1)), "per_mm")
    assert plot.grey_window(volume) == pytest.approx((0, white), abs=0.15 * white)
    image = plot.slices(volume, ax=Figure().subplots(3))[0]
    assert image.get_clim() == plot.grey_window(volume)
    np.testing.assert_allclose(image.get_array(), values.reshape(450, 2, 450, 2).mean(axis=(1, 3)), atol=1e-6)


def test_an_overlay_moves_its_edges_with_the_pose():
    inside = np.sum((np.indices((24, 24, 24)) - 11.5) ** 2, axis=0) < 64
    ball = Volume(0.02 * inside, GridSpec(inside.shape, (1, 1, 1), (-11.5,) * 3), "per_mm")
    view = carm_view(shape=(120, 140), spacing_mm=(0.6, 0.6))
    poses = [np.eye(4), se3_exp([5, 0, 0, 0, 0, 0])]
    layers = plot.overlay(ball, np.indices(view.shape)[1], view, poses, ax=Figure().subplots(2))
    before, after = (center_of_mass(np.asarray(layer.get_array())[..., 3]) for layer in layers)
    # 5 mm, magnified 1.2 times, is ten pixels.
    np.testing.assert_allclose(np.subtract(after, before), (0, 10), atol=0.5)


def test_a_picture_reads_back_with_its_view(tmp_path):
    view = carm_view(20, shape=DISC.shape)
    (path,) = plot.save_pictures(DISC, view, tmp_path / "a.png")
    np.testing.assert_array_equal(Image.open(path), plot.tone_map(DISC))
    assert load_radiograph(path).views == (view,)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.radiograph([DISC, DISC]), "one image"),
        (lambda: plot.tone_map(DISC * np.nan), "NaN"),
        (lambda: plot.scene(carm_view(), ax=Figure().subplots(2)), "4 are needed"),
        (lambda: plot.save_pictures(DISC, None, "a.jpg"), ".png or .gif"),
        (lambda: plot.save_pictures(DISC, carm_view(), "a.png"), "one view of its size"),
    ],
)
def test_a_mistake_is_named(draw, message):
    with pytest.raises(ContractError, match=message):
        draw()


def test_pyplot_is_used_only_without_axes():
    script = """
import sys, matplotlib.figure, dpt
matplotlib.rcParams["backend"] = "agg"
dpt.plot.radiograph([[0, 1]], ax=matplotlib.figure.Figure().subplots())
assert "matplotlib.pyplot" not in sys.modules
assert dpt.plot.radiograph([[0, 1]]).figure is sys.modules["matplotlib.pyplot"].gcf()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_scene_draws_a_cylindrical_detector_as_an_arc():
    distances = {"source_to_isocentre_mm": 100, "source_to_detector_mm": 180, "detector_radius_mm": 180}
    panels = Figure().subplots(2, 2)
    plot.scene(circular_views([0], shape=(4, 40), spacing_mm=(4, 4), **distances), ax=panels)
    (outline,) = (line.get_xydata() for line in panels[0, 0].lines if line.get_label() == "detector")
    np.testing.assert_allclose(np.hypot(*(outline - (0, -100)).T), 180)
    assert outline[:, 1].max() == pytest.approx(80)
