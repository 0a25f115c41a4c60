import numpy as np
import pytest

from dpt.contracts import ContractError
from dpt.io import load_spectrum


def load(tmp_path, text, encoding="utf-8", **options):
    path = tmp_path / "spectrum.txt"
    path.write_bytes(text.encode(encoding))
    return load_spectrum(path, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "20.5 12.25\n30 1500",
        "# keV photons\r\n\r\n  20.5\t1.225E+01  # soft\r\n30\t1.5e3\r\n",
        "Tube at 80 kVp,\n,\nenergy,photons\n20.5,12.25\n30,1500\n,\n",
        '"Energie";"Anzahl"\n"20,5";"12,25"\n"30";"1500"\n',
        "0 0\n20.5 12.25\n30 1500\n",
        "Energy (MeV)  Photons\n0.0205 12.25\n0.03 1500\n",
        "# E [eV], photons per keV\n20500, 12.25\n30000, 1500\n",
        "Spectrum in 500 eV bins\n20.5 12.25\n30 1500\n",
        "photons,energy_kev\n12.25,20.5\n1500,30\n",
    ],
)
def test_tables_are_read_as_people_save_them(tmp_path, text, encoding):
    spectrum = load(tmp_path, text, encoding)
    np.testing.assert_allclose(spectrum.energies_kev, [20.5, 30])
    np.testing.assert_allclose(spectrum.photons, [12.25, 1500])


def test_a_shape_is_scaled_to_a_number_of_photons(tmp_path):
    assert load(tmp_path, "20 0.25\n30 0.75", photons=400).photons.tolist() == [100, 300]


def test_spekpy_exports_are_read(tmp_path):
    tube = pytest.importorskip("spekpy").Spek(kvp=40).filter("Al", 1)
    tube.export_spectrum(str(tmp_path / "tube.spk"))
    spectrum = load_spectrum(tmp_path / "tube.spk", photons=1)
    assert spectrum.open_beam() == pytest.approx(tube.get_emean(), rel=1e-6)


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_spekcalc_files_are_read_and_their_fluence_is_named(tmp_path, end):
    text = (
        "**** COMMENT ****\n2 mm\n**** INPUTS ****\nkVp [kV] hvMIN [keV] Dhv [keV]\n50 20 15\n"
        "Angle [deg.]\n30\n"
        "**** CALCULATED OUTPUTS ****\nHVL1 [cm AL] HVL2 [cm AL]\n0.2 0.3\n**** CALCULATED SPECTRUM ****\n"
        "Energy[keV]  N[keV cm^2 mAs]^-1 @ 1 meter\n20  1e5\n35  3e5\n50  0\n"
    ).replace("\n", end)
    spectrum = load(tmp_path, text, photons=4)
    np.testing.assert_allclose([spectrum.energies_kev, spectrum.photons], [[20, 35, 50], [1, 3, 0]])
    with pytest.warns(UserWarning, match="fluence"):
        load(tmp_path, text)
    with pytest.raises(ContractError, match="line 14"):
        load(tmp_path, text.replace("3e5", "-3e5"))


@pytest.mark.parametrize(
    "text", ["8.05 1", "energy (keV),n\n0.5,1\n0.9,1", "0.5 1e-9\n15 1\n25 1", "250 5\n2000 3\n6000 1"]
)
def test_soft_and_hard_beams_in_kev_are_not_doubted(tmp_path, text):
    assert load(tmp_path, text).energies_kev[0] in (8.05, 0.5, 250)


def test_photons_per_kev_in_uneven_bins_are_weighted_by_their_widths(tmp_path):
    with pytest.warns(UserWarning, match="uneven"):
        assert load(tmp_path, "keV,photons/keV\n20,1\n21,1\n30,1").photons.tolist() == [1, 5, 9]


@pytest.mark.parametrize(
    "heading",
    [
        "Fluence\tTube energy (keV)",
        "counts;keV",
        "Photons per keV,Bin centre",
        "Rel. intensity   Mean energy",
        "a,E",
    ],
)
def test_columns_are_taken_by_their_headings(tmp_path, heading):
    assert load(tmp_path, f"{heading}\n100 20\n500 40\n300 60").energies_kev.tolist() == [20, 40, 60]


@pytest.mark.parametrize("heading", ["", "Fluence Tube energy (keV)\n"])
def test_columns_that_look_swapped_need_headings(tmp_path, heading):
    with pytest.raises(ContractError, match="only its second column rises"):
        load(tmp_path, f"{heading}100 20\n500 40\n300 60")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("20,5;1.500\n30;2.500\n", "line 1 holds 1.500"),
        ("0.03 4\n0.08 1\n", "look like MeV"),
        ("energy,photons\n0.25,2\n2,3\n6,1\n", "look like MeV"),
        ("30000 4\n80000 1\n", "look like eV"),
        ("energy,photons\n", "no rows"),
        ("20 0\n30 0\n", "zero at every energy"),
        ("20 1\n30 -2\n", "line 2 has -2 photons"),
        ("0 5\n30 2\n", "line 1 has 5 photons at 0 keV"),
        ("20 1\n30 nan\n", "line 2"),
        ("20 1\n30\n", "line 2"),
        ("20\n30\n", "line 1"),
        ("20 1 1\n30 2 2\n", "line 1"),
        ("20;1,500\n30;2,500\n", "thousands or decimals"),
        ("energy,photons\nn/a,1\n30,2\n", "line 2"),
        ("energy,photons\n#REF!,1\n30,2\n", "line 2"),
        ("20,1\nn/a,2\n40,3\n", "line 2"),
        ("20,1\n#N/A,2\n", "line 2"),
    ],
)
def test_a_faulty_file_gets_one_line_with_its_name_and_the_cause(tmp_path, text, message):
    with pytest.raises(ContractError, match=rf"^.*spectrum\.txt: .*{message}.*$"):
        load(tmp_path, text)


def test_an_energy_fluence_becomes_photons(tmp_path):
    with pytest.warns(UserWarning, match="divided by the energies"):
        found = load(tmp_path, "Energy fluence (keV/mm2),Energy (keV)\n100,20\n400,40")
    assert found.photons.tolist() == [5, 10]
    assert load(tmp_path, "Energy Fluence\n20 100\n40 400").photons.tolist() == [100, 400]
