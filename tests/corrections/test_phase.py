"""Paganin's phase retrieval, on images that were propagated as waves."""

import h5py
import numpy as np
import pytest
from support.fresnel import DELTA_OVER_BETA, ENERGY_KEV, MU_PER_MM, WAVELENGTH_MM, image_rod
from support.scan_files import write_exchange

import dpt
from dpt.cli import main
from dpt.contracts import ContractError
from dpt.corrections import _phase, retrieve_phase
from dpt.geometry import circular_views

MATERIAL = {"delta_over_beta": DELTA_OVER_BETA}


@pytest.mark.parametrize("magnification", [1, 5])
def test_a_rod_gets_its_attenuation_up_to_its_edge(magnification):
    pitch, distance = 0.004 * magnification, 100.0 * magnification
    near = distance / 4
    cone = {"source_to_isocentre_mm": near, "source_to_detector_mm": near + distance}
    beam = cone if magnification > 1 else {"parallel": True}
    views = circular_views(np.arange(180) * 2.0, shape=(1, 192), spacing_mm=(pitch, pitch), **beam)
    depths = np.tile(image_rod(0.2, 192, pitch, distance, magnification), (180, 1, 1))
    given = {} if magnification > 1 else {"distance_mm": distance}
    scan = retrieve_phase(depths, views, energy_kev=ENERGY_KEV, **MATERIAL, **given)
    before, after = (dpt.reconstruct(d, views, device="cpu").values[0] for d in (depths, scan.depths))
    radii = 0.004 * np.hypot(*(np.indices(after.shape) - (len(after) - 1) / 2))
    for ring in (radii < 0.1, (radii > 0.15) & (radii < 0.18)):
        assert after[ring].mean() == pytest.approx(MU_PER_MM, rel=0.02)
    assert before.max() > 5 * MU_PER_MM > 4.5 * after.max()


def test_a_ripple_is_damped_as_the_formula_says_along_each_axis():
    views = circular_views([0, 90], shape=(200, 300), spacing_mm=(0.002, 0.003), parallel=True)
    rows, columns = np.indices((200, 300))
    ripples = np.array([np.cos(2 * np.pi * rows / 10), np.cos(2 * np.pi * columns / 12)])
    scan = retrieve_phase(
        -np.log(0.5 + 0.2 * ripples), views, energy_kev=ENERGY_KEV, distance_mm=20, **MATERIAL
    )
    gains = 1 / (1 + np.pi * WAVELENGTH_MM * 20 * DELTA_OVER_BETA / np.array([0.03, 0.024]) ** 2)
    expected = -np.log(0.5 + 0.2 * gains[:, None, None] * ripples)
    np.testing.assert_allclose(scan.depths[:, 50:-50, 70:-70], expected[:, 50:-50, 70:-70], atol=2e-5)


@pytest.fixture
def stored(tmp_path):
    counts = np.random.default_rng(3).integers(2000, 9000, (4, 400, 64), np.uint16)
    counts[:, 150:230, 20:50] //= 30
    records = {
        "measurement/instrument/monochromator/energy": [1e3 * ENERGY_KEV],
        "measurement/instrument/detector_motor_stack/setup/z": [3.0],
    }
    units = zip(records, ("eV", "cm"), strict=True)
    path = write_exchange(
        tmp_path / "a.h5", np.arange(4) * 45, (), records, data=counts, data_white=None, data_dark=None
    )
    with h5py.File(path, "a") as file:
        for name, unit in units:
            file[name].attrs["units"] = unit
    return path


@pytest.mark.parametrize("cached", [0, 2**26])
def test_streamed_rows_match_the_whole_with_the_files_energy_and_distance(stored, cached, monkeypatch):
    monkeypatch.setattr(_phase, "_CACHED_PIXELS", cached)
    with dpt.io.open_scan(stored, flat=9000, spacing_mm=0.004) as scan:
        whole = retrieve_phase(scan.depths[:], scan.views, energy_kev=ENERGY_KEV, distance_mm=30, **MATERIAL)
        streamed = retrieve_phase(scan, **MATERIAL)
        slabs = [streamed.depths[:, top : top + 40] for top in range(0, 400, 40)]
    np.testing.assert_allclose(np.concatenate(slabs, axis=1), whole.depths[:], atol=1e-4)
    assert "20 keV" in str(streamed) and "30 mm" in str(streamed)


def test_the_command_retrieves_the_phase_of_stacked_scans(tmp_path, capsys):
    counts = np.tile(1e4 * np.exp(-image_rod(0.1, 96, 0.004, 50)), (90, 6, 1))
    path = write_exchange(tmp_path / "a.h5", 2 * np.arange(90), data=counts, data_white=None, data_dark=None)
    flags = "--flat 1e4 --pixel-size 0.004 --stack-step 0.016 --delta-over-beta 600 --energy 20 --distance 50"
    assert main(["reconstruct", str(path), str(path), "-o", str(tmp_path / "a.nrrd"), *flags.split()]) == 0
    values = dpt.load_volume(tmp_path / "a.nrrd").values
    assert len(values) == 10 and "phase: retrieved" in capsys.readouterr().out
    np.testing.assert_allclose(values[:, 40:56, 40:56].mean(axis=(1, 2)), MU_PER_MM, rtol=0.02)


@pytest.mark.filterwarnings("ignore::dpt.contracts.InputNotice")
def test_what_is_not_known_is_asked_for(stored):
    with pytest.raises(ContractError, match="needs the pixel size"):
        retrieve_phase(dpt.io.load_scan(stored), **MATERIAL)
    scan = dpt.io.load_scan(stored, spacing_mm=0.004)
    for given, missing in (({}, "energy_kev"), ({"energy_kev": 20}, "distance_mm")):
        with pytest.raises(ContractError, match=f"give `{missing}`"):
            retrieve_phase(scan.depths, scan.views, **MATERIAL, **given)
    with pytest.raises(ContractError, match="`delta_over_beta`"):
        retrieve_phase(scan, delta_over_beta=-1)
