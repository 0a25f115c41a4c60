"""Telling formats apart, without importing their libraries."""

import re
import zlib
from contextlib import suppress
from pathlib import Path

from dpt.contracts import ContractError
from dpt.io._common.reading import suffix

NIFTI = (".nii", ".nii.gz", ".hdr", ".hdr.gz", ".img", ".img.gz")
NRRD = (".nrrd", ".nhdr")
METAIMAGE = (".mha", ".mhd")
TIFF = (".tif", ".tiff")
PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".pgm")
DICOM = (".dcm", ".ima", ".dicom")
HDF5 = (".h5", ".hdf5", ".hdf", ".nxs", ".nx", ".nx5")
IMAGES = (*TIFF, *PICTURES, *METAIMAGE, *NRRD, ".npy", *DICOM)

# Formats that people bring and dpt does not read.
_UNREAD = {
    extension: name
    for name, extensions in {
        "a Zeiss Xradia volume or single image": ".txm .xrm",
        "a VGStudio file": ".vgi .vgl",
        "a file of bare voxels": ".raw .vol .bin",
        "a MINC volume": ".mnc .mnc.gz",
        "a FreeSurfer volume": ".mgh .mgz",
        "an AFNI volume": ".head .brik .brik.gz",
        "a GIPL volume": ".gipl .gipl.gz",
        "a VTK file": ".vtk .vti",
        "an Amira or Avizo file": ".am",
        "an MRC or Philips REC volume": ".mrc .rec .par",
        "a Scanco file": ".isq .aim",
        "a Fraunhofer REK volume": ".rek",
        "a Waygate (GE) Phoenix reconstruction's settings": ".pcr",
        "a microscope's own file": ".czi .lif .nd2 .ims .dm3 .dm4",
        "a Zarr or N5 store": ".zarr .n5",
        "a 3D Slicer scene": ".mrb .mrml",
        "a detector's own image file": ".his .xim .hnd .hnc .edf .cbf",
        "a FITS image": ".fits .fit",
        "a JPEG 2000 picture": ".jp2 .j2k",
        "a surface mesh": ".stl .obj .ply",
        "a video": ".avi .mp4 .mov",
        "a pickle": ".pt .pth .pkl",
    }.items()
    for extension in extensions.split()
}

# Where dpt's own records are kept. TIFF leaves these numbers free for private use.
VOLUME_TAG, RADIOGRAPH_TAG = 65420, 65421
PNG_KEY = "dpt"
PRIVATE_GROUP, PRIVATE_CREATOR = 0x0029, "dpt radiograph"

# The groups that can open an image: file meta, identification, patient, acquisition, position and pixels.
_FIRST_GROUPS = (0x02, 0x08, 0x10, 0x18, 0x20, 0x28)


def read_start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1024)


def is_dicom(path: Path) -> bool:
    """Whether a file has DICOM's mark, or starts with an element, as old and script-made files do."""
    start = read_start(path)
    if start[128:132] == b"DICM" or start[:6] == b"DICM\x02\0":
        return True
    # A tag is followed by two letters for its type, or by a small length. Big-endian files have the letters.
    typed, short = re.fullmatch(b"[A-Z]{2}", start[4:6]), start[5:8] == bytes(3)
    if not (typed or short):
        return False
    group = int.from_bytes(start[:2], "big" if typed and start[0] == 0 else "little")
    named_like_dicom = suffix(path).strip(".0123456789") == "" or suffix(path) in DICOM
    return group in _FIRST_GROUPS and (named_like_dicom or (group <= 0x08 and start[3] == 0))


def refuse_unread_format(path: Path) -> None:
    """Refuse a format that dpt knows by its extension but does not read, and name it."""
    if vendor := {".txrm": "Zeiss Xradia", ".pca": "Waygate"}.get(suffix(path)):
        raise ContractError(f"it is a {vendor} scan; read it with dpt.io.load_scan, or reconstruct it")
    if name := _UNREAD.get(suffix(path)):
        remedy = "convert it to TIFF, NRRD or MetaImage"
        if "bare voxels" in name:
            remedy = "name the .mhd or .nhdr header that describes it, or write one"
        raise ContractError(f"it is {name}, a format that dpt does not read; {remedy}")


def marked_volume_format(path: Path) -> str | None:
    """Name the format that a file's first bytes declare. Browsers rename "ct.nii.gz" to "ct.nii (1).gz"."""
    start = read_start(path)
    if start[128:132] == b"DICM":
        return "DICOM"
    if start.startswith(b"NRRD000"):
        return "NRRD"
    if re.match(rb"(ObjectType|NDims) *=", start):
        return "MetaImage"
    with suppress(zlib.error):
        start = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(start, 348)
    return "NIfTI" if start[344:348] == b"n+1\0" or start[4:8] == b"n+2\0" else None
