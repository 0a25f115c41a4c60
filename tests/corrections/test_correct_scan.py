from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from matplotlib.figure import Figure
from support.flawed_scans import flawed_scan

import dpt
from dpt.contracts import ContractError
from dpt.corrections import correct_drift, correct_hardening, correct_scan, extend_detector, remove_rings

ALONE = (remove_rings, correct_drift, correct_hardening, extend_detector)


@cache
def flawed():
    return flawed_scan("core", ("rings", "bad_pixels", "drift", "hardening", "wide"), rows=12, views=72)


def correct_in_turn(depths, views):
    for correct in ALONE:
        corrected = correct(depths, views)
        assert all(finding.applied for finding in corrected.findings)
        depths, views = corrected.depths, corrected.views
    return corrected


@cache
def corrected_in_memory():
    return correct_in_turn(flawed().depths, flawed().views)


@pytest.mark.parametrize(
    "index",
    [
        5,
        (-1, 3),
        np.s_[2:40:7, 4:5],
        np.s_[::-9, 1::3, 100:10:-4],
        np.s_[..., 50],
        np.s_[3, 11, 60],
        np.s_[4:4],
    ],
)
def test_a_value_is_the_same_however_it_is_read(index):
    depths = corrected_in_memory().depths
    np.testing.assert_array_equal(depths[index], np.asarray(depths)[index], strict=True)


def test_a_scan_on_disk_is_corrected_alike_and_never_read_whole(monkeypatch):
    class OnDisk:
        shape, dtype, fingerprint = flawed().depths.shape, flawed().depths.dtype, "files"

        def __getitem__(self, index):
            block = flawed().depths[index]
            assert block.size < flawed().depths.size / 4
            return block

    expected, original = corrected_in_memory().depths[:], flawed().depths.copy()
    monkeypatch.setattr("dpt._scan.stack.BLOCK_PIXELS", 10_000)
    corrected = correct_in_turn(OnDisk(), flawed().views)
    np.testing.assert_array_equal(corrected.depths, expected)
    np.testing.assert_array_equal(flawed().depths, original)
    assert corrected.depths.fingerprint.startswith("files ")
    assert "drift" in corrected.depths.fingerprint


def test_an_axis_along_the_rows_is_served_alike():
    views = [replace(view, u=view.v, v=view.u, shape=view.shape[::-1]) for view in flawed().views]
    corrected, upright = correct_in_turn(flawed().depths.swapaxes(1, 2), views), corrected_in_memory()
    np.testing.assert_allclose(corrected.depths, upright.depths[:].swapaxes(1, 2), atol=1e-4)
    assert corrected.padding == ((0, 0), upright.padding[2], (0, 0))
    assert corrected.measured_views == tuple(views)
    np.testing.assert_allclose(corrected.views[3].pixel_centre(9, 2), upright.views[3].pixel_centre(2, 9))


@pytest.mark.parametrize("name", ["zeros", "air", "noise", "short arc", "one view"])
def test_a_scan_that_shows_nothing_is_unchanged_with_a_warning(name):
    scan = flawed_scan("nothing" if name == "air" else "part", (), columns=48, rows=12, views=48)
    depths, views = scan.depths, scan.views
    if name == "zeros":
        depths = np.zeros_like(depths)
    elif name == "noise":
        depths = np.random.default_rng(0).standard_normal(depths.shape, np.float32)
    elif name != "air":
        count = 15 if name == "short arc" else 1
        depths, views = depths[:count], views[:count]
    with pytest.warns(UserWarning, match="the geometry stays as it was given"):
        corrected = correct_scan(depths, views)
    assert not any(finding.applied for finding in corrected.findings), corrected
    assert corrected.views == tuple(views)
    np.testing.assert_array_equal(corrected.depths, depths)


@pytest.mark.parametrize("correct", [*ALONE, correct_scan])
def test_bad_depths_are_refused(correct):
    depths, views = flawed().depths.copy(), flawed().views
    with pytest.raises(ContractError, match="holds 71 images"):
        correct(depths[1:], views)
    depths[3, 4, 5] = np.nan
    with pytest.raises(ContractError, match="nan in view 3"):
        correct(depths, views)


def test_the_picture_shows_the_middle_slice_before_and_after():
    scan, grid = flawed(), dpt.grid_for(flawed().views, sizes=(96, 80, 1))
    corrected = extend_detector(scan.depths, scan.views)
    images = dpt.plot.before_after(corrected, grid, ax=Figure().subplots(1, 2))
    for image, given in zip(images, (corrected.original, corrected), strict=True):
        expected = dpt.reconstruct(given, grid).values[0]
        np.testing.assert_allclose(image.get_array(), expected, atol=1e-5)
        # The columns that were guessed do not widen the field of view.
        assert not expected[:5, :5].any()
    assert images[0].get_clim() == images[1].get_clim()
    with pytest.raises(ContractError, match=r"a result of dpt\.corrections"):
        dpt.plot.before_after(scan, ax=Figure().subplots(1, 2))
