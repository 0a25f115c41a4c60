"""Zeiss Xradia's .txrm. The format is not published; directions follow the Core Imaging Library's reader."""

from contextlib import closing
from functools import partial
from itertools import count, takewhile
from pathlib import Path

import numpy as np

from dpt._arguments import Floats, finite_array
from dpt._scan import Images
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.io._common.geometry_options import MissingArgumentError
from dpt.io._common.reading import note
from dpt.io._common.shapes import stack_shape
from dpt.io._images.image_stacks import watch
from dpt.io._images.references import Reference, combine
from dpt.io._scans.ole_files import CompoundFile
from dpt.io._scans.stored_scans import ScanRequest, StoredScan, place_on_circle

_TYPES = {2: "i1", 3: "u1", 4: "<i2", 5: "<u2", 6: "<i4", 7: "<u4", 10: "<f4", 11: "<f8"}
_CENTRES = ("AutoRecon/CenterShift", "ReconSettings/CenterShift")
_CONE_BEAM = 1
_IMAGES_PER_STORAGE = 100


def _read_integer(file: CompoundFile, *names: str) -> int | None:
    return next((int(value) for name in names for value in file.read_numbers(name, "<i4")[:1]), None)


def _read_floats(file: CompoundFile, name: str, most: int = 1) -> Floats:
    """Zeiss sizes some records for the planned scan, or beyond it, so only the first numbers are returned."""
    return finite_array(name, file.read_numbers(name, "<f4")[:most])


def _stack_images(file: CompoundFile, names: list[str], *type_names: str) -> Images:
    size = tuple(_read_integer(file, f"ImageInfo/Image{side}") or 0 for side in ("Height", "Width"))
    if (code := _read_integer(file, *type_names)) not in _TYPES:
        raise ContractError(f"its {type_names[0]} is {code}, which is not a type of number that dpt knows")
    return file.stack_images(names, stack_shape(size)[1:], np.dtype(_TYPES[code]))


def _stack_projections(file: CompoundFile) -> Images:
    planned = _read_integer(file, "ImageInfo/NoOfImages")
    if planned is None:
        raise ContractError(
            "it has no ImageInfo/NoOfImages; the file is damaged, or is not from a Zeiss scanner"
        )
    if _read_integer(file, "ImageInfo/MosiacMode"):
        raise ContractError("it is a mosaic of tiles; a tomography is needed")
    taken = min(_read_integer(file, "ImageInfo/ImagesTaken") or planned, planned)
    if taken < planned:
        note(f"the scan stopped after {taken} of its {planned} projections")
    stack_shape((taken, 1, 1))
    names = [f"ImageData{index // _IMAGES_PER_STORAGE + 1}/Image{index + 1}" for index in range(taken)]
    return _stack_images(file, names, "ImageInfo/DataType")


def _read_reference(file: CompoundFile, views: int, kind: str) -> Reference | None:
    if kind == "dark":
        return None
    if _read_integer(file, "ImageInfo/OriginalDataRefCorrected"):
        note("its images were saved with their reference applied, so it was not applied again")
        return None
    storage = "MultiReferenceData"
    names = list(takewhile(file.__contains__, (f"{storage}/Image{number}" for number in count(1))))
    if not names and "ReferenceData/Image" in file:
        storage, names = "ReferenceData", ["ReferenceData/Image"]
    if not names:
        if outside := file.read_numbers("ImageInfo/ReferenceFile", "u1").tobytes().partition(b"\0")[0]:
            note(f"its reference is in {outside.decode('cp1252', 'replace')}; give that as `flat`")
        return None
    frames = _stack_images(file, names, f"{storage}/DataType", f"{storage}/ImageInfo/DataType")
    exposures = _read_exposures(file, f"{storage}/ImageInfo/ExpTimes", len(names))
    exposures = _read_exposures(file, f"{storage}/ExpTime", 1) if exposures is None else exposures
    # Several are taken at even intervals, from before the scan to after it.
    times = np.linspace(-0.5, views - 0.5, len(names))
    return combine("flat", frames, count=views, times=times, doses=exposures)


def _read_exposures(file: CompoundFile, name: str, count: int) -> Floats | None:
    times = _read_floats(file, name, count)
    return times if len(times) == count and times.min() > 0 else None


def _read_angles(file: CompoundFile, views: int) -> Floats:
    angles = _read_floats(file, "ImageInfo/Angles", views)
    if len(angles) > 1 and np.ptp(angles) < 0.1:
        raise MissingArgumentError(
            "the sample does not turn, by ImageInfo/Angles; if it did, give `scan_angles_deg`"
        )
    # They are the sample's angles, and a view's angle is the source's.
    return -angles


def _read_distances(file: CompoundFile, views: int) -> tuple[float | None, float | None]:
    # The source's distance is negative, since it is a position along the beam.
    before, behind = (np.abs(_read_floats(file, f"ImageInfo/{end}toRADistance", views)) for end in "SD")
    # Microscopes with a zone plate fill both with a placeholder.
    if _read_integer(file, "ImageInfo/XrayGeometry") not in (_CONE_BEAM, None) or not before.any():
        return None, None
    if not behind.size:
        raise ContractError("it has ImageInfo/StoRADistance but no DtoRADistance; give `geometry`")
    if max(np.ptp(before), np.ptp(behind)) > 1e-3 * before[0]:
        raise ContractError("its StoRADistance or DtoRADistance varies, so it is no circle; give `geometry`")
    return float(before[0]), float(before[0] + behind[0])


def _read_shifts(file: CompoundFile, views: int) -> Floats:
    """Return (views, 2): how many columns and rows each image must move."""
    shifts = np.zeros((views, 2))
    # These are the sums of the other shifts that the file lists, for the stage, for drift and so on.
    for column, name in enumerate(("Alignment/X-Shifts", "Alignment/Y-Shifts")):
        if name in file:
            if len(values := _read_floats(file, name, views)) < views:
                raise ContractError(f"it has {views} projections but {len(values)} values of {name}")
            shifts[:, column] = values
    for name in _CENTRES:
        if (centre := _read_floats(file, name)).any():
            shifts[:, 0] += centre[0]
            note(
                f"its {name} of {centre[0]:.2f} pixels was applied; Zeiss does not publish the sign, so "
                "check a slice for doubled edges"
            )
            break
    return shifts


def _read_circle(file: CompoundFile, shape: tuple[int, ...], request: ScanRequest) -> tuple[View, ...]:
    near, far = distances = request.choose_distances(*_read_distances(file, shape[0]))
    pitch = request.options.spacing_mm
    # PixelSize is in micrometres at the axis, with the binning and the optical magnification in it.
    if pitch is None and (size := _read_floats(file, "ImageInfo/PixelSize")).any():
        pitch = (1e-3 * float(size[0]) * (far / near if near and far else 1),) * 2
    angles, shifts = partial(_read_angles, file, shape[0]), _read_shifts(file, shape[0])
    # The bottom row is stored first.
    return place_on_circle(request, shape, angles, pitch, distances, mirrored=(False, True), shifts=shifts)


def read_txrm(path: Path, request: ScanRequest) -> StoredScan:
    file = request.resources.enter_context(closing(CompoundFile(path)))
    images = watch(_stack_projections(file), [path])
    if (hardening := _read_floats(file, "ReconSettings/BeamHardening")).any():
        note(f"Zeiss's beam hardening correction (BeamHardening {hardening[0]:g}) was not applied")
    return StoredScan(
        images,
        read_field=partial(_read_reference, file, len(images)),
        read_circle=partial(_read_circle, file, images.shape, request),
        places_axis=any(_read_floats(file, name).any() for name in _CENTRES),
        doses=_read_exposures(file, "ImageInfo/ExpTimes", len(images)),
    )


def read_xrm_reference(path: Path, kind: str) -> Reference | None:
    """Return the images of an .xrm or .txrm file, such as a reference that was saved apart."""
    with closing(CompoundFile(path)) as file:
        frames = _stack_projections(file)
        return combine(kind, frames, doses=_read_exposures(file, "ImageInfo/ExpTimes", len(frames)))
