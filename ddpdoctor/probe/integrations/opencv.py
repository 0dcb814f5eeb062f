"""OpenCV, which opens image files in C++."""

from __future__ import annotations

from ..core.integration import Integration
from ..guard import native

INTEGRATION = Integration(
    "cv2",
    patches={
        "guard": [
            *(native.reading("cv2", name, 0, "filename") for name in ("imread", "imreadmulti")),
            *(native.writing("cv2", name, 0, "filename") for name in ("imwrite", "imwritemulti")),
        ]
    },
)
