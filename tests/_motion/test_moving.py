"""`dpt.reconstruct_moving`, on ellipsoids whose images and paths are known exactly."""

import json

import numpy as np
import pytest

import dpt
from dpt._motion.breathing import count_breaths, look_for_breathing
from dpt._scan import as_scan
from dpt.cli import main
from dpt.contracts import ContractError
from tests.support.breathing import (
    COUNT,
    GRID,
    RADIUS,
    TRAVEL,
    TUMOUR,
    VIEWS,
    find_places,
    list_parts,
    make_ct,
    make_depths,
    make_signal,
)
from tests.support.command_line import fail, succeed

SIGNAL = make_signal(9)
PATH = TUMOUR + SIGNAL[:, None] * TRAVEL
SHRUNK = RADIUS * (2 / 3) ** (1 / 3)


@pytest.fixture(scope="module")
def depths():
    return make_depths(SIGNAL, radius=SHRUNK)


@pytest.fixture(scope="module")
def still():
    return make_depths(0 * SIGNAL)


@pytest.fixture(scope="module")
def result(depths):
    return dpt.reconstruct_moving(depths, VIEWS)


def find_error(result, point):
    found = np.array([result.map_points([point], view)[0] for view in range(COUNT)])
    return np.sqrt(np.square(found - PATH).sum(1).mean())


def test_the_signal_and_the_path_come_from_the_images_alone(result):
    assert result.trusted and "9 breaths" in result.reason
    assert np.corrcoef(result.breathing, SIGNAL)[0, 1] > 0.98
    assert np.ptp(result.breathing) == pytest.approx(np.ptp(SIGNAL), rel=0.3)
    assert find_error(result, PATH.mean(0)) < 1


def test_a_moment_is_sharper_than_a_still_reconstruction(result, depths):
    view, places = SIGNAL.argmax(), find_places(GRID)
    truth = sum(
        v * (np.linalg.norm((places - c) / a, axis=-1) < 1) for c, a, v in list_parts(SIGNAL[view], SHRUNK)
    )
    near = np.linalg.norm(places - PATH[view], axis=-1) < 25
    moving, blurred = (
        np.std((v.values - truth)[near]) for v in (result.volume(view), dpt.reconstruct(depths, VIEWS))
    )
    assert moving < 0.6 * blurred


def test_a_prior_that_is_set_up_wrongly_is_followed_and_paints_nothing_in(depths):
    offset = np.array([6, -4, 8])
    result = dpt.reconstruct_moving(as_scan(depths, VIEWS), GRID, prior=make_ct(list_parts(0), offset))
    assert result.trusted
    assert find_error(result, TUMOUR + offset) < 1.5
    near = np.linalg.norm(find_places(GRID) - PATH.mean(0), axis=-1) < RADIUS + 6
    size = (result.volume().values[near] - 0.004).sum() / 0.016 * np.prod(GRID.spacing_mm)
    assert size == pytest.approx(4 / 3 * np.pi * SHRUNK**3, rel=0.15)


def test_a_still_scan_has_no_motion(still):
    result = dpt.reconstruct_moving(still, VIEWS)
    assert result.trusted and "no motion" in result.reason
    assert not result.breathing.any()
    np.testing.assert_array_equal(result.map_points([TUMOUR], 5), [TUMOUR])


def test_too_few_breaths_are_not_trusted_and_the_command_says_so_by_its_status(tmp_path, capsys):
    np.save(tmp_path / "scan.npy", make_depths(make_signal(2)))
    dpt.io.save_views(VIEWS, tmp_path / "views.json")
    words = "reconstruct", tmp_path / "scan.npy", "--geometry", tmp_path / "views.json", "--pixels", "depth"
    assert main([*map(str, words), "--moving", "-o", str(tmp_path / "mean.nrrd")]) == 3
    assert "NOT TRUSTED: too few breaths" in capsys.readouterr().out and (tmp_path / "mean.nrrd").exists()
    assert json.loads((tmp_path / "mean.breathing.json").read_text())["trusted"] is False


def test_a_prior_of_other_anatomy_is_not_trusted_and_leaves_no_trace(depths, result):
    other = make_ct([((0, 0, 0), (70, 80, 90), 0.02), ((10, 20, 0), (20, 20, 50), 0.02)])
    misled = dpt.reconstruct_moving(depths, VIEWS, prior=other)
    assert not misled.trusted and "other anatomy" in misled.reason
    np.testing.assert_allclose(misled.volume().values, result.volume().values, atol=1e-5)


def test_breathing_is_seen_only_where_it_is(depths, still):
    assert "about 9 breaths" in look_for_breathing(as_scan(depths, VIEWS))
    assert look_for_breathing(as_scan(still, VIEWS)) is None
    shaken = as_scan(still, VIEWS).trajectory.transform(np.eye(3), SIGNAL[:, None] * TRAVEL / 2)
    assert look_for_breathing(as_scan(still, shaken)) is None
    assert look_for_breathing(as_scan(depths[::8], VIEWS[::8])) is None
    assert count_breaths(np.random.default_rng(0).normal(size=300)) is None


def test_bad_arguments_are_named(depths, result):
    with pytest.raises(ContractError, match="at least 40 views"):
        dpt.reconstruct_moving(depths[::8], VIEWS[::8])
    with pytest.raises(ContractError, match="prior is a ndarray"):
        dpt.reconstruct_moving(depths, VIEWS, prior=depths)
    with pytest.raises(ContractError, match="one of the 96 views"):
        result.volume(COUNT)
    with pytest.raises(ContractError, match="points_mm"):
        result.map_points([[0, np.nan, 0]], 0)


def test_the_command_writes_a_field_that_itk_applies(depths, tmp_path, capsys, monkeypatch):
    sitk = pytest.importorskip("SimpleITK")
    monkeypatch.chdir(tmp_path)
    np.save("scan.npy", depths)
    dpt.io.save_views(VIEWS, "views.json")
    words = "reconstruct", "scan.npy", "--geometry", "views.json", "--pixels", "depth", "-o", "mean.nrrd"
    assert "need --moving" in fail(capsys, *words, "--at", 0, "a.nrrd")
    assert "omit --iterations" in fail(capsys, *words, "--moving", "--iterations", 3)
    assert "0 to 95" in fail(capsys, *words, "--moving", "--at", 96, "a.nrrd")
    out, _ = succeed(
        capsys, *words, "--moving", "--at", "inhale", "in.nrrd", "--field", "inhale", "field.nrrd"
    )
    assert "Trusted: 9 breaths" in out and (tmp_path / "mean.breathing.png").exists()
    record = json.loads((tmp_path / "mean.breathing.json").read_text())
    assert np.corrcoef(record["breathing_mm"], SIGNAL)[0, 1] > 0.98
    mean, inhale = sitk.ReadImage("mean.nrrd"), sitk.ReadImage("in.nrrd")
    transform = sitk.DisplacementFieldTransform(sitk.ReadImage("field.nrrd", sitk.sitkVectorFloat64))
    theirs, ours, before = (
        sitk.GetArrayFromImage(v)[4:-4, 4:-4, 4:-4] for v in (sitk.Resample(mean, transform), inhale, mean)
    )
    assert np.abs(theirs - ours).max() < 0.01 * np.abs(before - ours).max()
