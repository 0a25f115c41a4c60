"""Small volumes, and the files that hold them."""

import numpy as np
import pytest
from pydicom import Dataset, FileMetaDataset, uid
from scipy.spatial.transform import Rotation

import dpt
from dpt.contracts import ContractError
from dpt.volumes import GridSpec, Volume


def oblique_volume(seed=0, *, shear=0.0, mirror=False, dtype="i2", shape=(5, 6, 7), units="unknown"):
    random = np.random.default_rng(seed)
    axes = Rotation.random(random_state=seed).as_matrix() @ [
        [-1 if mirror else 1, 0, 0],
        [0, 1, shear],
        [0, 0, 1],
    ]
    grid = GridSpec(
        shape, random.uniform(0.5, 3, 3), random.uniform(-400, 400, 3), axes / np.linalg.norm(axes, axis=0)
    )
    return Volume(random.integers(0, 100, shape).astype(dtype), grid, units)


def assert_same_volume(found, expected, *, mm=1e-4):
    np.testing.assert_array_equal(found.values, expected.values)
    np.testing.assert_allclose(found.grid.affine, expected.grid.affine, atol=mm, rtol=0)


def refusal(path, **options):
    """Return a volume's refusal, having checked that it is one line that names the file."""
    with pytest.raises(ContractError) as caught:
        dpt.load_volume(path, **options)
    message = str(caught.value)
    assert message.startswith(str(path)) and "\n" not in message
    return message


def noticed(path, pattern, **options):
    """Load a volume that must come with a notice, both as a warning and on the volume."""
    with pytest.warns(UserWarning, match=pattern):
        volume = dpt.load_volume(path, **options)
    assert volume.notices
    return volume


def ct_slice(stored, position, *, series=1, **tags):
    """Return an axial CT slice with rows 0.5 mm and columns 0.8 mm apart. A tag of None is left out."""
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.set_pixel_data(np.asarray(stored), "MONOCHROME2", 16)
    usual = {
        "SOPClassUID": uid.CTImageStorage,
        "SOPInstanceUID": uid.generate_uid(),
        "SeriesInstanceUID": f"1.2.3.{series}",
        "SeriesNumber": series,
        "Modality": "CT",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "ImagePositionPatient": [round(float(number), 5) for number in position],
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [0.5, 0.8],
        "SliceThickness": 3,
        "RescaleSlope": 1,
        "RescaleIntercept": -1024,
    }
    for name, value in (usual | tags).items():
        if value is not None:
            setattr(dataset, name, value)
    return dataset


def write_series(folder, heights, *, prefix="IM", lean=0.0, change=lambda dataset: None, **tags):
    """Write slices under shuffled names. Their HU are 10 z + 7 row + column, which resampling keeps."""
    folder.mkdir(exist_ok=True, parents=True)
    rows, columns = np.indices((6, 8))
    paths = []
    for height, number in zip(heights, np.random.default_rng(1).permutation(len(heights)), strict=True):
        stored = np.rint(1024 + 10 * height + 7 * rows + columns).astype("u2")
        dataset = ct_slice(
            stored, (-100, -190 + lean * height, height - 400), InstanceNumber=int(number), **tags
        )
        change(dataset)
        paths.append(folder / f"{prefix}{number}")
        dataset.save_as(paths[-1], enforce_file_format=True)
    return paths


def series_values(heights):
    rows, columns = np.indices((6, 8))
    return 10 * np.asarray(heights)[:, None, None] + 7 * rows + columns
