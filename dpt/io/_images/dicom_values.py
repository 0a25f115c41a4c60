"""What the values of a DICOM radiograph say about the beam (PS3.3 C.8.7.1.1.2, C.8.11.3.1.2, C.8.19.6.4)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.pixels import apply_modality_lut

from dpt.contracts import ContractError
from dpt.io._common.frame_tags import FrameTags

# These are displayed as the beam is, with bone dark. The rest are displayed as film is, with bone bright.
_FLUOROSCOPY = ("XA", "RF")


def rescale(stored: NDArray, dataset: Dataset, frames: Sequence[FrameTags]) -> NDArray:
    """Apply the Modality LUT, or each frame's slope and intercept."""
    if dataset.get("ModalityLUTSequence"):
        return _apply_table(stored, dataset.ModalityLUTSequence[0], dataset)
    slopes = np.array([tags.numbers_or("RescaleSlope", 1) for tags in frames])[..., None]
    intercepts = np.array([tags.numbers_or("RescaleIntercept", 0) for tags in frames])[..., None]
    return stored if (slopes == 1).all() and not intercepts.any() else stored * slopes + intercepts


def _apply_table(stored: NDArray, table: Dataset, dataset: Dataset) -> NDArray:
    holder = Dataset()
    holder.file_meta, holder.ModalityLUTSequence = dataset.file_meta, [table]
    # pydicom's look-up stays in the type of the values, which may be too narrow for the table's length.
    return apply_modality_lut(stored.astype(np.int32), holder)


def _find_linear_table(tags: FrameTags) -> Dataset | None:
    """Return the table from stored values to values that are proportional to the beam."""
    tables = tags.get("PixelIntensityRelationshipLUTSequence") or []
    if linear := [table for table in tables if table.get("LUTFunction") == "TO_LINEAR"]:
        return linear[0]
    relationship = tags.word("PixelIntensityRelationship")
    if relationship == "LOG" or (relationship == "DISP" and tags.word("Modality") in _FLUOROSCOPY):
        return (tags.get("ModalityLUTSequence") or [None])[0]
    return None


def grows_with_beam(tags: FrameTags, notices: list[str]) -> bool:
    """Return whether the stored values grow with the beam; for a processed image, the rescaled ones."""
    if sign := tags.number("PixelIntensityRelationshipSign"):
        return sign > 0
    bone_dark = tags.word("Modality") in _FLUOROSCOPY
    inverted = (
        tags.word("PhotometricInterpretation") == "MONOCHROME1"
        or tags.word("PresentationLUTShape") == "INVERSE"
    )
    lacking = "the file has no PixelIntensityRelationshipSign"
    if tags.word("PixelIntensityRelationship") in ("LIN", "LOG"):
        if bone_dark == inverted:
            notices.append(
                f"{lacking}; its values are taken to grow with the beam, although bone would then be "
                f"{'bright' if bone_dark else 'dark'} on display; if they do not, give `pixels`"
            )
        return True
    notices.append(
        f"{lacking}; bone is taken to be {'dark' if bone_dark else 'bright'} on display, as is usual for its "
        "modality; if it is not, give `pixels`"
    )
    return bone_dark != inverted


def _read_counts(
    stored: NDArray, rescaled: NDArray, grows: bool, dataset: Dataset, notices: list[str]
) -> NDArray:
    """Return values that are proportional to the beam. The sign describes the stored ones."""
    if rescaled is not stored:
        # Portal imagers rescale to dose, or to its negative. Any other rescaling is only for display.
        rises = bool(rescaled.flat[stored.argmax()] >= rescaled.flat[stored.argmin()])
        counts = rescaled if rises == grows else np.negative(rescaled, dtype=np.float64)
        if counts.mean() > 0:
            return counts
        notices.append("its rescaling gives no counts of the beam, and is not applied")
    if grows:
        return stored
    return 2 ** (int(dataset.BitsStored) - int(dataset.PixelRepresentation)) - 1 - stored.astype(np.int64)


def interpret_values(
    stored: NDArray, dataset: Dataset, frames: Sequence[FrameTags], notices: list[str]
) -> tuple[NDArray, str]:
    """Return the values, and what they measure as the `pixels` argument names it."""
    tables = [table for tags in frames if (table := _find_linear_table(tags)) is not None]
    if len(tables) == len(frames):
        return np.stack([_apply_table(*pair, dataset) for pair in zip(stored, tables, strict=True)]), "counts"
    kinds = {
        (tags.word("PixelIntensityRelationship"), tags.number("PixelIntensityRelationshipSign"))
        for tags in frames
    }
    if len(kinds) > 1:
        raise ContractError("its frames differ in PixelIntensityRelationship or its sign; save them apart")
    (relationship, sign), grows = kinds.pop(), grows_with_beam(frames[0], notices)
    if relationship == "LIN":
        return _read_counts(stored, rescale(stored, dataset, frames), grows, dataset, notices), "counts"
    values = stored if sign or relationship == "LOG" else rescale(stored, dataset, frames)
    return values, "log_counts" if grows else "scaled_depth"


def describe_processing(tags: FrameTags) -> list[str]:
    """Return notices of the processing that makes the values other than a plain measurement."""
    steps = [step for step in tags.words("ImageProcessingApplied") if step not in ("NONE", "FRAME_AVERAGING")]
    is_linear = tags.word("PixelIntensityRelationship") == "LIN"
    notices = {
        f"the image was processed ({', '.join(steps)}), which cannot be undone": steps,
        "the image is FOR PRESENTATION, so its values may not be linear in the beam, although it says LIN": (
            is_linear and tags.word("PresentationIntentType") == "FOR PRESENTATION"
        ),
        "its MaskSubtractionSequence is not applied; the frames are unsubtracted": tags.get(
            "MaskSubtractionSequence"
        ),
        "the image went through LossyImageCompression": tags.word("LossyImageCompression") == "01",
        "it has a BurnedInAnnotation, which counts as depth": tags.word("BurnedInAnnotation") == "YES",
    }
    return [notice for notice, applies in notices.items() if applies]
