import gzip
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import rectified as rf

PIXELS = np.random.default_rng(0).integers(256, size=(5, 6, 3), dtype=np.uint8)
PICTURE = Image.fromarray(PIXELS)


def pictures(folder):
    data = rf.read(folder)
    return data[data.rows].x


def png(width, height, bits, rows):
    """An RGB file, which Pillow cannot write with 16 bits."""
    parts = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, bits, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    ]
    chunks = (struct.pack(">I", len(p) - 4) + p + struct.pack(">I", zlib.crc32(p)) for p in parts)
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def deep_tiff():
    """One RGB pixel of 16 bits a value. Each tag is its number, type, count and value."""
    tags = [(256, 3, 1, 1), (257, 3, 1, 1), (258, 3, 3, 8), (262, 3, 1, 2), (273, 4, 1, 14)]
    tags += [(277, 3, 1, 3), (279, 4, 1, 6)]
    head = b"II*\0" + struct.pack("<I6HH", 20, 16, 16, 16, 1, 2, 3, len(tags))
    return head + b"".join(struct.pack("<HHII", *tag) for tag in tags) + bytes(4)


def test_folders_of_images(rng, tmp_path):
    images = rng.integers(256, size=(4, 5, 6, 3), dtype=np.uint8)
    rf.write_images(tmp_path / "cats", images[:1] + 0.4)
    rf.write_images(tmp_path / "dogs", images[1:])
    (tmp_path / "dogs" / "._000000.png").write_text("left by macOS")
    data = rf.read(tmp_path, labels="label")
    np.testing.assert_array_equal(data[data.rows].x, images, strict=True)
    assert data.cond.tolist() == ["cats", "dogs", "dogs", "dogs"]
    with pytest.raises(rf.InputError, match="not an empty folder"):
        rf.write_images(tmp_path / "dogs", images)
    Image.new("RGB", (9, 9)).save(tmp_path / "dogs" / "large.jpg")
    with pytest.raises(rf.InputError, match=r"large.jpg has size \(9, 9\)"):
        rf.read(tmp_path)


def test_idx_files(tmp_path):
    content = bytes([0, 0, 8, 3, *[0, 0, 0, 2] * 3, *range(8)])
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(content))
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 2, 7, 3]))
    data = rf.read(tmp_path, labels="label")
    assert (data.x.tolist(), data.cond.tolist()) == ([[[0, 1], [2, 3]], [[4, 5], [6, 7]]], [7, 3])
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(content[:-1]))
    with pytest.raises(rf.InputError, match="not a whole IDX file"):
        rf.read(tmp_path)


def test_links_are_followed_unless_they_loop_or_dangle(tmp_path):
    rf.write_images(tmp_path / "data" / "cats", PIXELS[None])
    rf.write_images(tmp_path / "elsewhere", 255 - PIXELS[None])
    (tmp_path / "data" / "dogs").symlink_to(tmp_path / "elsewhere")
    data = rf.read(tmp_path / "data", labels="label")
    np.testing.assert_array_equal(data[data.rows].x, [PIXELS, 255 - PIXELS])
    assert data.cond.tolist() == ["cats", "dogs"]
    for target, message in [("data", "a folder that holds it"), ("gone", "leads nowhere")]:
        (link := tmp_path / "elsewhere" / "back").symlink_to(tmp_path / target)
        with pytest.raises(rf.InputError, match=f"back is a link .*{message}"):
            rf.read(tmp_path / "data")
        link.unlink()


def test_no_picture_is_skipped_in_silence(tmp_path):
    for name in ("a.jpg", "b.jfif", "c.JPE", "d.picture", "e"):
        PICTURE.save(tmp_path / name, "JPEG")
    (tmp_path / "captions.json").write_text("{}")
    with pytest.warns(UserWarning, match=r"not read as pictures: 'd.picture', 'e'$"):
        assert len(pictures(tmp_path)) == 3
    (tmp_path / "f.HEIC").touch()
    with pytest.raises(rf.InputError, match=r"f.HEIC is in a format that cannot be read"):
        rf.read(tmp_path)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_black_on_transparent_keeps_its_shape(tmp_path, mode):
    ink = (PIXELS[..., 0] > 127).astype(np.uint8)
    if mode == "P":
        picture = Image.frombytes("P", (6, 5), ink.tobytes())
        picture.putpalette(bytes(6))
        picture.save(tmp_path / "a.png", transparency=0)
    else:
        Image.fromarray(np.dstack([0 * ink] * (len(mode) - 1) + [255 * ink])).save(
            tmp_path / "a.png"
        )
    with pytest.warns(UserWarning, match="on a white background"):
        assert (np.atleast_3d(pictures(tmp_path)[0]) == 255 * (1 - ink[..., None])).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("RGBA", "png"),
        ("CMYK", "tif"),
        ("P", "gif"),
        ("RGB", "ppm"),
        ("RGB", "bmp"),
        ("RGB", "tga"),
    ],
)
def test_opaque_pictures_keep_their_colours(tmp_path, mode, suffix):
    (PICTURE.quantize() if mode == "P" else PICTURE.convert(mode)).save(tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(pictures(tmp_path), [PIXELS])


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_pictures_are_turned_upright(tmp_path, suffix):
    exif = Image.Exif()
    exif[274] = 6  # to be turned clockwise
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / f"a.{suffix}", exif=exif)
    PICTURE.save(tmp_path / "b.png")
    np.testing.assert_array_equal(pictures(tmp_path), [PIXELS, PIXELS])
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "c.png")
    with pytest.raises(rf.InputError, match=r"c.png has size \(5, 6\)"):
        rf.read(tmp_path)


def frames(path):
    PICTURE.save(path, save_all=True, append_images=[PICTURE.rotate(180)])


def white_ink(path):
    Image.fromarray(np.dstack([np.full_like(PIXELS, 255), PIXELS[..., 0]])).save(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.png", png(1, 1, 16, bytes(range(7))), "more than 8 bits"),
        ("a.tif", deep_tiff(), "more than 8 bits"),
        ("a.ppm", b"P6 1 1 65535 " + bytes(range(6)), "more than 8 bits"),
        ("a.tif", frames, "2 pages"),
        ("a.gif", frames, "2 pages or frames"),
        ("a.png", frames, "2 pages or frames"),
        ("a.png", white_ink, "white on transparent"),
        ("a.png", png(30_000, 30_000, 8, b""), "too many pixels"),
        ("a.png", png(9, 9, 8, bytes(252))[:45], "damaged"),
        ("a.jpg", b"<html>Not found</html>", "is no picture"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_cut_is_refused_by_name(tmp_path, name, content, message):
    content(tmp_path / name) if callable(content) else (tmp_path / name).write_bytes(content)
    with pytest.raises(rf.InputError, match=f"{name} .*{message}"):
        rf.read(tmp_path)
