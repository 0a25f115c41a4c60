"""The folder that a Bruker SkyScan or a Waygate scanner leaves. Its images are flat-corrected already."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from dpt._scan import Stack
from dpt.contracts import ContractError
from dpt.io._common.formats import PICTURES, TIFF
from dpt.io._common.reading import files_in, note, noting
from dpt.io._geometry.lab_scans import Circle, read_lab_scan
from dpt.io._images.references import Reference
from dpt.io._scans.inspection import find_sign
from dpt.io._scans.stored_scans import ScanRequest, StoredScan


def _list_files(images: list[Path], circle: Circle) -> list[Path]:
    found: dict[int, Path] = {}
    for prefix in circle.prefixes:
        matches = (
            (re.fullmatch(rf"{re.escape(prefix)}([0-9]{{4,}})", path.stem, re.I), path) for path in images
        )
        # A preview may have a projection's number, so TIFF comes last and wins.
        ordered = sorted(matches, key=lambda pair: pair[1].suffix.lower() in TIFF)
        found = found or {int(match[1]): path for match, path in ordered if match}
    if not found:
        raise ContractError(f"it holds no projections named {circle.prefixes[0]} and a number")
    if missing := [number for number in circle.numbers if number not in found]:
        number, example = max(found.items())
        start = example.stem.removesuffix(str(number))
        name = f"{start}{missing[0]:0{len(str(number))}}{example.suffix}"
        more = f", and so are {len(missing) - 1} more" if len(missing) > 1 else ""
        if not circle.has_spare or missing != [circle.numbers[-1]]:
            raise ContractError(
                f"it should have {len(circle.numbers)} projections, but {name} is missing{more}"
            )
        note(f"{name} is missing, but the scan is complete without it")
    return [found[number] for number in circle.numbers if number in found]


def _settle_axis(circle: Circle, images: Stack) -> Circle:
    """Return the circle with the sign of its axis offset that makes opposite views mirror images."""
    turned = np.abs(circle.angles_deg - circle.angles_deg[0])
    opposite = int(np.argmin(np.abs(turned - 180)))
    if abs(circle.axis_offset) < 0.5 or abs(turned[opposite] - 180) > 5:
        return circle
    row = int(np.clip(circle.centre[1], 0, circle.shape[0] - 1))
    one, other = (images[view, max(row - 32, 0) : row + 32] for view in (0, opposite))
    # Mirrored about the middle column, the image then lacks only twice the offset.
    other = np.roll(other[:, ::-1], round(2 * circle.centre[0] - (circle.shape[1] - 1)), axis=1)
    if find_sign([(other, one, (2 * circle.axis_offset, 0))]) >= 0:
        return circle
    note("its offset of the axis was applied with the opposite sign, with which opposite views agree")
    return replace(circle, axis_offset=-circle.axis_offset)


def read_lab_folder(path: Path, folder: Path, request: ScanRequest, geometry: Path | None) -> StoredScan:
    """Open the projections that a .log or a .pca describes. A `geometry` takes the place of its views."""
    with noting() as view_notices:
        lab, images = read_lab_scan(path), files_in(folder, (*TIFF, *PICTURES))
    parts = [_list_files(images, circle) for circle in lab.circles]
    scan = request.open_images(files := [file for part in parts for file in part], geometry)
    if scan.values.shape != (len(files), *(size := lab.circles[0].shape)):
        raise ContractError(f"its images have {scan.values.shape[1:]}, but {path.name} says {size}")
    scan.read_field = lambda kind: Reference.of(lab.open_beam) if kind == "flat" and lab.open_beam else None
    if geometry is None and request.scan_angles_deg is None:
        for place, (circle, part) in enumerate(zip(lab.circles, parts, strict=True)):
            own = Stack.of(scan.values).select(slice(files.index(part[0]), None))
            lab.circles[place] = _settle_axis(replace(circle, angles_deg=circle.angles_deg[: len(part)]), own)
        scan.views, scan.places_axis = lab.views(), all(circle.axis_offset for circle in lab.circles)
        scan.view_notices = view_notices + request.options.unused()
    return scan
