"""Pillow's images."""

from __future__ import annotations

from typing import Any

from ..core.integration import Integration
from ..introspect import value_types
from ..introspect.value_types import ImageType, Summary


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


INTEGRATION = Integration("PIL", tells={value_types.IMAGES: [_Image()]})
