"""Reading a spectrum from a table of text."""

import re
import reprlib
import unicodedata

import numpy as np

from dpt._arguments import Floats, positive_number
from dpt._spectrum import Spectrum
from dpt.contracts import ContractError
from dpt.io._common.number_tables import one_table, read_blocks, strip_comment
from dpt.io._common.reading import PathLike, read_text, reading, warn_of

_ENDS_IN_NUMBER = re.compile(r"(^|[\s,;|\"])[-+]?[0-9][-+0-9.,e]*[\s,;|\"]*$", re.IGNORECASE)
_NAME_WITH_UNIT = re.compile(r"[^\s(\[]+(?:\s*[(\[][^)\]]*[)\]])?")
_ENERGY_NAME = re.compile(r"[(\[]?((photon.)?energ|(e|k|kev|mev|ev)(?![a-z]))", re.IGNORECASE)
# A unit after a number, as in "500 eV bins", belongs to that number and not to the column.
_ENERGY_UNIT = re.compile(r"(?<![a-z0-9])(?<![0-9] )(kev|mev|ev)(?![a-z])", re.IGNORECASE)
_PER_ENERGY = re.compile(r"(?<!energy)(?<!\be)(/|per )[km]?ev|\[kev cm", re.IGNORECASE)
_SPEKCALC_MARK = "**** CALCULATED SPECTRUM ****"
_KEV_PER_UNIT = {"kev": 1.0, "mev": 1e3, "ev": 1e-3}
_NEEDED = "two numbers, the energy and its photons, are needed"


def _parse_heading(heading: str) -> tuple[int, str | None]:
    """Return the column of energies and their unit, if any, from the line above the first row."""
    heading = heading.lstrip("#%/ ")
    names = [name for cell in re.split(r"[,;|\t]", heading) if (name := cell.strip(' "'))]
    if len(names) < 2:
        spaced = _NAME_WITH_UNIT.findall(heading)
        names = spaced if len(spaced) == 2 else [heading, ""]
    column = 1 if _ENERGY_NAME.match(names[1]) and not _ENERGY_NAME.match(names[0]) else 0
    unit = _ENERGY_UNIT.search(names[column])
    return column, unit[1].lower() if unit else None


def _check_kev(energies: Floats, photons: Floats) -> None:
    """Refuse energies with no unit that no X-ray beam has in keV."""
    present = energies[photons > 0]
    if not present.size or present.min() <= 0 or photons.min() < 0:
        return
    # A linac's spectrum in MeV has many photons under 1, which in keV would not leave the tube.
    if present.max() < 3 or (present.max() <= 25 and photons[energies < 1].sum() > 0.01 * photons.sum()):
        likely = "MeV"
    elif np.average(present, weights=photons[photons > 0]) > 7500:
        likely = "eV"
    else:
        return
    raise ContractError(
        f"its energies run from {present.min():g} to {present.max():g} with no unit, and look like {likely} "
        f"rather than keV; put the heading 'energy ({likely}), photons' above them, or one with their unit"
    )


def _parse_columns(text: str, notices: list[str]) -> tuple[list[int], Floats, Floats]:
    """Return the line, the energy in keV and the photons of each row."""
    blocks = read_blocks(text)
    table = one_table(blocks)
    rows = [line for block in blocks for line in block.lines]
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if re.search(r"\w", line)}
    above = max((number for number in lines if number < rows[0]), default=0)
    # A damaged row must not pass for a heading or a footnote, which would lose its photons.
    for number in sorted(lines.keys() - rows):
        words = strip_comment(lines[number]).strip()
        if words and (number > rows[0] or (number == above and _ENDS_IN_NUMBER.search(words))):
            raise ContractError(f"line {number} is {reprlib.repr(lines[number])}; {_NEEDED}, or a leading #")
    # SpekPy adds the part of the second column that is in characteristic lines.
    if table.shape[1] != 2 and not (table.shape[1] == 3 and "spekpy version" in text):
        raise ContractError(f"line {rows[0]} is {reprlib.repr(lines[rows[0]])}; {_NEEDED}")
    heading = lines.get(above, "")
    column, unit = _parse_heading(heading)
    energies, photons = table[:, column], table[:, 1 - column]
    if unit is None:
        _check_kev(energies, photons)
    steps = np.diff(energies)
    if _PER_ENERGY.search(heading) and steps.size and np.ptp(steps) > 0.05 * np.abs(steps).max():
        notices.append(
            "its photons are per unit of energy and its bins are uneven, but each row was taken as the "
            "photons of one bin; multiply them by the bins' widths"
        )
    return rows, _KEV_PER_UNIT[unit or "kev"] * energies, photons


def load_spectrum(path: PathLike, *, photons: float | None = None) -> Spectrum:
    """Read a spectrum from text with two columns: energy, and photons per pixel at that energy.

    Columns may be separated by spaces, tabs, commas or semicolons, below any title, heading and `#`
    comments. Energies are keV unless the heading says eV or MeV, and come first unless it names them
    second. With no unit, energies that look like eV or MeV are refused. The files of SpekPy and SpekCalc are
    read too; they hold a fluence, so give `photons`.

    Args:
        path: The file.
        photons: Scales the second column to this sum, for a file that holds only a spectrum's shape.
    """
    total = None if photons is None else positive_number("photons", photons)
    text = unicodedata.normalize("NFKC", read_text(path))
    # SpekCalc's settings come first. Their lines are left empty, so that line numbers stay true.
    settings, spekcalc, table = text.rpartition(_SPEKCALC_MARK)
    notices = []
    if total is None and (spekcalc or "spekpy version" in text):
        notices.append("it holds a fluence, which was taken as photons per pixel; give `photons` to scale it")
    with reading(path, "a spectrum"):
        rows, energies, numbers = _parse_columns("\n" * settings.count("\n") + table, notices)
        for row, energy, number in zip(rows, energies, numbers, strict=True):
            if energy < 0 or number < 0 or (energy == 0 and number > 0):
                raise ContractError(
                    f"line {row} has {number:g} photons at {energy:g} keV; "
                    "a positive energy and photons that are not negative are needed"
                )
        # Tables often begin with an empty bin at 0 keV.
        spectrum = Spectrum(energies[energies > 0], numbers[energies > 0])
        if total is not None:
            spectrum = Spectrum(spectrum.energies_kev, spectrum.photons * (total / spectrum.photons.sum()))
    warn_of(path, notices)
    return spectrum
