"""Writing a radiograph as an X-ray angiographic image, with the standard tags for its views."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.uid import XRayAngiographicImageStorage

from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.geometry._steps import facing
from dpt.io._common.dicom_files import Tags, describe_new_series, format_decimals
from dpt.io._common.formats import PRIVATE_CREATOR, PRIVATE_GROUP
from dpt.io._common.geometry_options import GeometryOptions
from dpt.io._geometry.patient_directions import spell_direction
from dpt.io._geometry.positioner_views import read_positioner_views

# Tags that an angiographic image must have, if only empty.
_EMPTY_TAGS = ("PatientOrientation", "Exposure", "PositionerPrimaryAngle", "PositionerSecondaryAngle")


def _set_view_tags(dataset: Dataset, views: Sequence[View]) -> None:
    """Set the standard tags for other programs. Angles are set only if they give the views back."""
    first = views[0]
    dataset.PatientOrientation = [spell_direction(first._across), spell_direction(first.v)]
    if all(np.allclose(view.spacing_mm, first.spacing_mm) for view in views):
        dataset.ImagerPixelSpacing = format_decimals(*first.spacing_mm[::-1])
    if "ImagerPixelSpacing" not in dataset or any(view.parallel or view.curvature for view in views):
        return
    sources, beams = np.array([view._beam for view in views]), np.array([facing(view) for view in views])
    dataset.DistanceSourceToDetector = format_decimals(beams[0] @ (first.centre_mm - sources[0]))
    # The isocentre is where the beams cross. One beam does not fix it: the point nearest the origin serves.
    moves = np.abs(turned := beams - beams.mean(axis=0)).max() > 1e-6
    near = -np.sum(turned * sources) / np.sum(turned**2) if moves else -beams[0] @ sources[0]
    primary, secondary = np.unwrap(np.arctan2(beams[:, 0], -beams[:, 1])), np.arcsin(beams[:, 2].clip(-1, 1))
    tags = Dataset()
    tags.DistanceSourceToPatient = format_decimals(near)
    for axis, angles in (("Primary", np.degrees(primary)), ("Secondary", np.degrees(secondary))):
        setattr(tags, f"Positioner{axis}Angle", format_decimals(angles[0]))
        if moves:
            tags.PositionerMotion = "DYNAMIC"
            setattr(tags, f"Positioner{axis}AngleIncrement", format_decimals(*(angles - angles[0])))
    trial, pitches = [Tags(dataset, [tags, dataset])] * len(views), [first.spacing_mm] * len(views)
    aim, corners = GeometryOptions(isocentre_mm=tuple(sources[0] + near * beams[0])), np.diag(first.shape)
    found, wanted = (
        [[*view.pixel_centre(*corners), view.origin_mm] for view in some]
        for some in (read_positioner_views(trial, first.shape, pitches, aim), views)
    )
    if np.allclose(found, wanted, rtol=0, atol=1e-3):
        dataset.update(tags)


def write_dicom(levels: NDArray[np.uint16], views: Sequence[View] | None, record: str, path: Path) -> None:
    """Write (frames, rows, columns), with dpt's own `record` in a private tag."""
    if max(levels.shape[1:]) >= 2**16:
        raise ContractError(f"depths has shape {levels.shape}; DICOM holds at most 65,535 rows and columns")
    dataset = Dataset()
    tags: dict[Any, Any] = describe_new_series("Optical depth", *_EMPTY_TAGS) | {
        "SOPClassUID": XRayAngiographicImageStorage,
        "InstanceNumber": 1,
        "Modality": "XA",
        "ImageType": ["DERIVED", "SECONDARY", "SINGLE PLANE"],
        "RadiationSetting": "GR",
        "PixelIntensityRelationship": "DISP",
        "PixelIntensityRelationshipSign": -1,
        "WindowCenter": 2**15,
        "WindowWidth": 2**16,
    }
    if len(levels) > 1:
        tags |= {"FrameIncrementPointer": "FrameTime", "FrameTime": 100, "PositionerMotion": None}
    dataset.update(tags)
    if views:
        # What no C-arm could have taken is refused on the way, and keeps the tags set so far.
        with suppress(ContractError):
            _set_view_tags(dataset, views)
    dataset.private_block(PRIVATE_GROUP, PRIVATE_CREATOR, create=True).add_new(0x01, "UT", record)
    dataset.set_pixel_data(levels if len(levels) > 1 else levels[0], "MONOCHROME2", 16)
    dataset.save_as(path, enforce_file_format=True)
