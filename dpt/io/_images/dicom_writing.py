"""Writing a radiograph as an X-ray angiographic image, with the standard tags for its views."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.uid import XRayAngiographicImageStorage, generate_uid

from dpt._version import __version__
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._steps import facing
from dpt.io._common.dicom_files import format_decimals
from dpt.io._common.formats import PRIVATE_CREATOR, PRIVATE_GROUP
from dpt.io._common.frame_tags import FrameTags
from dpt.io._common.geometry_options import GeometryOptions
from dpt.io._geometry.dicom_views import read_dicom_views
from dpt.io._geometry.patient_directions import spell_direction

# Tags that an angiographic image must have, if only empty.
_EMPTY_TAGS = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "PatientOrientation", "Laterality"),
    *("ReferringPhysicianName", "StudyID", "AccessionNumber", "KVP", "Exposure"),
    *("PositionerPrimaryAngle", "PositionerSecondaryAngle"),
)


def _set_view_tags(dataset: Dataset, views: Sequence[View]) -> None:
    """Set the standard tags for other programs. Angles are set only if they give the views back."""
    first = views[0]
    dataset.PatientOrientation = [spell_direction(first._across), spell_direction(first.v)]
    if not all(np.allclose(view.spacing_mm, first.spacing_mm) for view in views):
        return
    dataset.ImagerPixelSpacing = format_decimals(*first.spacing_mm[::-1])
    # The tags that follow describe a cone beam and a flat detector.
    if any(view.parallel or view.curvature for view in views):
        return
    sources = np.array([view._beam for view in views])
    try:
        beams = np.array([facing(view) for view in views])
    except ContractError:
        return
    far = beams[0] @ (first.centre_mm - sources[0])
    dataset.DistanceSourceToDetector = format_decimals(far)
    # The isocentre is where the beams cross. One beam does not fix it: the point nearest the origin serves.
    turned = beams - beams.mean(axis=0)
    near = (
        -np.sum(turned * sources) / np.sum(turned**2)
        if np.abs(turned).max() > 1e-6
        else -beams[0] @ sources[0]
    )
    if not 0 < near <= far:
        return
    primary = np.degrees(np.unwrap(np.arctan2(beams[:, 0], -beams[:, 1])))
    secondary = np.degrees(np.arcsin(np.clip(beams[:, 2], -1, 1)))
    tags = Dataset()
    tags.DistanceSourceToPatient = format_decimals(near)
    for name, angles in (("PositionerPrimaryAngle", primary), ("PositionerSecondaryAngle", secondary)):
        setattr(tags, name, format_decimals(angles[0]))
        if np.abs(turned).max() > 1e-6:
            tags.PositionerMotion = "DYNAMIC"
            setattr(tags, f"{name}Increment", format_decimals(*(angles - angles[0])))
    trial = [FrameTags([tags, dataset])] * len(views)
    isocentre = GeometryOptions(isocentre_mm=tuple(sources[0] + near * beams[0]))
    try:
        again = read_dicom_views(trial, first.shape, isocentre)[0]
    except ContractError:
        return
    corners = ((0, 0, first.shape[0]), (0, first.shape[1], 0))
    if again and all(
        np.allclose(view.pixel_centre(*corners), read.pixel_centre(*corners), rtol=0, atol=1e-3)
        for view, read in zip(views, again, strict=True)
    ):
        dataset.update(tags)


def write_dicom(levels: NDArray[np.uint16], views: Sequence[View] | None, record: str, path: Path) -> None:
    """Write (frames, rows, columns), with dpt's own `record` in a private tag."""
    dataset, now = Dataset(), datetime.now()
    tags: dict[str, object] = {
        **dict.fromkeys(_EMPTY_TAGS),
        "SOPClassUID": XRayAngiographicImageStorage,
        "StudyInstanceUID": generate_uid(None),
        "SeriesInstanceUID": generate_uid(None),
        "StudyDate": f"{now:%Y%m%d}",
        "StudyTime": f"{now:%H%M%S}",
        "SeriesNumber": 1,
        "InstanceNumber": 1,
        "Modality": "XA",
        "ImageType": ["DERIVED", "SECONDARY", "SINGLE PLANE"],
        "SeriesDescription": "Optical depth, not for diagnosis",
        "Manufacturer": "dpt",
        "SoftwareVersions": __version__,
        "RadiationSetting": "GR",
        "PixelIntensityRelationship": "DISP",
        "PixelIntensityRelationshipSign": -1,
        "WindowCenter": 2**15,
        "WindowWidth": 2**16,
    }
    if len(levels) > 1:
        tags |= {"FrameIncrementPointer": "FrameTime", "FrameTime": 100, "PositionerMotion": None}
    for keyword, value in tags.items():
        setattr(dataset, keyword, value)
    if views:
        _set_view_tags(dataset, views)
    dataset.private_block(PRIVATE_GROUP, PRIVATE_CREATOR, create=True).add_new(0x01, "UT", record)
    dataset.set_pixel_data(levels if len(levels) > 1 else levels[0], "MONOCHROME2", 16)
    dataset.save_as(path, enforce_file_format=True)
