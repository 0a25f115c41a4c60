"""dpt's own small JSON records, each of which names its format and version."""

import json
import re
import reprlib
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

from dpt.contracts import ContractError
from dpt.geometry import DetectorGeometry, ParallelGeometry, View
from dpt.io._common.reading import PathLike, suffix
from dpt.io._common.shapes import check_view_count

_VERSION = 1
_COMMENT_LINE = re.compile(r"^[ \t]*(#|//).*", re.MULTILINE)
_BEAMS: dict[str, type[View]] = {"cone": DetectorGeometry, "parallel": ParallelGeometry}


def record_text(kind: str, **content: Any) -> str:
    """Return a record as ASCII, with one line for each item of a list."""
    entries = []
    for key, value in {"format": f"dpt-{kind}", "version": _VERSION, **content}.items():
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
    record = json.loads(
        _COMMENT_LINE.sub("", text), object_pairs_hook=_refuse_repeats, parse_float=_parse_number
    )
    found = record.get("format") if isinstance(record, dict) else None
    if found != f"dpt-{kind}":
        raise ContractError(f"its \"format\" is {reprlib.repr(found)}; 'dpt-{kind}' is needed")
    version = record.get("version")
    if type(version) is not int or version < 1:
        raise ContractError(f'its "version" is {reprlib.repr(version)}; a whole number from 1 is needed')
    if version > _VERSION:
        raise ContractError(f"it is version {version}, but this dpt reads up to {_VERSION}; upgrade dpt")
    return record


def view_records(views: Sequence[View]) -> list[dict[str, Any]]:
    return [{"beam": "cone" if isinstance(v, DetectorGeometry) else "parallel", **asdict(v)} for v in views]


def views_from_records(records: object) -> tuple[View, ...]:
    if not isinstance(records, list):
        raise ContractError(f'its "views" is {reprlib.repr(records)}; a list is needed')
    check_view_count(len(records))
    views = []
    for index, record in enumerate(records):
        kind = _BEAMS.get(str(record.get("beam"))) if isinstance(record, dict) else None
        if kind is None:
            raise ContractError(f'view {index} needs a "beam" of "cone" or "parallel"')
        names = [field.name for field in fields(kind)]
        if missing := [name for name in names if name not in record]:
            raise ContractError(f"view {index} lacks {', '.join(missing)}")
        try:
            views.append(kind(*(record[name] for name in names)))
        except ContractError as error:
            raise ContractError(f"view {index}: {error}") from error
    return tuple(views)
