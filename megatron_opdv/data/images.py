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
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pillow_heif.register_heif_opener()

# Our limit replaces Pillow's lower one, and its message replaces Pillow's warning.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def load_image(source: ImageSource, where: str = "") -> Image.Image:
    """Decode to upright RGB. A bad file is a RowError whose message starts with `where`."""
    with _opened(source, where) as file:
        turn = _UPRIGHT.get(_orientation(file))
        image = _to_rgb(_decode(file, source))
        image.info = {}  # drop the EXIF orientation, so that a processor does not apply it again
        return image if turn is None else image.transpose(turn)


@contextmanager
def naming_memory_errors(source: ImageSource, where: str = "") -> Iterator[None]:
    """Turn a MemoryError in the work on an image into a UserError that names the image.

    It is no RowError: which rows a run skips must not depend on the memory that is free.
    """
    try:
        yield
    except MemoryError:
        raise UserError(
            f"{_named(source, where)} is too large for the memory that is free; "
            "scale it down, or run with more memory"
        ) from None


def image_size(source: ImageSource, where: str = "") -> tuple[int, int]:
    """The upright width and height, from the header alone."""
    with _opened(source, where) as file:
        return (file.height, file.width) if _orientation(file) >= 5 else file.size


def exif_orientation(source: ImageSource) -> int:
    """The EXIF orientation that `load_image` applies; 1 if the pixels are stored upright."""
    with _opened(source, "") as file:
        return _orientation(file)


@contextmanager
def _opened(source: ImageSource, where: str) -> Iterator[ImageFile.ImageFile]:
    Image.init()
    with naming_memory_errors(source, where):
        try:
            with _stream(source) as stream:
                file = Image.open(stream, formats=[name for name in _FORMATS if name in Image.OPEN])
                if file.width * file.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                _require_one_picture(file)
                yield file
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many kinds on damaged files
            raise RowError(f"{_named(source, where)} {_explain(error, source)}") from error


def _named(source: ImageSource, where: str) -> str:
    name = "an embedded image" if isinstance(source, bytes) else f"image {str(source)[:500]!r}"
    return f"{where}: {name}" if where else name


def _decode(file: ImageFile.ImageFile, source: ImageSource) -> Image.Image:
    """The file's pixels, with 8 bits a channel."""
    if file.mode.startswith(("I", "F")):
        grey = grey_to_8_bits(file)
        grey.info["icc_profile"] = file.info.get("icc_profile")
        return grey
    tiles = low_byte_tiles(file)
    if not tiles or not lacks_high_bits(file):
        return file
    with _stream(source) as stream:
        low_bytes = Image.open(stream, formats=[str(file.format)])
        low_bytes.tile = tiles
        return colour_to_8_bits(file, low_bytes)


class _Unfit(Exception):
    """An undamaged image that cannot be used; the message says why."""


def _require_one_picture(file: Image.Image) -> None:
    if usable_size(file.size) != file.size and max(file.size) > MAX_THIN_SIDE:
        raise _Unfit(f"is {file.width:,} x {file.height:,}, too thin to be padded to a usable shape; crop it")
    # Previews are not pages. A camera's JPEG (MPO) holds some, and a TIFF marks its own in tag 254.
    # A HEIC file marks its primary image, which is the one that opens.
    several = file.format not in ("MPO", "HEIF") and getattr(file, "is_animated", False)
    if several and file.format == "TIFF":
        several = sum(not page.tag_v2.get(254, 0) & 1 for page in ImageSequence.Iterator(file)) > 1  # type: ignore[attr-defined]
        file.seek(0)
    if several:
        raise _Unfit("has several pages or frames; save the one that is meant as a file of its own")


def _stream(source: ImageSource) -> BinaryIO:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if not stat.S_ISREG(source.stat().st_mode):  # opening a pipe would hang
        raise IsADirectoryError
    return source.open("rb")


def _explain(error: Exception, source: ImageSource) -> str:
    match error:
        case _Unfit():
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
    if file.format == "TIFF":  # Pillow already rotates a TIFF upright
        return 1
    try:
        # Call the base class: the PNG subclass decodes every pixel to look for EXIF after them.
        value = Image.Image.getexif(file).get(ExifTags.Base.Orientation)
    except Exception:  # viewers ignore broken EXIF too
        return 1
    return value if isinstance(value, int) and value in _UPRIGHT else 1


def _to_rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    alpha = None
    if image.has_transparency_data:
        grey = image.mode in ("1", "L", "LA")
        image = image.convert("LA" if grey else "RGBA")
        alpha = image.getchannel("A")
        image = image.convert("L" if grey else "RGB")
    image = _to_srgb(image, profile) if profile else image.convert("RGB")
    if alpha is None:
        return image
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


def _to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGB")
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not (source.profile.profile_description or "").startswith("sRGB"):
            transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), image.mode, "RGB")
            return transform.apply(image)
    except (OSError, ImageCms.PyCMSError):
        pass  # viewers ignore a profile that is broken or made for another colour model
    return image.convert("RGB")
