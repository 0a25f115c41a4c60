"""Nikon's .xtekct settings. The format is not published; directions follow the Core Imaging Library."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from dpt._arguments import Floats
from dpt._limits import Limit
from dpt.contracts import ContractError
from dpt.geometry import DetectorGeometry, View
from dpt.io._common.lengths import mm_per
from dpt.io._common.reading import files_in, natural_order, note, read_text, reading
from dpt.io._geometry.settings import Settings

_AXIS = ("ObjectOffsetX", "ObjectRoll", "CentreOfRotationTop", "CentreOfRotationBottom")
_ALIGNMENT = ("DetectorOffsetX", "DetectorOffsetY", "ObjectTilt", *_AXIS)
# Two files that agree in these describe one scan.
_ACQUISITION = (
    *("Projections", "InitialAngle", "AngularStep", "SrcToObject", "SrcToDetector"),
    *("DetectorPixelsX", "DetectorPixelsY"),
)
# Settings whose meaning is not published, with the values at which they do nothing.
_UNUSED_GEOMETRY = {
    **dict.fromkeys(("CentreOfRotation", "ObjectOffsetY", "ObjectOffsetXStart", "ObjectOffsetXEnd"), 0),
    **dict.fromkeys(("VirtualDetectorOffsetX", "VirtualDetectorOffsetY"), 0),
}
_HARDENING = {"CoefX0": 0, "CoefX1": 1, "CoefX2": 0, "CoefX3": 0, "CoefX4": 0, "Scale": 1}
_UNUSED_PROCESSING = {"Scattering": 0, "RegionStartX": 0, "RegionStartY": 0}
_ANGLE_ROW = re.compile(r"^\s*([0-9]+)[\s:;]+([-+]?[0-9]*[.,]?[0-9]+(?:[eE][-+]?[0-9]+)?)", re.MULTILINE)


class NikonSettings(Settings):
    """The settings, by default those of the [XTekCT] section."""

    def __init__(self, text: str) -> None:
        if re.search(r"(?im)^\s*\[XTekHelixCT\]", text):
            raise ContractError(
                "it describes a helical scan, whose settings dpt does not read; build the views with "
                "dpt.geometry.helical_views, save them, and give that file as `geometry`"
            )
        super().__init__(text, "XTekCT")

    def has_axis(self) -> bool:
        return any(self.number(name, 0) for name in _AXIS)

    def describes_same_scan(self, other: NikonSettings) -> bool:
        numbers = [[settings.number(name, 0) for name in _ACQUISITION] for settings in (self, other)]
        return bool(np.allclose(numbers[0], numbers[1], rtol=1e-5))


def read_settings(path: Path) -> NikonSettings:
    with reading(path, "Nikon's settings"):
        return NikonSettings(read_text(path))


def is_reconstruction_of(path: Path, scan_path: Path) -> bool:
    """Whether a file is one that Nikon's software saved with a reconstruction: NAME_recon or NAME_01."""
    with suppress(ContractError):
        if re.fullmatch(rf"{re.escape(scan_path.stem)}[ _-]+(recon.*|[0-9]+)", path.stem, re.IGNORECASE):
            return read_settings(path).describes_same_scan(read_settings(scan_path))
    return False


def find_alignment(path: Path, settings: NikonSettings) -> NikonSettings:
    """Return the settings that place the axis. A scan's own file is written before the axis is measured."""
    if settings.has_axis():
        return settings
    folders = [
        path.parent,
        *(folder for folder in path.parent.iterdir() if folder.name.startswith(path.stem)),
    ]
    candidates = [file for folder in folders if folder.is_dir() for file in files_in(folder, (".xtekct",))]
    for file in reversed(natural_order(candidates)):
        if is_reconstruction_of(file, path) and (later := read_settings(file)).has_axis():
            note(f"its centre of rotation is 0, so the axis was taken from {file.name}")
            return later
    if settings.number("AutomaticCentreOfRotation", 0):
        note(
            "its centre of rotation is 0 and was left to be found (AutomaticCentreOfRotation), as "
            "`find_axis` does"
        )
    return settings


def _read_angle_list(path: Path) -> Floats:
    """Return the second column of the rows that are numbered 1, 2, 3, after any lines of heading."""
    with reading(path, "a list of angles"):
        rows = _ANGLE_ROW.findall(read_text(path))
        breaks = np.flatnonzero(np.diff([int(index) for index, _ in rows]) != 1)
        return np.array([float(angle.replace(",", ".")) for _, angle in rows[breaks.max(initial=-1) + 1 :]])


def _read_angles(path: Path, settings: NikonSettings) -> Floats:
    """Return even steps, unless the scanner's list of angles shows that they were not."""
    count, step = settings.count("Projections", limit=Limit.VIEWS), settings.number("AngularStep")
    turned = step * np.arange(count)
    stems = {path.stem.casefold(), settings.text("Name").casefold(), ""}
    names = {stem + ending for stem in stems for ending in ("_ctdata.txt", ".ang")}
    for file in (file for file in files_in(path.parent) if file.name.casefold() in names):
        listed = _read_angle_list(file) if file.stat().st_size else np.empty(0)
        if len(listed) not in (count, count + 1):
            note(f"{file.name} lists {len(listed)} angles for {count} projections; it was not used")
            continue
        # The two kinds of list differ in their zero and their sign, so those are taken from the settings.
        # A list that jumps back and forth shows no direction; TIGRE reverses only an .ang.
        measured = np.unwrap(listed[:count] - listed[0], period=360)
        steady = step and 2 * abs(measured[-1]) > np.abs(np.diff(measured)).sum()
        backwards = np.sin(np.radians(step)) * measured[-1] < 0 if steady else file.suffix.lower() == ".ang"
        if backwards:
            measured = -measured
        if (error := np.abs((measured - turned + 180) % 360 - 180).max()) > min(0.25 * abs(step), 0.05):
            note(f"the angles in {file.name} were used; they are up to {error:.3g} degrees off even steps")
            turned = measured
        break
    return settings.number("InitialAngle", 0) + turned


def note_unused_processing(settings: NikonSettings) -> None:
    """Say what Nikon's reconstruction would do to the values, and dpt does not."""
    hardening = settings.list_changed(_HARDENING)
    if table := settings.text("BeamHardeningLUTFile"):
        hardening.append(f"BeamHardeningLUTFile={table}")
    if hardening:
        note(
            f"Nikon's beam hardening correction ({', '.join(hardening)}) was not applied; the depths are as "
            "measured"
        )
    region = {f"RegionPixels{axis}": settings.count(f"DetectorPixels{axis}") for axis in "XY"}
    others = settings.list_changed(_UNUSED_PROCESSING | region)
    for name in ("MedianFilterKernelSize", "ConvolutionKernelSize", "Increment"):
        if settings.number(name, 1) > 1:
            others.append(f"{name}={settings.text(name)}")
    if settings.text("Shuttling", "CTPro").casefold() == "true":
        others.append("Shuttling=True")
    if others:
        note(f"{', '.join(others)} had no effect; every image is used whole, and as it is stored")


def read_nikon(path: Path, text: str) -> tuple[View, ...]:
    """Return views in the frame of the turning sample, whose z axis is the axis of rotation."""
    from scipy.spatial.transform import Rotation

    settings = NikonSettings(text)
    unit = mm_per(settings.text("Units"), quietly=True)
    shape = (settings.count("DetectorPixelsY"), settings.count("DetectorPixelsX"))
    pitch = np.array([settings.positive("DetectorPixelSizeX"), settings.positive("DetectorPixelSizeY")])
    near, far = settings.positive("SrcToObject"), settings.positive("SrcToDetector")
    if far < near:
        raise ContractError(f"SrcToDetector is {far:g}; at least SrcToObject ({near:g}) is needed")
    angles, aligned = _read_angles(path, settings), find_alignment(path, settings)

    # Older files place the axis by its shadow at the top and the bottom of the detector.
    top, bottom = aligned.number("CentreOfRotationTop", 0), aligned.number("CentreOfRotationBottom", 0)
    axis_shift = aligned.number("ObjectOffsetX", 0) or (top + bottom) / 2 * near / far
    roll = aligned.number("ObjectRoll", 0) or np.degrees(np.arctan2(bottom - top, shape[0] * pitch[1]))
    lean = Rotation.from_euler("XY", [-aligned.number("ObjectTilt", 0), roll], degrees=True)

    # In the scanner the beam runs along +y, and the first pixel is at the top, on the +x side.
    source = np.array([axis_shift, -near, 0])
    half_width, half_height = pitch * (shape[1] - 1, shape[0] - 1) / 2
    across, up = -aligned.number("DetectorOffsetX", 0), aligned.number("DetectorOffsetY", 0)
    origin = source + np.array([across + half_width, far, up + half_height])
    vectors = np.array([unit * source, unit * origin, (-1, 0, 0), (0, 0, -1)])
    turns = (lean * Rotation.from_euler("z", 180 - angles[:, None], degrees=True)).as_matrix()

    if used := [name for name in _ALIGNMENT if aligned.number(name, 0)]:
        note(f"Nikon does not publish the signs of {', '.join(used)}; check a slice for doubled edges")
    if unused := aligned.list_changed(_UNUSED_GEOMETRY):
        note(f"{', '.join(unused)} had no effect on the views; check a slice for doubled edges")
    return tuple(DetectorGeometry(s, o, u, v, unit * pitch, shape) for s, o, u, v in vectors @ turns)
