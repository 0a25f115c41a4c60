"""Reconstruction slab by slab, into files."""

import json
import os
import shutil
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import psutil
import pytest
import SimpleITK
from scipy.spatial.transform import Rotation
from support.devices import targets
from support.processes import run_python
from support.scans import CONE, MU, ball_depths, centred_grid, exact_scan, moved_views, small_scan

import dpt
from dpt._reconstruction import memory, planning
from dpt.backends import Formula
from dpt.contracts import ContractError
from dpt.geometry import circular_views

GRID = centred_grid((50, 18, 20), (1.1, 1.2, 0.8))
FULL = 12.0 * np.arange(30)
# Written by the first release with slabs, after one slab of two. Never regenerate it.
VERSION_1 = Path(__file__).parent / "unfinished_version_1"


def circle(angles=FULL, **changes):
    return circular_views(angles, **{"shape": (70, 30), "spacing_mm": (1.6, 1.2), **CONE, **changes})


def rolled(view, angle_deg=4):
    turn = Rotation.from_rotvec(angle_deg * np.cross(view.u, view.v), degrees=True).as_matrix()
    origin = view.centre_mm + turn @ (view.origin_mm - view.centre_mm)
    return replace(view, origin_mm=origin, u=turn @ view.u, v=turn @ view.v)


def about(rotation_vector, shape, spacing):
    views = moved_views(circle(), Rotation.from_rotvec(rotation_vector).as_matrix())
    return views, centred_grid(shape, spacing)


SCANS = {
    "full": (circle(), GRID),
    "short": (circle(7.0 * np.arange(30)), GRID),
    "offset": (circle(offset_mm=(10, 3)), GRID),
    "parallel": (circular_views(FULL / 2, shape=(70, 30), spacing_mm=(1, 0.7), parallel=True), GRID),
    "rolled detector": ([rolled(view) for view in circle()], GRID),
    "detector on its side": (
        [replace(v, u=v.v, v=v.u, shape=v.shape[::-1], spacing_mm=v.spacing_mm[::-1]) for v in circle()],
        GRID,
    ),
    "tilted axis": about((0.2, 0.1, 0), GRID.shape, 0.9),
    "axis along y": about((np.pi / 2, 0, 0), (18, 50, 20), 0.9),
    "axis along x": about((0, np.pi / 2, 0), (18, 20, 50), 0.9),
    "coarse voxels, past the detector": (circle(), centred_grid((40, 8, 8), 2.6)),
}


def noisy_scan(name="full"):
    views, grid = SCANS[name]
    noise = np.random.default_rng(0).normal(0, 0.05, (len(views), *views[0].shape))
    return (ball_depths(views, (1, -1, 2), 11) + noise).astype(np.float32), views, grid


@pytest.fixture
def thin_slabs(monkeypatch):
    monkeypatch.setattr(planning, "_THICKEST_FDK_SLAB", 7)


def interrupt_at(share):
    def callback(progress):
        if progress.done >= share * progress.total:
            raise KeyboardInterrupt

    return callback


def leave_unfinished(path, **changes):
    with pytest.raises(KeyboardInterrupt):
        dpt.reconstruct_to_file(*noisy_scan(), path=path, callback=interrupt_at(0.5), **changes)


@pytest.mark.parametrize("name", SCANS)
def test_slabs_have_the_values_of_the_whole(name, tmp_path, thin_slabs):
    scan, shapes = noisy_scan(name), []
    saved = dpt.reconstruct_to_file(
        *scan, path=tmp_path / "a.mha", device="cpu", callback=lambda p: shapes.append(p.volume().grid.shape)
    )
    whole = dpt.reconstruct(*scan, device="cpu").values
    assert len(shapes) >= 6 and max(map(min, shapes)) <= 7
    np.testing.assert_array_equal(dpt.load_volume(saved.path).values, whole)
    for axis, plane in enumerate(saved.middle_slices):
        np.testing.assert_array_equal(plane, whole.take(whole.shape[axis] // 2, axis))
    assert list(tmp_path.iterdir()) == [saved.path]


@pytest.mark.parametrize(("backend", "device"), targets(Formula.FDK_BACKPROJECTION))
def test_every_back_end_works_in_slabs(backend, device, tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "_THICKEST_FDK_SLAB", 16)
    scan = noisy_scan("rolled detector")
    found = dpt.load_volume(
        dpt.reconstruct_to_file(*scan, path=tmp_path / "a.mha", backend=backend, device=device).path
    ).values
    np.testing.assert_allclose(found, dpt.reconstruct(*scan, device="cpu").values, atol=1e-4 * found.max())


@pytest.mark.parametrize("ending", [".nii", ".nii.gz", ".nrrd", ".mha", ".tif"])
def test_each_format_is_read_by_dpt_and_by_itk_in_hu(ending, tmp_path, thin_slabs):
    scan, path = noisy_scan(), tmp_path / f"a{ending}"
    dpt.reconstruct_to_file(*scan, path=path, units="hu", water_per_mm=MU)
    volume, image = dpt.load_volume(path), SimpleITK.ReadImage(path)
    np.testing.assert_allclose(volume.values, 1000 * (dpt.reconstruct(*scan).values / MU - 1), atol=0.01)
    assert volume.units == "hu"
    np.testing.assert_allclose(volume.grid.affine, GRID.affine, atol=1e-5)
    np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(image), volume.values)
    if ending != ".tif":
        np.testing.assert_allclose(
            [image.GetOrigin(), image.GetSpacing()], [GRID.origin_mm, GRID.spacing_mm], 1e-6
        )


@pytest.mark.parametrize("name", ["full", "axis along y"])
def test_ome_zarr_holds_a_pyramid_in_place_and_resumes(name, tmp_path, monkeypatch):
    zarr = pytest.importorskip("zarr")
    monkeypatch.setattr(planning, "_THICKEST_FDK_SLAB", 16)
    monkeypatch.setattr("dpt.io._slabs.ome_zarr._SMALLEST_SIDE", 30)
    scan, path = noisy_scan(name), tmp_path / "a.ome.zarr"
    with pytest.raises(KeyboardInterrupt):
        dpt.reconstruct_to_file(*scan, path=path, callback=interrupt_at(0.5))
    assert not path.exists()
    dpt.reconstruct_to_file(*scan, path=path)
    group, whole = zarr.open_group(path, mode="r"), dpt.reconstruct(*scan)
    levels = group.attrs["ome"]["multiscales"][0]["datasets"]
    for level, expected in zip(levels, (whole, whole.bin(2)), strict=True):
        np.testing.assert_allclose(group[level["path"]][:], expected.values, atol=1e-6 * MU)
        scale, translation = level["coordinateTransformations"]
        np.testing.assert_allclose(scale["scale"][::-1], expected.grid.spacing_mm)
        np.testing.assert_allclose(translation["translation"][::-1], expected.grid.origin_mm)


def test_only_a_zarr_that_dpt_wrote_is_replaced(tmp_path):
    zarr = pytest.importorskip("zarr")
    depths, views, grid = exact_scan()
    source = zarr.create_array(tmp_path / "scan.zarr", data=depths)
    with pytest.raises(ContractError, match="dpt did not write"):
        dpt.reconstruct_to_file(source, views, grid, path=tmp_path / "scan.zarr")
    for images in (2 * depths, source):
        dpt.reconstruct_to_file(images, *exact_scan()[1:], path=tmp_path / "a.zarr")
    np.testing.assert_array_equal(
        zarr.open(tmp_path / "a.zarr")["0"][:], dpt.reconstruct(*exact_scan()).values
    )


class Recorded:
    """A stack on disk, which notes the rows that are asked of it."""

    fingerprint = "recorded"

    def __init__(self, values):
        self.values, self.shape, self.dtype, self.rows = values, values.shape, values.dtype, []

    def __getitem__(self, index):
        self.rows.append(range(self.shape[1])[index[1]])
        return self.values[index]


def test_a_slice_and_the_axis_read_only_the_rows_that_they_need():
    depths, views, _ = noisy_scan()
    stack, grid = Recorded(depths), centred_grid((1, 18, 20), 1)
    found = dpt.reconstruct(stack, views, grid).values
    np.testing.assert_array_equal(found, dpt.reconstruct(depths, views, grid).values)
    assert dpt.find_axis(stack, views).column == dpt.find_axis(depths, views).column
    assert min(rows.start for rows in stack.rows) >= 16 and max(rows.stop for rows in stack.rows) <= 48


@pytest.mark.parametrize("options", [{}, {"method": "sart", "iterations": 1}])
def test_memory_maps_and_hdf5_are_read_on_demand_and_checked(options, tmp_path):
    depths, views, grid = small_scan()
    np.save(tmp_path / "a.npy", depths)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["depths"] = depths
        expected = dpt.reconstruct(depths, views, grid, **options).values
        for stack in (np.load(tmp_path / "a.npy", mmap_mode="r"), file["depths"]):
            np.testing.assert_allclose(
                dpt.reconstruct(stack, views, grid, **options).values, expected, atol=1e-7
            )
        file["depths"][17, 9, 5] = np.nan
        with pytest.raises(ContractError, match="in view 17, at row 9 and column 5"):
            dpt.reconstruct(file["depths"], views, grid, **options)


@pytest.mark.parametrize("ending", [".nii.gz", ".nrrd", ".tif"])
def test_an_interrupted_run_looks_unfinished_and_resumes_with_other_slabs(
    ending, tmp_path, monkeypatch, thin_slabs
):
    path, seen = tmp_path / f"a{ending}", []
    leave_unfinished(path)
    assert not path.exists()
    shutil.copy(tmp_path / f"a{ending}.partial" / "unfinished", tmp_path / f"b{ending}")
    with pytest.raises(ContractError):
        dpt.load_volume(tmp_path / f"b{ending}")
    monkeypatch.setattr(planning, "_THICKEST_FDK_SLAB", 16)
    dpt.reconstruct_to_file(
        *noisy_scan(), path=path, callback=lambda p: seen.append(p.volume().grid.shape[0])
    )
    assert seen == [13, 13, 3]
    assert (
        path.read_bytes()
        == dpt.reconstruct_to_file(*noisy_scan(), path=tmp_path / f"b{ending}").path.read_bytes()
    )


def kill_at_random_moments(path, kills):
    """Fork runs and kill them, until one ends by itself. Forking spares each run the start of Python."""
    planning._THICKEST_FDK_SLAB, scan = 3, noisy_scan()
    dpt.reconstruct(*scan, device="cpu")
    start = time.perf_counter()
    expected = dpt.reconstruct_to_file(*scan, path=path.with_name(f"whole_{path.name}"), device="cpu").path
    duration, random = time.perf_counter() - start, np.random.default_rng(0)
    for _ in range(kills):
        if not (child := os.fork()):
            dpt.reconstruct_to_file(*scan, path=path, device="cpu")
            os._exit(0)
        time.sleep(random.uniform(0, 0.5 * duration))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] in (0, signal.SIGKILL)
        assert not path.exists() or path.read_bytes() == expected.read_bytes()
    dpt.reconstruct_to_file(*scan, path=path, device="cpu")
    assert path.read_bytes() == expected.read_bytes()
    assert set(path.parent.iterdir()) == {path, expected}


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_after_sigkill_at_random_moments_the_bytes_are_the_same(tmp_path):
    run = run_python(
        f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')", OUTPUT=tmp_path / "a.nii.gz"
    )
    assert run.returncode == 0, run.stderr


DEPTHS, VIEWS, _ = noisy_scan()


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"depths": DEPTHS + 1e-6}, "images"),
        ({"views": VIEWS[::-1]}, "views"),
        ({"grid": replace(GRID, origin_mm=(-10, -10, -20))}, "grid"),
        ({"filter": "hann"}, "filter"),
        ({"units": "hu"}, "units"),
    ],
)
def test_the_slabs_of_another_run_are_refused_and_left_alone(changes, name, tmp_path, thin_slabs):
    leave_unfinished(tmp_path / "a.nii")
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    with pytest.raises(ContractError, match=f"differs in its {name}; remove that folder"):
        dpt.reconstruct_to_file(
            **{"depths": DEPTHS, "views": VIEWS, "grid": GRID, **changes}, path=tmp_path / "a.nii"
        )
    assert before == {path: path.read_bytes() for path in tmp_path.glob("*/*")}


def test_an_unfinished_volume_of_version_1_still_resumes(tmp_path):
    shutil.copytree(VERSION_1, tmp_path / "a.nrrd.partial")
    seen = []
    dpt.reconstruct_to_file(
        *exact_scan(), path=tmp_path / "a.nrrd", callback=lambda p: seen.append(p.volume())
    )
    assert [volume.grid.shape for volume in seen] == [(1, 3, 4)]
    np.testing.assert_allclose(
        dpt.load_volume(tmp_path / "a.nrrd").values, dpt.reconstruct(*exact_scan()).values, 1e-4
    )


@pytest.mark.parametrize(("version", "message"), [(2, "version 2.*upgrade dpt"), (None, "damaged")])
def test_a_newer_or_damaged_record_is_refused(version, message, tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "a.nrrd.partial")
    np.savez(folder / "record.npz", header=np.frombuffer(json.dumps({"version": version}).encode(), np.uint8))
    with pytest.raises(ContractError, match=message):
        dpt.reconstruct_to_file(*exact_scan(), path=tmp_path / "a.nrrd")


def test_a_folder_of_the_user_s_is_not_taken_for_a_draft(tmp_path):
    (tmp_path / "a.nii.partial").mkdir()
    (tmp_path / "a.nii.partial" / "notes").write_text("mine")
    with pytest.raises(ContractError, match="in the way"):
        dpt.reconstruct_to_file(*exact_scan(), path=tmp_path / "a.nii")
    assert (tmp_path / "a.nii.partial" / "notes").read_text() == "mine"


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
def test_two_runs_cannot_write_one_file(tmp_path):
    def start_another(_):
        with pytest.raises(ContractError, match="another run is writing"):
            dpt.reconstruct_to_file(*exact_scan(), path=tmp_path / "a.nii")

    assert dpt.reconstruct_to_file(
        *exact_scan(), path=tmp_path / "a.nii", callback=start_another
    ).path.exists()


def test_an_input_is_not_replaced(tmp_path):
    (tmp_path / "a.tif").write_text("a scan")
    with dpt.io.protect_inputs(tmp_path / "a.tif"), pytest.raises(ContractError, match="also an input"):
        dpt.reconstruct_to_file(*exact_scan(), path=tmp_path / "a.tif", callback=interrupt_at(0))


def test_a_result_that_will_not_fit_the_disk_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=3e10))
    with pytest.raises(
        ContractError, match=r"needs about 32\.1 GB of disk, but the limit is the 30 GB that are free"
    ):
        dpt.reconstruct_to_file(DEPTHS, VIEWS, centred_grid((2000,) * 3, 0.01), path=tmp_path / "a.nii")
    assert not list(tmp_path.iterdir())


def test_slabs_follow_the_limit_and_a_result_may_exceed_one_kernel_call(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e12))
    grid, shapes = centred_grid((6000, 600, 600), (0.02, 0.02, 0.005)), []

    def note(progress):
        shapes.append(progress.volume().grid.shape)
        raise KeyboardInterrupt

    monkeypatch.setattr(memory, "_RESERVE", -psutil.Process().memory_info().rss)
    with pytest.raises(KeyboardInterrupt):
        dpt.reconstruct_to_file(
            DEPTHS[::5], VIEWS[::5], grid, path=tmp_path / "a.nii", memory="140M", callback=note
        )
    assert 8 <= shapes[0][0] <= 48


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"memory": "50M"}, r"but the limit is 0\.05 GB, in the thinnest slabs; allow more memory"),
        ({"memory": "plenty"}, "such as '4G'"),
        ({"memory": -1}, "such as '4G'"),
        ({"path": "a.vtk"}, r"one of \.nii"),
        ({"units": "cm"}, "units is 'cm'"),
        ({"units": "hu", "water_per_mm": 0}, "water_per_mm is 0"),
    ],
)
def test_bad_arguments_are_named_and_leave_nothing(changes, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ContractError, match=message):
        dpt.reconstruct_to_file(*exact_scan(), **{"path": "a.nii", **changes})
    assert not list(tmp_path.iterdir())


def test_sizes_of_memory_are_read_as_people_write_them():
    sizes = ["2G", "2 GB", "2000m", "1.5GiB", "4096", 2e9]
    assert list(map(memory.parse_memory, sizes)) == [2e9, 2e9, 2e9, 1.5 * 2**30, 4096, 2e9]


def test_a_volume_in_memory_may_exceed_one_kernel_call(monkeypatch):
    whole, seen = dpt.reconstruct(*noisy_scan()).values, []
    monkeypatch.setattr(memory, "MAX_ELEMENTS", GRID.voxels // 3)
    np.testing.assert_array_equal(dpt.reconstruct(*noisy_scan(), callback=seen.append).values, whole)
    assert [(progress.done, progress.total) for progress in seen] == [(30 * n, 120) for n in range(1, 5)]


if __name__ == "__main__":
    kill_at_random_moments(Path(os.environ["OUTPUT"]), int(os.environ.get("KILLS", "10")))
