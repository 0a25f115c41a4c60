"""The projector and its derivatives."""

from dpt.backends._names import BOTH_PRECISIONS, FASTEST_FIRST, Backend, Coverage, Declaration, Formula


def _row(exact: float, fast: float, *, atomic_on_cuda: bool = False) -> Declaration:
    tolerance = {"exact": exact, "fast": fast}
    ordered = Coverage(precisions=BOTH_PRECISIONS, tolerance=tolerance, reproducible=True)
    atomic = Coverage(precisions=BOTH_PRECISIONS, tolerance=tolerance, note="sums with atomics")
    cells = dict.fromkeys(Backend, ordered)
    if atomic_on_cuda:
        cells[Backend.CUDA] = atomic
    return Declaration(cells, FASTEST_FIRST)


ROWS = {
    Formula.PROJECTION: _row(1e-11, 1e-4),
    Formula.PROJECTION_POSE_VJP: _row(1e-9, 1e-2),
    Formula.PROJECTION_VOLUME_VJP: _row(1e-5, 1e-4, atomic_on_cuda=True),
    Formula.PROJECTION_SENSITIVITIES: _row(1e-9, 1e-2),
}
