"""The flags that several commands have. So that help is quick, this imports nothing that computes."""

import argparse

from dpt.cli._parsers import Flags, Group, flag, repeated

# 1 is an error, and 2 a mistake in the flags.
UNTRUSTED_STATUS = 3


def _number_or_path(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _filter(text: str) -> tuple[str, float]:
    material, _, thickness = text.rpartition(":")
    try:
        if material:
            return material, float(thickness)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a material and its mm, such as Al:2.5")


VOLUME = Group(
    "reading the volume",
    {
        "--units {hu,per_mm}": "of the values, if the file does not say",
        "--spacing MM...": "voxel size along x, y and z, or one for all",
        "--series NAME": "which DICOM series: its number, description or UID",
        "--labels FILE": "a label map on any grid, or a 3D Slicer .seg.nrrd",
        "--names CSV": "the label map's ids and names, unless it has its own",
        "--keep ID...": flag(
            "structures to keep, the rest becoming air: ids, ranges (25-50), names or patterns ('rib_*')",
            action="extend",
        ),
    },
)

_FIELD = "the counts with {}: an image, a folder of them or a number"
IMAGE_VALUES = Group(
    "image values",
    {
        "--pixels {counts,depth,log_counts,scaled_depth}": "what the values are; the last two are processed "
        "pictures, with bone dark and with bone bright",
        "--flat PATH|N": flag(_FIELD.format("the open beam"), type=_number_or_path),
        "--dark PATH|N": flag(_FIELD.format("the beam off"), type=_number_or_path),
    },
)

_GEOMETRY = "views as dpt's .json, RTK .xml, Nikon .xtekct, a K R t calibration, matrices or ASTRA vectors"
_READER_FLAGS = {
    "--pixel-size MM...": "the pitch at the detector: one number, or that of columns and then of rows",
    "--source-to-detector MM": "distance along the beam",
    "--source-to-isocentre MM": "distance along the beam",
    "--detector-origin X Y": "for RTK: the origin of the projections in mm (default: they are centred)",
    "--layout {matrices,cone_vec,parallel3d_vec}": "what rows of 12 numbers are",
    "--in-front X Y Z": "for matrices: a point in front of the source (default: the middle of the scene)",
}
_ANGLES = {"--angles LAO CRANIAL": "where the detector is, in degrees; 0 0 is in front of the patient (PA)"}
_MIRROR = {"--mirror": "with --angles: the image is as seen from the source, as an AP view is hung"}
_EACH = "repeat it to give one for each image"
GEOMETRY = Group(
    "geometry",
    {"--geometry FILE": _GEOMETRY, **_READER_FLAGS, "--detector-size ROWS COLUMNS": "in pixels", **_ANGLES},
)
RADIOGRAPH_GEOMETRY = Group(
    "geometry",
    {
        **_READER_FLAGS,
        **_ANGLES,
        "--geometry FILE": repeated(f"{_GEOMETRY}; {_EACH}"),
        "--view {ap,pa,lateral}": repeated(f"in place of --angles, as `dpt render` shows it; {_EACH}"),
        **_MIRROR,
    },
)
VIEW = Group(
    "view",
    {
        "--view {ap,pa,lateral}": "ap (the default) and pa have the patient's left on the right; "
        "lateral faces left",
        "--orbit N": "N views in a full turn about the patient's long axis",
        "--pose FILE": "moves the volume: dpt's .json, an ITK .tfm or a 4x4 matrix",
        **_MIRROR,
    },
    "Distances and sizes that are left out are chosen to frame the volume.",
)

_LAYOUT_FLAGS: Flags = {
    "--scan-angles FIRST STEP": "in degrees; with --pixel-size and the distances, they need no --geometry",
    "--detector-radius MM": "of a cylindrical detector; the distance from the source, if it is centred there",
    "--rise-per-turn MM": "for a helix: how far the beam climbs the sample as the angle grows by 360 degrees",
    "--axis-tilt DEGREES": "for laminography: how far the top of the axis leans towards the source",
    "--axis {vertical,horizontal}": flag(
        "how the rotation axis lies in the stored images (default: vertical)", default="vertical"
    ),
    "--axis-offset PIXELS": flag(
        "the axis's column in the middle row, less the middle column; before binning", default=0.0
    ),
    "--axis-roll DEGREES": "how far the axis leans in the images; positive if its column grows with the row",
    "--bin N": flag("average N x N pixels", default=1),
    "--every N": "use every Nth view",
}
_PLACING_FLAGS = {
    "--stack-step MM": "for several scans: how much higher in the sample each lies (default: as they say)",
    "--[no-]find-axis": "find the rotation axis from the images (default: if the file does not place it)",
}
_PHASE_FLAGS = {
    "--delta-over-beta RATIO": "the material's; applies Paganin's filter",
    "--energy KEV": "the beam's (default: as the file says)",
    "--distance MM": "from the sample to the detector (default: as the geometry or the file says)",
}
SCAN_LAYOUT = Group("scan", _LAYOUT_FLAGS)
SCAN = (
    Group(None, {"more_scans SCAN": flag("the same sample at other heights", nargs="*")}),
    SCAN_LAYOUT,
    Group("placing the views", _PLACING_FLAGS),
    Group("geometry", {"--geometry FILE": _GEOMETRY, **_READER_FLAGS}),
    IMAGE_VALUES,
    Group("phase retrieval", _PHASE_FLAGS),
)


def describe_beam(filter_flag: str) -> Flags:
    """Return the flags that simulating scatter and correcting for it share."""
    filters = "all that the tube's beam passes through; repeat it for several (default: Al:2.5)"
    return {
        "--kvp KV": flag("the peak voltage of a tungsten tube", exclusive=True),
        "--spectrum FILE": flag("two columns: keV, and photons per pixel", exclusive=True),
        f"{filter_flag} MATERIAL:MM": repeated(filters, type=_filter),
        "--detector {integrating,counting}": "default: integrating",
        "--collimator MM...": "the field's width and height on the detector, and optionally its centre's "
        "offsets along them (default: just the detector)",
        "--grid-transmission PRIMARY SCATTER": "the shares that an anti-scatter grid passes, such as 0.7 "
        "0.15 (default: no grid)",
    }
