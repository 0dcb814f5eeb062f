"""The main module for a folder target: decode every image in it, with no script and no torch."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import sys
import warnings
from collections import Counter
from typing import Any

from ...evidence.job import NotExamined
from ..core.process import process
from ..lifecycle.crashes import TargetError
from ..loaders import capture
from ..loaders.adapters import Adapter
from ..loaders.tracked_loader import ASSUMED

_EXTENSIONS = {
    "JPEG": ".jpg .jpeg .jpe .jfif",
    "PNG": ".png",
    "GIF": ".gif",
    "BMP": ".bmp",
    "TIFF": ".tif .tiff",
    "WEBP": ".webp",
    "PPM": ".ppm .pgm .pbm .pnm",
}
_FORMAT_BY_EXTENSION = {e: name for name, found in _EXTENSIONS.items() for e in found.split()}
_MAGIC = {b"\xff\xd8\xff": "JPEG", b"\x89PNG": "PNG", b"GIF8": "GIF", b"BM": "BMP", b"RIFF": "WEBP"}
_MAGIC.update({b"II*\0": "TIFF", b"MM\0*": "TIFF"})
_COMPARED_POINTS = 5
_TOLERATED_LEVELS = 24


class EmptyFile(Exception):
    pass


class BrokenLink(Exception):
    pass


class TruncatedImage(Exception):
    pass


class UndecodableImage(Exception):
    pass


class MislabelledImage(UserWarning):
    pass


class DecodersDisagree(UserWarning):
    pass


def _optional(name: str) -> Any:
    with contextlib.suppress(ImportError):
        return importlib.import_module(name)
    return None


def _list_images(root: str) -> list[str]:
    images, seen = [], set()
    skipped: Counter[str] = Counter()

    def unreadable(error: OSError) -> None:
        process.emit(
            NotExamined(f"the folder {error.filename}", str(error.strerror), blocking=True)
        )

    for folder, inner, names in os.walk(root, onerror=unreadable, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:
            inner.clear()  # a link has led back to it
            continue
        seen.add(real)
        inner.sort()
        for name in sorted(names):
            extension = os.path.splitext(name)[1].lower()
            if extension in _FORMAT_BY_EXTENSION:
                images.append(os.path.join(folder, name))
            else:
                skipped[extension or "no extension"] += 1
    if skipped:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in skipped.most_common(6))
        process.emit(
            NotExamined(f"files that are not named as images ({sum(skipped.values()):,})", kinds)
        )
    return images


class ImageFiles:
    def __init__(self, root: str) -> None:
        self._pillow, self._opencv = _optional("PIL.Image"), _optional("cv2")
        if self._pillow is None and self._opencv is None:
            raise TargetError("scanning a folder needs Pillow or OpenCV: pip install pillow")
        if self._opencv is not None:
            self._opencv.setNumThreads(1)
        self.paths = _list_images(root)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> int:
        path = self.paths[index]
        try:
            with open(path, "rb") as file:
                data = file.read()
        except FileNotFoundError:
            if os.path.islink(path):
                raise BrokenLink(f"it leads to {os.readlink(path)}, which is not there") from None
            raise
        if not data:
            raise EmptyFile("it has no content")
        actual = next((name for magic, name in _MAGIC.items() if data.startswith(magic)), None)
        image = self._with_pillow(data) if self._pillow else None
        if actual not in (None, _FORMAT_BY_EXTENSION[os.path.splitext(path)[1].lower()]):
            warnings.warn(MislabelledImage(f"it is {actual}, whatever its name says"), stacklevel=1)
        if self._opencv is not None and not (image and actual == "GIF"):
            self._with_opencv(data, image, actual)
        return 0

    def _with_pillow(self, data: bytes) -> Any:
        try:
            image = self._pillow.open(io.BytesIO(data))
            image.load()
        except self._pillow.UnidentifiedImageError:
            raise UndecodableImage(f"it is no image; it begins with {data[:16]!r}") from None
        except Exception as error:
            kind = TruncatedImage if "truncated" in str(error).lower() else UndecodableImage
            raise kind(f"Pillow: {error}") from None
        return image

    def _with_opencv(self, data: bytes, image: Any, actual: str | None) -> None:
        raw = sys.modules["numpy"].frombuffer(data, "uint8")
        pixels = self._opencv.imdecode(raw, self._opencv.IMREAD_COLOR)
        if image is None:
            # OpenCV fills in the rest of a JPEG that breaks off.
            if actual == "JPEG" and data.rfind(b"\xff\xd9") < data.rfind(b"\xff\xda"):
                raise TruncatedImage("it ends before its last row")
            if pixels is None:
                raise UndecodableImage("OpenCV cannot decode it")
            return
        difference = (
            "Pillow decodes it, and OpenCV does not"
            if pixels is None
            else _difference(image, pixels)
        )
        if difference:
            warnings.warn(DecodersDisagree(difference), stacklevel=1)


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


class _Loader:
    """The least that a scan needs to know of a loader."""

    adapter = Adapter()
    collate_fn = worker_init_fn = multiprocessing_context = batch_size = prefetch_factor = None
    _auto_collation = drop_last = persistent_workers = pin_memory = False
    num_workers = 0

    def __init__(self, dataset: ImageFiles) -> None:
        self.dataset, self._index_sampler = dataset, range(len(dataset))
        vars(self)[ASSUMED] = True


if __name__ == "__main__":
    capture.examine_only(_Loader(ImageFiles(sys.argv[1])), sys.argv[1], None)
