"""Flat and dark fields wherever they are kept, spoilt frames, and scans that are several, or that change."""

import os
import shutil

import h5py
import numpy as np
import pytest
import tifffile
from support.scan_files import (
    ANGLES,
    CONE,
    COUNTS,
    DARK,
    DEPTHS,
    FLAT,
    VIEWS,
    write_exchange,
    write_folder,
    write_hdf5,
)
from support.views import assert_same_rays

from dpt.contracts import ContractError
from dpt.geometry import circular_views, helical_views
from dpt.geometry._trajectory import Trajectory
from dpt.io import load_demo_scan, load_scan, open_scan, save_views

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CIRCLE = {"scan_angles_deg": (0, 30), "spacing_mm": (0.5, 0.25), **CONE}
BEAM = FLAT - DARK
# The beam fades by up to 30% from before the scan to after it, and more on one side.
AFTER = BEAM * np.linspace(0.7, 0.9, 8)
FADING = DARK + (BEAM + (AFTER - BEAM) * ((np.arange(12) + 0.5) / 12)[:, None, None]) * np.exp(-DEPTHS)


@pytest.mark.parametrize(
    ("projections", "flats", "darks"),
    [
        ("projections/p{}.tif", "flat_{}.tif", "dark_{}.tif"),
        ("tiffs/raw{}.tif", "flat_{}.tif", "dark_{}.tif"),
        ("ct_{}.tif", "ob_{}.tif", "dc_{}.tif"),
        ("Sample/{}.tif", "OB/{}.tif", "DC/{}.tif"),
    ],
)
def test_fields_are_found_beside_the_projections_folder(tmp_path, projections, flats, darks):
    for pattern, images in ((projections, COUNTS), (flats, [FLAT] * 14), (darks, [DARK] * 14)):
        write_folder((tmp_path / pattern).parent, images, (tmp_path / pattern).name)
    np.testing.assert_allclose(load_scan(tmp_path, **CIRCLE).depths, DEPTHS, atol=1e-4)


@pytest.mark.parametrize("name", ["entry/data/data", "frames", "exchange/data"])
def test_fields_may_be_hdf5_files_of_their_own(tmp_path, name):
    flat, dark = (
        write_hdf5(tmp_path / f"{n}.h5", {name: [f] * 2}) for n, f in (("flats", FLAT), ("darks", DARK))
    )
    path = write_exchange(tmp_path / "scan.h5", data_white=None, data_dark=None)
    for scan in (load_scan(path, flat=flat, dark=dark), load_scan(tmp_path)):
        np.testing.assert_allclose(scan.depths, DEPTHS, atol=1e-5)


@pytest.mark.parametrize(
    ("each", "records"),
    [
        (1, {"exchange/theta_white": [-15, 345]}),
        (1, {"process/acquisition/flat_fields/flat_field_mode": [b"Both"]}),
        (
            1,
            {
                "defaults/HDF5FrameLocation": [
                    b"/exchange/data" + end for end in (b"_white", *[b""] * 12, b"_white")
                ]
            },
        ),
        (3, {}),
    ],
)
def test_flats_from_before_and_after_are_interpolated(tmp_path, each, records):
    flats = [DARK + BEAM] * each + [DARK + AFTER] * each
    path = write_exchange(tmp_path / "a.h5", data=FADING, data_white=flats, records=records)
    np.testing.assert_allclose(load_scan(path).depths, DEPTHS, atol=1e-5)
    with open_scan(path, binning=2, every=5) as scan:
        np.testing.assert_allclose(np.log(scan.open_beam[:] / scan.counts[:]), scan.depths[:], atol=1e-6)
        np.testing.assert_allclose(scan.depths[:, 1, 2], DEPTHS[::5, 2:4, 4:6].mean(axis=(1, 2)), atol=3e-3)


def test_flats_behind_a_shutter_that_opens_late_are_no_changing_beam(tmp_path):
    flats = [DARK + BEAM / 2] * 2 + [FLAT] * 6
    scan = load_scan(write_exchange(tmp_path / "a.h5", data_white=flats))
    np.testing.assert_allclose(scan.depths, DEPTHS, atol=1e-5)
    assert "2 of the flat frames" in "".join(scan.notices)


@pytest.mark.parametrize(
    "names", [("flat_before", "flat_after"), ("s_00_flat", "s_13_flat"), ("io000000", "io000001")]
)
def test_a_folders_names_say_when_its_flats_were_taken(tmp_path, names):
    write_folder(tmp_path, FADING, "s_{:02}.tif")
    for name, beam in zip(names, (BEAM, AFTER), strict=True):
        write_folder(tmp_path, [DARK + beam], f"{name}.tif")
    np.testing.assert_allclose(load_scan(tmp_path, dark=DARK, **CIRCLE).depths, DEPTHS, atol=2e-4)


def test_spoilt_frames_are_left_out_and_noisy_ones_are_not(tmp_path):
    data = COUNTS.copy()
    data[7] = DARK + 3
    spoilt = {
        "data_white": [DARK, FLAT, COUNTS[5], FLAT, FLAT],
        "data_dark": [DARK, DARK, FLAT],
        "data": data,
    }
    scan = load_scan(write_exchange(tmp_path / "a.h5", **spoilt), spacing_mm=1)
    np.testing.assert_allclose(scan.depths, np.delete(DEPTHS, 7, 0), atol=1e-5)
    assert scan.views[7].u[0] == pytest.approx(np.cos(np.radians(240)))
    assert all(words in " ".join(scan.notices) for words in ("left out (0, 2)", "left out (2)", "(view 7)"))
    lost = load_scan(write_exchange(tmp_path / "c.h5", data_white=[FLAT, FLAT, DARK, DARK, DARK]))
    np.testing.assert_allclose(lost.depths, DEPTHS, atol=1e-5)
    noisy = np.random.default_rng(4).poisson(FLAT, (40, 5, 8))
    scan = load_scan(write_exchange(tmp_path / "b.h5", data_white=noisy), spacing_mm=1)
    np.testing.assert_allclose(scan.open_beam, noisy.mean(axis=0) - DARK, rtol=1e-6)
    assert not scan.notices


def test_a_clipped_flat_is_named(tmp_path):
    path = write_exchange(tmp_path / "a.h5", data_white=np.minimum([1.5 * FLAT] * 2, 65535).astype("u2"))
    assert "clipped at 65535" in load_scan(path).notices[0]


def test_a_value_under_a_weight_of_0_may_be_anything(tmp_path):
    values, weights = np.exp(-DEPTHS).astype("f4"), np.ones(DEPTHS.shape)
    values[3, 2, 5], weights[3, 2, 5] = np.nan, 0
    np.save(tmp_path / "a.npy", values)
    scan = load_scan(tmp_path / "a.npy", flat=1, weights=weights, **CIRCLE)
    np.testing.assert_allclose(scan.depths * scan.weights, DEPTHS * weights, atol=1e-5)
    with pytest.raises(ContractError, match="view 3 holds nan"):
        load_scan(tmp_path / "a.npy", flat=1, weights=weights[::-1], **CIRCLE)


@pytest.mark.parametrize("sideways", [False, True])
@pytest.mark.parametrize("reduced", [{}, {"binning": 2, "every": 2}])
def test_a_saved_geometry_gives_the_runs_own_scan_with_a_horizontal_axis(tmp_path, sideways, reduced):
    np.save(path := tmp_path / "a.npy", DEPTHS[:, :5, :5].swapaxes(1, 2))
    first = load_scan(path, axis="horizontal", axis_offset_pixels=0.7, **CIRCLE, **reduced)
    save_views(first.transpose().views if sideways else first.views, saved := tmp_path / "found.json")
    again = [load_scan(path, geometry=saved, axis="horizontal", **reduced)]
    again += [load_scan(path, geometry=saved, **reduced).transpose()] if sideways else []
    for scan in again:
        np.testing.assert_allclose(scan.depths, first.depths, atol=1e-6)
        assert_same_rays(scan.views, first.views)


def write_detached(path, values):
    values.astype("<f4").tofile(path.with_suffix(".raw"))
    if not path.exists():
        path.write_text("NDims = 3\nDimSize = 8 5 12\nElementType = MET_FLOAT\nElementDataFile = a.raw\n")


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.npy", np.save),
        ("a.mhd", write_detached),
        ("a.tif", lambda path, values: tifffile.imwrite(path, values, photometric="minisblack")),
        ("a", write_folder),
    ],
)
@pytest.mark.parametrize("sampled", [0, 2**26])
def test_the_identity_is_that_of_the_values_and_a_scan_that_changes_is_refused(
    tmp_path, monkeypatch, name, write, sampled
):
    monkeypatch.setattr("dpt.io._scans.assembly._SAMPLED_BYTES", sampled)
    (folder := tmp_path / "scan").mkdir()
    write(folder / name, COUNTS)
    for file in folder.rglob("*"):
        os.utime(file, (1e9, 1e9))
    scan = open_scan(folder / name, **CIRCLE)
    copy = shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy if sampled else shutil.copy2)
    assert open_scan(copy / name, **CIRCLE).identity == scan.identity
    # The sample of a large scan leaves this view out.
    write(folder / name, COUNTS - 9 * (np.arange(12) == 2)[:, None, None])
    assert open_scan(folder / name, **CIRCLE).identity != scan.identity
    with pytest.raises(ContractError, match="changed while the scan was open"):
        scan.depths[:, 2]


@pytest.mark.parametrize("axis", ["vertical", "horizontal"])
@pytest.mark.parametrize("is_sideways", [False, True])
def test_an_axis_that_lies_the_other_way_is_named(tmp_path, axis, is_sideways):
    depths = load_demo_scan().depths[::10]
    np.save(tmp_path / "a.npy", 9000 * np.exp(-(depths.swapaxes(1, 2) if is_sideways else depths)))
    notices = " ".join(load_scan(tmp_path / "a.npy", flat=9000, axis=axis, **CIRCLE).notices)
    assert ("as if the rotation axis were" in notices) == (is_sideways != (axis == "horizontal"))


def test_flags_describe_a_helix_and_laminography(tmp_path):
    write_folder(tmp_path)
    helix = helical_views(ANGLES, rise_per_turn_mm=7, shape=(5, 8), spacing_mm=(0.5, 0.25), **CONE)
    assert_same_rays(load_scan(tmp_path, rise_per_turn_mm=7, **CIRCLE).views, helix)
    tilted = Trajectory.of(load_scan(tmp_path, axis_tilt_deg=30, **CIRCLE).views)
    np.testing.assert_allclose(
        tilted.beams, np.sqrt(0.75) * Trajectory.of(VIEWS).beams + (0, 0, 100), atol=1e-9
    )
    np.testing.assert_allclose(tilted.project(np.zeros((1, 3))), np.tile((2, 3.5), (12, 1, 1)), atol=1e-9)
    save_views(VIEWS, tmp_path / "views.json")
    with pytest.raises(ContractError, match="leave `rise_per_turn_mm` out"):
        load_scan(tmp_path, rise_per_turn_mm=7)


def test_several_scans_are_one_tall_scan_each_with_its_own_flat(tmp_path):
    paths = [
        write_exchange(tmp_path / f"{k}.h5", data=DARK + k * (COUNTS - DARK), data_white=[DARK + k * BEAM])
        for k in (1, 2)
    ]
    scan = load_scan(paths, stack_step_mm=3, **CIRCLE)
    np.testing.assert_allclose(scan.depths, np.tile(DEPTHS, (2, 1, 1)), atol=1e-5)
    np.testing.assert_allclose(scan.open_beam[12], 2 * BEAM, rtol=1e-6)
    for part, height in ((np.s_[:12], -1.5), (np.s_[12:], 1.5)):
        circle = circular_views(
            ANGLES, shape=(5, 8), spacing_mm=(0.5, 0.25), isocentre_mm=(0, 0, height), **CONE
        )
        assert_same_rays(scan.views[part], circle)
    with pytest.raises(ContractError, match="give `stack_step_mm`"):
        load_scan(paths)


def link(path, name, sources):
    """Add a virtual dataset of (file, images) in turn."""
    layout, first = h5py.VirtualLayout((sum(count for _, count in sources), 5, 8), "f8"), 0
    for file, count in sources:
        if file:
            layout[first : first + count] = h5py.VirtualSource(file, "data", (count, 5, 8))
        first += count
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset(name, layout)


@pytest.mark.parametrize(
    ("last", "words"),
    [
        ("nested.h5", None),
        (None, "image 8 of /exchange/data was never written"),
        ("aborted.h5", "image 10 of /exchange/data was never written"),
        ("short.h5", "image 11 of /exchange/data was never written"),
        ("broken.h5", "lost.h5, which is missing"),
        ("../moved/end.h5", "end.h5, which is missing"),
        ("loop.h5", "levels of nesting"),
    ],
)
def test_a_virtual_dataset_is_followed_to_its_last_file(tmp_path, last, words):
    for name, part in (("start", np.s_[:8]), ("end", np.s_[8:]), ("short", np.s_[8:11])):
        write_hdf5(tmp_path / f"{name}.h5", {"data": COUNTS[part]})
    with h5py.File(tmp_path / "aborted.h5", "w") as file:
        file.create_dataset("data", (4, 5, 8), "f8", chunks=(1, 5, 8))[:2] = COUNTS[8:10]
    for name, source in (("nested", "end"), ("broken", "lost"), ("loop", "loop")):
        link(tmp_path / f"{name}.h5", "data", [(f"{source}.h5", 4)])
    link(write_exchange(tmp_path / "a.h5", data=None), "exchange/data", [("start.h5", 8), (last, 4)])
    if words is None:
        np.testing.assert_allclose(load_scan(tmp_path / "a.h5").depths, DEPTHS, atol=1e-5)
    else:
        with pytest.raises(ContractError, match=words):
            open_scan(tmp_path / "a.h5")


@pytest.mark.parametrize("how", ["in turns", "single frames", "modules"])
def test_whole_virtual_datasets_of_other_layouts_are_read(tmp_path, how):
    parts = {
        "in turns": [np.s_[0::2], np.s_[1::2]],
        "single frames": list(range(12)),
        "modules": [np.s_[:, :2], np.s_[:, 2:]],
    }[how]
    layout = h5py.VirtualLayout(COUNTS.shape, "f8")
    for number, part in enumerate(parts):
        write_hdf5(tmp_path / f"{number}.h5", {"data": COUNTS[part]})
        layout[part] = h5py.VirtualSource(f"{number}.h5", "data", COUNTS[part].shape)
    with h5py.File(write_exchange(tmp_path / "a.h5", data=None), "a") as file:
        file.create_virtual_dataset("exchange/data", layout)
    np.testing.assert_allclose(load_scan(tmp_path / "a.h5").depths, DEPTHS, atol=1e-5)


@pytest.mark.parametrize(("name", "step", "shape"), [("savu_tiffs", 2, (91,)), ("neutron", 0.96, (376, 8))])
def test_the_real_folders_open_as_they_are(data, name, step, shape):
    scan = load_scan(data / "scans" / name, scan_angles_deg=(0, step), spacing_mm=1)
    assert scan.depths.shape[: len(shape)] == shape and scan.dark is not None and not scan.places_axis
    folder, (flat, dark) = data / "scans" / name, ("flat", "dark") if step == 2 else ("ob", "dc")
    flat, dark = (
        np.mean([tifffile.imread(f) for f in folder.glob(f"{kind}_*")], axis=0) for kind in (flat, dark)
    )
    live = np.squeeze(flat > dark)
    np.testing.assert_allclose(scan.open_beam[live], np.squeeze(flat - dark)[live], rtol=1e-5)
