"""Files as other people's scripts write them: only the tags that are needed, and no help from dpt."""

import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

SHAPE = (6, 5, 7)
AXIAL = ((1, 0, 0), (0, 1, 0), (0, 0, 1))


def field(points_mm):
    """A value in HU that tells where in the patient it was taken."""
    return np.asarray(points_mm) @ (3.0, -5.0, 7.0)


def affine_of(axes=AXIAL, steps=(2.0, 3.0, 4.0), origin=(-11.0, 17.0, -23.0)):
    affine = np.eye(4)
    affine[:3] = np.column_stack([np.transpose(axes) * steps, origin])
    return affine


def sampled(affine, shape=SHAPE):
    iz, iy, ix = np.indices(shape)
    return field(np.stack([ix, iy, iz], axis=-1) @ affine[:3, :3].T + affine[:3, 3])


def assert_in_place(volume, shape=SHAPE):
    assert volume.values.shape == shape
    np.testing.assert_allclose(volume.values, sampled(volume.grid.affine, shape), atol=0.51)


def image(pixels, **tags):
    """A tag of None is left out."""
    dataset = Dataset()
    needed = {
        "Rows": pixels.shape[-2],
        "Columns": pixels.shape[-1],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 8 * pixels.itemsize,
        "BitsStored": 8 * pixels.itemsize,
        "PixelRepresentation": int(pixels.dtype.kind == "i"),
        "PixelData": pixels.tobytes(),
    }
    for keyword, value in (needed | tags).items():
        if value is not None:
            setattr(dataset, keyword, value)
    return dataset


def write(dataset, path, *, preamble=True, syntax=uid.ExplicitVRLittleEndian):
    path.parent.mkdir(parents=True, exist_ok=True)
    if preamble:
        dataset.preamble, dataset.file_meta = bytes(128), FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(path, implicit_vr=syntax.is_implicit_VR, little_endian=syntax.is_little_endian)
    return path


def slices(affine=None, shape=SHAPE, store=lambda hu, index: (np.rint(hu).astype("<i2"), {}), **tags):
    """`store` gives a slice's pixels and its own tags."""
    affine = affine_of() if affine is None else affine
    pitch = np.linalg.norm(affine[:3, :2], axis=0)
    series = []
    for index, hu in enumerate(sampled(affine, shape)):
        pixels, own = store(hu, index)
        placing = {
            "Modality": "CT",
            "ImagePositionPatient": (affine @ (0, 0, index, 1))[:3].round(6).tolist(),
            "ImageOrientationPatient": (affine[:3, :2] / pitch).T.ravel().round(6).tolist(),
            "PixelSpacing": pitch[::-1].round(6).tolist(),
        }
        series.append(image(pixels, **placing | own | tags))
    return series


def write_series(series, folder, ending=".dcm", **options):
    order = np.random.default_rng(0).permutation(len(series))
    return [write(one, folder / f"{n}{ending}", **options) for n, one in zip(order, series, strict=True)]
