"""Writing a volume that is in memory."""

from collections.abc import Iterable
from typing import Unpack

import numpy as np

from dpt._whole_files import PathLike, whole_file, whole_folder
from dpt.geometry import View
from dpt.io._slabs.export import Export, ExportKeywords
from dpt.io._volumes.volume_headers import VolumeHeader
from dpt.volumes import Volume, require_volume


def save_volume(
    volume: Volume,
    path: PathLike,
    *,
    views: View | Iterable[View] | None = None,
    **keywords: Unpack[ExportKeywords],
) -> None:
    """Write a volume with its geometry and units, whole or not at all.

    Args:
        volume: Without `dtype`, its values keep their type; bool becomes uint8 and FP16 becomes FP32.
        path: Ends in .nii, .nii.gz, .nrrd, .mha, .tif or .tiff; or for a folder, in .zarr or .dcm. A folder
            is replaced only if dpt wrote all that it holds.
        format: "dicom" or "tiff-slices", for a folder of any name with a CT series or numbered TIFFs. The
            series has axial slices of 16 bits, and by default holds HU as whole numbers.
        dtype: "uint8" or "uint16". The file records the window, and `load_volume` undoes it.
        window: The values, in the volume's units, of the lowest and the highest whole number. Those outside
            are clipped, and counted in a notice. The default is from the least value to the greatest.
        isocentre_mm: Where the scan's isocentre, the origin of `views`, was in the planning CT, in LPS.
        patient_position: How the patient lay in the scan, as DICOM's code: "HFS", "FFP", "HFDR" and so on.
            The file is then in the patient's LPS. With `isocentre_mm`, the default is the planning CT's.
        planning_ct: A DICOM file or folder, whose patient, study and frame of reference a series takes.
        energy_kev: The energy at which the values hold, for the header's comment.
        views: Those that the volume was reconstructed from, for `isocentre_mm` and `patient_position`.
    """
    own = require_volume(volume).values.dtype
    if own.kind in "bf":
        own = np.dtype("u1" if own.kind == "b" else "f4" if own.itemsize <= 4 else "f8")
    export = Export(path, **keywords)
    export.check_target()
    header = VolumeHeader(export.place(volume.grid, views), volume.units, own.newbyteorder("<"))
    with (whole_folder if export.is_folder else whole_file)(path) as draft:
        export.write(draft.parent, header, volume.values.__getitem__, is_streamed=False).replace(draft)
