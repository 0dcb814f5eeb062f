"""Images, with each of their frames."""

from __future__ import annotations

import contextlib
import functools
import io
import re
import warnings
from typing import Any

from . import media
from .faults import (
    BadFile,
    DecodersDisagree,
    MislabelledImage,
    NotDecoded,
    TruncatedImage,
    UndecodableImage,
    lacking,
)
from .item import Item, goes_on, library, require_room

_EXTENSIONS = {
    "JPEG": ".jpg .jpeg .jpe .jfif",
    "PNG": ".png",
    "GIF": ".gif",
    "BMP": ".bmp",
    "TIFF": ".tif .tiff",
    "WEBP": ".webp",
    "PPM": ".ppm .pgm .pbm .pnm",
}
FORMATS = {extension: name for name, found in _EXTENSIONS.items() for extension in found.split()}
_MAGIC = {b"\xff\xd8\xff": "JPEG", b"\x89PNG": "PNG", b"GIF8": "GIF", b"BM": "BMP", b"RIFF": "WEBP"}
_MAGIC.update({b"II*\0": "TIFF", b"MM\0*": "TIFF"})
_BMP_HEADERS = [size.to_bytes(4, "little") for size in (12, 16, 40, 52, 56, 64, 108, 124)]
# The header of a frame with 12 or 16 bits a sample.
_DEEP_JPEG = re.compile(rb"\xff[\xc1-\xc3]\0[\x0b\x11][\x0c\x10]")
_USUAL_IN_TIFF = ("raw", "jpeg", "packbits", "tiff_lzw", "tiff_deflate", "tiff_adobe_deflate")
_COMPARED_POINTS = 5
_TOLERATED_LEVELS = 24
# No encoder writes so many that the picture does not depend on.
_UNUSED_BYTES = 32


@functools.cache
def _opencv() -> Any:
    opencv = library("cv2")
    if opencv is not None:
        opencv.setNumThreads(1)
        # A file that it cannot read shows in the result. Its remarks on TIFF tags are no faults.
        opencv.utils.logging.setLogLevel(opencv.utils.logging.LOG_LEVEL_SILENT)
    return opencv


def decode(item: Item) -> None:
    pillow = library("PIL.Image")
    if pillow is None and _opencv() is None:
        raise lacking("an image", "pillow")
    require_room(item.size)
    data = item.file.read()
    actual = next((name for magic, name in _MAGIC.items() if data.startswith(magic)), None)
    if actual == "WEBP":
        _reject_zero_filled(data)
    if pillow is None:
        _with_opencv_alone(data, actual)
    else:
        _with_all(item, data, actual)
    if actual not in (None, FORMATS[item.extension]):
        warnings.warn(MislabelledImage(f"it is {actual}, whatever its name says"), stacklevel=1)


def decode_rare(item: Item) -> None:
    """Those that only some builds of Pillow read."""
    pillow, is_heif = library("PIL.Image"), item.extension.startswith(".hei")
    if is_heif and library("pillow_heif") is not None:
        library("pillow_heif").register_heif_opener()
    if pillow is None or item.extension not in pillow.registered_extensions():
        raise lacking(item.extension, "pillow-heif" if is_heif else "--upgrade pillow")
    require_room(item.size)
    try:
        _with_pillow(item, item.file.read())
    except _Unsupported as refusal:
        raise UndecodableImage(str(refusal)) from None


def _with_all(item: Item, data: bytes, actual: str | None) -> None:
    try:
        image = _with_pillow(item, data)
    except _Unsupported as refusal:
        other = _other_reader(item, data, actual, isinstance(refusal, _Undecoded))
        if not other and not isinstance(refusal, _Undecoded) and _is_whole_variant(data, actual):
            raise NotDecoded(f"no installed decoder reads this variant of {actual}") from None
        if not other:
            raise UndecodableImage(str(refusal)) from None
        warnings.warn(DecodersDisagree(f"{other} decodes it, and Pillow does not"), stacklevel=1)
        return
    if _opencv() is not None and actual != "GIF" and not image.info.get("default_image"):
        pixels = _pixels(data)
        difference = "Pillow decodes it, and OpenCV does not"
        if difference := difference if pixels is None else _difference(image, pixels):
            warnings.warn(DecodersDisagree(difference), stacklevel=1)


class _Unsupported(UndecodableImage):
    """Pillow has not got as far as a pixel, so it may only lack this variant of the format."""


class _Undecoded(_Unsupported):
    """It has read the header. The compression is a usual one, so the data may be damaged."""


def _is_whole_variant(data: bytes, actual: str | None) -> bool:
    if actual == "BMP":
        return int.from_bytes(data[2:6], "little") == len(data) and data[14:18] in _BMP_HEADERS
    return actual == "JPEG" and not _breaks_off(data) and bool(_DEEP_JPEG.search(data))


def _with_pillow(item: Item, data: bytes) -> Any:
    """Returns its first frame."""
    pillow = library("PIL.Image")
    try:
        image = pillow.open(io.BytesIO(data))
    except pillow.DecompressionBombError:
        most = 2 * pillow.MAX_IMAGE_PIXELS
        raise NotDecoded(f"beyond the limit: an image may have {most:,} pixels") from None
    except pillow.UnidentifiedImageError:
        raise _Unsupported(f"it is no image; it begins with {data[:16]!r}") from None
    except Exception as error:
        raise _Unsupported(f"Pillow: {error}") from None
    frame = 0
    try:
        image.load()
        frame = 1
        # A camera's JPEG may list previews that an editor has since dropped.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            animation = pillow.open(io.BytesIO(data))
            for frame in range(1, animation.n_frames):
                animation.seek(frame)
                item.will_unpack(animation.width * animation.height)
                animation.load()
                goes_on()
    except (NotDecoded, MemoryError):
        raise
    except Exception as error:
        text = f"Pillow: {error}" + (", after the first frame" if frame else "")
        if "truncated" in str(error).lower():
            raise TruncatedImage(text) from None
        # Of the others, Pillow reads every variant whose header it accepts.
        if frame or image.format not in ("TIFF", "BMP"):
            raise UndecodableImage(text) from None
        is_usual = image.info.get("compression") in _USUAL_IN_TIFF
        raise (_Undecoded if is_usual else _Unsupported)(text) from None
    return image


def _other_reader(item: Item, data: bytes, actual: str | None, may_be_damaged: bool) -> str:
    if actual not in ("JPEG", "TIFF", "BMP") or (actual == "JPEG" and _breaks_off(data)):
        return ""
    # OpenCV gives pixels for damaged data too.
    opencv = None if may_be_damaged else _opencv()
    if opencv is not None and _pixels(data, opencv.IMREAD_UNCHANGED) is not None:
        return "OpenCV"
    if actual == "TIFF" and library("tifffile") is not None:
        with contextlib.suppress(Exception):
            if library("tifffile").imread(io.BytesIO(data)).size:
                return "tifffile"
    try:
        return "FFmpeg" if library("av") and not media.complaints_of_ffmpeg(item, "video") else ""
    except (BadFile, NotDecoded):
        return ""


def _pixels(data: bytes, flags: int | None = None) -> Any:
    opencv, raw = _opencv(), library("numpy").frombuffer(data, "uint8")
    try:
        return opencv.imdecode(raw, opencv.IMREAD_COLOR if flags is None else flags)
    except opencv.error:
        return None


def _breaks_off(jpeg: bytes) -> bool:
    """OpenCV and FFmpeg fill in the rest of such a file."""
    return jpeg.rfind(b"\xff\xd9") < jpeg.rfind(b"\xff\xda")


def _with_opencv_alone(data: bytes, actual: str | None) -> None:
    if actual == "JPEG" and _breaks_off(data):
        raise TruncatedImage("it ends before its last row")
    opencv, raw = _opencv(), library("numpy").frombuffer(data, "uint8")
    if actual == "PNG" and b"IEND" not in data:
        raise TruncatedImage("it ends before its last chunk")
    if _pixels(data, opencv.IMREAD_UNCHANGED) is None:
        if actual in ("GIF", "TIFF", "BMP"):
            raise lacking(f"a {actual} that OpenCV refuses", "pillow")
        raise UndecodableImage("OpenCV cannot decode it")
    if actual in ("GIF", "TIFF", "WEBP") and not opencv.imdecodemulti(raw, opencv.IMREAD_COLOR)[0]:
        raise UndecodableImage("OpenCV cannot decode all its frames")


def _reject_zero_filled(webp: bytes) -> None:
    """A download that was cut off leaves zeros, which the decoder takes for pixels.

    A picture with a plain end has zeros too, but there the decoder needs all of them.
    """
    offset, end, name = 12, 0, b""
    while offset + 8 <= len(webp) and webp[offset]:
        name, size = (
            webp[offset : offset + 4],
            int.from_bytes(webp[offset + 4 : offset + 8], "little"),
        )
        end, offset = offset + 8 + size, offset + 8 + size + size % 2
    zeros = end - len(webp[:end].rstrip(b"\0"))
    if end > len(webp) or zeros < _UNUSED_BYTES or not name.startswith(b"VP8"):
        return
    changed = webp[: end - _UNUSED_BYTES] + b"\xa5" * _UNUSED_BYTES + webp[end:]
    if _content(webp) == _content(changed) != b"":
        raise TruncatedImage(f"its last {zeros:,} bytes are zeros, as after a broken download")


def _content(data: bytes) -> bytes:
    pillow = library("PIL.Image")
    with contextlib.suppress(Exception):
        return bytes((pillow.open(io.BytesIO(data)) if pillow else _pixels(data)).tobytes())
    return b""


def _difference(image: Any, pixels: Any) -> str:
    if image.getexif().get(0x0112, 1) not in (0, 1) and image.format in ("JPEG", "MPO"):
        return "OpenCV turns it as its EXIF tag says, and Pillow does not"
    if image.size != pixels.shape[1::-1]:
        return "Pillow and OpenCV decode it to different sizes"
    steps = range(1, _COMPARED_POINTS + 1)
    points = [
        (image.width * n // (_COMPARED_POINTS + 1), image.height * n // (_COMPARED_POINTS + 1))
        for n in steps
    ]
    colours = (
        image if image.mode == "RGB" else image.convert("RGBA" if image.mode == "P" else "RGB")
    )
    gaps = [abs(colours.getpixel((x, y))[1] - int(pixels[y, x, 1])) for x, y in points]
    is_far = sum(gaps) > _TOLERATED_LEVELS * len(gaps)
    return (
        f"Pillow and OpenCV decode its {image.mode} pixels to different colours" if is_far else ""
    )
