"""Reading a spectrum from a table of text."""

import re
import reprlib
import unicodedata

import numpy as np

from dpt._arguments import Floats, positive_number
from dpt._limits import Limit
from dpt._spectrum import Spectrum
from dpt.contracts import ContractError
from dpt.io._common.number_tables import count_rows, one_table, read_blocks, strip_comment
from dpt.io._common.reading import PathLike, note, noting, read_text, reading, warn_of

_ENDS_IN_NUMBER = re.compile(r"(^|[\s,;|\"])[-+]?[0-9][-+0-9.,e]*[\s,;|\"]*$", re.IGNORECASE)
_NAME_WITH_UNIT = re.compile(r"[^\s(\[]+(?:\s*[(\[][^)\]]*[)\]])?")
_ENERGY_NAME = re.compile(r"energ|\b[km]?ev\b|^[(\[]?[ek](?![a-z])", re.IGNORECASE)
_AMOUNT_NAME = re.compile(
    r"fluence|flux|count|intensit|weight|probab|yield|spectrum|photons|/[km]?ev|^d?n\b", re.IGNORECASE
)
# A unit after a number, as in "500 eV bins", belongs to that number and not to the column.
_ENERGY_UNIT = re.compile(r"(?<![a-z0-9])(?<![0-9] )(kev|mev|ev)(?![a-z])", re.IGNORECASE)
_PER_ENERGY = re.compile(r"(?<!energy)(?<!\be)(/|per )[km]?ev|\[kev cm", re.IGNORECASE)
_SPEKCALC_MARK = "**** CALCULATED SPECTRUM ****"
_KEV_PER_UNIT = {"kev": 1.0, "mev": 1e3, "ev": 1e-3}
_NEEDED = "two numbers, the energy and its photons, are needed"


def _parse_heading(heading: str, table: Floats) -> tuple[int, str | None, str]:
    """Return the column of energies, their unit if any, and the other column's name."""
    heading = heading.lstrip("#%/ ")
    names = [name for cell in re.split(r"[,;|\t]", heading) if (name := cell.strip(' "'))]
    if len(names) < 2:
        names = max(
            re.split(r"\s{2,}", heading.strip()),
            _NAME_WITH_UNIT.findall(heading),
            key=lambda found: len(found) == 2,
        )
    # "Energy fluence" and "photons per keV" are amounts.
    scores = [-1 if _AMOUNT_NAME.search(name) else int(bool(_ENERGY_NAME.search(name))) for name in names]
    if len(names) == 2 and scores[0] != scores[1]:
        column = int(scores[1] > scores[0])
    else:
        names, column, rises = [heading, ""], 0, [(np.diff(one) > 0).all() for one in table.T]
        if len(table) > 2 and rises[1] and not rises[0] and (np.diff(table[:, 0]) > 0).any():
            raise ContractError(
                "only its second column rises steadily, as energies do, and no heading says which is which; "
                "put 'photons, energy (keV)' or 'energy (keV), photons' above them"
            )
    unit = _ENERGY_UNIT.search(names[column])
    return column, unit[1].lower() if unit else None, names[1 - column]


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


def _parse_columns(text: str) -> tuple[list[int], Floats, Floats]:
    """Return the line, the energy in keV and the photons of each row."""
    Limit.ENERGIES.check(count_rows(text), "it")
    table, rows = one_table(found := read_blocks(text)), [row.line for row in found]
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
    column, unit, amount = _parse_heading(heading, table)
    energies, photons = table[:, column], table[:, 1 - column]
    if unit is None:
        _check_kev(energies, photons)
    order = np.argsort(energies)
    steps, widths = np.diff(energies[order]), np.ones(len(order))
    if _PER_ENERGY.search(heading) and steps.size and np.ptp(steps) > 0.05 * steps.max():
        widths[order] = np.gradient(energies[order])
        note("its photons are per unit of energy in uneven bins, and were weighted by width")
    photons = photons * widths
    if re.search(r"(?i)energy[ _](fluence|flux)", amount):
        photons = photons / np.where(energies > 0, energies, np.inf)
        note(f"its column {amount[:40]!r} was divided by the energies, to give photons")
    return rows, _KEV_PER_UNIT[unit or "kev"] * energies, photons


def load_spectrum(path: PathLike, *, photons: float | None = None) -> Spectrum:
    """Read a spectrum from text with two columns: energy, and photons per pixel at that energy.

    Columns may be separated by spaces, tabs, commas or semicolons, below any title, heading and `#`
    comments. Energies are keV unless the heading says eV or MeV, and come first unless it says otherwise.
    With no unit, energies that look like eV or MeV are refused. The files of SpekPy and SpekCalc are read
    too; they hold a fluence, so give `photons`.

    Args:
        path: The file.
        photons: Scales the second column to this sum, for a file that holds only a spectrum's shape.
    """
    total = None if photons is None else positive_number("photons", photons)
    text = unicodedata.normalize("NFKC", read_text(path))
    # SpekCalc's settings come first. Their lines are left empty, so that line numbers stay true.
    settings, spekcalc, table = text.rpartition(_SPEKCALC_MARK)
    with reading(path, "a spectrum"), noting() as notices:
        if total is None and (spekcalc or "spekpy version" in text):
            note("it holds a fluence, which was taken as photons per pixel; give `photons` to scale it")
        rows, energies, numbers = _parse_columns("\n" * settings.count("\n") + table)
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
