"""dpt's own small JSON records, each of which names its format and version."""

import json
import re
import reprlib
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

from dpt._limits import Limit
from dpt.contracts import ContractError
from dpt.geometry import CylindricalGeometry, DetectorGeometry, ParallelGeometry, View
from dpt.io._common.reading import PathLike, reading, suffix
from dpt.io._common.shapes import check_view_count

# Version 2 of these two records added cylindrical detectors.
_NEWEST_VERSIONS = {"views": 2, "radiograph": 2}
_COMMENT_LINE = re.compile(r"^[ \t]*(#|//).*", re.MULTILINE)
_BEAMS: dict[str, type[View]] = {"cone": DetectorGeometry, "parallel": ParallelGeometry}


def record_text(kind: str, **content: Any) -> str:
    """Return a record as ASCII, with one line for each item of a list."""
    # The oldest version that holds the content is written, so that older releases read all that they can.
    version = 2 if any("radius_mm" in view for view in content.get("views") or ()) else 1
    entries = []
    for key, value in {"format": f"dpt-{kind}", "version": version, **content}.items():
        if isinstance(value, list):
            items = ",\n".join(f"    {json.dumps(item, allow_nan=False)}" for item in value)
            entries.append(f'  "{key}": [\n{items}\n  ]')
        else:
            entries.append(f'  "{key}": {json.dumps(value, allow_nan=False)}')
    return "{\n" + ",\n".join(entries) + "\n}\n"


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if record.setdefault(key, value) != value:
            raise ContractError(f"{reprlib.repr(key)} is set more than once, to different values")
    return record


def _parse_number(text: str) -> float | int:
    """JSON has one type of number, and some writers spell 512 as 512.0."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**31 else value


def is_json(path: PathLike, text: str) -> bool:
    return suffix(path) == ".json" or _COMMENT_LINE.sub("", text).lstrip().startswith("{")


def parse_record(text: str, kind: str) -> dict[str, Any]:
    """Return a record of a version that can be read. Whole lines may be comments."""
    Limit.VIEWS.check(text.count('"beam"'), "it")
    depth = 0
    for bracket in re.finditer(r"[][{}]", text):
        depth = Limit.NESTING.check(depth + (1 if bracket[0] in "[{" else -1), "it")
    record = json.loads(
        _COMMENT_LINE.sub("", text), object_pairs_hook=_refuse_repeats, parse_float=_parse_number
    )
    found = record.get("format") if isinstance(record, dict) else None
    if found != f"dpt-{kind}":
        raise ContractError(f"its \"format\" is {reprlib.repr(found)}; 'dpt-{kind}' is needed")
    version = record.get("version")
    if type(version) is not int or version < 1:
        raise ContractError(f'its "version" is {reprlib.repr(version)}; a whole number from 1 is needed')
    if version > (newest := _NEWEST_VERSIONS.get(kind, 1)):
        raise ContractError(f"it is version {version}, but this dpt reads up to {newest}; upgrade dpt")
    return record


def view_records(views: Sequence[View]) -> list[dict[str, Any]]:
    return [{"beam": "parallel" if view.parallel else "cone", **asdict(view)} for view in views]


def views_from_records(records: object) -> tuple[View, ...]:
    if not isinstance(records, list):
        raise ContractError(f'its "views" is {reprlib.repr(records)}; a list is needed')
    check_view_count(len(records))
    views = []
    for index, record in enumerate(records):
        kind = _BEAMS.get(str(record.get("beam"))) if isinstance(record, dict) else None
        if kind is None:
            raise ContractError(f'view {index} needs a "beam" of "cone" or "parallel"')
        # Other keys are ignored, but a misspelt radius must not leave the detector flat.
        if any("radius" in key.lower() and value for key, value in record.items()):
            if kind.parallel:
                raise ContractError(f'view {index} has a radius, which needs a "beam" of "cone"')
            kind = CylindricalGeometry
        names = [field.name for field in fields(kind)]
        if missing := [name for name in names if name not in record]:
            raise ContractError(f"view {index} lacks {', '.join(missing)}")
        with reading(f"view {index}", is_input=False):
            views.append(kind(*(record[name] for name in names)))
    return tuple(views)
