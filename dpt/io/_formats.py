"""Telling formats apart, without importing their libraries."""

from pathlib import Path

from dpt.io._reading import suffix

NIFTI = (".nii", ".nii.gz", ".hdr", ".hdr.gz", ".img", ".img.gz")
NRRD = (".nrrd", ".nhdr")
METAIMAGE = (".mha", ".mhd")
TIFF = (".tif", ".tiff")
PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".pgm")
DICOM = (".dcm", ".ima", ".dicom")
HDF5 = (".h5", ".hdf5", ".hdf")
IMAGES = (*TIFF, *PICTURES, *METAIMAGE, *NRRD, ".npy", *DICOM)

# Where dpt's own records are kept. TIFF leaves these numbers free for private use.
VOLUME_TAG, RADIOGRAPH_TAG = 65420, 65421
PNG_KEY = "dpt"
PRIVATE_GROUP, PRIVATE_CREATOR = 0x0029, "dpt radiograph"

# The groups that can open an image: file meta, identification, patient, acquisition, position and pixels.
_FIRST_GROUPS = (0x02, 0x08, 0x10, 0x18, 0x20, 0x28)


def has_dicom_mark(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def is_dicom(path: Path) -> bool:
    """Whether a file has DICOM's mark, or starts with an element, as old and script-made files do."""
    with path.open("rb") as file:
        start = file.read(8)
    if len(start) == 8 and start[0] in _FIRST_GROUPS and start[1] == 0:
        # The tag is followed by two letters for its type, or by a small length.
        typed, short = start[4:6].isalpha() and start[4:6].isupper(), start[5:] == bytes(3)
        first_of_group = start[0] <= 0x08 and start[3] == 0
        if (typed or short) and (first_of_group or suffix(path) in ("", *DICOM)):
            return True
    return has_dicom_mark(path)
