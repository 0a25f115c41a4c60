"""Which method finds the spanning trees of point clouds."""

import math

from dpt.backends._names import Backend

# Where Borůvka's method overtakes Prim's on Gaussian clouds, which fill their dimensions and so are the k-d
# tree's worst ordinary case: at this many points, up to this many dimensions, and by this factor later for
# each further one. `examples/benchmarks/point_persistence.py --only methods` measures them.
_SIMD_CROSSOVER = (5000, 4, 1.65)
_THREAD_CROSSOVER = (800, 3, 1.3)
# Not measured: Prim's method gives a cloud one block, so a few large clouds would leave most of a GPU idle.
_CUDA_FEW_CLOUDS, _CUDA_LARGE_CLOUD = 16, 4096


def point_method(backend: Backend, batch: int, points: int, dimensions: int) -> str:
    """Return "prim" or "boruvka", whichever finds the spanning trees of such clouds sooner."""
    if backend is Backend.CUDA and batch < _CUDA_FEW_CLOUDS and points > _CUDA_LARGE_CLOUD:
        return "boruvka"
    least, few_dimensions, factor = _SIMD_CROSSOVER if backend is Backend.SIMD else _THREAD_CROSSOVER
    overtaken = points > least and math.log(points / least, factor) > dimensions - few_dimensions
    return "boruvka" if overtaken else "prim"
