"""What a calibration found."""

from dataclasses import dataclass, field

from dpt._arguments import Floats
from dpt.geometry import View

ERRORS = {
    "axis_shift_pixels": ("Axis shift", "pixels"),
    "roll_deg": ("Roll", "degrees"),
    "tilt_deg": ("Tilt", "degrees"),
    "slant_deg": ("Slant", "degrees"),
}


@dataclass(frozen=True, eq=False)
class Calibration:
    """The result of `calibrate`. Printing it gives a line for each finding.

    Each finding is a change to the given views. It is 0 (or False) if the scan shows them to be right, and
    None if the scan cannot tell. In both cases it is left alone.

    Attributes:
        views: The corrected views, or the given ones if the result is not trusted.
        trusted: Whether the scan supports a calibration.
        reason: Why, or why not.
        axis_shift_pixels: How far the axis's image moves towards higher columns, in the plane of the orbit.
            It is counted in rows if the axis runs along the rows. It includes the part of a motion that is
            the same as it is.
        roll_deg: The detector's turn in its own plane, from its column step towards its row step.
        tilt_deg: The angle by which the beam leaves the plane of the orbit, from the source towards row 0's
            side. An axis that leans towards the source, or a detector at the wrong height, causes it.
        slant_deg: The detector's turn about the axis's image, with its higher columns away from the source.
        reversed: Whether the scan turned the other way from its first view.
        motion_pixels: How far the rest of the motion moves a point's image, on average over the field and the
            views.
        motion: The object's pose in each view, (V, 4, 4), if it moved. `views` includes it.
        undetermined: A sentence for each thing that the scan cannot determine.
        standard_errors: Those of the shift and the three angles, by the attributes' names, where they were
            fitted.
    """

    views: tuple[View, ...] = field(repr=False)
    trusted: bool
    reason: str
    axis_shift_pixels: float | None = None
    roll_deg: float | None = None
    tilt_deg: float | None = None
    slant_deg: float | None = None
    reversed: bool | None = None
    motion_pixels: float | None = None
    motion: Floats | None = field(default=None, repr=False)
    undetermined: tuple[str, ...] = ()
    standard_errors: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        if not self.trusted:
            return f"Not trusted, so the views are unchanged: {self.reason}"
        lines = [f"Trusted: {self.reason}"]
        if self.reversed is not None:
            lines.append(f"Direction of rotation: {'reversed' if self.reversed else 'as given'}")
        for attribute, (name, unit) in ERRORS.items():
            if (size := getattr(self, attribute)) is not None:
                error = self.standard_errors.get(attribute, 0)
                lines.append(f"{name}: {size:+.2f} +- {error:.2f} {unit}" if size else f"{name}: none found")
        if (size := self.motion_pixels) is not None:
            lines.append(f"Motion: {size:.2f} pixels on average" if size else "Motion: none found")
        return "\n".join([*lines, *(f"Left alone: {sentence}" for sentence in self.undetermined)])
