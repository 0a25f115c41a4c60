"""Radiographs as optical depth, with their views."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dpt._arguments import one_of
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.io._common.geometry_options import GeometryOptions, check_options, quote_names
from dpt.io._common.reading import PathLike, existing_path, reading
from dpt.io._geometry.view_files import read_views
from dpt.io._images.depths import PIXELS, to_depths
from dpt.io._images.frame_files import read_frames
from dpt.io._images.frames import Frames

ReferenceImages = PathLike | ArrayLike | None


@dataclass(frozen=True, eq=False)
class Radiograph:
    """The frames of one image file.

    Attributes:
        depths: Optical depth, (frames, rows, columns), FP32. Bone is high.
        views: One per frame, or None if something is missing. The last notice then names it.
        notices: What the reader assumed or had to do, in sentences.
    """

    depths: NDArray[np.float32] = field(repr=False)
    views: tuple[View, ...] | None = field(repr=False)
    notices: tuple[str, ...] = ()


def read_reference(name: str, given: ReferenceImages) -> NDArray | None:
    """Return a flat or dark field, which may be a number, an array or an image file."""
    if given is None:
        return None
    if isinstance(given, str | os.PathLike):
        return read_frames(existing_path(given), GeometryOptions()).values
    images = np.asarray(given)
    if images.dtype.kind not in "iuf" or not images.size:
        raise ContractError(
            f"{name} has type {images.dtype} and shape {images.shape}; real numbers are needed"
        )
    return images


def resolve_views(
    frames: Frames, geometry: PathLike | None, options: GeometryOptions
) -> tuple[tuple[View, ...] | None, list[str]]:
    """Return the views of a geometry file, completed by what the images say; or else the images' own."""
    if geometry is None:
        if frames.views is None:
            return None, []
        return frames.views, options.unused() if frames.views_are_whole else frames.view_notices
    completed = replace(
        options,
        shape=frames.values.shape[1:],
        image_spacing_mm=frames.spacing_mm,
        image_origin_mm=frames.detector_origin_mm,
    )
    return read_views(geometry, completed)


def describe_missing(frames: Frames) -> str:
    tags = f"{quote_names(*frames.missing)}, or " if frames.missing else ""
    return f"the view is not known; give {tags}a file as `geometry`"


def read_radiographs(
    paths: Sequence[PathLike],
    geometry: PathLike | None,
    options: GeometryOptions,
    pixels: str | None,
    flat: ReferenceImages,
    dark: ReferenceImages,
) -> list[Radiograph]:
    """Read images whose frames take the views of one geometry file in turn. A cine run may share one view."""
    if pixels is not None:
        one_of("pixels", pixels, PIXELS)
    fields = read_reference("flat", flat), read_reference("dark", dark)
    files = [
        read_frames(existing_path(path), options, as_stored=pixels is not None, placed=geometry is None)
        for path in paths
    ]
    images, first, total = [], 0, sum(len(frames.values) for frames in files)
    for path, frames in zip(paths, files, strict=True):
        count = len(frames.values)
        views, notices = resolve_views(frames, geometry, options)
        if geometry is not None and views is not None:
            if len(views) != total and (len(views), len(files)) != (1, 1):
                raise ContractError(f"{geometry}: it has {len(views)} views, but there are {total} frames")
            views = views * count if len(views) == 1 else views[first : first + count]
        with reading(path):
            depths = to_depths(frames.values, pixels or frames.pixels, *fields, frames.notices).depths
        missing = [describe_missing(frames)] if views is None else []
        images.append(Radiograph(depths, views, (*frames.notices, *notices, *missing)))
        first += count
    return images


def load_radiograph(
    path: PathLike,
    *,
    geometry: PathLike | None = None,
    pixels: str | None = None,
    flat: ReferenceImages = None,
    dark: ReferenceImages = None,
    spacing_mm: ArrayLike | None = None,
    source_to_detector_mm: float | None = None,
    source_to_isocentre_mm: float | None = None,
    angles_deg: ArrayLike | None = None,
    isocentre_mm: ArrayLike | None = None,
    detector_origin_mm: ArrayLike | None = None,
    layout: str | None = None,
) -> Radiograph:
    """Read a DICOM (DX, CR, XA, RF), TIFF, PNG, JPEG, MetaImage, NRRD or .npy image as optical depth.

    A keyword takes the place of the tag that says the same.

    Args:
        path: The image.
        geometry: A file for `load_views`, with one view for all frames or one for each.
        pixels: What the stored values are: "counts" (proportional to the beam), "depth", "log_counts" (a
            processed picture with bone dark) or "scaled_depth" (one with bone bright). The last two are
            scaled from 0 to 1. Without tags, integers and large values are counts and the rest are depths.
        flat: The counts of the open beam: a number, an array or an image file. By default the brightest.
        dark: The counts with the beam off, likewise. By default zero.
        spacing_mm: (column pitch, row pitch) at the detector, or one number.
        source_to_detector_mm: As for `carm_view`.
        source_to_isocentre_mm: As for `carm_view`.
        angles_deg: (primary, secondary), as for `carm_view`.
        isocentre_mm: A world point that the beam is aimed at, such as the volume's centre. It places views
            that come from angles (by default at the origin), and settles which way a matrix looks.
        detector_origin_mm: As for `load_views`.
        layout: As for `load_views`.
    """
    options = check_options(
        spacing_mm=spacing_mm,
        source_to_detector_mm=source_to_detector_mm,
        source_to_isocentre_mm=source_to_isocentre_mm,
        angles_deg=angles_deg,
        isocentre_mm=isocentre_mm,
        in_front_mm=isocentre_mm,
        detector_origin_mm=detector_origin_mm,
        layout=layout,
    )
    return read_radiographs([path], geometry, options, pixels, flat, dark)[0]


Field, field_images, placed_views, what_is_missing = (
    ReferenceImages,
    read_reference,
    resolve_views,
    describe_missing,
)
