"""Scatter correction, on scans whose scatter is simulated in the true object."""

from dataclasses import replace

import numpy as np
import pytest
from support.command_line import fail, succeed
from support.scattered_scans import make_body, make_orbit, measure_cupping, reconstruct_plane, to_depths

import dpt
from dpt._model import scatter as _scatter
from dpt._model import scatter_body as _scatter_body
from dpt._model.key_views import locate_views, spread_views, weigh_keys
from dpt.contracts import ContractError
from dpt.corrections import correct_scan, correct_scatter
from dpt.geometry import circular_views, helical_views
from dpt.geometry._trajectory import Trajectory
from dpt.io import save_radiograph
from dpt.transport import Collimator

pytest.importorskip("xraylib")
BEAM = dpt.Spectrum([40, 60, 80, 105], [30, 40, 20, 10])
VIEWS = make_orbit(np.arange(36) * 10.0, (14, 26), 20.0)
BODY = make_body(voxel_mm=6)


@pytest.fixture(autouse=True)
def _coarse_estimates(monkeypatch, request):
    """Keep the tests quick, but for that of the command, which runs as it does for users."""
    if "the_command" in request.node.name:
        return
    monkeypatch.setattr(_scatter, "_MOST_HISTORIES", 1 << 16)
    monkeypatch.setattr(_scatter, "_KEY_REACH", np.radians(25))
    monkeypatch.setattr(_scatter_body, "_VOXELS_ACROSS", 36)


@pytest.fixture(scope="module")
def scan():
    """The depths without and with analogue scatter, which is the same in every view and mirrored."""
    primary = dpt.simulate(BODY, VIEWS, BEAM)
    scatter = dpt.simulate_scatter(BODY, VIEWS[0], BEAM, method="analogue", histories=1 << 23, seed=7).signal
    scatter = (scatter + scatter[::-1] + scatter[:, ::-1] + scatter[::-1, ::-1]) / 4
    return to_depths(primary, BEAM), to_depths(primary + scatter, BEAM)


def test_the_command_cuts_the_cupping_of_300_mm_of_water_to_a_fifth(scan, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_radiograph(scan[1], VIEWS, "scan.tif")
    np.savetxt("beam.txt", np.column_stack([BEAM.energies_kev, BEAM.photons]))
    grid = "--voxel-size", 5, "--size", 81, 81, 1
    out, err = succeed(
        capsys, "reconstruct", "scan.tif", "--scatter", "--spectrum", "beam.txt", *grid, "-o", "a.nii"
    )
    assert "scatter: removed up to 2." in out and "warning" not in err
    assert sorted(path.name for path in tmp_path.glob("a.*")) == ["a.corrections.png", "a.nii", "a.png"]
    clean, flawed = (measure_cupping(reconstruct_plane(depths, VIEWS)) for depths in scan)
    corrected = measure_cupping(dpt.load_volume("a.nii").values[0])
    assert flawed - clean > 0.15
    assert abs(corrected - clean) < (flawed - clean) / 5


def test_a_shuffled_sideways_scan_of_bones_behind_a_grid_and_a_collimator():
    views = make_orbit(np.random.default_rng(0).permutation(36) * 10.0, (14, 26), 20.0)
    views = [replace(one, u=one.v, v=one.u, shape=one.shape[::-1]) for one in views]
    body = make_body(280, 220, voxel_mm=6, bones=True)
    model = {"detector": "counting", "collimator": Collimator(160, 600, (20, 0))}
    primary = dpt.simulate(body, views, BEAM, **model)
    scatter = dpt.simulate_scatter(body, views, BEAM, histories=1 << 15, seed=7, **model).signal
    clean, flawed = (to_depths(primary + share * scatter, BEAM, "counting") for share in (0, 0.5))
    corrected = correct_scatter(flawed, views, BEAM, grid_transmission=(0.6, 0.3), **model).depths
    field = np.s_[..., 4:12]
    assert np.linalg.norm((corrected - clean)[field]) < np.linalg.norm((flawed - clean)[field]) / 6
    np.testing.assert_array_equal(corrected[..., :4], flawed[..., :4])
    np.testing.assert_array_equal(corrected[5:30:7, 3:9, 5:], np.asarray(corrected)[5:30:7, 3:9, 5:])


def test_air_stays_air_and_a_perfect_grid_leaves_nothing_to_remove(scan):
    np.testing.assert_allclose(correct_scatter(0 * scan[0], VIEWS, BEAM).depths, 0, atol=1e-6)
    unchanged = correct_scatter(scan[0], VIEWS, BEAM, grid_transmission=(0.7, 0))
    np.testing.assert_array_equal(unchanged.depths, scan[0])
    assert not unchanged.findings[0].applied


def test_a_grid_that_is_not_stated_is_suspected(scan):
    behind_grid = -np.log(0.8 * np.exp(-scan[0]) + 0.2 * np.exp(-scan[1]))
    with pytest.warns(UserWarning, match="denser than its rim.*was there a grid"):
        correct_scatter(behind_grid, VIEWS, BEAM)


def test_metal_is_told(scan):
    with pytest.warns(UserWarning, match="more than any bone"):
        correct_scatter(scan[0] / 2, make_orbit(np.arange(36) * 10.0, (14, 26), 1.0), BEAM)


@pytest.mark.filterwarnings("ignore:.*more than any bone")
def test_scatter_that_exceeds_the_signal_is_told_and_leaves_finite_depths(scan):
    depths = scan[1].copy()
    depths[..., 13] = 30
    with pytest.warns(UserWarning, match="almost no primary beam"):
        assert np.isfinite(correct_scatter(depths, VIEWS, BEAM).depths).all()


def test_auto_removes_scatter_before_it_looks_for_hardening(scan):
    found = correct_scan(scan[1], VIEWS, motion=False, spectrum=BEAM, grid_transmission=(1, 0.1)).findings
    assert [one.name for one in found][-3:] == ["scatter", "hardening", "truncation"]
    assert found[-3].applied and "10.0%" in found[-3].text


def test_key_views_interpolate_along_a_helix():
    angles = np.arange(0, 1080, 2.0)
    geometry = {"source_to_isocentre_mm": 600, "source_to_detector_mm": 1000, "spacing_mm": (10, 10)}
    places = locate_views(
        Trajectory.of(helical_views(angles, rise_per_turn_mm=80, shape=(8, 80), **geometry))
    )
    keys = spread_views(places, np.radians(8), 192)
    values = np.cos(np.radians(2 * angles)) + angles / 500
    assert len(keys) < len(angles) / 4
    np.testing.assert_allclose(weigh_keys(places[keys], places) @ values[keys], values, atol=0.05)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"spectrum": 120}, "a dpt.Spectrum is needed"),
        ({"spectrum": dpt.Spectrum(6000, 1)}, "6000 keV is outside"),
        ({"collimator": (100, 100)}, "Collimator is needed"),
        ({"collimator": Collimator(30, 20, (900, 0))}, "holds no whole pixel"),
        ({"grid_transmission": (0.2, 0.7)}, "swapped"),
        ({"views": [view._magnify(2 / 3) for view in VIEWS]}, "behind the detector"),
        (
            {"views": circular_views(np.arange(36) * 5, shape=(14, 26), spacing_mm=(13, 13), parallel=True)},
            "behind the detector",
        ),
    ],
)
def test_bad_input_is_named(scan, options, words):
    with pytest.raises(ContractError, match=words):
        correct_scatter(scan[1], **{"views": VIEWS, "spectrum": BEAM} | options)


def test_a_grid_without_a_spectrum_is_not_ignored(scan):
    with pytest.raises(ContractError, match="only with a spectrum"):
        correct_scan(scan[1], VIEWS, grid_transmission=(0.7, 0.1))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--scatter",), "give --kvp or --spectrum"),
        (("--kvp", 120), "--kvp has a meaning only with --scatter"),
        (("--scatter", "--spectrum", "a.txt", "--tube-filter", "Cu:1"), "--tube-filter has a meaning only"),
    ],
)
def test_bad_flags_get_one_line(capsys, tmp_path, flags, words):
    assert words in fail(capsys, "reconstruct", "scan.tif", *flags, "-o", tmp_path / "a.nii")
