"""Bruker SkyScan's .log and Waygate's .pca. Neither is published; the book says what each rule rests on."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dpt._arguments import Floats
from dpt._limits import Limit
from dpt.contracts import ContractError
from dpt.geometry import View, circular_views
from dpt.io._common.number_tables import number
from dpt.io._common.reading import existing_path, files_in, note, read_text, reading, suffix
from dpt.io._geometry.circles import move_detectors
from dpt.io._geometry.settings import Settings

LAB_SUFFIXES = (".log", ".pca")
_NRECON = "Reconstruction"


@dataclass(frozen=True)
class Circle:
    """One turn of a scan, whose images are numbered files.

    Attributes:
        prefixes: What the files' names may start with, the likeliest first.
        numbers: Those of the files.
        angles_deg: One for each, as for `circular_views`.
        centre: The (column, row) that the central ray meets.
        axis_offset: How many columns from there the vendor's software found the axis; 0 if it did not.
        has_spare: Whether the scan is complete without its last file.
        height_mm: How far the stage was raised.
    """

    prefixes: tuple[str, ...]
    numbers: range
    angles_deg: Floats
    shape: tuple[int, int]
    spacing_mm: tuple[float, float]
    distances_mm: tuple[float, float]
    centre: tuple[float, float]
    axis_offset: float
    has_spare: bool = False
    height_mm: float = 0.0

    def views(self) -> tuple[View, ...]:
        near, far = self.distances_mm
        views = circular_views(
            self.angles_deg,
            shape=self.shape,
            spacing_mm=self.spacing_mm,
            source_to_isocentre_mm=near,
            source_to_detector_mm=far,
            isocentre_mm=(0, 0, -self.height_mm),
        )
        shift = (np.array(self.shape[::-1]) - 1) / 2 - self.centre - (self.axis_offset, 0)
        return move_detectors(views, np.eye(2), shift)


@dataclass
class LabScan:
    """What a scanner's file says. `open_beam` is the level of air in its corrected images, or 0."""

    circles: list[Circle]
    open_beam: float

    def views(self) -> tuple[View, ...]:
        Limit.VIEWS.check(sum(len(circle.angles_deg) for circle in self.circles), "the scan")
        return tuple(view for circle in self.circles for view in circle.views())


def _read_log(path: Path) -> Settings:
    with reading(path, "a SkyScan log"):
        return Settings(read_text(path), "Acquisition")


def _find_nrecon_log(path: Path, log: Settings) -> Settings:
    """Return the log that has the axis. NRecon adds to the scan's own, and leaves a copy with its slices."""
    name = re.sub(r"~[0-9]+$", "", path.stem).rstrip("_")
    folder = path.resolve().parent
    siblings = [folder.parent / other for other in ("rec", "Rec", f"{folder.name}_Rec")]
    places = [folder, *sorted(folder.glob("*[Rr]ec*")), *siblings]
    logs = [file for place in places if place.is_dir() for file in files_in(place, (".log",))]
    for file in (path, *logs):
        if re.fullmatch(rf"{re.escape(name)}_*(rec_?|~[0-9]+)?", file.stem, re.IGNORECASE):
            with suppress(ContractError):
                other = _read_log(file)
                if other.text("Postalignment", _NRECON) or other.text("Sub-scan post alignment [0]", _NRECON):
                    return other
    return log


def _read_skyscan_circle(path: Path, log: Settings, axis_offset: float) -> Circle:
    if log.text("Scanning Trajectory").upper() not in ("", "ROUND"):
        raise ContractError(
            f"its Scanning Trajectory is {log.text('Scanning Trajectory')}; only ROUND is read"
        )
    if log.number("Number Of Horizontal Offset Positions", 1) > 1:
        raise ContractError("it has several Horizontal Offset Positions, whose images dpt does not join")
    rows, columns = log.count("Number Of Rows"), log.count("Number Of Columns")
    near, far = log.positive("Object to Source (mm)"), log.positive("Camera to Source (mm)")
    if log.text("Image Pixel Size (um)") or not log.text("Camera Pixel Size (um)", "System"):
        pitch = 1e-3 * log.positive("Image Pixel Size (um)") * far / near
    else:
        binning = number(log.text("Camera binning").casefold().partition("x")[0] or "1", "Camera binning")
        pitch = 1e-3 * log.positive("Camera Pixel Size (um)", "System") * binning
    numbers = range(log.count("Number Of Files", limit=Limit.VIEWS))
    step = log.positive("Rotation Step (deg)") * (-1 if log.text("Rotation Direction").upper() == "CW" else 1)
    # Lines are counted from the bottom, and the images are stored from the top.
    row = rows - 1 - log.number("Optical Axis (line)", (rows - 1) / 2)
    prefixes, centre = (log.text("Filename Prefix") or path.stem, path.stem), ((columns - 1) / 2, row)
    # A last image may repeat the first. The SkyScan 1172's software counts a file that is no projection.
    has_spare = abs(step) * (len(numbers) - 0.5) > 360 or log.text("Scanner", "System").endswith("1172")
    detector = (rows, columns), (pitch, pitch), (near, far), centre
    return Circle(prefixes, numbers, step * np.array(numbers), *detector, axis_offset, has_spare)


def _read_skyscan(path: Path) -> LabScan:
    log = _read_log(path)
    nrecon, parts = _find_nrecon_log(path, log), int(log.number("Number of connected scans", 1))
    is_scaled = log.text("Flat Field Correction").upper() != "OFF" and log.number("Depth (bits)", 16) == 16
    scan = LabScan([], log.number("Reference Intensity", 0) if is_scaled else 0)
    _, tilde, part = path.stem.rpartition("~")
    is_part = bool(tilde) and part.isdigit()
    if parts <= 1 or is_part:
        index = int(part) if is_part else 0
        whole = nrecon.number("Postalignment", 0, _NRECON)
        offset = nrecon.number(f"Sub-scan post alignment [{index}]", whole, _NRECON)
        scan.circles.append(_read_skyscan_circle(path, log, offset))
    else:
        name = log.text("Filename Prefix").rpartition("~")[0] or path.stem
        # NRecon's copy of the log lies with its slices.
        places = (path.parent, path.resolve().parent.parent, path.resolve().parent.parent / "proj")
        folder = next((place for place in places if (place / f"{name}~00.log").exists()), path.parent)
        for index in range(Limit.FILES.check(parts, "Number of connected scans")):
            file = existing_path(folder / f"{name}~{index:02}.log")
            with reading(file):
                own = _read_log(file)
                offset = nrecon.number(f"Sub-scan post alignment [{index}]", 0, _NRECON)
                circle = _read_skyscan_circle(file, own, offset)
                scan.circles.append(replace(circle, height_mm=own.number("Scanning position")))
        middle = np.mean([circle.height_mm for circle in scan.circles])
        scan.circles = [replace(circle, height_mm=circle.height_mm - middle) for circle in scan.circles]
    if shifts := [file.name for file in files_in(path.parent, (".csv",)) if file.stem.endswith("_TS")]:
        note(f"the shifts in {shifts[0]} were not applied; `auto` finds the motion itself")
    return scan


def _read_pcp_angles(path: Path, numbers: range) -> Floats | None:
    """Return the angle at which each image was taken, if the table of them is there and whole."""
    tables = [
        file for file in files_in(path.parent, (".pcp",)) if file.stem == path.stem and file.stat().st_size
    ]
    rows = [line.split() for table in tables for line in read_text(table).split("\n")]
    heading = next((row for row in rows if row[:1] == ["ImgNr"] and "RotPos" in row), None)
    if heading is None:
        return None
    place = heading.index("RotPos")
    listed = {int(row[0]): row[place] for row in rows if len(row) > place and row[0].isdecimal()}
    if not set(numbers) <= listed.keys():
        return None
    # A decimal comma is no thousands mark here, since no angle is that large.
    return np.array(
        [number(listed[image].replace(",", "."), f"RotPos in {tables[0].name}") for image in numbers]
    )


def _read_waygate(path: Path) -> LabScan:
    pca = Settings(read_text(path), "Geometry")
    for section in ("Helixscan", "Trajectory"):
        if pca.number("Active", 0, section):
            raise ContractError(f"its [{section}] is active, and dpt reads only the circular scans of a .pca")
    rows, columns = pca.count("DimY", "Image"), pca.count("DimX", "Image")
    near, far, voxel = pca.positive("FOD"), pca.positive("FDD"), pca.positive("VoxelSizeX")
    numbers = range(1, pca.count("NumberImages", "CT", Limit.VIEWS) + 1)
    angles = np.linspace(0, pca.number("RotationSector", None, "CT"), len(numbers), endpoint=False)
    if (listed := _read_pcp_angles(path, numbers)) is not None:
        angles = listed
    pitch = (voxel * far / near, pca.number("VoxelSizeY", voxel) * far / near)
    centre = (pca.number("cx", (columns - 1) / 2), pca.number("cy", (rows - 1) / 2))
    detector = (rows, columns), pitch, (near, far), centre
    circle = Circle((path.stem,), numbers, angles, *detector, pca.number("CalibValue", 0))
    if unused := pca.list_changed({"DetectorRot": 0, "Tilt": 0}):
        note(f"{', '.join(unused)} had no effect, since the sign is not known; `auto` measures it")
    return LabScan([circle], pca.number("FreeRay", 0, "Image"))


def read_lab_scan(path: Path) -> LabScan:
    """Read a .pca, or a SkyScan log: that of a connected scan gives all its parts, and a part's gives one."""
    with reading(path, "a scanner's settings"):
        return _read_waygate(path) if suffix(path) == ".pca" else _read_skyscan(path)
