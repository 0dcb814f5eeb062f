"""soundfile, which opens files in C."""

from __future__ import annotations

from typing import Any

from ..core.integration import Integration
from ..core.patching import Call, wrap
from ..guard import native


def _sound_file(real: Call, self: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
    native.note_opening(file, args[0] if args else kwargs.get("mode"))
    return real(self, file, *args, **kwargs)


INTEGRATION = Integration(
    "soundfile", "0.13", patches={"guard": [wrap("soundfile", "SoundFile.__init__", _sound_file)]}
)
