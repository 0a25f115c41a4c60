"""The names of a scan's flaws, apart so that the command's help can list them without loading the model."""

#: The flaws in the order in which they are corrected: the detector's first, and then the source's.
FLAWS = (
    "zingers",
    "bad pixels",
    "rings",
    "geometry",
    "motion",
    "drift",
    "scatter",
    "hardening",
    "truncation",
)
