"""Image files as a viewer shows them: upright, in sRGB, with transparency over white."""

import io
import re
import stat
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

import pillow_heif
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageSequence, UnidentifiedImageError

from megatron_opdv.data.bit_depth import colour_to_8_bits, grey_to_8_bits, lacks_high_bits, low_byte_tiles
from megatron_opdv.data.boxes import usable_size
from megatron_opdv.data.types import ImageSource
from megatron_opdv.errors import RowError, UserError

MAX_PIXELS = 250_000_000  # an 8K frame has 33 million, a phone's largest photograph 200 million
MAX_THIN_SIDE = 65_535  # the longest side of an image so thin that it needs padding
# Pillow knows more formats, but reads some of them (EPS) by running another program on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF")
# For each EXIF orientation, the operation that turns the stored pixels upright.
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # these swap the width and the height
_TIFF_SUBFILE_TYPE = 254  # the tag whose lowest bit marks a preview

pillow_heif.register_heif_opener()

# Our limit replaces Pillow's lower one, and its message replaces Pillow's warning.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class _UnusableImageError(Exception):
    """An undamaged image that cannot be used; the message says why."""


def load_image(source: ImageSource, where: str = "") -> Image.Image:
    """Decode an image to upright RGB.

    Args:
        source: The file's path, or its content.
        where: The location of its row, which starts any error's message.

    Raises:
        RowError: If the file is missing, damaged or unusable.
    """
    with _open_image(source, where) as file:
        transpose = _TRANSPOSE_BY_ORIENTATION.get(_orientation(file))
        image = _to_rgb(_decode(file, source))
        image.info = {}  # drop the EXIF orientation, so that a processor does not apply it again
        if transpose is None:
            return image
        return image.transpose(transpose)


def image_size(source: ImageSource, where: str = "") -> tuple[int, int]:
    """Return the width and height that `load_image` would give, from the file's header alone."""
    with _open_image(source, where) as file:
        if _orientation(file) in _SIDEWAYS_ORIENTATIONS:
            return file.height, file.width
        return file.size


def exif_orientation(source: ImageSource) -> int:
    """Return the EXIF orientation that `load_image` applies; 1 if the pixels are stored upright."""
    with _open_image(source, where="") as file:
        return _orientation(file)


@contextmanager
def naming_memory_errors(source: ImageSource, where: str = "") -> Iterator[None]:
    """Turn a MemoryError in the work on an image into a UserError that names the image.

    It is not a RowError: which rows a run skips must not depend on the memory that is free.
    """
    try:
        yield
    except MemoryError:
        raise UserError(
            f"{_describe(source, where)} is too large for the memory that is free; "
            "scale it down, or run with more memory"
        ) from None


@contextmanager
def _open_image(source: ImageSource, where: str) -> Iterator[ImageFile.ImageFile]:
    """Open an image and check its header. An error in that, or in the `with` block, becomes a RowError.

    A MemoryError alone becomes a UserError. `where`, the location of the image's row, starts either message.
    """
    Image.init()  # loads every format's plug-in, which fills Image.OPEN
    with naming_memory_errors(source, where):
        try:
            with _open_stream(source) as stream:
                installed_formats = [name for name in _FORMATS if name in Image.OPEN]
                file = Image.open(stream, formats=installed_formats)
                _require_usable(file)
                yield file
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many kinds on damaged files
            raise RowError(f"{_describe(source, where)} {_explain(error, source)}") from error


def _open_stream(source: ImageSource) -> BinaryIO:
    """Open an image's bytes for reading. Raises IsADirectoryError for a path that is no regular file."""
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if not stat.S_ISREG(source.stat().st_mode):  # opening a pipe would hang
        raise IsADirectoryError
    return source.open("rb")


def _require_usable(file: Image.Image) -> None:
    """Raise if the image has too many pixels, is too thin, or has several pages."""
    if file.width * file.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    needs_padding = usable_size(file.size) != file.size
    if needs_padding and max(file.size) > MAX_THIN_SIDE:
        raise _UnusableImageError(
            f"is {file.width:,} x {file.height:,}, too thin to be padded to a usable shape; crop it"
        )
    if _has_several_pages(file):
        raise _UnusableImageError(
            "has several pages or frames; save the one that is meant as a file of its own"
        )


def _has_several_pages(file: Image.Image) -> bool:
    """Return whether the file holds more than one picture. Previews do not count."""
    # A camera's JPEG (MPO) holds previews. A HEIC file marks its primary image, which is the one that opens.
    if file.format in ("MPO", "HEIF"):
        return False
    if not getattr(file, "is_animated", False):
        return False
    if file.format != "TIFF":
        return True
    pages = 0
    for page in ImageSequence.Iterator(file):
        is_preview = page.tag_v2.get(_TIFF_SUBFILE_TYPE, 0) & 1  # type: ignore[attr-defined]
        if not is_preview:
            pages += 1
    file.seek(0)
    return pages > 1


def _describe(source: ImageSource, where: str) -> str:
    """Return the start of a message about an image, such as "a.jsonl, line 8: image 'a.png'"."""
    name = "an embedded image" if isinstance(source, bytes) else f"image {str(source)[:500]!r}"
    return f"{where}: {name}" if where else name


def _explain(error: Exception, source: ImageSource) -> str:
    """Return the rest of a message about an image that could not be read: the cause and the fix."""
    match error:
        case _UnusableImageError():
            return str(error)
        case FileNotFoundError() if re.search(r"(^|/)[A-Za-z]:/", str(source)):
            return "is a path on a Windows drive; make it relative to the data file's folder"
        case FileNotFoundError() | NotADirectoryError():
            return "does not exist; paths are relative to the data file's folder, and letter case matters"
        case IsADirectoryError():
            return "is a folder or a device; give the path of an image file"
        case Image.DecompressionBombError():
            return f"has more than {MAX_PIXELS:,} pixels; scale it down"
        case UnidentifiedImageError():
            return f"is empty, damaged or not one of {', '.join(_FORMATS)}; convert or replace it"
        case OSError(strerror=str(reason)):
            return f"cannot be read ({reason}); check its path and permissions"
    return f"is damaged or cut short ({error}); replace it"


def _orientation(file: Image.Image) -> int:
    """Return the EXIF orientation, 1 to 8, that is still to be applied to the file's pixels."""
    if file.format == "TIFF":  # Pillow already rotates a TIFF upright
        return 1
    try:
        # Call the base class: the PNG subclass decodes every pixel to look for EXIF after them.
        orientation = Image.Image.getexif(file).get(ExifTags.Base.Orientation)
    except Exception:  # viewers ignore broken EXIF too
        return 1
    if isinstance(orientation, int) and orientation in _TRANSPOSE_BY_ORIENTATION:
        return orientation
    return 1


def _decode(file: ImageFile.ImageFile, source: ImageSource) -> Image.Image:
    """Return the pixels of `file`, which was opened from `source`, with 8 bits a channel."""
    if file.mode.startswith(("I", "F")):  # grey, as integers or floats of 16 bits or more
        grey = grey_to_8_bits(file)
        grey.info["icc_profile"] = file.info.get("icc_profile")
        return grey
    tiles = low_byte_tiles(file)
    if not tiles or not lacks_high_bits(file):
        return file
    # The high bytes alone would be nearly black, so the file is decoded again for the low ones.
    with _open_stream(source) as stream:
        low_bytes = Image.open(stream, formats=[str(file.format)])
        low_bytes.tile = tiles
        return colour_to_8_bits(file, low_bytes)


def _to_rgb(image: Image.Image) -> Image.Image:
    """Convert an image of any mode to sRGB, with its transparent parts over white."""
    profile = image.info.get("icc_profile")
    alpha = None
    if image.has_transparency_data:
        is_grey = image.mode in ("1", "L", "LA")
        image = image.convert("LA" if is_grey else "RGBA")
        alpha = image.getchannel("A")
        image = image.convert("L" if is_grey else "RGB")
    image = _to_srgb(image, profile) if profile else image.convert("RGB")
    if alpha is None:
        return image
    white = Image.new("RGB", image.size, "white")
    return Image.composite(image, white, alpha)


def _to_srgb(image: Image.Image, icc_profile: bytes) -> Image.Image:
    """Convert an opaque image from the colour space of its ICC profile to sRGB."""
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGB")
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        description = source.profile.profile_description or ""
        if not description.startswith("sRGB"):
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(source, srgb, image.mode, "RGB").apply(image)
    except (OSError, ImageCms.PyCMSError):
        pass  # viewers ignore a profile that is broken or made for another colour model
    return image.convert("RGB")
