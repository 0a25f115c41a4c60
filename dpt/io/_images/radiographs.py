"""Radiographs as optical depth, with their views."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import one_of, real_array
from dpt.contracts import ContractError
from dpt.geometry import View, carm_view
from dpt.io._common.geometry_options import (
    VIEW_OPTIONS,
    GeometryOptions,
    check_options,
    describe_default_orientation,
    missing_for_view,
    quote_names,
)
from dpt.io._common.reading import PathLike, existing_path, note, noting, reading, warn_of
from dpt.io._common.shapes import check_fits
from dpt.io._geometry.view_files import read_views
from dpt.io._images.depths import PIXELS, convert_to_depths
from dpt.io._images.frame_files import read_frames
from dpt.io._images.frames import Frames, join_tables
from dpt.io._images.image_headers import list_field, open_images
from dpt.io._images.references import combine

ReferenceImages = PathLike | ArrayLike | None


class RadiographKeywords(TypedDict, total=False):
    """What `load_radiograph`, which describes them, and `load_radiographs` take."""

    geometry: PathLike | None
    pixels: str | None
    flat: ReferenceImages
    dark: ReferenceImages
    spacing_mm: ArrayLike | None
    source_to_detector_mm: float | None
    source_to_isocentre_mm: float | None
    angles_deg: ArrayLike | None
    isocentre_mm: ArrayLike | None
    detector_origin_mm: ArrayLike | None
    layout: str | None
    in_front_mm: ArrayLike | None
    mirror: bool


@dataclass(frozen=True, eq=False)
class Radiograph:
    """The frames of one image file.

    Attributes:
        depths: Optical depth, (frames, rows, columns), FP32. Bone is high.
        views: One per frame, or None if something is missing. The last notice then names it.
        notices: What the reader assumed or had to do, in sentences.
        missing: The arguments of `load_radiograph` that would complete the view, if there is none.
        mask: Shaped like `depths`, and False where the file marks a shutter, a collimator or padding; None
            if it marks none. Pass it to `dpt.register` as `masks`.
    """

    depths: NDArray[np.float32] = field(repr=False)
    views: tuple[View, ...] | None = field(repr=False)
    notices: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    mask: NDArray[np.bool_] | None = field(default=None, repr=False)


def read_reference(name: str, given: ReferenceImages) -> NDArray | None:
    """Return a flat or dark field as one number or one image. A stack, or a folder, is averaged."""
    if given is None:
        return None
    if isinstance(given, str | os.PathLike):
        frames = open_images(list_field(name, given), GeometryOptions()).values
        mean = combine("dark", frames)
        return np.zeros(frames.shape[1:], np.float32) if mean is None else mean.images[0]
    images = real_array(name, given)
    if not images.size:
        raise ContractError(f"{name} has shape {images.shape}; a number or an image is needed")
    if images.ndim < 3:
        return images
    return images.reshape(-1, *images.shape[-2:]).mean(axis=0, dtype=np.float64)


def resolve_views(
    frames: Frames, geometry: PathLike | None, options: GeometryOptions
) -> tuple[View, ...] | None:
    """Return the views of a geometry file, completed by what the images say; or else the images' own."""
    if geometry is None:
        note(*options.unused() if frames.views_are_whole else frames.view_notices)
        return frames.views
    completed = replace(
        options,
        shape=frames.values.shape[1:],
        image_spacing_mm=frames.spacing_mm,
        image_origin_mm=frames.detector_origin_mm,
    )
    return read_views(geometry, completed)


def _limit_masked_values(frames: Frames) -> NDArray:
    """Keep masked values within the range of the others, so that they set no open beam or scale."""
    note("the pixels without a measurement are masked")
    measured = frames.values[frames.mask]
    limited = np.clip(frames.values, measured.min(), np.percentile(measured, 99.9, method="higher"))
    limited[frames.mask] = measured
    return limited


def _add_carm_views(frames: Frames, options: GeometryOptions) -> None:
    """Give an image without tags the view that the caller describes, or note what is missing."""
    pitch = options.spacing_mm or frames.spacing_mm
    near, far = options.source_to_isocentre_mm, options.source_to_detector_mm
    if not (pitch and near and far and options.angles_deg):
        frames.missing = missing_for_view(pitch, far, near, options.angles_deg)
        return
    view = carm_view(
        *options.angles_deg,
        isocentre_mm=options.isocentre_mm or (0, 0, 0),
        source_to_isocentre_mm=near,
        source_to_detector_mm=far,
        shape=frames.values.shape[1:],
        spacing_mm=pitch,
        mirror=options.mirror,
    )
    frames.views = (view,) * len(frames.values)
    frames.view_notices = [
        describe_default_orientation(options.mirror),
        *options.unused(*VIEW_OPTIONS, "mirror"),
    ]
    if options.spacing_mm is None:
        frames.view_notices.append(
            f"the file's pixel size, {pitch[0]:g} x {pitch[1]:g} mm, is taken to be that at the detector; "
            "if it is not, give `spacing_mm`"
        )


def load_radiograph(path: PathLike, **keywords: Unpack[RadiographKeywords]) -> Radiograph:
    """Read a DICOM (DX, CR, XA, RF, RT Image), TIFF, PNG, JPEG, MetaImage, NRRD or .npy image as depths.

    A keyword takes the place of the tag that says the same. An image without tags gets a view from
    `angles_deg`, `spacing_mm` and both distances. Whatever the file says and dpt does not apply is given
    as a warning, and is among the result's `notices` with all that was assumed.

    Args:
        path: The image.
        geometry: A file for `load_views`, with one view for all frames or one for each.
        pixels: What the stored values are: "counts" (proportional to the beam), "depth", "log_counts" (a
            processed picture with bone dark) or "scaled_depth" (one with bone bright). The last two are
            scaled from 0 to 1. Without tags, integers and large values are counts and the rest are depths.
        flat: The counts of the open beam: a number, an array, an image file or a folder of them. By default
            the brightest level.
        dark: The counts with the beam off, likewise. By default zero.
        spacing_mm: (column pitch, row pitch) at the detector, or one number.
        source_to_detector_mm: As for `carm_view`.
        source_to_isocentre_mm: As for `carm_view`.
        angles_deg: (primary, secondary), as for `carm_view`.
        isocentre_mm: A world point that the beam is aimed at, such as the volume's centre. It places views
            that come from angles (by default at the origin), and settles which way a matrix looks. An RT
            Image's own isocentre stands unless `angles_deg` is given too.
        detector_origin_mm: As for `load_views`.
        layout: As for `load_views`.
        in_front_mm: As for `load_views`. By default `isocentre_mm`.
        mirror: The image is as seen from the source, as AP views are hung. For views that come from angles,
            where the file does not give its orientation.
    """
    return load_radiographs([path], **keywords)[0]


def load_radiographs(paths: Iterable[PathLike], **keywords: Unpack[RadiographKeywords]) -> list[Radiograph]:
    """Read several images, whose frames take the views of one `geometry` file in turn.

    The frames of a single file may also share one view. The keywords are those of `load_radiograph`.
    """
    if isinstance(paths, str | os.PathLike):
        raise ContractError("paths is one file name; give a list of them, or call load_radiograph")
    if unknown := keywords.keys() - RadiographKeywords.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    paths, geometry, pixels = list(paths), keywords.pop("geometry", None), keywords.pop("pixels", None)
    if pixels is not None:
        one_of("pixels", pixels, PIXELS)
    flat = read_reference("flat", keywords.pop("flat", None))
    dark = read_reference("dark", keywords.pop("dark", None))
    options = check_options(**keywords)
    options = replace(options, in_front_mm=options.in_front_mm or options.isocentre_mm)
    files = [read_frames(file, options, bool(pixels), geometry is None) for file in map(existing_path, paths)]
    join_tables(files)
    images, first, total = [], 0, sum(len(frames.values) for frames in files)
    for path, frames in zip(paths, files, strict=True):
        with reading(path), noting() as notices:
            check_fits(frames.values.shape)
            note(*frames.notices)
            masked = frames.mask is not None and pixels != "depth"
            values = _limit_masked_values(frames) if masked else frames.values[:]
            depths = convert_to_depths(values, pixels or frames.pixels, flat, dark)
            if geometry is None and frames.views is None and not frames.missing:
                _add_carm_views(frames, options)
        with noting() as view_notices:
            views = resolve_views(frames, geometry, options)
        if views is None:
            wanted = "" if frames.missing in ((), ("geometry",)) else f"{quote_names(*frames.missing)}, or "
            reasons = "".join(f": {notice}" for notice in frames.view_notices)
            view_notices = [f"the view is not known{reasons}; give {wanted}a file as `geometry`"]
        elif geometry is not None:
            if len(views) != total and (len(views), len(files)) != (1, 1):
                raise ContractError(f"{geometry}: it has {len(views)} views, but there are {total} frames")
            views = views * len(depths) if len(views) == 1 else views[first : first + len(depths)]
        notices += view_notices
        # Assumptions are routine for images, and are only listed. A tag that is not applied is not routine.
        warn_of(path, [notice for notice in notices if "not applied" in notice])
        images.append(Radiograph(depths, views, tuple(notices), () if views else frames.missing, frames.mask))
        first += len(depths)
    return images
