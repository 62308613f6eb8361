"""Images in folders: picture files, or the IDX files of MNIST and its kin."""

import gzip
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from warnings import warn

import numpy as np
from PIL import Image, ImageOps

from rectified.columns import listed
from rectified.data.points import checked_points
from rectified.data.writing import entries
from rectified.errors import InputError

_PICTURES = ".png .apng .jpg .jpeg .jpe .jfif .bmp .webp .tif .tiff .gif .pbm .pgm .ppm .pnm .tga"
# Pillow cannot open these, or may cut them to 8 bits without a sign.
_OTHER_PICTURES = ".avif .heic .heif .jxl .jp2 .j2k .exr .hdr .psd .dcm .dng .cr2 .cr3 .nef .arw"
_NOTES = ".txt .md .csv .tsv .json .jsonl .xml .yaml .yml .parquet .npy .npz .db .ini"
_BITS_PER_SAMPLE = 258  # a TIFF tag


class ImageFiles:
    """A random-access source of 8-bit pictures of one size: grey if all are, and otherwise RGB."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths, modes = paths, set()
        with _opened(paths[0]) as image:
            self._size = ImageOps.exif_transpose(image).size
        for path in paths:
            with _opened(path) as image:
                modes.add(image.mode)
                if sorted(image.size) != sorted(self._size):  # it may yet be turned upright
                    raise self._wrong_size(path, image.size)
                if _is_deep(image):
                    raise InputError(
                        f"{path} has more than 8 bits a value: save the images as .npy"
                    )
                # A camera's JPEG may carry a preview as a second frame.
                if image.format != "MPO" and (frames := getattr(image, "n_frames", 1)) > 1:
                    raise InputError(f"{path} has {frames} pages or frames: save each as a file")
        self._mode = "L" if modes <= {"1", "L", "LA"} else "RGB"

    def _wrong_size(self, path: Path, size: tuple[int, int]) -> InputError:
        return InputError(f"{path} has size {size}, but {self._paths[0]} {self._size}: resize them")

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, row: int) -> np.ndarray:
        with _opened(path := self._paths[row]) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.size != self._size:
                raise self._wrong_size(path, upright.size)
            return np.asarray(_on_white(upright, path).convert(self._mode))


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{path} has too many pixels: resize it") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"{path} is damaged, or is no picture: {error}") from None


def _is_deep(image: Any) -> bool:
    """Whether the file has more than 8 bits a value. In colour, Pillow's mode does not show it."""
    decoding = image.tile[0].args if image.tile else ""
    return (
        image.mode.startswith(("I", "F"))
        or (image.format == "PNG" and ";16" in decoding)
        or (image.format == "TIFF" and max(image.tag_v2.get(_BITS_PER_SAMPLE, [1])) > 8)
        or (image.format == "PPM" and isinstance(decoding[-1], int) and decoding[-1] > 255)
    )


def _on_white(image: Image.Image, path: Path) -> Image.Image:
    """The picture as a page would show it, since the colour under a transparent pixel is junk."""
    if not image.has_transparency_data:
        return image
    image = image.convert("RGBA")
    opacity = np.asarray(image)[..., 3]
    if opacity.min() == 255:
        return image
    shown = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if np.ptp(opacity) and np.asarray(shown).min() == 255:
        raise InputError(f"{path} is white on transparent: save it with a background")
    warn("transparent pictures are read as if on a white background", stacklevel=1)
    return shown


def read_idx(path: Path) -> np.ndarray:
    """The unsigned bytes in an IDX file, which may be gzipped."""
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if content[:3] != b"\0\0\x08":
            raise ValueError("it does not start as one")
        shape = np.frombuffer(content, ">u4", content[3], offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise InputError(f"{path} is not a whole IDX file of bytes: {error}") from None


def _files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every file that is not hidden, through links too."""
    if (real := folder.resolve()) in above:
        raise InputError(f"{folder} is a link to a folder that holds it: remove the link")
    for path in folder.iterdir():
        if path.name.startswith("."):
            continue
        if not path.exists():
            raise InputError(f"{path} is a link that leads nowhere: mend it, or remove it")
        yield from _files(path, (*above, real)) if path.is_dir() else [path]


def _pictures(folder: Path) -> list[Path]:
    """The pictures in a folder. Any other file that may be one is named."""
    pictures, unknown = [], []
    for path in sorted(_files(folder)):
        if (suffix := path.suffix.lower()) in _OTHER_PICTURES.split():
            raise InputError(f"{path} is in a format that cannot be read: save it as PNG")
        if suffix in _PICTURES.split():
            pictures.append(path)
        elif suffix not in _NOTES.split():
            unknown.append(str(path.relative_to(folder)))
    if unknown:
        warn(f"these files in {folder} are not read as pictures: {listed(unknown)}", stacklevel=2)
    return pictures


def read_folder(folder: Path) -> tuple[Any, np.ndarray | None]:
    """The training images, and their labels: IDX's, or the names of the folders they are in."""
    images, labels = (sorted(folder.glob(f"train-{kind}?idx*")) for kind in ("images", "labels"))
    if images:
        return read_idx(images[0]), read_idx(labels[0]) if labels else None
    paths = _pictures(folder)
    if not paths:
        raise InputError(f"{folder} holds neither pictures nor a train-images-idx3-ubyte file")
    names = [path.parent.relative_to(folder).as_posix() for path in paths]
    return ImageFiles(paths), None if "." in names else np.array(names)


def is_image(shape: tuple[int, ...]) -> bool:
    """Whether points of this shape are grey or RGB pictures."""
    return len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3))


def require_no_images(folder: Path) -> None:
    """Refuse a folder in which new pictures would replace old ones, or be scored with them."""
    if folder.is_file() or entries(folder):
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
