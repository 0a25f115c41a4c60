import h5py
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.io import savemat
from support.scan_files import ANGLES, CONE, COUNTS, DARK, DEPTHS, FLAT, VIEWS, write_exchange, write_folder
from support.views import NIKON, RTK, as_text, assert_same_rays, write_radiograph

from dpt.contracts import ContractError
from dpt.geometry import carm_view, circular_views, views_to_astra
from dpt.io import load_scan, save_radiograph, save_views

# Most tests read the notices from the result.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("projections", "flats", "darks"),
    [
        ("{}.tif", "flat_{}.tif", "dark{}.tif"),
        ("scan_{:06}.TIF", "io{:06}.tif", "di{:06}.tif"),
        ("chair {}.tiff", "Flat-Field {}.tif", "chair_DARK_{}.tif"),
        ("projections/{}.tif", "flats/{}.tif", "darks/{}.tif"),
    ],
)
def test_a_folder_is_ordered_by_number_and_corrected_by_its_fields(tmp_path, projections, flats, darks):
    folder = tmp_path / "scan à moi"
    folder.mkdir()
    for pattern, images in ((projections, COUNTS), (flats, [FLAT - 9, FLAT + 9]), (darks, [DARK])):
        write_folder((folder / pattern).parent, images, (folder / pattern).name)
    save_views(VIEWS, folder / "views.JSON")
    (folder / "notes.txt").write_text("80 kV")
    (folder / "._1.tif").write_bytes(b"\0\5\26\7")
    scan = load_scan(folder)
    assert scan.views == VIEWS
    np.testing.assert_allclose(scan.depths, DEPTHS, atol=1e-4)
    np.testing.assert_allclose(scan.counts, COUNTS - DARK, atol=0.51)
    np.testing.assert_allclose(scan.open_beam, FLAT - DARK, atol=0.51)


def test_notices_reach_python_users_as_warnings_at_their_own_line(tmp_path):
    with pytest.warns(UserWarning, match=r"scan\.h5: the file gives no pixel size") as caught:
        load_scan(write_exchange(tmp_path / "scan.h5"))
    assert [warning.filename for warning in caught] == [__file__]


def test_flat_and_dark_may_be_folders_anywhere(tmp_path):
    save_views(VIEWS, write_folder(tmp_path / "scan") / "views.json")
    flats = write_folder(tmp_path / "monday", [FLAT - 500, FLAT + 500])
    darks = write_folder(tmp_path / "scan" / "off", [DARK])
    np.testing.assert_allclose(load_scan(tmp_path / "scan", flat=flats, dark=darks).depths, DEPTHS, atol=1e-4)
    (tmp_path / "empty").mkdir()
    with pytest.raises(ContractError, match="empty: it holds no images"):
        load_scan(tmp_path / "scan", flat=tmp_path / "empty")


def test_a_samples_name_does_not_hide_its_fields(tmp_path):
    save_views(VIEWS, write_folder(tmp_path, name="dark chocolate_{}.tif") / "views.json")
    write_folder(write_folder(tmp_path, [FLAT], "dark chocolate_flat.tif"), [DARK], "dark.tif")
    np.testing.assert_allclose(load_scan(tmp_path).depths, DEPTHS, atol=1e-4)


def test_fields_that_are_not_used_are_not_announced(tmp_path):
    save_views(VIEWS, write_folder(write_folder(tmp_path), [FLAT], "flat.tif") / "views.json")
    assert load_scan(tmp_path).notices == ("the flat field is flat.tif",)
    assert load_scan(tmp_path, flat=50000).notices == load_scan(tmp_path, pixels="depth").notices == ()


def test_a_stray_picture_is_left_out_by_name(tmp_path):
    write_folder(write_folder(tmp_path), [FLAT], "preview.tif")
    (tmp_path / "scan_geom.geom").write_text(as_text(views_to_astra(VIEWS)))
    scan = load_scan(tmp_path, flat=FLAT, dark=DARK)
    assert_same_rays(scan.views, VIEWS)
    assert "preview.tif" in scan.notices[0]


def test_a_nikon_scan_is_named_by_its_settings_and_uses_its_white_level(tmp_path):
    write_folder(tmp_path, 60000 * np.exp(-DEPTHS), "white oak_{:04}.tif")
    (tmp_path / "oak.xtekct").write_text(NIKON)
    scan = load_scan(tmp_path / "oak.xtekct")
    assert scan.notices == ()
    np.testing.assert_allclose(scan.depths, DEPTHS, atol=1e-4)


def test_rtk_projections_bring_their_origin_and_spacing(tmp_path):
    stack = sitk.GetImageFromArray(DEPTHS[:1].astype(np.float32))
    stack.SetOrigin((-2, 4, 0))
    stack.SetSpacing((0.5, 0.75, 1))
    sitk.WriteImage(stack, str(tmp_path / "projections.mha"))
    (tmp_path / "geometry.xml").write_text(RTK)
    np.testing.assert_allclose(load_scan(tmp_path).views[0].pixel_centre(2, 1), (-500, 5.5, 12))


def test_a_saved_stack_needs_no_geometry_file(tmp_path):
    save_radiograph(DEPTHS, VIEWS, tmp_path / "scan.tif")
    scan = load_scan(tmp_path / "scan.tif")
    assert (scan.views, scan.counts, scan.notices) == (VIEWS, None, ())


def test_a_folder_of_dicom_projections_places_itself_and_shares_one_open_beam(tmp_path):
    tags = {
        "ImagerPixelSpacing": [0.8, 0.8],
        "DistanceSourceToDetector": 1020,
        "DistanceSourceToPatient": 850,
    }
    tags |= {"PositionerSecondaryAngle": 0, "PixelIntensityRelationship": "LIN"}
    for number, angle in enumerate(ANGLES):
        counts = np.rint(60000 * np.exp(-DEPTHS[number]))
        write_radiograph(
            tmp_path / f"IM{7 * number % 12}",
            counts,
            bits=16,
            InstanceNumber=number,
            PositionerPrimaryAngle=angle,
            **tags,
        )
    (tmp_path / "log.txt").write_text("Tube at 80 kV\n12 images")
    scan = load_scan(tmp_path)
    assert_same_rays(scan.views, [carm_view(angle, shape=(5, 8)) for angle in ANGLES])
    np.testing.assert_allclose(scan.depths, DEPTHS, atol=1e-4)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda folder: (folder / "7.tif").unlink(), "11 projections, but .* 12 views"),
        (lambda folder: (folder / "views.json").unlink(), r"`geometry`"),
        (lambda folder: (folder / "b.xml").write_text(RTK), "several files may be its geometry"),
        (lambda folder: (folder / "7.tif").write_bytes(b"II*\0damaged"), r"7\.tif"),
        (lambda folder: write_folder(folder, [FLAT.T], "7.tif"), r"7\.tif: its size is \(8, 5\)"),
        (lambda folder: write_folder(folder, [FLAT.T], "flat.tif"), r"flat has images of \(8, 5\)"),
        (lambda folder: write_folder(folder, [DARK.T], "dark.tif"), r"dark has images of \(8, 5\)"),
        (lambda folder: write_folder(folder, name="other_{}.tif"), "several series"),
        (
            lambda folder: write_folder(write_folder(folder, [DARK], "flat.tif"), [FLAT], "dark.tif"),
            "swapped",
        ),
    ],
)
def test_a_folder_that_does_not_add_up_is_refused(tmp_path, spoil, words):
    save_views(VIEWS, write_folder(tmp_path) / "views.json")
    spoil(tmp_path)
    with pytest.raises(ContractError, match=words):
        load_scan(tmp_path)


@pytest.mark.parametrize("names", [("-10", "0", "10"), ("0", "0.25", "0.5")])
def test_files_named_by_angle_are_not_put_in_a_wrong_order(tmp_path, names):
    for name in names:
        write_folder(tmp_path, [FLAT], f"at_{name}.tif")
    save_views(VIEWS[:3], tmp_path / "views.json")
    with pytest.raises(ContractError, match="order unclear"):
        load_scan(tmp_path)


def test_transmission_is_not_mistaken_for_depth(tmp_path):
    depths = np.pad(DEPTHS[..., 1:-1] + 0.2, [(0, 0), (0, 0), (1, 1)])
    np.save(tmp_path / "scan.npy", np.exp(-depths))
    save_views(VIEWS, tmp_path / "views.json")
    with pytest.raises(ContractError, match="like transmission"):
        load_scan(tmp_path)
    np.testing.assert_allclose(load_scan(tmp_path, flat=1).depths, depths, atol=1e-6)


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"theta": np.radians(ANGLES), "attributes": [("theta", "units", np.bytes_("radians"))]},
        {"theta": np.radians(ANGLES)},
        {"data": COUNTS.swapaxes(0, 1), "attributes": [("data", "axes", "y:theta:x")]},
    ],
)
def test_data_exchange_is_a_corrected_parallel_scan(tmp_path, layout):
    scan = load_scan(write_exchange(tmp_path / "scan.H5", **layout), spacing_mm=0.01)
    assert_same_rays(scan.views, circular_views(ANGLES, shape=(5, 8), spacing_mm=(0.01, 0.01), parallel=True))
    np.testing.assert_allclose(scan.depths, DEPTHS, atol=1e-5)


def test_data_exchange_gives_its_pixel_size_or_asks_for_it(tmp_path):
    path = write_exchange(tmp_path / "scan.h5")
    assert "spacing_mm" in load_scan(path).notices[-1]
    assert_same_rays(load_scan(path, spacing_mm=(0.5, 0.25), **CONE).views, VIEWS)
    with h5py.File(path, "a") as file:
        file["measurement/instrument/objective/resolution"] = [6.5]
        file["measurement/instrument/objective/resolution"].attrs["units"] = "µm"
    assert load_scan(path).views[0].spacing_mm == pytest.approx((0.0065, 0.0065))


@pytest.mark.parametrize("kind", [np.uint16, np.float32])
def test_dead_pixels_are_filled_in_and_zero_counts_stay_finite(tmp_path, kind):
    counts, flat = np.rint(COUNTS).astype(kind), FLAT.copy()
    flat[1, 1], flat[3, 3], flat[1, 5] = DARK[1, 1], 0, np.nan
    counts[:, 3, 6] = 0
    counts[4, 0, 3], counts[5, 0, 3] = 0, DARK[0, 3]
    scan = load_scan(write_exchange(tmp_path / "scan.h5", data=counts, data_white=[flat]), spacing_mm=1)
    expected = DEPTHS.copy()
    expected[4:6, 0, 3] = np.log(2 * (FLAT - DARK)[0, 3])
    np.testing.assert_allclose(scan.depths, expected, atol=1e-4)
    assert "2 values have no counts" in scan.notices[0] and "4 dead pixels" in scan.notices[1]
    assert scan.counts.min() == -103 and scan.open_beam.min() > 0
    assert np.count_nonzero(~scan.mask[0]) == 4


def test_a_wide_dead_band_takes_the_nearest_live_values(tmp_path):
    flat = np.where(np.arange(8) < 3, DARK, FLAT)
    scan = load_scan(write_exchange(tmp_path / "scan.h5", data_white=[flat]))
    np.testing.assert_allclose(scan.depths[..., 0], DEPTHS[..., 3], atol=1e-5)


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        ({"theta": ANGLES[1:]}, "12 projections but 11 angles"),
        (
            {"data": np.where(DEPTHS[11, 4, 7] == DEPTHS, np.inf, COUNTS)},
            "view 11 holds inf at row 4, column 7",
        ),
        ({"attributes": [("theta", "units", "gon")]}, "degrees or radians"),
    ],
)
def test_data_exchange_that_does_not_add_up_is_refused(tmp_path, layout, words):
    with pytest.raises(ContractError, match=rf"scan\.h5: .*{words}"):
        load_scan(write_exchange(tmp_path / "scan.h5", **layout))


def test_a_huge_scan_that_was_never_written_is_refused(tmp_path):
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        file.create_dataset("exchange/data", (1000, 1000, 2000), "f4", chunks=True)
    with pytest.raises(ContractError, match="never written"):
        load_scan(tmp_path / "scan.h5")


def test_an_npz_turns_against_its_angles_and_is_never_unpickled(tmp_path):
    arrays = {
        "sinogram": DEPTHS,
        "angles": -np.radians(ANGLES),
        "sid": 200,
        "sdd": 500,
        "du": 0.5,
        "dv": 0.25,
    }
    np.savez(tmp_path / "scan.npz", **arrays, notes=np.array([{}], dtype=object))
    assert_same_rays(load_scan(tmp_path / "scan.npz").views, VIEWS)
    for change, words in (({"sid": np.array({})}, "allow_pickle"), ({"angles": ANGLES}, "like degrees")):
        np.savez(tmp_path / "scan.npz", **arrays | change)
        with pytest.raises(ContractError, match=words):
            load_scan(tmp_path / "scan.npz")


def test_a_helsinki_mat_file_is_a_fan_beam(tmp_path):
    parameters = {
        "distanceSourceOrigin": 200,
        "distanceSourceDetector": 500,
        "pixelSizePost": 0.5,
        "angles": ANGLES,
    }
    savemat(tmp_path / "scan.mat", {"CtDataLimited": {"sinogram": DEPTHS[:, 0], "parameters": parameters}})
    scan = load_scan(tmp_path / "scan.mat")
    assert_same_rays(scan.views, circular_views(ANGLES, shape=(1, 8), spacing_mm=(0.5, 0.5), **CONE))
    np.testing.assert_allclose(scan.depths, DEPTHS[:, :1], atol=1e-6)


def mismatch_of_opposite_rays(profiles, views):
    """Compare each ray of a fan with the one that runs back along it, which only the right geometry pairs."""
    from scipy.ndimage import map_coordinates

    first = views[0]
    sources = np.array([view.source_mm[:2] for view in views])
    turned = np.unwrap(np.arctan2(sources[:, 1], sources[:, 0]))
    columns = np.arange(first.shape[1])
    gaps = []
    for index in range(0, len(views), 20):
        rays = views[index].pixel_centre(0, columns)[:, :2] - sources[index]
        across = sources[index] - 2 * rays * (rays @ sources[index] / np.sum(rays**2, axis=1))[:, None]
        step = turned[1] - turned[0]
        opposite = (np.arctan2(across[:, 1], across[:, 0]) - turned[0]) / step % (2 * np.pi / abs(step))
        gaps.append(
            profiles[index] - map_coordinates(profiles, [opposite, columns[::-1]], order=1, mode="nearest")
        )
    return np.sqrt(np.mean(np.square(gaps)))


@pytest.mark.parametrize(
    ("name", "shape"), [("walnut_cone.npz", (241, 256, 256)), ("htc2022/htc2022_ta_full.mat", (721, 1, 560))]
)
def test_real_fans_agree_with_themselves_only_in_the_direction_read(data, name, shape):
    scan = load_scan(data / "scans" / name)
    assert scan.depths.shape == shape and scan.notices == ()
    middle = scan.depths[:, (shape[1] - 1) // 2 : shape[1] // 2 + 1].mean(axis=1)
    assert mismatch_of_opposite_rays(middle, scan.views) < 0.7 * mismatch_of_opposite_rays(
        middle, scan.views[::-1]
    )


def test_the_tooth_keeps_its_mass_and_turns_about_column_296(data):
    scan = load_scan(data / "scans" / "tooth.h5")
    profiles = scan.depths[:, 0]
    assert np.ptp(profiles.sum(axis=1)) < 0.05 * profiles.sum(axis=1).mean()
    centres = profiles @ np.arange(640) / profiles.sum(axis=1)
    axis = np.linalg.lstsq([(1, *view.u[:2]) for view in scan.views], centres)[0][0]
    assert axis == pytest.approx(296, abs=1.5)
