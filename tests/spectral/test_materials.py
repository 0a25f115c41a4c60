import warnings

import numpy as np
import pytest
from support.processes import run_python

from dpt.contracts import ContractError
from dpt.spectral import Material, basis_densities
from dpt.volumes import GridSpec, Volume

xraydb = pytest.importorskip("xraydb")
ENERGIES = np.array([0.5, 20, 33.1, 33.2, 70, 800])


def row(values, units="hu"):
    return Volume(np.reshape(values, (1, 1, -1)), GridSpec((1, 1, np.size(values)), (1, 1, 1)), units)


@pytest.mark.parametrize(
    ("arguments", "formula", "density"),
    [
        (["Water"], "H2O", 1.0),
        (["aluminium"], "Al", 2.7),
        (["iodine"], "I", 4.933),
        (["Ti"], "Ti", 4.506),
        (["tin"], "Sn", 7.265),
        (["TiN", 5.2], "TiN", 5.2),
        (["Ca10(PO4)6(OH)2", 3.16], "Ca10P6O26H2", 3.16),
    ],
)
def test_names_and_formulas_match_xraydb(arguments, formula, density):
    material = Material(*arguments)
    expected = xraydb.material_mu(f"({formula})", 1000 * ENERGIES, density=1)
    assert material.density_g_cm3 == pytest.approx(density, rel=0.01)
    np.testing.assert_allclose(material.mass_attenuation(ENERGIES), expected, rtol=1e-12)


def test_mixtures_add_by_mass():
    water, iodine = (Material(name).mass_attenuation(ENERGIES) for name in ("water", "I"))
    mixture = Material({"water": 99, "I": 1}, 1.01)
    np.testing.assert_allclose(mixture.mass_attenuation(ENERGIES), 0.99 * water + 0.01 * iodine)


def test_bone_matches_the_cortical_bone_of_spekpy():
    tables = pytest.importorskip("spekpy").Spek(kvp=20, mu_data_source="nist").mu_data
    energies = np.array([20.0, 60.0, 150.0])
    expected, density = tables.get_mu_over_rho_composition("Bone, Cortical (ICRU)", energies)
    assert Material("bone").density_g_cm3 == density
    np.testing.assert_allclose(Material("bone").mass_attenuation(energies), expected, rtol=2e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Material("titanum"), r"'titanum' is unknown \(did you mean 'titanium'"),
        (lambda: Material(""), "unknown"),
        (lambda: Material("Xx2O", 1), "unknown"),
        (lambda: Material("Es", 1), "tables end"),
        (lambda: Material("H0", 1), "mass of 0"),
        (lambda: Material("TiO2"), "density_g_cm3"),
        (lambda: Material("Ti", -1), "density_g_cm3 is -1"),
        (lambda: Material({"Ti": -1}, 1), "mass fraction of 'Ti'"),
        (lambda: Material(22), "material is 22"),
        (lambda: Material("Ti").mass_attenuation([60, 900]), "900 keV is outside"),
        (lambda: Material("Ti").mass_attenuation(0.06), "0.06 keV is outside"),
        (lambda: basis_densities(row([0.02], "per_mm")), "HU are needed"),
        (lambda: basis_densities(row([0, 0, np.nan])), r"values\[0, 0, 2\] is nan"),
        (lambda: basis_densities(row([0, -np.inf])), r"values\[0, 0, 1\] is -inf"),
        (lambda: basis_densities(row([0]), materials={1: "Ti"}), "go together"),
        (lambda: basis_densities(row([0]), labels=row([1]), materials={"Ti": 1}), "a label in materials"),
        (lambda: basis_densities(row([0]), labels=row([1]), materials={2: "Ti"}), r"labels \[2\]"),
    ],
)
def test_a_bad_material_gets_one_line(call, message):
    with pytest.raises(ContractError, match=rf"^.*{message}.*$"):
        call()


def test_air_water_and_bone_are_where_the_documentation_says():
    _, (water, bone) = basis_densities(row([-3024, -1000, -500, 0, 100, 1560, 3000]))
    np.testing.assert_array_equal(water.ravel()[:4], [0, 0, 0.5, 1])
    np.testing.assert_allclose(water.ravel()[4:], [1.1, 0, 0], atol=0.01)
    np.testing.assert_allclose(bone.ravel(), [0, 0, 0, 0, 0, 1.92, 3.0], atol=0.01)


@pytest.mark.parametrize("dtype", [np.int16, ">i2", np.int32, np.float32, np.float64])
def test_the_mapping_is_continuous_and_keeps_the_attenuation_at_70_kev(dtype):
    volume = row(np.arange(5000, -1101, -1).astype(dtype)[::-1])
    materials, densities = basis_densities(volume)
    assert densities.min() == 0
    assert np.abs(np.diff(densities)).max() < 2e-3
    per_mm = np.tensordot([material.mass_attenuation(70) / 10 for material in materials], densities, 1)
    np.testing.assert_allclose(per_mm, volume.attenuation(), rtol=3e-4)


def test_labelled_voxels_are_replaced_whichever_way_the_labels_are_stored():
    mirrored = GridSpec((1, 1, 4), (1, 1, 1), (3, 0, 0), np.diag([-1, 1, 1]))
    labels = Volume(np.array([[[7, 5, 0, 3]]]), mirrored, "unknown")
    contrast = Material({"water": 0.99, "I": 0.01}, 1.01)
    given = {3: "titanium", 5: contrast, 7: Material("titanium")}
    materials, densities = basis_densities(row([3000, 0, 300, 3000]), labels=labels, materials=given)
    assert materials == (Material("water"), Material("bone"), Material("titanium"), contrast)
    expected = [[0, 1, 0, 0], [0, 0, 0, 0], [4.506, 0, 0, 4.506], [0, 0, 1.01, 0]]
    np.testing.assert_allclose(densities[:, 0, 0], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "formula"),
    [("PVC", "C2H3Cl"), ("PS", "C8H8"), ("PC", "C16H14O3"), ("PP", "C3H6"), ("pvc", "C2H3Cl")],
)
def test_the_abbreviation_of_a_plastic_is_that_plastic(name, formula):
    assert Material(name).composition == Material(name, 1.3).composition == Material(formula, 1).composition
    assert 0.8 < Material(name).density_g_cm3 < 1.5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("PU", "phosphorus, uranium"),
        ("CSF", "carbon, sulfur, fluorine"),
        ("CU", "write 'Cu'"),
        ("SIO2", "write 'SiO2'"),
        ("H20", "write 'H2O'"),
        ("BaS04", "barium, sulfur;"),
    ],
)
def test_a_formula_that_was_probably_not_meant_is_spelt_out(text, message):
    with pytest.warns(UserWarning, match=message) as caught:
        doubted = Material(text, 1)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        assert Material(str(caught[0].message).split("'")[-2], 1) == doubted


def test_ordinary_formulas_get_no_warning():
    with warnings.catch_warnings(action="error"):
        for formula in ("KI", "WC", "BN", "CO2", "W", "CsI", "C10H8O4", "K2HPO4", "Cu0.98Be0.02", "air"):
            assert Material(formula, 1).composition


def test_the_callers_warning_filters_outlive_xraydb_and_spekpy():
    script = """
import warnings, dpt, dpt.spectral
warnings.simplefilter("ignore", ResourceWarning)
before = list(warnings.filters)
dpt.spectral.Material("water").mass_attenuation(dpt.Spectrum.from_tube(20).energies_kev)
assert warnings.filters == before, warnings.filters
"""
    process = run_python(script)
    assert process.returncode == 0, process.stderr


def test_deuterium_is_not_read_as_hydrogen():
    for formula in ("D2O", "C2D4", {"water": 1, "D2O": 1}):
        with pytest.raises(ContractError, match="deuterium"):
            Material(formula, 1.1)
    assert dict(Material("DyCd", 8.0).composition).keys() == {"Dy", "Cd"}
