"""Reading the OME-Zarr stores that dpt writes."""

from pathlib import Path
from typing import Any

from dpt._arguments import finite_array
from dpt.contracts import ContractError
from dpt.io._volumes.volume_headers import StoredVolume, parse_units

VERSION = 1


def import_zarr() -> Any:
    try:
        import zarr
    except ImportError as error:
        raise ImportError("OME-Zarr needs the extra 'zarr': install dpt-xray[zarr]") from error
    return zarr


def read_zarr(path: Path) -> StoredVolume:
    group = import_zarr().open(path, mode="r")
    if (record := group.attrs.get("dpt")) is None:
        raise ContractError(
            "it is a Zarr store that dpt did not write; convert it to TIFF, NRRD or MetaImage"
        )
    if record["version"] > VERSION:
        raise ContractError(
            f"it is version {record['version']}, but this dpt reads up to {VERSION}; upgrade dpt"
        )
    # A chunk that is absent reads as zeros. The library would look for all that the shape allows.
    if (lost := record.get("chunks", 0) - sum(map(Path.is_file, path.glob("0/c/*/*/*")))) > 0:
        raise ContractError(f"it is incomplete: {lost:,} of its chunks are missing")
    affine = finite_array("its affine", record["affine"], (4, 4))
    return StoredVolume.of(group["0"], affine, parse_units(record["units"]), record.get("line") or (1, 0))
