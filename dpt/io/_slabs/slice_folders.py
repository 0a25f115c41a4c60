"""A volume as a folder with one file for each slice: numbered TIFFs, or a DICOM CT series."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid

from dpt.contracts import ContractError
from dpt.io._common import dicom_files
from dpt.io._common.dicom_files import PATIENT_TAGS, format_decimals, ignore_pydicom_warnings, open_dicom
from dpt.io._common.reading import PathLike, existing_path, reading
from dpt.io._volumes.dicom_series import find_stacks
from dpt.io._volumes.metaimage import start_metaimage
from dpt.io._volumes.tiff_volumes import start_tiff
from dpt.io._volumes.volume_headers import UNIT_NAMES, VolumeHeader
from dpt.volumes import GridSpec

# Takes an axis of (z, y, x) and an index along it, and returns that plane's stored values.
ReadPlane = Callable[[int, int], NDArray]

# What a series shares with the planning CT. A CT image must have each, if only empty (PS3.3 A.3).
_SHARED_TAGS = (*PATIENT_TAGS, "PatientPosition", "FrameOfReferenceUID", "PositionReferenceIndicator")
_MOST_DICOM_SIDE = 2**16 - 1


def _name_slices(count: int, ending: str) -> str:
    return f"slice_%0{max(4, len(str(count - 1)))}d{ending}"


def write_tiff_slices(folder: Path, header: VolumeHeader, read_plane: ReadPlane) -> None:
    grid, count = header.grid, header.grid.shape[0]
    names = _name_slices(count, ".tif")
    for index in range(count):
        own = GridSpec(
            (1, *grid.shape[1:]), grid.spacing_mm, grid.affine[:3] @ (0, 0, index, 1), grid.orientation
        )
        offset = start_tiff(folder / (names % index), replace(header, grid=own), slice=index, slices=count)
        with (folder / (names % index)).open("rb+") as file:
            file.seek(offset)
            file.write(np.ascontiguousarray(read_plane(0, index), header.dtype).data)
    # TIFF has no place for a position that other programs read. Through this header ITK and VTK get it.
    start_metaimage(folder / "volume.mhd", header, f"{names} 0 {count - 1} 1")


def read_planning_tags(path: PathLike) -> dict[str, str]:
    """Return the tags of a CT's patient, study and frame, from one of its files or from their folder."""
    source = existing_path(path)
    with reading(source, "DICOM"), ignore_pydicom_warnings():
        files = [stack[0].path for stack in find_stacks(source).values()] if source.is_dir() else [source]
        datasets = [open_dicom(file, pixels=False) or Dataset() for file in files]
        if len(frames := {dataset.get("FrameOfReferenceUID") or None for dataset in datasets}) > 1:
            raise ContractError("its series differ in frame; give one slice of the CT as `planning_ct`")
        if frames == {None}:
            raise ContractError("it has no FrameOfReferenceUID; `planning_ct` needs the CT as DICOM")
        return {keyword: str(value) for keyword in _SHARED_TAGS if (value := datasets[0].get(keyword))}


def orient_axially(grid: GridSpec) -> tuple[GridSpec, list[int], list[bool]]:
    """Return the same voxels with their axes nearest to +x, +y and +z, as planning systems need them.

    Also returns the old axis of each new one of (z, y, x), and whether it is reversed.
    """
    steps = grid.affine[:3, :3]
    along = np.abs(steps) / np.linalg.norm(steps, axis=0)
    z = int(along[2].argmax())
    x, y = sorted({0, 1, 2} - {z}, key=lambda axis: -along[0, axis])
    order, sizes = [x, y, z], np.array(grid.shape[::-1])[[x, y, z]]
    flips = steps[[0, 1, 2], order] < 0
    origin = grid.origin_mm + steps[:, order] @ (flips * (sizes - 1))
    steps = steps[:, order] * (1 - 2 * flips)
    spacing = np.linalg.norm(steps, axis=0)
    if abs(steps[:, 0] @ steps[:, 1]) > 1e-4 * spacing[0] * spacing[1]:
        raise ContractError("the grid's axial slices are sheared, which DICOM cannot hold; write NRRD")
    if sizes[2] < 2 or sizes[:2].max() > _MOST_DICOM_SIDE:
        raise ContractError(
            f"the grid has {sizes[2]} axial slices of {sizes[0]} x {sizes[1]}; a DICOM series needs two or "
            f"more, with sides of at most {_MOST_DICOM_SIDE:,}"
        )
    axial = GridSpec(tuple(sizes[::-1]), spacing, origin, steps / spacing)
    return axial, [2 - axis for axis in order[::-1]], flips[::-1].tolist()


def _describe_series(header: VolumeHeader, grid: GridSpec, shared: dict[str, str]) -> dict[str, object]:
    axes = np.reshape(grid.orientation, (3, 3)).T
    slope, intercept = header.line or (1, 0)
    return dicom_files.describe_new_series("Written by dpt", *_SHARED_TAGS, "AcquisitionNumber") | {
        "FrameOfReferenceUID": generate_uid(None),
        "SpecificCharacterSet": "ISO_IR 192",
        "SOPClassUID": CTImageStorage,
        "Modality": "CT",
        "ImageType": ["DERIVED", "SECONDARY", "AXIAL"],
        "ImageComments": header.comment,
        "ImageOrientationPatient": format_decimals(*axes[:2].ravel()),
        "PixelSpacing": format_decimals(*grid.spacing_mm[1::-1]),
        "SliceThickness": format_decimals(abs(np.linalg.det(axes)) * grid.spacing_mm[2]),
        "RescaleSlope": format_decimals(slope, places=30),
        "RescaleIntercept": format_decimals(intercept, places=30),
        "RescaleType": UNIT_NAMES.get(header.units, "US"),
        **shared,
    }


def write_dicom_series(
    folder: Path, header: VolumeHeader, read_plane: ReadPlane, shared: dict[str, str]
) -> None:
    """Write axial slices of 16 bits, from the feet to the head. `shared` are tags from the planning CT."""
    (grid, (normal, down, across), flips), dataset = orient_axially(header.grid), Dataset()
    names, count = _name_slices(grid.shape[0], ".dcm"), grid.shape[0]
    with ignore_pydicom_warnings():
        for keyword, value in _describe_series(header, grid, shared).items():
            setattr(dataset, keyword, value)
        for index in range(count):
            plane = read_plane(normal, count - 1 - index if flips[0] else index)
            plane = np.flip(plane if down < across else plane.T, tuple(np.flatnonzero(flips[1:])))
            dataset.InstanceNumber = index + 1
            dataset.ImagePositionPatient = format_decimals(*grid.affine[:3] @ (0, 0, index, 1))
            # This also gives the slice its own UID.
            dataset.set_pixel_data(np.ascontiguousarray(plane, header.dtype), "MONOCHROME2", 16)
            dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
            dataset.save_as(folder / (names % index), enforce_file_format=True)
