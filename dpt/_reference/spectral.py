"""The signal of a spectrum behind several materials, one energy at a time.

`paths` is flat (M, pixels), `table` is (E, M) attenuation per unit of path, and `response` is (E,).
"""

import numpy as np

from dpt._arguments import Floats


# region book:spectral-signal
def signal(table: Floats, response: Floats, paths: Floats, photons: Floats) -> Floats:
    paths = paths.reshape(table.shape[1], -1)
    total = np.zeros(paths.shape[1])
    for weight, attenuation in zip(photons * response, table, strict=True):
        total += weight * np.exp(-attenuation @ paths)
    return total


# endregion book:spectral-signal


def cotangents(
    table: Floats, response: Floats, seeds: Floats, paths: Floats, photons: Floats
) -> list[Floats]:
    by_paths = np.stack([-seeds * signal(table, response, paths, photons * column) for column in table.T])
    return [by_paths, response * [seeds @ np.exp(-row @ paths.reshape(len(row), -1)) for row in table]]
