import subprocess
import sys

import numpy as np
import pytest

import dpt
from dpt.contracts import ContractError


def test_a_spectrum_keeps_its_own_read_only_copy():
    photons = np.array([1.0, 3.0])
    spectrum = dpt.Spectrum([40, 80], photons)
    photons[0] = 9
    assert (spectrum.open_beam("counting"), spectrum.open_beam()) == (4, 280)
    assert "mean 70 keV" in repr(spectrum)
    with pytest.raises(ValueError, match="read-only"):
        spectrum.photons[0] = -1


@pytest.mark.parametrize(
    ("energies", "photons", "message"),
    [
        ([], [], "energies_kev is empty"),
        ([40, 80], [0, 0], "not empty"),
        ([40, 80], [1, -2], "photons holds -2 at 80 keV"),
        ([-40, 80], [1, 2], "energies_kev holds -40"),
        ([40, 80], [1, np.nan], "photons holds nan"),
        ([40, 80], [1], r"photons has shape \(1,\)"),
        ([[40, 80]], [[1, 2]], r"energies_kev has shape \(1, 2\)"),
        ("120", 1, "real numbers"),
    ],
)
def test_a_bad_spectrum_gets_one_line(energies, photons, message):
    with pytest.raises(ContractError, match=rf"^.*{message}.*$"):
        dpt.Spectrum(energies, photons)


@pytest.mark.parametrize(
    ("kvp", "anode", "filters", "bin_kev"),
    [(120, "W", [("Al", 2.5), ("Cu", 0.1)], 2), (28, "Mo", [("Mo", 0.03)], 0.1)],
)
def test_binning_keeps_the_photons_and_mean_energy_of_spekpy(kvp, anode, filters, bin_kev):
    tube = pytest.importorskip("spekpy").Spek(kvp=kvp, th=16, targ=anode).multi_filter(filters)
    in_lower_case = {name.lower(): mm for name, mm in filters}
    spectrum = dpt.Spectrum.from_tube(
        kvp, filters=in_lower_case, photons=500, anode=anode, anode_angle_deg=16, bin_kev=bin_kev
    )
    assert spectrum.open_beam("counting") == pytest.approx(500)
    assert spectrum.open_beam() / 500 == pytest.approx(tube.get_emean(), rel=1e-9)
    assert spectrum.energies_kev.size <= kvp / max(bin_kev, 0.5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kvp": 5}, "kvp is 5; 10 to 500"),
        ({"kvp": 80, "anode": "Mo"}, "10 to 50 is needed for a Mo anode"),
        ({"anode": "Fe"}, "anode is 'Fe'"),
        ({"anode_angle_deg": 0}, "anode_angle_deg is 0"),
        ({"photons": 0}, "photons is 0"),
        ({"bin_kev": -1}, "bin_kev is -1"),
        ({"filters": "Al:2.5"}, "filters is 'Al:2.5'"),
        ({"filters": {"Al": -1}}, "-1 mm thick"),
        ({"filters": {"Al": "thick"}}, "thickness of filter 'Al'"),
        ({"filters": {"Unobtainium": 1}}, "'Unobtainium' is unknown"),
        ({"filters": {"Pb": 1000}}, "no photon of a 20 kVp beam"),
    ],
)
def test_bad_tube_settings_get_one_line(settings, message):
    pytest.importorskip("spekpy")
    with pytest.raises(ContractError, match=rf"^.*{message}.*$"):
        dpt.Spectrum.from_tube(**{"kvp": 20, **settings})


def test_without_the_extra_own_tables_work_and_the_rest_names_it():
    script = """
import sys
sys.modules.update(spekpy=None, xraydb=None)
import dpt
from dpt.spectral import Material, SpectralSpec
SpectralSpec(dpt.Spectrum([60], [1]).energies_kev, [[0.2]])
for call in (lambda: dpt.Spectrum.from_tube(120), lambda: Material("water")):
    try:
        call()
    except ImportError as error:
        print(error)
"""
    printed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert [line.endswith("install dpt-xray[spectral]") for line in printed.splitlines()] == [True, True]
