import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates
from support.volume_files import oblique_volume

import dpt
from dpt.contracts import ContractError
from dpt.geometry import carm_view
from dpt.io import load_demo_ct, load_structures
from dpt.projection import ProjectionSpec, prepare_projection
from dpt.volumes import GridSpec, Volume


def _row(values, units="hu", dtype=None):
    values = np.array(values, dtype).reshape(1, 1, -1)
    return Volume(values, GridSpec(values.shape, (1, 1, 1)), units)


def test_a_grid_places_voxel_centres_and_corners():
    grid = GridSpec((2, 3, 4), (1, 2, 3), (10, 20, 30), (0, -1, 0, 1, 0, 0, 0, 0, -1))
    assert grid.voxels == 24
    assert (grid.affine @ (3, 2, 1, 1)).tolist() == [6, 23, 27, 1]
    assert grid.corners_mm.min(axis=0).tolist() == [5, 19.5, 25.5]
    assert grid.centre_mm.tolist() == [8, 21.5, 28.5]


def test_a_grid_is_a_frozen_value():
    grid = GridSpec((2, 3, 4), np.ones(3), orientation=np.eye(3))
    assert {grid} == {GridSpec([2, 3, 4], (1, 1, 1))}
    with pytest.raises(dataclasses.FrozenInstanceError):
        grid.shape = (1, 1, 1)


@pytest.mark.parametrize(
    "change",
    [
        {"shape": (2, 3)},
        {"shape": (2, 0, 4)},
        {"shape": (2, 3.5, 4)},
        {"shape": (2, 2**31, 4)},
        {"spacing_mm": (1, 0, 1)},
        {"spacing_mm": (1, np.inf, 1)},
        {"origin_mm": (0, np.nan, 0)},
        {"orientation": np.ones(9)},
        {"orientation": np.eye(4)},
    ],
)
def test_a_bad_grid_is_refused_by_name(change):
    with pytest.raises(ContractError, match=next(iter(change))):
        GridSpec(**{"shape": (2, 3, 4), "spacing_mm": (1, 1, 1)} | change)


@pytest.mark.parametrize(
    "change",
    [
        {"values": np.zeros((7, 6, 5))},
        {"values": np.zeros((5, 6, 7), complex)},
        {"grid": None},
        {"units": "cm"},
    ],
)
def test_a_bad_volume_is_refused_by_name(change):
    with pytest.raises(ContractError, match=next(iter(change))):
        dataclasses.replace(oblique_volume(), **change)


def test_hu_scale_from_air_to_water_and_padding_is_air():
    mu = _row([-3024, -2048, -1000, -900, -800, 0, 1000]).attenuation(water_per_mm=0.02)
    assert mu.dtype == np.float32
    np.testing.assert_allclose(mu.ravel(), [0, 0, 0, 0.002, 0.004, 0.02, 0.04], rtol=1e-6)


def test_the_default_is_water_at_70_kev():
    xraydb = pytest.importorskip("xraydb")
    water = xraydb.material_mu("H2O", 70e3, density=1.0) / 10
    np.testing.assert_allclose(_row([0, 0]).attenuation(), water, rtol=2e-3)


def test_the_mapping_does_not_depend_on_the_contents_or_overflow():
    plain, with_metal = (_row([0, 40, last], dtype="i2").attenuation().ravel() for last in (0, 32767))
    assert plain[:2].tolist() == with_metal[:2].tolist()
    assert with_metal[2] == pytest.approx(33.767 * plain[0])


def test_unknown_units_are_read_as_hu_only_with_air_and_a_warning():
    with pytest.warns(UserWarning, match="read as HU"):
        np.testing.assert_array_equal(
            _row([-1000, 0], "unknown").attenuation(), _row([-1000, 0]).attenuation()
        )
    with pytest.raises(ContractError, match="state units"):
        _row([0, 3000], "unknown").attenuation()


@given(seed=st.integers(0, 999), mirror=st.booleans())
def test_labels_on_any_grid_select_by_nearest_voxel(seed, mirror):
    volume = oblique_volume(seed, shape=(9, 10, 11), units="hu")
    labels = oblique_volume(seed + 1, shear=0.3, mirror=mirror)
    origin = labels.grid.origin_mm + volume.grid.centre_mm - labels.grid.centre_mm
    labels = Volume(labels.values % 3 + 1, dataclasses.replace(labels.grid, origin_mm=origin), "unknown")
    centres = np.vstack([np.indices(volume.grid.shape)[::-1].reshape(3, -1), np.ones(volume.grid.voxels)])
    places = np.linalg.solve(labels.grid.affine, volume.grid.affine @ centres)[2::-1]
    nearest = map_coordinates(labels.values, places, order=0, mode="grid-constant")
    clear = (np.abs(places % 1 - 0.5) > 0.01).all(axis=0)
    expected = np.where(np.isin(nearest, (1, 3)), volume.values.ravel(), -1000)
    np.testing.assert_array_equal(volume.select(labels, [1, 3]).values.ravel()[clear], expected[clear])


def test_labels_stored_las_pick_the_same_side_of_a_ct_stored_ras():
    ct = Volume(np.ones((1, 1, 4)), GridSpec((1, 1, 4), (2, 2, 2), (3, 0, 0), np.diag([-1, -1, 1])), "per_mm")
    # Twice as fine, so every centre of the CT falls between two labels. Label 1 is on the left, x > 1.
    ids = np.array([2, 2, 2, 2, 2, 1, 1, 1]).reshape(1, 1, 8)
    las = Volume(ids, GridSpec(ids.shape, (1, 2, 2), (-3.5, 0, 0), np.diag([1, -1, 1])), "unknown")
    ras = Volume(ids[..., ::-1], GridSpec(ids.shape, (1, 2, 2), (3.5, 0, 0), np.diag([-1, -1, 1])), "unknown")
    for labels in (las, ras):
        assert ct.select(labels, 1).values.ravel().tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("units", "values", "air"),
    [("hu", [5, 6], -1000), ("unknown", [5, 6], 0), ("unknown", [-1000, 6], -1000)],
)
def test_what_is_dropped_becomes_air_in_the_volumes_units(units, values, air):
    volume = _row(values, units, "i2" if min(values) < 0 else "u2")
    assert volume.select(_row([0, 7]), [7]).values.ravel().tolist() == [air, 6]
    assert volume.values.ravel().tolist() == values


def test_a_selection_that_cannot_be_meant_is_refused():
    volume, labels = _row([1, 2]), _row([0, 7])
    far = Volume(labels.values, GridSpec((1, 1, 2), (1, 1, 1), (500, 0, 0)), "unknown")
    for arguments, cause in [
        ((labels, [8]), "keep is"),
        ((labels, []), "keep is"),
        ((labels, "rib"), "an id in keep"),
        ((_row([0.5, 7]), 7), "fractions"),
        ((labels.values, 7), "a dpt.Volume"),
        ((far, 7), "one frame"),
    ]:
        with pytest.raises(ContractError, match=cause):
            volume.select(*arguments)


def test_real_labels_on_a_finer_grid_put_the_spleen_on_the_left(data):
    ct, labels = load_demo_ct(), dpt.load_volume(data / "ct/chest/labels.nii.gz")
    structures = load_structures(data / "ct/chest/structures.csv")
    sides = {}
    for name in ("spleen", "liver"):
        kept = ct.select(labels, structures[name]).values
        assert 0 < np.median(kept[kept > -1000]) < 200
        sides[name] = (ct.grid.affine @ (*np.argwhere(kept > -1000).mean(axis=0)[::-1], 1))[0]
    assert sides["liver"] < ct.grid.centre_mm[0] < sides["spleen"]


@pytest.mark.parametrize(("factors", "shape"), [(2, (4, 5, 6)), ((4, 1, 3), (3, 11, 3))])
def test_binning_keeps_a_ramp_in_its_place(factors, shape):
    def ramp(grid):
        indices = np.stack([*np.indices(grid.shape)[::-1], np.ones(grid.shape)], axis=-1)
        return indices @ grid.affine[:3].T @ (1, -2, 3)

    grid = GridSpec((9, 11, 13), (1, 2, 3), (5, -6, 7), [[0, 1, 0], [0.6, 0, 0.8], [-0.8, 0, 0.6]])
    binned = Volume(ramp(grid), grid, "hu").bin(factors)
    assert (binned.grid, binned.grid.shape, binned.units) == (grid.bin(factors), shape, "hu")
    np.testing.assert_allclose(binned.values, ramp(binned.grid), atol=1e-11)


@pytest.mark.parametrize("factors", [0, 5, 1.5, (1, 2)])
def test_a_block_must_fit_in_the_grid(factors):
    with pytest.raises(ContractError, match="factor"):
        GridSpec((4, 8, 8), (1, 1, 1)).bin(factors)


def test_the_limit_on_voxels_binds_a_kernel_call_and_not_a_grid():
    grid = GridSpec((2048, 1024, 1024), (1, 1, 1))
    assert grid.voxels == 2**31
    with pytest.raises(ContractError, match="the limit is 2,147,483,647"):
        prepare_projection(grid, carm_view(), ProjectionSpec(1))
