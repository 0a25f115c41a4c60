"""Scenes as text. A custom op takes only plain values, and text also survives pickling and export."""

import json
from collections.abc import Sequence
from dataclasses import astuple
from functools import lru_cache
from typing import Any, NamedTuple

from dpt import geometry
from dpt._arguments import one_of
from dpt.backends import Backend
from dpt.geometry import View
from dpt.projection import ProjectionSpec
from dpt.volumes import GridSpec

# The first release wrote a flag for the kind of view, and its pickled modules still open.
_FIRST_KINDS = {True: "DetectorGeometry", False: "ParallelGeometry"}


class Scene(NamedTuple):
    """What stays the same from call to call. Explicit rays have no views."""

    grid: GridSpec
    views: list[View]
    settings: dict[str, Any]
    backend: str | None


def describe_scene(
    grid: GridSpec,
    views: Sequence[View],
    integration: str,
    samples_per_ray: int,
    numerics: str | None,
    backend: Backend | str | None,
) -> str:
    spec = ProjectionSpec(
        samples_per_ray, integration=integration, numerics="exact" if numerics is None else numerics
    )
    settings = {"samples_per_ray": spec.samples_per_ray, "integration": integration, "numerics": numerics}
    listed = [(type(view).__name__, *astuple(view)) for view in views]
    chosen = None if backend is None else one_of("backend", backend, Backend)
    return json.dumps([astuple(grid), listed, settings, chosen])


@lru_cache(maxsize=16)
def parse_scene(text: str) -> Scene:
    grid, listed, settings, backend = json.loads(text)
    views = [getattr(geometry, _FIRST_KINDS.get(kind, kind))(*fields) for kind, *fields in listed]
    return Scene(GridSpec(*grid), views, settings, backend)
