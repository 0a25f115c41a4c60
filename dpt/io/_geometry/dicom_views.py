"""The views that the tags of a DICOM radiograph describe."""

from collections.abc import Sequence

import numpy as np

from dpt.geometry import View
from dpt.io._common.frame_tags import FrameTags
from dpt.io._common.geometry_options import GeometryOptions, MissingArgumentError
from dpt.io._geometry.positioner_views import read_positioner_views
from dpt.io._geometry.rt_image_views import read_rt_image_views

_RT_IMAGE_STORAGE = "1.2.840.10008.5.1.4.1.1.481.1"
_DETECTOR_PITCHES = ("ImagerPixelSpacing", "ImagePlanePixelSpacing", "NominalScannedPixelSpacing")


def read_pitch(tags: FrameTags, notices: list[str]) -> tuple[float, ...] | None:
    """Return (column pitch, row pitch) at the detector (PS3.3 10.7.1)."""
    patient = tags.pitch("PixelSpacing")
    keyword = next((keyword for keyword in _DETECTOR_PITCHES if tags.pitch(keyword)), None)
    if keyword is None:
        if patient is None or tags.get("PixelSpacingCalibrationType"):
            return None
        notices.append("the pitch is from PixelSpacing, which may be calibrated at the patient")
        return patient
    detector = tags.pitch(keyword)
    assert detector is not None
    ratios = np.divide(patient or detector, detector)
    # Calibration for magnification can only make pixels smaller, seldom by half, and alike both ways.
    resampled = ratios.min() > 1.02
    if patient and (resampled or ratios.min() < 0.55 or ratios.max() > 1.02 * ratios.min()):
        notices.append(
            f"its PixelSpacing, {patient[0]:g} x {patient[1]:g} mm, is far from its {keyword}, "
            f"{detector[0]:g} x {detector[1]:g} mm, as in a resized image; "
            f"{keyword if resampled else 'PixelSpacing'} is not applied; if that is wrong, give `spacing_mm`"
        )
    return patient if resampled else detector


def read_dicom_views(
    frames: Sequence[FrameTags], shape: tuple[int, ...], options: GeometryOptions
) -> tuple[tuple[View, ...] | None, tuple[str, ...], list[str]]:
    """Return one view per frame and notices; or else None, the missing arguments and any reason for them."""
    first = frames[0]
    is_rt_image = first.word("Modality") == "RTIMAGE" or first.get("SOPClassUID") == _RT_IMAGE_STORAGE
    read = read_rt_image_views if is_rt_image else read_positioner_views
    notices: list[str] = []
    pitches = [options.spacing_mm or read_pitch(tags, []) for tags in frames]
    try:
        views = read(frames, shape, pitches, options, notices)
    except MissingArgumentError as error:
        return None, error.missing, [str(error)] if str(error) else []
    return tuple(views), (), list(dict.fromkeys(notices))
