"""The records of Data Exchange and NeXus NXtomo files."""

import h5py
import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.scan_files import ANGLES, COUNTS, DARK, DEPTHS, FLAT, VIEWS, write_exchange, write_hdf5
from support.views import assert_same_rays

from dpt.contracts import ContractError
from dpt.geometry import circular_views
from dpt.geometry._trajectory import Trajectory
from dpt.io import load_scan, open_scan, protect_inputs, save_radiograph

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ACQUISITION = "process/acquisition"
DETECTOR, SAMPLE = "entry/instrument/detector", "entry/sample"


def parallel_views(angles=ANGLES, spacing_mm=(1, 1)):
    return circular_views(angles, shape=(5, 8), spacing_mm=spacing_mm, parallel=True)


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_may_be_open_in_h5py_before_or_after(tmp_path, mode):
    path = write_exchange(tmp_path / "scan.h5")
    for options in ({}, {"locking": False}):
        with h5py.File(path, mode, **options) as file:
            np.testing.assert_allclose(load_scan(path).depths, DEPTHS, atol=1e-5)
            assert file["exchange/theta"][1] == 30
    with open_scan(path) as scan, h5py.File(path, "r"):
        assert scan.depths[0].shape == (5, 8)
    with pytest.raises(ContractError, match="has been closed"):
        scan.depths[0]


@pytest.mark.parametrize("placeholder", [None, "unwritten", np.zeros((1, 5, 8)), np.zeros((0, 5, 8))])
def test_placeholder_fields_give_way_to_the_stated_levels(tmp_path, placeholder):
    levels = {
        f"{ACQUISITION}/{kind}_fields/{kind}_field_value": [level]
        for kind, level in (("flat", 5e4), ("dark", 90))
    }
    path = write_exchange(tmp_path / "scan.h5", records=levels, data_white=None, data_dark=None)
    with h5py.File(path, "a") as file:
        for name in ("exchange/data_white", "exchange/data_dark"):
            if isinstance(placeholder, str):
                file.create_dataset(name, (1, 600, 1024), "u2", chunks=True)
            elif placeholder is not None:
                file[name] = placeholder
    np.testing.assert_allclose(load_scan(path).depths, np.log((5e4 - 90) / (COUNTS - 90)), atol=1e-5)


def test_a_blank_frame_does_not_dim_the_flat_field(tmp_path):
    path = write_exchange(tmp_path / "scan.h5", data_white=[FLAT, 0 * FLAT], data_dark=[0 * DARK, DARK])
    np.testing.assert_allclose(load_scan(path).depths, DEPTHS, atol=1e-5)


@pytest.mark.parametrize(
    "records",
    [
        {"rotation/rotation_start": [10], "rotation/rotation_step": [-30], "rotation/num_angles": [12]},
        {"rotation/start": [10], "rotation/step": [-30]},
        {"image_theta": 10 - ANGLES},
    ],
)
def test_without_theta_the_acquisition_record_gives_the_angles(tmp_path, records):
    path = write_exchange(
        tmp_path / "scan.h5", None, records={f"{ACQUISITION}/{k}": v for k, v in records.items()}
    )
    assert_same_rays(load_scan(path).views, parallel_views(10 - ANGLES))


def test_frames_that_the_camera_dropped_lose_their_angles(tmp_path):
    kept = np.delete(np.arange(12), [4, 9])
    records = {
        "defaults/NDArrayUniqueId": [1, 2, *(kept + 3)],
        "defaults/HDF5FrameLocation": [b"/exchange/data_white"] * 2 + [b"/exchange/data"] * 10,
    }
    scan = load_scan(write_exchange(tmp_path / "scan.h5", data=COUNTS[kept], records=records))
    assert_same_rays(scan.views, parallel_views(ANGLES[kept]))


@pytest.mark.parametrize(
    "name",
    [
        *("exchange/data_shift_x", f"{ACQUISITION}/sample_image_shift_y", f"{ACQUISITION}/sample_position_z"),
        *(f"{ACQUISITION}/image_is_complete", "exchange_1"),
    ],
)
def test_a_record_that_is_not_applied_is_named(tmp_path, name):
    (notice,) = load_scan(
        write_exchange(tmp_path / "scan.h5", records={name: np.arange(12)}), spacing_mm=1
    ).notices
    assert name in notice


@pytest.mark.parametrize(("word", "flat_time"), [(b"Different", 0.05), (b"Same", 0.2)])
def test_the_flats_are_scaled_to_each_exposure(tmp_path, word, flat_time):
    times = np.linspace(0.1, 0.3, 12)
    records = {
        "measurement/instrument/detector/exposure_time": [0.2],
        f"{ACQUISITION}/image_exposure_time": times,
        f"{ACQUISITION}/flat_fields/flat_exposure_time": [0.05],
        f"{ACQUISITION}/flat_fields/different_flat_exposure": [word],
    }
    data = DARK + (COUNTS - DARK) * times[:, None, None] / flat_time
    scan = load_scan(write_exchange(tmp_path / "scan.h5", data=data, records=records))
    np.testing.assert_allclose(scan.depths, DEPTHS, atol=1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_shifts_are_applied_with_the_sign_that_the_images_show(tmp_path, sign):
    moved = np.random.default_rng(6).uniform(-3, 3, 12)
    data = np.tile(np.exp(-((np.arange(32) - 15.5 - moved[:, None, None]) ** 2) / 9), (1, 3, 1))
    path = write_exchange(tmp_path / "scan.h5", data=data, records={"exchange/data_shift_x": sign * moved})
    columns = [view.project([(0, 0, 0)])[0, 1] for view in load_scan(path, pixels="depth").views]
    np.testing.assert_allclose(columns, 15.5 + moved)


@pytest.mark.parametrize(("theta", "step"), [(np.radians(ANGLES / 3 - 60), 10), (ANGLES / 20, 1.5)])
def test_angles_without_a_unit_are_told_by_their_span(tmp_path, theta, step):
    scan = load_scan(write_exchange(tmp_path / "scan.h5", theta), spacing_mm=1)
    assert np.dot(scan.views[0].u, scan.views[1].u) == pytest.approx(np.cos(np.radians(step)))
    assert "has no units" in scan.notices[0]


def test_an_image_that_an_aborted_scan_never_wrote_is_named(tmp_path):
    with h5py.File(write_exchange(tmp_path / "scan.h5", data=None), "a") as file:
        file.create_dataset("exchange/data", COUNTS.shape, "u2", chunks=(1, 5, 8))[:9] = COUNTS[:9]
    with pytest.raises(ContractError, match="image 9 of /exchange/data was never written"):
        open_scan(tmp_path / "scan.h5")


KEYS = np.array([2, 1, *[0] * 6, 3, *[0] * 6, 1])
FRAMES = np.array([DARK, FLAT - 90, *COUNTS[:6], 0 * DARK, *COUNTS[6:], FLAT + 90])


def write_nxtomo(path, records=None, attributes=()):
    angles = np.full(len(KEYS), np.nan)
    angles[KEYS == 0] = np.radians(ANGLES)
    usual = {
        "entry/definition": "NXtomo",
        f"{DETECTOR}/data": FRAMES,
        f"{DETECTOR}/image_key": KEYS,
        f"{DETECTOR}/x_pixel_size": 500e-6,
        f"{DETECTOR}/y_pixel_size": 250e-6,
        f"{SAMPLE}/rotation_angle": angles,
    }
    datasets = {name: value for name, value in (usual | (records or {})).items() if value is not None}
    units = [(name, "units", "m") for name in datasets if name.endswith(("_size", "distance"))]
    units += [(name, "units", "rad") for name in datasets if name.endswith("angle")]
    return write_hdf5(path, datasets, [*units, *attributes])


def nexus_views(views):
    """Return the mirror images of views, as NeXus's columns and its sense of rotation make them."""
    return Trajectory.of(views).transform(np.diag([-1.0, 1, 1]))


def test_the_image_key_sorts_projections_from_fields(tmp_path):
    scan = load_scan(write_nxtomo(tmp_path / "scan.nx"))
    np.testing.assert_allclose(scan.depths, DEPTHS, atol=1e-5)
    assert_same_rays(scan.views, nexus_views(parallel_views(spacing_mm=(0.5, 0.25))))
    assert scan.notices == ("the images that are marked as invalid or for alignment were left out (1)",)


def test_alignment_images_are_left_out(tmp_path):
    control = {f"{DETECTOR}/image_key_control": np.where(np.arange(16) == 14, -1, KEYS)}
    np.testing.assert_allclose(
        load_scan(write_nxtomo(tmp_path / "a.nxs", control)).depths, DEPTHS[:11], atol=1e-5
    )


def test_distances_make_a_cone_beam_unless_it_is_as_good_as_parallel(tmp_path):
    near = {"entry/instrument/source/distance": -0.002, f"{DETECTOR}/distance": 0.003}
    cone = circular_views(
        ANGLES, shape=(5, 8), spacing_mm=(0.5, 0.25), source_to_isocentre_mm=2, source_to_detector_mm=5
    )
    assert_same_rays(load_scan(write_nxtomo(tmp_path / "a.nxs", near)).views, nexus_views(cone))
    at_sample = {f"{SAMPLE}/{axis}_pixel_size": size for axis, size in (("x", 2e-4), ("y", 1e-4))}
    assert_same_rays(load_scan(write_nxtomo(tmp_path / "a.nxs", near | at_sample)).views, nexus_views(cone))
    far = {"entry/instrument/source/distance": -100, f"{DETECTOR}/distance": 25}
    assert_same_rays(
        load_scan(write_nxtomo(tmp_path / "a.nxs", far)).views,
        nexus_views(parallel_views(spacing_mm=(0.4, 0.2))),
    )


@pytest.mark.parametrize(
    ("name", "vector", "pixel"),
    [
        ("x_flipped", None, (1, 5)),
        ("y_flipped", None, (3, 2)),
        ("transformations/ry", (0, 1, 0), (1, 5)),
        ("transformations/rx", (1, 0, 0), (3, 2)),
        ("transformations/rz", (0, 0, 1), (3, 5)),
    ],
)
def test_a_flipped_detector_has_mirrored_views(tmp_path, name, vector, pixel):
    name = f"{DETECTOR}/{name}"
    attributes = [(name, "vector", vector), (name, "transformation_type", "rotation")] if vector else []
    scan = load_scan(write_nxtomo(tmp_path / "a.nxs", {name: 180 if vector else True}, attributes))
    plain = nexus_views(parallel_views(spacing_mm=(0.5, 0.25)))
    np.testing.assert_allclose(scan.views[2].pixel_centre(*pixel), plain[2].pixel_centre(1, 2), atol=1e-12)


@pytest.mark.parametrize(("vector", "pixel"), [((0, 0, 1), (1, 5)), ((0, 1, 0), (3, 2))])
def test_before_version_2_the_flips_are_about_the_esrfs_axes(tmp_path, vector, pixel):
    name = f"{DETECTOR}/transformations/flip"
    attributes = [
        (name, "vector", vector),
        (name, "transformation_type", "rotation"),
        ("entry", "version", 1.4),
    ]
    view = load_scan(write_nxtomo(tmp_path / "a.nxs", {name: 180}, attributes)).views[2]
    plain = load_scan(write_nxtomo(tmp_path / "b.nxs")).views[2]
    np.testing.assert_allclose(view.pixel_centre(*pixel), plain.pixel_centre(1, 2), atol=1e-12)


@pytest.mark.parametrize(("version", "names"), [(2.0, "xyz"), (1.3, "yzx")])
@pytest.mark.parametrize("axis", [0.75, 4.25])
def test_a_point_is_seen_where_nexus_puts_it(tmp_path, version, names, axis):
    # McStas has x to the left, y up and z along the beam. The source is at z = -20, the detector at z = 30.
    moves, point = np.random.default_rng(7).uniform(-1, 1, (16, 3)), np.array([0.3, 0.2, -0.4])
    moves[2:4] = [[-1], [1]]
    records = {f"{SAMPLE}/{name}_translation": moves[:, k] for k, name in enumerate(names)}
    records |= {"entry/instrument/source/distance": -0.02, f"{DETECTOR}/distance": 0.03}
    records[f"{DETECTOR}/x_rotation_axis_pixel_position"] = axis
    scan = load_scan(write_nxtomo(tmp_path / "a.nxs", records, [("entry", "version", version)]))
    x, y, z = (Rotation.from_euler("y", ANGLES[:, None], degrees=True).apply(point) + moves[KEYS == 0]).T
    seen = np.column_stack([2 - y * 50 / (z + 20) / 0.25, 4.25 + x * 50 / (z + 20) / 0.5])
    # The volume's axes are the right, the beam and up: a turn of McStas's, and no mirror image.
    found = [view.project([(-point[0], point[2], point[1])])[0] for view in scan.views]
    np.testing.assert_allclose(found, seen, atol=1e-9)


def test_exposures_the_monitor_and_the_pixel_mask_are_applied(tmp_path):
    times, currents = np.random.default_rng(8).uniform(0.5, 2, (2, 16))
    frames = (
        DARK + (np.where((KEYS == 1)[:, None, None], FLAT, FRAMES) - DARK) * (times * currents)[:, None, None]
    )
    frames[KEYS == 0, 2, 3] = np.nan
    mask = np.zeros((5, 8), "u4")
    mask[2, 3], mask[1, 1] = 2, 2**31
    records = {
        f"{DETECTOR}/{k}": v for k, v in {"data": frames, "count_time": times, "pixel_mask": mask}.items()
    }
    scan = load_scan(write_nxtomo(tmp_path / "a.nxs", records | {"entry/control/data": currents}))
    np.testing.assert_allclose(scan.depths, DEPTHS, atol=1e-5)
    assert np.argwhere(~scan.mask[0]).tolist() == [[2, 3]]


@pytest.mark.parametrize(
    "name", [f"{DETECTOR}/{name}" for name in ("pixel_mask", "flatfield", "transformations/tilt")]
)
def test_a_nexus_field_that_is_not_applied_is_named(tmp_path, name):
    notices = load_scan(write_nxtomo(tmp_path / "a.nxs", {name: np.arange(1.0, 17)})).notices
    assert len(notices) == 2 and name.split("/")[-1] in "".join(notices)


@pytest.mark.parametrize("virtual", [False, True])
def test_linked_images_are_read_and_protected_and_named_if_missing(tmp_path, virtual):
    images = write_hdf5(tmp_path / "frames.tif", {"images": FRAMES})
    path = write_nxtomo(tmp_path / "a.nxs", {f"{DETECTOR}/data": None})
    with h5py.File(path, "a") as file:
        if virtual:
            layout = h5py.VirtualLayout(FRAMES.shape, FRAMES.dtype)
            layout[:] = h5py.VirtualSource(images.name, "images", FRAMES.shape)
            file.create_virtual_dataset(f"{DETECTOR}/data", layout)
        else:
            file[f"{DETECTOR}/data"] = h5py.ExternalLink(images.name, "images")
    with protect_inputs():
        np.testing.assert_allclose(load_scan(path).depths, DEPTHS, atol=1e-5)
        with pytest.raises(ContractError, match="also an input"):
            save_radiograph(DEPTHS, VIEWS, images)
    images.unlink()
    with pytest.raises(ContractError, match=r"frames\.tif, which is missing"):
        open_scan(path)


@pytest.mark.parametrize(
    ("records", "words"),
    [
        ({f"{DETECTOR}/image_key": KEYS[1:]}, "16 images but 15 values"),
        ({f"{DETECTOR}/image_key": None}, "a Data Exchange or an NXtomo file is needed"),
        ({f"{SAMPLE}/rotation_angle": None}, "give `scan_angles_deg`"),
    ],
)
def test_a_nexus_file_that_does_not_add_up_is_refused(tmp_path, records, words):
    with pytest.raises(ContractError, match=words):
        open_scan(write_nxtomo(tmp_path / "a.nxs", records))


def test_diamonds_scan_is_read_through_its_links(data):
    folder = data / "scans" / "nxtomo"
    scan = load_scan(folder / "k11-18014.nxs")
    with h5py.File(folder / "k11-18014.nxs") as file:
        frames, keys = (file["entry/instrument/imaging"][name][()] for name in ("data", "image_key"))
        angles = file["entry/imaging/gts_theta_value"][()][keys == 0]
    # It has flats from before the scan and from after it.
    before, after = np.split(frames[keys == 1].astype(float), 2)
    dark, shares = frames[keys == 2].mean(axis=0), (np.arange(len(angles)) + 0.5) / len(angles)
    flats = before.mean(axis=0) + shares[:, None, None] * (after - before).mean(axis=0)
    np.testing.assert_allclose(scan.depths, np.log((flats - dark) / (frames[keys == 0] - dark)), atol=1e-5)
    np.testing.assert_allclose([view.u[0] for view in scan.views], -np.cos(np.radians(angles)), atol=1e-12)
