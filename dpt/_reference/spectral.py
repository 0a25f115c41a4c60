"""The signal of a spectrum behind several materials, one energy at a time.

`paths` is (M, pixels), `table` is (E, M) attenuation per unit of path, and `response` is (E,).
"""

import numpy as np

from dpt._arguments import Floats


# region book:spectral-signal
def signal(paths: Floats, photons: Floats, table: Floats, response: Floats) -> Floats:
    total = np.zeros(paths.shape[1])
    for weight, attenuation in zip(photons * response, table, strict=True):
        total += weight * np.exp(-attenuation @ paths)
    return total


# endregion book:spectral-signal


def path_vjp(paths: Floats, photons: Floats, table: Floats, response: Floats, seeds: Floats) -> Floats:
    return np.stack([-seeds * signal(paths, photons * column, table, response) for column in table.T])


def photon_vjp(paths: Floats, table: Floats, response: Floats, seeds: Floats) -> Floats:
    return response * np.array([seeds @ np.exp(-attenuation @ paths) for attenuation in table])
