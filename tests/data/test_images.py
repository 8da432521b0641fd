"""Image files are decoded as a viewer shows them, or refused with the cause."""

import os
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from megatron_opdv.data.images import image_size, load_image
from megatron_opdv.errors import RowError, UserError
from tests.data.samples import encoded, noise, seeded

pytestmark = pytest.mark.fast

# How a camera stores an upright picture under each EXIF orientation: which side row 0 and column 0 are.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: a[:, ::-1].swapaxes(0, 1),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: a[::-1].swapaxes(0, 1),
}


def pixels(data):
    """Decode an image file's bytes, and return the RGB values of its top row."""
    return np.asarray(load_image(data))[0].tolist()


def strip(mode, values):
    """Return an image of one row, with these pixel values."""
    image = Image.new(mode, (len(values), 1))
    image.putdata(values)
    return image


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_exif_rotation_is_applied_once(format, orientation, tmp_path):
    upright = np.asarray(noise(3, 2).resize((48, 32), Image.Resampling.NEAREST))
    exif = Image.Exif()
    exif[274] = orientation
    options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}
    options["AVIF"] = {"quality": 100, "subsampling": "4:4:4"}
    options["HEIF"] = {"quality": -1, "chroma": 444, "matrix_coefficients": 0}
    path = tmp_path / "photo"
    Image.fromarray(STORED[orientation](upright)).save(
        path, format, exif=exif.tobytes(), **options.get(format, {})
    )
    assert image_size(path) == (48, 32)
    image = ImageOps.exif_transpose(load_image(path))  # as transformers' loader does again
    assert np.abs(np.asarray(image).astype(int) - upright).max() <= 3


def test_transparency_lies_over_white():
    rgba = strip("RGBA", [(200, 0, 0, 255), (0, 0, 0, 0), (0, 0, 100, 51)])
    assert pixels(encoded(rgba)) == [[200, 0, 0], [255, 255, 255], [204, 204, 224]]
    assert pixels(encoded(strip("LA", [(10, 255), (10, 0)]))) == [[10] * 3, [255] * 3]
    keyed = encoded(strip("RGB", [(1, 2, 3), (4, 5, 6)]), transparency=(4, 5, 6))
    assert pixels(keyed) == [[1, 2, 3], [255] * 3]


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_palette(format):
    image = strip("P", [0, 1, 2])
    image.putpalette([9, 8, 7, 200, 100, 0, 1, 1, 1])
    assert pixels(encoded(image, format, transparency=2)) == [[9, 8, 7], [200, 100, 0], [255] * 3]


def test_grey_bilevel_and_cmyk():
    assert pixels(encoded(strip("L", [0, 77]))) == [[0] * 3, [77] * 3]
    assert pixels(encoded(strip("1", [0, 1]))) == [[0] * 3, [255] * 3]
    inks = strip("CMYK", [(255, 0, 0, 0), (0, 0, 0, 255), (0, 0, 0, 0)])
    assert pixels(encoded(inks, "TIFF")) == [[0, 255, 255], [0] * 3, [255] * 3]
    assert pixels(encoded(Image.new("CMYK", (1, 1), (0, 255, 255, 0)), "JPEG", quality=100)) == [[255, 0, 0]]


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bit_grey_is_scaled_not_clipped(format):
    image = Image.fromarray(np.array([[0, 100 * 257, 65535]], dtype=np.uint16))
    assert pixels(encoded(image, format)) == [[0] * 3, [100] * 3, [255] * 3]


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_sensor_values_in_a_16_bit_file_fill_the_range(bits, format):
    white = 2**bits - 1
    image = Image.fromarray(np.array([[0, white // 3, white]], dtype=np.uint16))
    assert pixels(encoded(image, format)) == [[0] * 3, [85] * 3, [255] * 3]


def colour_png_of_16_bits(values):
    """Return a PNG file of one row of 16-bit RGB or RGBA values. Pillow cannot write one."""

    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    colour_type = 2 if len(values[0]) == 3 else 6
    header = b"IHDR" + struct.pack(">IIBBBBB", len(values), 1, 16, colour_type, 0, 0, 0)
    body = b"IDAT" + zlib.compress(b"\0" + np.array(values, dtype=">u2").tobytes())
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(body) + chunk(b"IEND")


@pytest.mark.parametrize("alpha", [[], [65535]])
@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_sensor_values_in_a_colour_file_fill_the_range(bits, alpha):
    white = 2**bits - 1
    data = colour_png_of_16_bits([[white, white // 3, 0, *alpha], [0, 0, white, *alpha]])
    assert pixels(data) == [[255, 85, 0], [0, 0, 255]]


def test_signed_and_large_values_are_not_clipped():
    signed = Image.fromarray(np.array([[-1024, 341, 3071]], dtype=np.int32))
    assert pixels(encoded(signed, "TIFF")) == [[0] * 3, [85] * 3, [255] * 3]
    large = Image.fromarray(np.array([[0, 1e5, 3e5]], dtype=np.float32))
    assert pixels(encoded(large, "TIFF")) == [[0] * 3, [85] * 3, [255] * 3]


def test_an_image_that_does_not_fit_in_memory_is_named_and_never_skipped(tmp_path, monkeypatch):
    def no_memory(*arguments):
        raise MemoryError

    noise(8, 8).save(tmp_path / "big.png")
    monkeypatch.setattr(Image.Image, "convert", no_memory)
    with pytest.raises(UserError, match=r"line 3: image .*big\.png' is too large for the memory") as caught:
        load_image(tmp_path / "big.png", "line 3")
    assert not isinstance(caught.value, RowError)


def test_16_bit_transparency_and_floats():
    deep = Image.fromarray(np.array([[1000, 100 * 257]], dtype=np.uint16))
    assert pixels(encoded(deep, transparency=1000)) == [[255] * 3, [100] * 3]
    floats = Image.fromarray(np.array([[np.nan, 0.2, 1]], dtype=np.float32))
    assert pixels(encoded(floats, "TIFF")) == [[0] * 3, [51] * 3, [255] * 3]


def test_colour_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # With the red and blue primaries exchanged, what is stored as red shows as blue.
    swapped = srgb.replace(b"rXYZ", b"@@@@").replace(b"bXYZ", b"rXYZ").replace(b"@@@@", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    red = strip("RGB", [(200, 50, 10)])
    assert np.allclose(pixels(encoded(red, icc_profile=swapped)), [[10, 50, 200]], atol=1)
    assert np.allclose(pixels(encoded(red.convert("RGBA"), icc_profile=swapped)), [[10, 50, 200]], atol=1)
    assert pixels(encoded(red, icc_profile=srgb)) == [[200, 50, 10]]
    assert pixels(encoded(red, icc_profile=b"broken")) == [[200, 50, 10]]
    assert pixels(encoded(strip("L", [77]), icc_profile=swapped)) == [[77] * 3]


def png_claiming_size(width, height):
    """Return a PNG file of one pixel, whose header claims this size."""
    data = encoded(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_size_needs_no_pixels_and_bombs_are_refused():
    assert image_size(png_claiming_size(16320, 12240)) == (16320, 12240)
    for side in (16_000, 100_000):
        for read in (image_size, load_image):
            with pytest.raises(RowError, match="more than 250,000,000 pixels"):
                read(png_claiming_size(side, side))


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("gone.png", lambda path: None, "does not exist"),
        ("C:/photos/a.png", lambda path: None, "Windows drive"),
        ("folder", os.mkdir, "is a folder"),
        ("pipe", os.mkfifo, "is a folder or a device"),
        ("empty.png", lambda path: path.touch(), "is empty"),
        ("program.png", lambda path: noise(8, 8).save(path, "EPS"), "not one of JPEG"),
        ("cut.jpg", lambda path: path.write_bytes(encoded(noise(99, 99), "JPEG")[:2000]), "cut short"),
        ("cut.png", lambda path: path.write_bytes(encoded(noise(99, 99))[:2000]), "cut short"),
    ],
)
def test_failures_name_row_path_and_cause(name, make, cause, tmp_path):
    make(tmp_path / name)
    with pytest.raises(RowError, match=f"^a.jsonl, line 3: image .*{name}.*{cause}"):
        load_image(tmp_path / name, "a.jsonl, line 3")


FILES = [encoded(noise(12, 9), format) for format in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")]


@pytest.mark.filterwarnings("ignore::UserWarning")
@seeded(200)
@given(st.sampled_from(FILES), st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), max_size=3))
def test_a_damaged_file_gives_an_image_of_the_promised_size_or_an_error(data, changes):
    data = bytearray(data)
    for position, value in changes:
        data[position % len(data)] = value
    try:
        image = load_image(bytes(data))
    except RowError as error:
        assert str(error).startswith("an embedded image")
    else:
        assert (image.mode, image.size) == ("RGB", image_size(bytes(data)))
