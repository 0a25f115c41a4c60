"""Writing a volume that is in memory, as one slab."""

import numpy as np

from dpt._whole_files import PathLike, check_ending, whole_file
from dpt.io._slabs.stores import RAW_FORMATS, RawStore
from dpt.volumes import Volume, require_volume


def save_volume(volume: Volume, path: PathLike) -> None:
    """Write a volume with its geometry and units, whole or not at all.

    Args:
        volume: Its values keep their type, except that bool becomes uint8 and FP16 becomes FP32.
        path: Ends in .nii, .nii.gz, .nrrd, .mha, .tif or .tiff. A sheared grid comes back from each, but
            NIfTI and TIFF warn that other programs may not see the shear.
    """
    dtype, ending = require_volume(volume).values.dtype, check_ending(path, RAW_FORMATS, "a volume")
    if dtype.kind in "bf":
        dtype = np.dtype("u1" if dtype.kind == "b" else "f4" if dtype.itemsize <= 4 else "f8")
    with whole_file(path) as draft:
        store = RawStore(draft, draft.parent, volume.grid, volume.units, dtype)
        store.create(0)
        store.write(tuple(slice(0, size) for size in volume.grid.shape), volume.values, durably=False)
        store.finish(compresses=ending in (".nii.gz", ".nrrd")).replace(draft)
