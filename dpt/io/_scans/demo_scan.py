"""The scan that comes with dpt."""

from importlib import resources

import numpy as np

from dpt._scan import Scan
from dpt.geometry import circular_views

_DEPTH_PER_LEVEL = np.float32(0.005)


def load_demo_scan() -> Scan:
    """Return the walnut that comes with dpt: 120 cone-beam views of 128 x 128 optical depths.

    It is reduced from a scan under CC BY 4.0: Alexander Meaney (2022), University of Helsinki,
    doi:10.5281/zenodo.6986012, by way of Yipeng Sun's copy in diffct 1.3.4.
    """
    with (resources.files("dpt") / "data" / "walnut_small.npz").open("rb") as file, np.load(file) as arrays:
        depths = arrays["levels"] * _DEPTH_PER_LEVEL
    views = circular_views(
        3.0 * np.arange(len(depths)),
        shape=depths.shape[1:],
        spacing_mm=(0.8, 0.8),
        source_to_isocentre_mm=210.66,
        source_to_detector_mm=553.74,
    )
    return Scan(depths, views)
