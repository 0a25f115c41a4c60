"""Deformable registration, on a small chest."""

from functools import cache

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter, map_coordinates
from support.registration import chest, moved, two_views, xray

import dpt
from dpt._motion import deformable, fitting
from dpt._motion.field import Field
from dpt.cli import main
from dpt.contracts import ContractError
from dpt.volumes import GridSpec

BULGE = np.array([3.0, -4.0, 12.0])


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(deformable, "_LEVELS", ((32, 2, 8), (32, 1, 8), (56, 4, 12)))
    monkeypatch.setattr(fitting, "_SPACING", 1 / 10)
    monkeypatch.setattr(deformable, "_SAMPLE_ITERATIONS", 15)


def bulge_at(points):
    """A Gaussian bump of displacement in the middle of the chest, which is no spline."""
    return np.exp(-np.square(points - chest().grid.centre_mm).sum(-1, keepdims=True) / (2 * 60**2)) * BULGE


@cache
def scene():
    grid, pose = chest().grid, moved(chest(), (3, -2, 4), (5, -6, 4))
    indices = np.moveaxis(np.indices(grid.shape)[::-1], 0, -1)
    indices = indices + bulge_at(indices * grid.spacing_mm + grid.origin_mm) / grid.spacing_mm
    patient = dpt.Volume(
        map_coordinates(chest().values, indices.T[::-1], order=3, mode="nearest").T, grid, "hu"
    )
    views = two_views(chest(), 72)
    return [xray(patient, view, pose) for view in views], views, pose


def register(volume=None, views=2, **options):
    images, both, pose = scene()
    options |= {"initial": pose, "search_deg": 0, "search_mm": 0}
    return deformable.register_deformable(volume or chest(), images[:views], both[:views], **options)


def test_a_bulge_is_found_and_itk_applies_its_saved_field(tmp_path):
    result, pose = register(), scene()[2]
    after = chest().grid.centre_mm + np.random.default_rng(0).uniform(-40, 40, (50, 3))
    before = after + bulge_at(after)
    errors = np.linalg.norm(result.map_points(before) - (after @ pose[:3, :3].T + pose[:3, 3]), axis=1)
    assert result.trusted and errors.mean() < 0.4 * np.linalg.norm(bulge_at(after), axis=1).mean()
    assert 0.5 < np.linalg.norm(result.uncertainty_mm(before)) / np.linalg.norm(errors) < 3
    assert result._field.find_least_volumes().min() > 0
    # Air at the grid's corner shows in no image.
    assert result.uncertainty_mm(chest().grid.corners_mm).min() > 1.5 * result.uncertainty_mm(before).mean()

    sitk = pytest.importorskip("SimpleITK")
    result.save_field(tmp_path / "field.nrrd")
    dpt.io.save_volume(chest(), tmp_path / "ct.nrrd")
    transform = sitk.DisplacementFieldTransform(
        sitk.ReadImage(tmp_path / "field.nrrd", sitk.sitkVectorFloat64)
    )
    theirs = sitk.Resample(
        sitk.ReadImage(tmp_path / "ct.nrrd", sitk.sitkFloat32), transform, defaultPixelValue=np.nan
    )
    differences = sitk.GetArrayFromImage(theirs) - result.volume.values
    assert np.isfinite(differences).mean() > 0.8 and np.nanmax(np.abs(differences)) < 0.1


def test_a_labelled_part_stays_rigid():
    labels = np.zeros(chest().grid.shape, np.uint8)
    labels[36:46, 27:37, 27:37] = 7
    points = np.argwhere(labels)[::9, ::-1] * chest().grid.spacing_mm + chest().grid.origin_mm
    result = register(bodies=labels)
    (pose,) = result.body_poses.values()
    strays = result.map_points(points) - (points @ pose[:3, :3].T + pose[:3, 3])
    assert (
        list(result.body_poses) == [7]
        and np.sqrt(np.mean(strays**2)) < 0.3 < 0.3 * bulge_at(points)[:, 2].std()
    )


def test_one_view_and_other_anatomy_are_not_trusted():
    assert "motion along the beam is not determined" in register(views=1).reason
    other = register(dpt.Volume(chest().values[::-1, :, ::-1].copy(), chest().grid, "hu"))
    assert not other.trusted and "poorly" in other.reason, other.similarity


@pytest.mark.parametrize(
    ("bodies", "message"),
    [
        (np.ones((2, 2, 2)), "bodies has shape"),
        (0.5, "not a label map"),
        (np.nan, "not a label map"),
        (0, "no part"),
    ],
)
def test_bad_labels_are_refused(bodies, message):
    with pytest.raises(ContractError, match=message):
        register(bodies=bodies if np.ndim(bodies) else np.full(chest().grid.shape, bodies))


def test_a_field_is_inverted_and_its_folds_are_seen():
    grid = GridSpec((30, 40, 50), (1, 2, 3), (5, 6, 7), (0, 1, 0, 1, 0, 0, 0, 0, 1))
    random = np.random.default_rng(1)
    field = Field(grid, gaussian_filter(random.normal(0, 25, (7, 8, 9, 3)), (1, 1, 1, 0)))
    points = grid.centre_mm + random.uniform(-60, 60, (200, 3))
    assert 0 < field.find_least_volumes().min() < 0.7
    np.testing.assert_allclose(field.carry(points + field.at(points)), points, atol=1e-4)
    assert Field(grid, 6 * field.coefficients).find_least_volumes().min() < 0


def test_the_command_writes_its_files_and_can_run_again_to_an_untrusted_status(tmp_path, capsys):
    images, views, pose = scene()
    dpt.io.save_volume(chest(), tmp_path / "ct.nrrd")
    dpt.io.save_views(views, tmp_path / "views.json")
    dpt.io.save_pose(pose, tmp_path / "start.tfm")
    np.save(tmp_path / "images.npy", np.float32(images))
    words = ["register", "ct.nrrd", "images.npy", "--geometry", "views.json", "--initial", "start.tfm"]
    words = [str(tmp_path / word) if "." in word else word for word in words]
    words += ["--pixels", "depth", "--search-deg", "0", "--search-mm", "0", "--deformable"]
    assert main([*words, "-o", str(tmp_path / "out")]) == 0
    assert "Trusted: the deformed volume matches" in capsys.readouterr().out
    written = {path.name for path in (tmp_path / "out").iterdir()}
    assert written == {"deformed.nii", "field.nrrd", "pose.tfm", "overlay.png"}
    assert dpt.load_volume(tmp_path / "out" / "deformed.nii").grid.shape == chest().grid.shape
    dpt.io.save_views(views[:1], tmp_path / "views.json")
    np.save(tmp_path / "images.npy", np.float32(images[0]))
    assert main([*words, "-o", str(tmp_path / "out")]) == 3
    assert "NOT TRUSTED" in capsys.readouterr().out
