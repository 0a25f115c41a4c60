"""DICOM's letters for directions in the patient (PS3.3 C.7.6.1.1.1), as vectors in LPS."""

import re

import numpy as np
from numpy.typing import ArrayLike

from dpt._arguments import Floats
from dpt.io._common.dicom_files import Tags

AXES = dict(zip("LPHRAF", np.vstack([np.eye(3), -np.eye(3)]), strict=True))
# A quadruped's directions along the trunk. Those of its limbs and head have no fixed axis.
_QUADRUPED = {"LE": "L", "RT": "R", "CR": "H", "CD": "F", "D": "P", "V": "A"}
# The side of the patient that is up: supine, prone, and lying on the right or the left side.
_SIDE_UP = {"S": "A", "P": "P", "DR": "L", "DL": "R"}


def find_table_axes(position: str) -> Floats | None:
    """Return the table top's axes (IEC 61217) in the patient's frame, as columns, for a code such as HFS."""
    if not (match := re.fullmatch("([HFLRAP])F(S|P|DR|DL)", position)):
        return None
    first, up = AXES[match[1]], AXES[_SIDE_UP[match[2]]]
    return None if first @ up else np.column_stack([np.cross(first, up), first, up])


def spell_direction(direction: ArrayLike) -> str:
    """Return the letters for a unit vector, the main one first."""
    parts = {letter: axis @ direction for letter, axis in AXES.items()}
    return "".join(letter for letter in sorted(parts, key=lambda key: -parts[key]) if parts[letter] > 0.05)


def read_orientation(tags: Tags) -> Floats | None:
    """Return rough unit vectors along the rows and down the columns, (2, 3), or None if they are unknown."""
    words = tags.words("PatientOrientation")
    if tags.word("AnatomicalOrientationType") == "QUADRUPED":
        words = [re.sub("LE|RT|CR|CD|.", lambda term: _QUADRUPED.get(term[0], "?"), word) for word in words]
    if len(words) != 2 or not all(re.fullmatch("[LPHRAF]+", word) for word in words):
        return None
    directions = np.array(
        [sum(AXES[letter] / 2**place for place, letter in enumerate(word)) for word in words]
    )
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)
