"""A DICOM radiograph, and what its values say of the beam (PS3.3 C.8.7.1.1.2, C.8.11.3.1.2, C.8.19.6.4)."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.uid import RTImageStorage

from dpt.contracts import ContractError
from dpt.io._common import dicom_files
from dpt.io._common.dicom_files import Tags
from dpt.io._common.dicom_pixels import check_has_pixels, decode_pixels, rescale
from dpt.io._common.formats import PRIVATE_CREATOR, PRIVATE_GROUP
from dpt.io._common.geometry_options import GeometryOptions, MissingArgumentError
from dpt.io._common.reading import note, noting
from dpt.io._geometry.field_of_view import read_pitch
from dpt.io._geometry.positioner_views import read_positioner_views, read_table
from dpt.io._geometry.rt_image_views import read_rt_image_views
from dpt.io._images.dicom_masks import read_mask
from dpt.io._images.frames import Frames, restore_saved_frames, to_grey

_NOT_PROJECTIONS = ("CT", "MR", "PT", "US", "SEG", "RTDOSE")
# These are displayed as the beam is, with bone dark. The rest are displayed as film is, with bone bright.
_FLUOROSCOPY = ("XA", "RF")
_RELATIONSHIP, _SIGN = "PixelIntensityRelationship", "PixelIntensityRelationshipSign"


def _check_is_radiograph(tags: Tags) -> None:
    if (modality := tags.word("Modality")) in _NOT_PROJECTIONS:
        raise ContractError(f"its Modality is {modality}; a radiograph (DX, CR, XA, RF, RTIMAGE) is needed")
    if (kind := dicom_files.storage_class(tags.dataset)).startswith(("X-Ray 3D", "Breast Tomosynthesis")):
        raise ContractError(f"it holds reconstructed slices ({kind}); a radiograph is needed")
    if modality == "RTIMAGE" and (content := {"FLUENCE", "BLANK"}.intersection(tags.words("ImageType"))):
        raise ContractError(f"its ImageType is {content.pop()}; an image of the patient is needed")
    if tags.word("PhotometricInterpretation") == "PALETTE COLOR":
        raise ContractError("it is in palette colour; a grey image is needed")


def _find_linear_table(tags: Tags) -> Dataset | None:
    """Return the table from stored values to values that are proportional to the beam."""
    tables = tags.get("PixelIntensityRelationshipLUTSequence") or []
    tables = [table for table in tables if table.get("LUTFunction") == "TO_LINEAR"]
    if tags.word(_RELATIONSHIP) in (("LOG", "DISP") if tags.word("Modality") in _FLUOROSCOPY else ("LOG",)):
        tables += tags.get("ModalityLUTSequence") or []
    return next(iter(tables), None)


def _grows_with_beam(tags: Tags) -> bool:
    """Return whether the stored values grow with the beam; for a processed image, the rescaled ones."""
    if sign := tags.number(_SIGN):
        return sign > 0
    bone_dark = tags.word("Modality") in _FLUOROSCOPY
    inverted = "MONOCHROME1" in tags.words("PhotometricInterpretation")
    inverted |= "INVERSE" in tags.words("PresentationLUTShape")
    usual, unusual = ("dark", "bright") if bone_dark else ("bright", "dark")
    if tags.word(_RELATIONSHIP) not in ("LIN", "LOG"):
        note(
            f"the file has no {_SIGN}; bone is taken to be {usual} on display, as is usual for its "
            "modality; if it is not, give `pixels`"
        )
        return bone_dark != inverted
    if bone_dark == inverted:
        note(
            f"the file has no {_SIGN}; its values are taken to grow with the beam, although bone would then "
            f"be {unusual} on display; if they do not, give `pixels`"
        )
    return True


def _rescale(stored: NDArray, frames: Sequence[Tags]) -> NDArray:
    return np.stack([*map(rescale, stored, frames)])


def _interpret(stored: NDArray, frames: Sequence[Tags]) -> tuple[NDArray, str]:
    """Return the values, and what they measure as the `pixels` argument names it."""
    if all(tables := [*map(_find_linear_table, frames)]):
        return np.stack([*map(rescale, stored, frames, tables)]), "counts"
    if len(kinds := {(tags.word(_RELATIONSHIP), tags.number(_SIGN)) for tags in frames}) > 1:
        raise ContractError(f"its frames differ in {_RELATIONSHIP} or its sign; save them apart")
    (relationship, sign), grows = kinds.pop(), _grows_with_beam(frames[0])
    if relationship != "LIN":
        values = stored if sign or relationship == "LOG" else _rescale(stored, frames)
        return values, "log_counts" if grows else "scaled_depth"
    if not np.array_equal(values := _rescale(stored, frames), stored):
        # Portal imagers rescale to dose, or to its negative. Any other rescaling is only for display.
        rises = bool(values.flat[stored.argmax()] >= values.flat[stored.argmin()])
        if (counts := values if rises == grows else np.negative(values, dtype=np.float64)).mean() > 0:
            return counts, "counts"
        note("its rescaling gives no counts of the beam, and is not applied")
    highest = 2 ** (frames[0].get("BitsStored") - int(stored.dtype.kind == "i")) - 1
    return stored if grows else highest - stored.astype(np.int64), "counts"


def _note_processing(tags: Tags) -> None:
    """Name the processing that makes the values other than a plain measurement."""
    if steps := sorted(set(tags.words("ImageProcessingApplied")) - {"NONE", "FRAME_AVERAGING"}):
        note(f"the image was processed ({', '.join(steps)}), which cannot be undone")
    if (tags.word(_RELATIONSHIP), tags.word("PresentationIntentType")) == ("LIN", "FOR PRESENTATION"):
        note(
            "the image is FOR PRESENTATION, so its values may not be linear in the beam, although it says LIN"
        )
    if tags.get("MaskSubtractionSequence"):
        note("its MaskSubtractionSequence is not applied; the frames are unsubtracted")
    if tags.word("LossyImageCompression") == "01":
        note("the image went through LossyImageCompression")
    if tags.word("BurnedInAnnotation") == "YES":
        note("it has a BurnedInAnnotation, which counts as depth")


def _read_values(frames: Sequence[Tags], as_stored: bool, header_only: bool) -> Frames:
    shape = dicom_files.frames_shape(dataset := frames[0].dataset)
    if header_only:
        stored = np.broadcast_to(np.float32(0), shape)
    elif dataset.get("SamplesPerPixel") == 3:
        stored = to_grey(dataset.pixel_array).reshape(shape)
    else:
        stored = decode_pixels(dataset)
    if PRIVATE_CREATOR in dataset.private_creators(PRIVATE_GROUP):
        # An archive that rewrites the file with implicit types leaves bytes.
        record = dataset.private_block(PRIVATE_GROUP, PRIVATE_CREATOR)[0x01].value
        text = record.decode("ascii").rstrip("\0 ") if isinstance(record, bytes) else str(record)
        # Another program may have stored the same picture inverted, and kept the private tag.
        inverted = dataset.get("PhotometricInterpretation") == "MONOCHROME1" and _grows_with_beam(frames[0])
        return restore_saved_frames(np.invert(stored) if inverted and not header_only else stored, text)
    if header_only:
        return Frames(stored)
    values, pixels = (_rescale(stored, frames), None) if as_stored else _interpret(stored, frames)
    _note_processing(frames[0])
    return Frames(values, pixels, mask=read_mask(frames, stored))


def read_dicom(
    path: Path, options: GeometryOptions, as_stored: bool, with_views: bool, header_only: bool
) -> Frames:
    """Read a file, as `read_frames` does."""
    with dicom_files.ignore_pydicom_warnings():
        if (dataset := dicom_files.open_dicom(path, pixels=not header_only)) is None:
            raise ContractError("it is truncated, or is not DICOM")
        if not header_only:
            check_has_pixels(dataset)
        _check_is_radiograph(Tags(dataset))
        tags = dicom_files.read_frame_tags(dataset, (shape := dicom_files.frames_shape(dataset))[0])
        frames = _read_values(tags, as_stored, header_only)
        frames.number = number if isinstance(number := dataset.get("InstanceNumber"), int) else None
        if frames.views is not None:
            return frames
        pitches = [options.spacing_mm or read_pitch(each) for each in tags]
        # A pitch that changes between frames cannot complete a geometry file.
        frames.spacing_mm = pitches[0] if len(set(pitches)) == 1 else None
        is_rt_image = tags[0].word("Modality") == "RTIMAGE" or dataset.get("SOPClassUID") == RTImageStorage
        read = read_rt_image_views if is_rt_image else read_positioner_views
        with noting() as frames.view_notices:
            try:
                frames.views = tuple(read(tags, shape[1:], pitches, options)) if with_views else None
            except MissingArgumentError as error:
                frames.missing = error.missing
        places = map(tags[0].number, ("TableTopLateralPosition", "TableXPositionToIsocenter"))
        if frames.views and not is_rt_image and set(places) != {None}:
            frames.table = read_table(tags[0])[1:]
    return frames
