"""Writing a stack of radiographs in the format that a file name asks for."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dpt._whole_files import check_writable, whole_file
from dpt.cli._pictures import radiograph_pictures
from dpt.contracts import ContractError
from dpt.geometry import View
from dpt.io import save_radiograph
from dpt.io._common.reading import suffix
from dpt.io._images.radiograph_writing import picture_chunks

PICTURES = (".png", ".gif")
ARRAYS = (".tif", ".tiff", ".npy")
DEPTHS = (*ARRAYS, ".dcm")
_FRAME_MS = 80


def check_output(path: str, inputs: Sequence[str | None], extensions: Sequence[str]) -> Path:
    """Refuse an output before the work starts, above all one that would replace an input."""
    target = check_writable(path)
    if suffix(target) not in extensions:
        raise ContractError(
            f"cannot write {target}; a name ending in one of {', '.join(extensions)} is needed"
        )
    if target.exists() and any(name and Path(name).exists() and target.samefile(name) for name in inputs):
        raise ContractError(f"cannot write {target}, which is also an input")
    return target


def _save_pngs(pictures: Sequence[NDArray], views: Sequence[View] | None, path: Path) -> str:
    digits = max(3, len(str(len(pictures) - 1)))
    numbered = [path.with_stem(f"{path.stem}_{index:0{digits}}") for index in range(len(pictures))]
    paths = numbered if len(pictures) > 1 else [path]
    # No picture takes its place until all are drafted.
    with ExitStack() as drafts:
        for index, (picture, target) in enumerate(zip(pictures, paths, strict=True)):
            chunks = picture_chunks(picture, views[index] if views else None)
            Image.fromarray(picture).save(drafts.enter_context(whole_file(target)), pnginfo=chunks)
    return f"{paths[0]} to {paths[-1].name}" if len(paths) > 1 else str(path)


def save_images(images: NDArray, views: Sequence[View] | None, path: Path) -> str:
    """Write (V, rows, columns), and return the names written. Without views they are not marked as depths."""
    squeezed = images if len(images) > 1 else images[0]
    if suffix(path) == ".png":
        return _save_pngs(list(radiograph_pictures(images)), views, path)
    if suffix(path) == ".gif":
        pictures = [Image.fromarray(picture) for picture in radiograph_pictures(images)]
        film = {"save_all": True, "append_images": pictures[1:], "duration": _FRAME_MS, "loop": 0}
        with whole_file(path) as draft:
            pictures[0].save(draft, None, **(film if len(pictures) > 1 else {}))
    elif suffix(path) == ".npy":
        with whole_file(path) as draft, draft.open("wb") as file:
            np.save(file, squeezed)
    elif views is None:
        import tifffile

        with whole_file(path) as draft:
            tifffile.imwrite(draft, squeezed, photometric="minisblack")
    else:
        save_radiograph(images, views, path)
    return str(path)
