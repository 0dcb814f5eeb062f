"""Pillow's images."""

from __future__ import annotations

import sys
import threading
from typing import Any

from ..core.integration import Integration
from ..core.patching import Call, wrap
from ..core.process import process
from ..introspect import value_types
from ..introspect.value_types import ImageType, Summary
from ..scan import sample_output

_flag_in_use = threading.RLock()


class _Image(ImageType):
    module, name = "PIL.Image", "Image"

    def byte_size(self, image: Any) -> int:
        return int(image.width * image.height * len(image.getbands()))

    def content(self, image: Any) -> bytes:
        return bytes(image.tobytes())

    def summarise(self, image: Any) -> Summary:
        image.load()  # Pillow has read only the header so far
        return Summary("PIL image", image.mode, image.size[::-1], False)

    def class_numbers(self, image: Any) -> list[int] | None:
        if image.mode not in "LP":
            return None
        return [number for number, count in enumerate(image.histogram()) if count]


def _load(real: Call, image: Any, /) -> Any:
    """With LOAD_TRUNCATED_IMAGES, a scanner first tries without, to see what that hides."""
    module = sys.modules["PIL.ImageFile"]
    if not (process.scanning and process.is_worker and getattr(image, "tile", None)):
        return real(image)
    with _flag_in_use:
        tolerance = module.LOAD_TRUNCATED_IMAGES
        try:
            vars(module)["LOAD_TRUNCATED_IMAGES"] = False
            return real(image)
        except (OSError, SyntaxError) as error:
            if not tolerance:
                raise
            damage = str(error)
        finally:
            vars(module)["LOAD_TRUNCATED_IMAGES"] = tolerance
        pixels = real(image)
    sample_output.note_hidden_damage(f"only LOAD_TRUNCATED_IMAGES lets it load: {damage}")
    return pixels


INTEGRATION = Integration(
    "PIL",
    patches={"scan": [wrap("PIL.ImageFile", "ImageFile.load", _load)]},
    tells={value_types.IMAGES: [_Image()]},
)
