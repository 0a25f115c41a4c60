"""Scans that are read on demand, and the controls on reading them."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.scan_files import CONE, COUNTS, DEPTHS, VIEWS, write_folder, write_txrm
from support.views import assert_same_rays, write_radiograph

from dpt._scan import stack
from dpt.contracts import ContractError
from dpt.geometry import circular_views
from dpt.io import load_scan, open_scan, save_radiograph, save_views
from dpt.io._images import frame_files, image_headers
from dpt.io._scans import assembly

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RAW = np.random.default_rng(1).integers(1000, 40000, (11, 45, 52), np.uint16)
TRUTH = np.log(50000 / RAW)
CIRCLE = {"scan_angles_deg": (0, 30), "spacing_mm": 0.5, **CONE}


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """Make these scans large: they are sampled, cut into blocks, and never kept in memory."""
    monkeypatch.setattr(assembly, "_SAMPLED_BYTES", 0)
    monkeypatch.setattr(image_headers, "_KEPT_BYTES", 0)
    monkeypatch.setattr(stack, "BLOCK_PIXELS", 1000)


def write_each(ending, write):
    def write_all(path):
        path.mkdir()
        for index, image in enumerate(RAW):
            write(path / f"p{index}{ending}", image)

    return write_all


def write_stack(**options):
    return lambda path: tifffile.imwrite(path, RAW, photometric="minisblack", **options)


def write_pages(path):
    with tifffile.TiffWriter(path) as tiff:
        for image in RAW:
            tiff.write(image)


def write_dataset(order=(0, 1, 2), **options):
    def write(path):
        with h5py.File(path, "w") as file:
            dataset = file.create_dataset("exchange/data", data=RAW.transpose(order), **options)
            dataset.attrs["axes"] = ":".join(np.take(["theta", "y", "x"], order))

    return write


WRITERS = {
    "tiffs": write_each(".tif", tifffile.imwrite),
    "lzw": write_each(".tif", lambda path, image: Image.fromarray(image).save(path, compression="tiff_lzw")),
    "pngs": write_each(".png", lambda path, image: Image.fromarray(image).save(path)),
    "npys": write_each(".npy", np.save),
    "mhas": write_each(".mha", lambda path, image: sitk.WriteImage(sitk.GetImageFromArray(image), path)),
    "dicom": write_each(
        ".dcm", lambda *file: write_radiograph(*file, bits=16, PixelIntensityRelationship="LIN")
    ),
    "plain.tif": write_stack(),
    "big-endian.tif": write_stack(byteorder=">", bigtiff=True),
    "imagej.tif": write_stack(imagej=True, truncate=True),
    "ome.tif": write_stack(ome=True),
    "strips.tif": write_stack(compression="zlib", predictor=True, rowsperstrip=7, byteorder=">"),
    "tiles.tif": write_stack(compression="lzw", tile=(16, 32)),
    "raw tiles.tif": write_stack(tile=(16, 16), metadata=None),
    "pages.tif": write_pages,
    "white is zero.tif": lambda path: tifffile.imwrite(path, ~RAW, photometric="miniswhite"),
    "c.npy": lambda path: np.save(path, RAW.astype(">f4")),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(RAW)),
    "raw.mha": lambda path: sitk.WriteImage(sitk.GetImageFromArray(RAW), path),
    "detached.mhd": lambda path: sitk.WriteImage(sitk.GetImageFromArray(RAW), path),
    "zlib.mha": lambda path: sitk.WriteImage(sitk.GetImageFromArray(RAW), path, True),
    "stack.nrrd": lambda path: sitk.WriteImage(sitk.GetImageFromArray(RAW), path),
    "plain.h5": write_dataset(),
    "frames.h5": write_dataset(chunks=(1, 45, 52), compression="gzip"),
    "blocks.h5": write_dataset(chunks=(4, 8, 16), compression="gzip"),
    "sinograms.h5": write_dataset((1, 0, 2)),
    "turned.h5": write_dataset((1, 2, 0)),
    "whole.txrm": lambda path: write_txrm(path, RAW),
    "scattered.txrm": lambda path: write_txrm(path, RAW, scattered=True),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_any_part_with_the_bytes_of_the_whole(tmp_path, name):
    WRITERS[name](tmp_path / name)
    with open_scan(tmp_path / name, flat=50000, **CIRCLE) as scan:
        assert (scan.depths.shape, scan.depths.dtype, len(scan.views)) == (RAW.shape, np.float32, 11)
        assert ("held in memory" in "".join(scan.notices)) == (name in ("fortran.npy", "zlib.mha"))
        whole = np.asarray(scan.depths)
        np.testing.assert_allclose(whole, TRUTH, atol=1e-6)
        for key in (np.s_[:, 13:30], np.s_[2:9:3, 44:], np.s_[[7, 1, 1, 2], 5:20:4, 3:9], np.s_[::-1, 16]):
            np.testing.assert_array_equal(scan.depths[key], whole[key])
            np.testing.assert_array_equal(scan.counts[key], RAW[key])


@pytest.fixture(scope="module")
def flawed(tmp_path_factory):
    """A scan with lone dead pixels and a dead corner, which are filled from other rows."""
    path, flat = tmp_path_factory.mktemp("flawed") / "scan.npy", np.full(RAW.shape[1:], 50000.0)
    np.save(path, RAW)
    flat[np.random.default_rng(2).random(flat.shape) < 0.05] = 0
    flat[30:, :20] = 0
    return {"path": path, "flat": flat, "dark": 7.5, **CIRCLE}


@given(data=st.data(), binning=st.integers(1, 3), axis=st.sampled_from(["vertical", "horizontal"]))
def test_indexing_is_numpys_however_dead_pixels_and_bins_are_cut(flawed, data, binning, axis):
    with open_scan(**flawed, binning=binning, axis=axis) as scan:
        key = tuple(data.draw(st.slices(size) | st.integers(-size, size - 1)) for size in scan.depths.shape)
        np.testing.assert_array_equal(scan.depths[key], scan.load().depths[key], strict=True)


def test_other_indices_are_taken_or_refused_as_an_array_would(flawed):
    depths = open_scan(**flawed).depths
    whole = depths[...]
    for key in (np.s_[..., 3], np.s_[4, ...], np.s_[1, ..., 2, 3], np.arange(11) > 8, np.s_[:, [9, 2]]):
        np.testing.assert_array_equal(depths[key], whole[key], strict=True)
    for key in (11, np.s_[0, 0, 0, 0], np.s_[[1], [2]], None, 0.5):
        with pytest.raises(IndexError):
            depths[key]


def test_a_scan_beyond_the_kernels_limit_opens_and_gives_rows_in_little_memory(tmp_path):
    image = np.resize(RAW, (1000, 1000))
    tifffile.imwrite(tmp_path / "p0.tif", image)
    for index in range(1, 2200):
        (tmp_path / f"p{index}.tif").hardlink_to(tmp_path / "p0.tif")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stack, "BLOCK_PIXELS", 2**21)
        scan = open_scan(tmp_path, flat=50000, **CIRCLE)
        tracemalloc.start()
        rows = scan.depths[::10, 500:502]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert scan.depths.size > 2**31 and peak < 5 * rows.nbytes
    np.testing.assert_allclose(rows[-1], np.log(50000 / image[500:502]), atol=1e-6)


def test_a_png_is_decoded_at_most_twice_for_any_number_of_slabs(tmp_path, monkeypatch):
    WRITERS["pngs"](tmp_path / "scan")
    decoded, read_frames = [], frame_files.read_frames
    with open_scan(tmp_path / "scan", flat=50000, **CIRCLE) as scan, ThreadPoolExecutor(3) as pool:
        monkeypatch.setattr(
            frame_files, "read_frames", lambda *file, **how: decoded.append(1) or read_frames(*file, **how)
        )
        slabs = [scan.depths[:, :5], scan.depths[:, 5:10]]
        slabs += pool.map(lambda top: scan.depths[:, top : top + 5], range(10, 45, 5))
    assert len(decoded) == 2 * len(RAW)
    np.testing.assert_allclose(np.concatenate(slabs, axis=1), TRUTH, atol=1e-6)


def test_without_room_for_decoded_images_they_are_decoded_again(tmp_path, monkeypatch):
    WRITERS["pngs"](tmp_path / "scan")
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 0}))
    with open_scan(tmp_path / "scan", flat=50000, **CIRCLE) as scan, pytest.warns(match="set TMPDIR"):
        slabs = [scan.depths[:, top : top + 15] for top in (0, 15, 30)]
    np.testing.assert_allclose(np.concatenate(slabs, axis=1), TRUTH, atol=1e-6)


@pytest.mark.parametrize("name", ["pngs", "dicom", "frames.h5", "tiffs"])
@pytest.mark.parametrize("axis", ["vertical", "horizontal"])
@pytest.mark.parametrize("is_noisy", [True, False])
def test_blank_images_are_left_out_whatever_the_size_of_the_scan(tmp_path, monkeypatch, name, axis, is_noisy):
    random, blank = np.random.default_rng(3), [5, 31, 32, 33, 34, 35, 36, 37, 59]
    counts = random.poisson(9000, (60, 45, 52)) if is_noisy else np.full((60, 45, 52), 9000)
    counts[blank] = random.poisson(20, (len(blank), 45, 52))
    monkeypatch.setitem(globals(), "RAW", counts.astype("u2"))
    WRITERS[name](tmp_path / name)
    with open_scan(tmp_path / name, flat=50000, axis=axis, **CIRCLE) as large:
        monkeypatch.setattr(assembly, "_SAMPLED_BYTES", 2**26)
        small = load_scan(tmp_path / name, flat=50000, axis=axis, **CIRCLE)
        assert large.views == small.views and len(large.views) == 51 and large.notices == small.notices
        np.testing.assert_array_equal(large.depths[:], small.depths)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-600])


@pytest.mark.parametrize("name", ["tiffs", "lzw", "pngs", "npys", "mhas", "dicom"])
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.unlink(), "is missing"),
        (cut_short, ""),
        (lambda path: path.write_bytes(b""), "empty"),
    ],
)
def test_a_missing_or_truncated_image_is_named_when_the_scan_is_opened(tmp_path, name, spoil, words):
    WRITERS[name](tmp_path / name)
    # This is not one of the views that opening samples.
    (path,) = (tmp_path / name).glob("p7.*")
    spoil(path)
    with pytest.raises(ContractError, match=rf"p7\{path.suffix}.*{words}"):
        open_scan(tmp_path / name, **CIRCLE)


@pytest.mark.parametrize("name", ["p0.png", "p7.png"])
@pytest.mark.parametrize(
    ("image", "words"), [(RAW[0, 1:], r"its size is \(44, 52\)"), (RAW[0].astype("u1"), "its values")]
)
def test_the_odd_image_is_named_even_if_it_is_the_first(tmp_path, name, image, words):
    WRITERS["pngs"](tmp_path / "scan")
    Image.fromarray(image).save(tmp_path / "scan" / name)
    with pytest.raises(ContractError, match=f"{name}: {words}"):
        open_scan(tmp_path / "scan", **CIRCLE)


@pytest.mark.parametrize("name", ["plain.tif", "strips.tif", "c.npy", "raw.mha", "plain.h5", "whole.txrm"])
def test_a_truncated_stack_is_refused_when_it_is_opened(tmp_path, name):
    WRITERS[name](tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:30000])
    with pytest.raises(ContractError, match=f"{name}: .*truncated"):
        open_scan(tmp_path / name, **CIRCLE)


@pytest.mark.parametrize(
    ("numbers", "missing"),
    [
        ("0 2 4 8 10", "6"),
        ("008 009 011 012", "010"),
        ("0.0 0.5 1.0 2.0 2.5", "1.5"),
        ("0 1 3 4 6 7 9", None),
        ("0 22 45 68 90", None),
    ],
)
def test_a_gap_in_the_numbers_is_told_from_rounded_angles(tmp_path, numbers, missing):
    for number in numbers.split():
        write_folder(tmp_path, COUNTS[:1], f"run3_{number}deg.tif")
    if missing is None:
        assert len(open_scan(tmp_path, **CIRCLE).views) == len(numbers.split())
    else:
        with pytest.raises(ContractError, match=f"run3_{missing}deg.tif is missing"):
            open_scan(tmp_path, **CIRCLE)


def test_shuttered_pixels_take_the_nearest_measured_value(tmp_path):
    edges = {"LeftVertical": 3, "RightVertical": 52, "UpperHorizontal": 1, "LowerHorizontal": 45}
    tags = {f"Shutter{name}Edge": edge for name, edge in edges.items()}
    tags |= {"ShutterShape": "RECTANGULAR", "PixelIntensityRelationship": "LIN"}
    for index, image in enumerate(np.where(np.arange(52) < 2, 65535, RAW)):
        write_radiograph(tmp_path / f"{index}.dcm", image, bits=16, **tags)
    scan = load_scan(tmp_path, **CIRCLE)
    np.testing.assert_array_equal(scan.counts, RAW[..., np.maximum(np.arange(52), 2)])
    assert np.flatnonzero(~scan.mask[3, 7]).tolist() == [0, 1]
    assert scan.open_beam.max() < 40000 and "nearest" in "".join(scan.notices)


def test_a_flat_field_may_take_a_number_in_the_series(tmp_path):
    (write_folder(tmp_path, name="s_{:02}.tif") / "s_05.tif").rename(tmp_path / "s_05_flat.tif")
    assert len(open_scan(tmp_path, **CIRCLE).views) == 11


def test_faults_outside_the_sample_are_reported_when_they_are_read(tmp_path):
    values = RAW.astype(np.float32)
    values[3, 20, 4], values[7, 30, 9] = 0, np.nan
    np.save(tmp_path / "scan.npy", values)
    scan = open_scan(tmp_path / "scan.npy", flat=50000, **CIRCLE)
    with pytest.warns(UserWarning, match="view 3 has pixels with no counts"):
        assert scan.depths[:, 20][3, 4] == pytest.approx(np.log(1e5))
    with pytest.raises(ContractError, match="view 7 holds nan at row 30, column 9"):
        scan.depths[5:, 25:]


def test_binning_adds_photons_and_keeps_each_pixel_where_its_parts_were(tmp_path):
    np.save(tmp_path / "scan.npy", RAW)
    fine, coarse = (
        load_scan(tmp_path / "scan.npy", flat=50000, **CIRCLE, **how)
        for how in ({}, {"binning": 4, "every": 3})
    )
    photons = RAW[::3, :44].reshape(4, 11, 4, 13, 4).sum(axis=(2, 4))
    np.testing.assert_array_equal(coarse.counts, photons)
    np.testing.assert_allclose(coarse.depths, np.log(16 * 50000 / photons), atol=1e-6)
    assert (coarse.open_beam == 16 * 50000).all()
    assert_same_rays(coarse.views, [view.bin(4) for view in fine.views[::3]])


def test_binning_averages_depths_and_transmission_and_leaves_a_fan_its_row(tmp_path):
    save_radiograph(DEPTHS, VIEWS, tmp_path / "scan.tif")
    means = DEPTHS[:, :4].reshape(12, 2, 2, 4, 2).mean(axis=(2, 4))
    np.testing.assert_allclose(load_scan(tmp_path / "scan.tif", binning=2).depths, means, atol=1e-6)
    np.save(tmp_path / "fan.npy", np.full((12, 1, 8), np.exp(-3)))
    fan = load_scan(tmp_path / "fan.npy", flat=1, binning=4, **CIRCLE)
    assert (fan.views[0].shape, fan.views[0].spacing_mm, fan.open_beam.max()) == ((1, 2), (2, 0.5), 1)
    np.testing.assert_allclose(fan.depths, 3, rtol=1e-6)


def test_angles_and_a_horizontal_axis_describe_a_scan_without_a_file(tmp_path):
    write_folder(tmp_path, (50000 * np.exp(-DEPTHS)).swapaxes(1, 2))
    how = {"flat": np.full((8, 5), 50000), "axis": "horizontal", "spacing_mm": (0.25, 0.5)}
    scan = load_scan(tmp_path, scan_angles_deg=(0, 30), **how, **CONE)
    assert_same_rays(scan.views, VIEWS)
    np.testing.assert_allclose(scan.depths, DEPTHS, atol=1e-4)
    parallel = load_scan(tmp_path, scan_angles_deg=(10, -15), **how)
    angles = 10 - 15 * np.arange(12)
    assert_same_rays(
        parallel.views, circular_views(angles, shape=(5, 8), spacing_mm=(0.5, 0.25), parallel=True)
    )
    assert "taken to be parallel" in parallel.notices[-1]


@pytest.mark.parametrize("binning", [1, 2])
def test_the_offset_and_the_roll_place_the_image_of_the_axis(flawed, binning):
    for view in open_scan(**flawed, axis_offset_pixels=2.4, axis_roll_deg=-3, binning=binning).views:
        rows, columns = (view.project([(0, 0, -3), (0, 0, 4)]).T + 0.5) * binning - 0.5
        np.testing.assert_allclose(columns, 25.5 + 2.4 - np.tan(np.radians(3)) * (rows - 22))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"binning": 0}, "`binning` is 0"),
        ({"binning": 9}, "only 8 columns"),
        ({"every": 1.5}, "`every` is 1.5"),
        ({"axis": "horizontal"}, "already says how the images lie"),
        ({"scan_angles_deg": (0, 0)}, "a step of 0"),
        ({"scan_angles_deg": (0, 30)}, "give `spacing_mm`"),
        (CIRCLE | {"source_to_detector_mm": None}, "give `source_to_detector_mm`"),
        (CIRCLE | {"geometry": "views.json"}, "give one of them"),
    ],
)
def test_controls_that_do_not_add_up_are_refused(tmp_path, arguments, words):
    save_views(VIEWS, write_folder(tmp_path) / "views.json")
    with pytest.raises(ContractError, match=words):
        open_scan(tmp_path, **arguments)


def test_the_fingerprint_follows_the_files_and_the_options(tmp_path):
    def fingerprint(**arguments):
        return open_scan(tmp_path, **CIRCLE, **arguments).depths.fingerprint

    write_folder(tmp_path)
    first = fingerprint()
    assert fingerprint() == first
    others = [
        fingerprint(flat=5e4),
        fingerprint(flat=6e4),
        fingerprint(dark=5e1),
        fingerprint(pixels="depth"),
    ]
    write_folder(tmp_path, COUNTS[:1] + 1)
    assert len({first, *others, fingerprint()}) == 6


def test_a_scan_too_large_to_load_names_open_scan(flawed, monkeypatch):
    for name, field in (("virtual_memory", "available"), ("swap_memory", "free")):
        monkeypatch.setattr(f"psutil.{name}", lambda field=field: type("Memory", (), {field: 1000}))
    with pytest.raises(ContractError, match=r"dpt\.io\.open_scan"):
        load_scan(**flawed)
