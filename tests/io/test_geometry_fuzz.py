"""A damaged file is read, or refused in one line that names it. Nothing else is raised or printed."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from support.views import CALIBRATION, NIKON, RTK, as_text, random_view

from dpt import io
from dpt.contracts import ContractError
from dpt.geometry import view_to_matrix, views_to_astra

SAVED = Path(__file__).parent / "version_1"
ITK = """#Insight Transform File V1.0
Transform: Euler3DTransform_double_3_3
Parameters: 0.1 0.2 0.3 4 5 6
FixedParameters: 1 2 3 0
"""
load_views = partial(io.load_views, shape=(5, 8), spacing_mm=0.5, in_front_mm=(0, 0, 0))
load_matrices = partial(io.load_views, shape=(5, 8), source_to_detector_mm=900, in_front_mm=(0, 0, 0))
SAMPLES = {
    "rtk.xml": (load_views, RTK.encode()),
    "scan.xtekct": (load_views, NIKON.encode()),
    "camera.txt": (load_views, CALIBRATION.encode()),
    "matrix.txt": (load_matrices, as_text(view_to_matrix(random_view(0))).encode()),
    "vectors.csv": (load_views, as_text(views_to_astra(map(random_view, (0, 1))), ",").encode()),
    "views.json": (load_views, (SAVED / "views.json").read_bytes()),
    "pose.json": (io.load_pose, (SAVED / "pose.json").read_bytes()),
    "pose.tfm": (io.load_pose, ITK.encode()),
    **{path.name: (io.load_radiograph, path.read_bytes()) for path in sorted(SAVED.glob("radiograph.*"))},
}
WORDS = (
    b"",
    b"0",
    b"-1",
    b"nan",
    b"1e308",
    b"1e-320",
    b"9" * 500,
    b"[]",
    b"null",
    b'"',
    b",",
    b"\n",
    b"\xff\0",
)


def damaged(content, rng):
    start, end = np.sort(rng.integers(0, len(content), 2))
    numbers = list(re.finditer(rb"-?[0-9][0-9.]*", content))
    number, word = numbers[rng.integers(len(numbers))], WORDS[rng.integers(len(WORDS))]
    return (
        content[:start],
        content[:start] + content[end:],
        content[:end] + content[start:],
        content[:start] + rng.bytes(2) + content[start + 2 :],
        content[:start] + word + content[start:],
        content[: number.start()] + word + content[number.end() :],
    )[min(rng.integers(8), 5)]


@pytest.mark.filterwarnings("ignore::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("name", SAMPLES)
def test_a_damaged_file_is_read_or_refused_in_one_line(tmp_path, capfd, name):
    load, content = SAMPLES[name]
    path, rng, refused = tmp_path / name, np.random.default_rng(5), 0
    path.write_bytes(content)
    load(path)
    for _ in range(250):
        path.write_bytes(damaged(content, rng))
        try:
            result = load(path)
        except ContractError as error:
            refused += 1
            assert str(error).startswith(str(path)) and "\n" not in str(error) and len(str(error)) < 600
            # These would be faults of the parser, reported as if they were the file's.
            assert not isinstance(error.__cause__, AssertionError | NameError)
        else:
            numbers = [view.origin_mm for view in result] if isinstance(result, tuple) else result
            assert np.isfinite(getattr(numbers, "depths", numbers)).all()
    assert refused > 50
    assert capfd.readouterr() == ("", "")
