"""A small scan with known depths, and writers for the formats that hold it."""

import h5py
import numpy as np
import tifffile

from dpt._arguments import ceil_div
from dpt.geometry import circular_views

ANGLES = 30.0 * np.arange(12)
CONE = {"source_to_isocentre_mm": 200, "source_to_detector_mm": 500}
VIEWS = circular_views(ANGLES, shape=(5, 8), spacing_mm=(0.5, 0.25), **CONE)
# Linear across the detector, so that the mean of a pixel's neighbours is its own value.
DEPTHS = np.tensordot((0.1, 0.02, 0.03), np.indices((12, 5, 8)), 1)
DARK = 100 + np.arange(40.0).reshape(5, 8)
FLAT = DARK + np.random.default_rng(0).uniform(40000, 50000, (5, 8))
COUNTS = DARK + (FLAT - DARK) * np.exp(-DEPTHS)


def write_folder(folder, images=COUNTS, name="{}.tif"):
    folder.mkdir(exist_ok=True)
    for number, image in enumerate(images, 1):
        tifffile.imwrite(folder / name.format(number), np.rint(image).astype(np.uint16))
    return folder


def write_hdf5(path, datasets, attributes=()):
    """Write the datasets that are not None, and then (path, key, value) attributes."""
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            if values is not None:
                file[name] = values
        for name, key, value in attributes:
            file[name].attrs[key] = value
    return path


def write_exchange(path, theta=ANGLES, attributes=(), records=None, **images):
    exchange = {"data": COUNTS, "data_white": [FLAT] * 2, "data_dark": [DARK], "theta": theta} | images
    return write_hdf5(
        path,
        {f"exchange/{name}": values for name, values in exchange.items()} | (records or {}),
        [(f"exchange/{name}", key, value) for name, key, value in attributes],
    )


def write_compound_file(path, streams, *, scattered=False):
    """Write {"storage/stream": bytes} in Microsoft's [MS-CFB] format, version 3.

    If `scattered`, the sectors of each stream are swapped in pairs, as in a file that grew piece by piece.
    """
    free, end, table_mark = 0xFFFFFFFF, 0xFFFFFFFE, 0xFFFFFFFD
    sectors, table, small_sectors, small_table = [], [], [], []

    def add(content, blocks, links, size):
        count, first = ceil_div(len(content), size), len(blocks)
        places = [first + (k ^ 1 if scattered and k ^ 1 < count else k) for k in range(count)]
        blocks += [b""] * count
        links += [end] * count
        for k, (place, following) in enumerate(zip(places, [*places[1:], end], strict=False)):
            blocks[place], links[place] = content[k * size : (k + 1) * size].ljust(size, b"\0"), following
        return places[0] if places else end

    def pack(numbers, length):
        return np.array([*numbers, *[free] * (-len(numbers) % length)], "<u4").tobytes()

    # Each entry is [name, type, right sibling, child, first sector, size].
    entries, numbers = [["Root Entry", 5, free, free, end, 0]], {(): 0}
    for name, content in streams.items():
        parts = tuple(name.split("/"))
        for key in (parts[: depth + 1] for depth in range(len(parts))):
            if key not in numbers:
                parent, numbers[key] = entries[numbers[key[:-1]]], len(entries)
                entries.append([key[-1], 2 if key == parts else 1, parent[3], free, 0, 0])
                parent[3] = numbers[key]
        store = (small_sectors, small_table, 64) if len(content) < 4096 else (sectors, table, 512)
        entries[numbers[parts]][4:] = add(content, *store), len(content)
    entries[0][4:] = add(b"".join(small_sectors), sectors, table, 512), 64 * len(small_sectors)
    small_start = add(pack(small_table, 128), sectors, table, 512)
    directory = b"".join(
        name.encode("utf-16-le").ljust(64, b"\0")
        + bytes([2 * len(name) + 2, 0, kind, 1])
        + pack([free, right, child], 1)
        + bytes(36)
        + pack([start, size, 0], 1)
        for name, kind, right, child, start, size in entries
    )
    directory_start = add(directory, sectors, table, 512)
    table_sectors = range(len(table), len(table) + ceil_div(len(table), 127))
    header = bytes.fromhex("d0cf11e0a1b11ae1") + bytes(16) + bytes.fromhex("3e000300feff09000600") + bytes(6)
    header += pack([0, len(table_sectors), directory_start, 0, 4096, small_start], 1)
    header += pack([ceil_div(len(small_table), 128), end, 0], 1) + pack(table_sectors, 109)
    path.write_bytes(header + b"".join(sectors) + pack(table + [table_mark] * len(table_sectors), 128))
    return path


def write_txrm(path, counts, records=None, *, scattered=False):
    """Write a cone beam as a Zeiss Versa does. Records are FP32 unless they are integers or bytes."""
    count, rows, columns = counts.shape
    usual = {
        "ImageInfo/NoOfImages": count,
        "ImageInfo/ImagesTaken": count,
        "ImageInfo/ImageHeight": rows,
        "ImageInfo/ImageWidth": columns,
        "ImageInfo/DataType": 5,
        "ImageInfo/XrayGeometry": 1,
        "ImageInfo/Angles": np.arange(count) * 360 / count,
        "ImageInfo/StoRADistance": np.full(count, -200.0),
        "ImageInfo/DtoRADistance": np.full(count, 300.0),
        "ImageInfo/PixelSize": 200.0,
        "ReferenceData/DataType": 10,
        "ReferenceData/Image": np.full((rows, columns), 50000.0),
    }
    images = {
        f"ImageData{index // 100 + 1}/Image{index + 1}": np.rint(image).astype("<u2").tobytes()
        for index, image in enumerate(counts)
    }
    streams = {
        name: value
        if isinstance(value, bytes)
        else np.array(value, "<i4" if isinstance(value, int) else "<f4").tobytes()
        for name, value in (usual | images | (records or {})).items()
        if value is not None
    }
    return write_compound_file(path, streams, scattered=scattered)
