"""Images in folders: picture files, or the IDX files of MNIST and its kin."""

import gzip
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from rectified.data.points import checked_points
from rectified.errors import InputError

_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".pgm", ".ppm")


class ImageFiles:
    """A random-access source of 8-bit pictures of one size: grey if all are, and otherwise RGB."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths, (size, _), modes = paths, _header(paths[0]), set()
        for path in paths:
            own_size, mode = _header(path)
            modes.add(mode)
            if sorted(own_size) != sorted(size):
                raise InputError(f"{path} has size {own_size}, but {paths[0]} {size}: resize them")
            if mode.startswith(("I", "F")):
                raise InputError(f"{path} has more than 8 bits a value: save the images as .npy")
        self._mode = "L" if modes <= {"1", "L", "LA"} else "RGB"

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, row: int) -> np.ndarray:
        try:
            with Image.open(self._paths[row]) as image:
                return np.asarray(ImageOps.exif_transpose(image).convert(self._mode))
        except OSError as error:
            raise InputError(f"{self._paths[row]} is damaged: {error}") from None


def _header(path: Path) -> tuple[tuple[int, int], str]:
    with Image.open(path) as image:
        return image.size, image.mode


def read_idx(path: Path) -> np.ndarray:
    """The unsigned bytes in an IDX file, which may be gzipped."""
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(content, ">u4", content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise InputError(f"{path} is not a whole IDX file of bytes: {error}") from None


def read_folder(folder: Path) -> tuple[Any, np.ndarray | None]:
    """The training images, and their labels: IDX's, or the names of the folders they are in."""
    images, labels = (sorted(folder.glob(f"train-{kind}?idx*")) for kind in ("images", "labels"))
    if images:
        return read_idx(images[0]), read_idx(labels[0]) if labels else None
    paths = sorted(
        path
        for path in (found.relative_to(folder) for found in folder.rglob("*"))
        if path.suffix.lower() in _SUFFIXES and not any(part[0] == "." for part in path.parts)
    )
    if not paths:
        raise InputError(f"{folder} holds neither pictures nor a train-images-idx3-ubyte file")
    names = [path.parent.as_posix() for path in paths]
    return ImageFiles([folder / path for path in paths]), None if "." in names else np.array(names)


def is_image(shape: tuple[int, ...]) -> bool:
    """Whether points of this shape are grey or RGB pictures."""
    return len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3))


def require_no_images(folder: Path) -> None:
    """Refuse a folder in which new pictures would replace old ones, or be scored with them."""
    if folder.is_file() or any(folder.glob("*")):
        raise InputError(f"{folder} is not an empty folder, and is left as it is")


def write_images(folder: str | os.PathLike[str], images: Any) -> None:
    """Write values from 0 to 255 as numbered PNG files in a new folder, as FID tools read them."""
    folder, images = Path(folder), checked_points(images, "the images")
    if not is_image(images.shape[1:]):
        raise InputError(f"points of shape {images.shape[1:]} are not grey or RGB pictures")
    require_no_images(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(images):
        pixels = np.rint(image.clip(0, 255)).astype(np.uint8)
        grey = pixels.shape[2:] == (1,)
        Image.fromarray(pixels[..., 0] if grey else pixels).save(folder / f"{number:06}.png")
