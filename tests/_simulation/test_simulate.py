import numpy as np
import pytest
from scipy.optimize import brentq
from support.devices import targets

import dpt
from dpt.backends import Formula
from dpt.contracts import ContractError
from dpt.geometry import DetectorGeometry, ParallelGeometry, se3_exp
from dpt.spectral import Material
from dpt.volumes import GridSpec

xraydb = pytest.importorskip("xraydb")
spekpy = pytest.importorskip("spekpy")
PENCIL = ParallelGeometry((0, 0, 1), (0, 0, 0), (1, 0, 0), (0, 1, 0), (1, 1), (1, 1))
LINE = dpt.Spectrum([70], [1000])
BONE = {"H": 3.4, "C": 15.5, "N": 4.2, "O": 43.5, "Na": 0.1, "Mg": 0.2, "P": 10.3, "S": 0.3, "Ca": 22.5}


@pytest.fixture(scope="module")
def beams():
    """One tube, from dpt and from SpekPy itself."""
    return dpt.Spectrum.from_tube(120), spekpy.Spek(kvp=120).filter("Al", 2.5)


def slab(thickness_mm, hu=0.0):
    return dpt.Volume(np.full((1, 1, 1), hu), GridSpec((1, 1, 1), (50, 50, thickness_mm)), "hu")


def behind_aluminium(thickness_mm, spectrum, **options):
    labels = slab(thickness_mm, 1)
    return dpt.simulate(slab(thickness_mm), PENCIL, spectrum, labels=labels, materials={1: "Al"}, **options)


@pytest.mark.parametrize("detector", ["integrating", "counting"])
@pytest.mark.parametrize(
    ("material", "thickness_mm"),
    [("water", 10), ("water", 400), ("bone", 5), ("bone", 60), ("Al", 1), ("Al", 50)],
)
def test_slabs_transmit_as_a_direct_sum_over_xraydb_says(beams, detector, material, thickness_mm):
    spectrum, tube = beams
    kev, fluence = tube.get_spectrum()
    if material == "Al":
        per_cm = xraydb.material_mu("aluminum", 1000 * kev)
        signal = behind_aluminium(thickness_mm, spectrum, detector=detector)
    else:
        bone = 1.92 * sum(percent / 100 * xraydb.mu_elam(name, 1000 * kev) for name, percent in BONE.items())
        per_cm = bone if material == "bone" else xraydb.material_mu("water", 1000 * kev)
        hu = 1000 * (np.interp(70, kev, per_cm) / xraydb.material_mu("water", 70e3) - 1)
        signal = dpt.simulate(slab(thickness_mm, hu), PENCIL, spectrum, detector=detector)
    weights = fluence * kev if detector == "integrating" else fluence
    expected = np.average(np.exp(-per_cm * thickness_mm / 10), weights=weights)
    assert signal.item() / spectrum.open_beam(detector) == pytest.approx(expected, rel=0.005)


def test_the_half_value_layer_is_that_of_spekpy(beams):
    spectrum, tube = beams
    # The half-value layer is defined in air kerma: energy fluence times air's energy absorption.
    absorbed = tube.muen_air_data.get_muen_over_rho_air(spectrum.energies_kev)
    chamber = dpt.Spectrum(spectrum.energies_kev, spectrum.photons * absorbed)
    half = brentq(
        lambda mm: behind_aluminium(mm, chamber).item() / chamber.open_beam() - 0.5, 1, 9, xtol=1e-3
    )
    assert half == pytest.approx(tube.get_hvl1(), rel=0.02)


@pytest.mark.parametrize(("backend", "device"), targets(Formula.SPECTRAL))
def test_one_line_at_70_kev_gives_the_image_of_render(backend, device):
    hu = np.random.default_rng(0).uniform(-1500, 2500, (5, 6, 7))
    volume = dpt.Volume(hu, GridSpec(hu.shape, (3, 4, 5), (-9, -10, -10)), "hu")
    views = [
        DetectorGeometry((x, 0, -90), (-20, -20, 50), (1, 0, 0), (0, 1, 0), (5, 8), (5, 8)) for x in (0, 9)
    ]
    poses = [se3_exp([1, 2, 3, 0.1, 0.2, 0.3]), se3_exp([0, 1, 0, -0.4, 0, 0])]
    signal = dpt.simulate(volume, views, LINE, pose=poses, backend=backend, device=device)
    assert (signal.shape, signal.dtype) == ((2, 5, 8), np.float32)
    np.testing.assert_allclose(
        -np.log(signal / 70_000), dpt.render(volume, views, poses), rtol=4e-4, atol=1e-5
    )


def test_a_real_chest_hardens_the_beam(beams):
    chest = dpt.io.load_demo_ct()
    corner = chest.grid.centre_mm - (160, 0, 160)
    view = ParallelGeometry((0, 1, 0), corner, (1, 0, 0), (0, 0, 1), (10, 10), (32, 32))
    plain = dpt.render(chest, view)
    depths = -np.log(dpt.simulate(chest, view, beams[0]) / beams[0].open_beam())
    thin, thick = (plain > 0.5) & (plain < 1.5), plain > 4
    assert np.median(depths[thin] / plain[thin]) > 1.04 * np.median(depths[thick] / plain[thick])


def test_empty_bins_may_lie_outside_the_tables():
    padded = dpt.Spectrum([0.1, 70, 2000], [0, 1000, 0])
    assert dpt.simulate(slab(10), PENCIL, padded) == dpt.simulate(slab(10), PENCIL, LINE)


def test_opaque_metal_gives_zero_and_a_miss_the_open_beam():
    lead = {"labels": slab(500, 1), "materials": {1: Material("Pb")}}
    for seed in (None, 1):
        assert dpt.simulate(slab(500), PENCIL, LINE, seed=seed, **lead) == 0
    with pytest.warns(UserWarning, match="miss the volume"):
        assert dpt.simulate(slab(10), PENCIL, LINE, pose=se3_exp([900, 0, 0, 0, 0, 0])) == 70_000


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"spectrum": ([70], [1])}, "a dpt.Spectrum is needed"),
        ({"spectrum": dpt.Spectrum([70e3], [1])}, "70000 keV is outside the attenuation tables"),
        ({"spectrum": dpt.Spectrum([70], [1e38])}, "too many"),
        ({"volume": np.zeros((1, 1, 1))}, "a dpt.Volume is needed"),
        ({"volume": slab(1, np.nan)}, "finite HU"),
        ({"detector": "film"}, "detector is 'film'"),
        ({"seed": -1}, "seed is -1"),
        ({"seed": 0.5}, "seed is 0.5"),
        ({"blur_mm": -1}, "blur_mm is -1"),
        ({"pose": 2 * np.eye(4)}, "pose"),
        ({"labels": slab(1, 1), "materials": {1: "kryptonite"}}, "'kryptonite' is unknown"),
    ],
)
def test_a_bad_argument_gets_one_line(change, message):
    with pytest.raises(ContractError, match=rf"^.*{message}.*$"):
        dpt.simulate(**{"volume": slab(1), "views": PENCIL, "spectrum": LINE, **change})


@pytest.mark.parametrize("detector", ["integrating", "counting"])
def test_noise_does_not_depend_on_the_batches(monkeypatch, detector):
    views = [ParallelGeometry((0, 0, 1), (-3, -3, 0), (1, 0, 0), (0, 1, 0), (1, 1), (6, 7))] * 5
    spectrum, options = dpt.Spectrum([40, 70], [90, 70]), {"detector": detector, "seed": 3, "blur_mm": 0.7}
    whole, calls = dpt.simulate(slab(10), views, spectrum, **options), []
    monkeypatch.setattr("dpt.projection._batches.RAYS_PER_BATCH", 90)
    batched = dpt.simulate(slab(10), views, spectrum, callback=lambda *call: calls.append(call), **options)
    np.testing.assert_array_equal(batched, whole)
    assert len({image.tobytes() for image in batched}) == 5
    assert calls == [(2, 5), (4, 5), (5, 5)]


def test_a_repeated_call_keeps_the_tables_but_follows_the_volume_and_the_photons(monkeypatch):
    volume = slab(10, np.float32(0))
    assert dpt.simulate(volume, PENCIL, LINE) < 60_000
    monkeypatch.setattr("dpt._simulation.job.SpectralSpec", lambda *_, **__: pytest.fail("prepared again"))
    volume.values[:] = -1000
    assert dpt.simulate(volume, PENCIL, dpt.Spectrum([70], [5])) == 350


def test_nan_under_a_label_is_still_refused():
    with pytest.raises(ContractError, match=r"values\[0, 0, 0\] is nan"):
        dpt.simulate(slab(1, np.nan), PENCIL, LINE, labels=slab(1, 1), materials={1: "Al"})


def test_a_virtual_detector_gives_the_real_ones_image_and_no_scatter():
    water = dpt.Volume(np.zeros((20, 20, 20)), GridSpec((20, 20, 20), (2, 2, 2), (-19, -19, -19)), "hu")
    view = DetectorGeometry((0, 0, -500), (-20, -20, 0), (1, 0, 0), (0, 1, 0), (5, 5), (9, 9))
    real = DetectorGeometry((0, 0, -500), (-40, -40, 500), (1, 0, 0), (0, 1, 0), (10, 10), (9, 9))
    np.testing.assert_allclose(dpt.simulate(water, view, LINE), dpt.simulate(water, real, LINE), rtol=1e-4)
    with pytest.raises(ContractError, match="detector lies inside the object"):
        dpt.simulate(water, view, LINE, scatter=True)
