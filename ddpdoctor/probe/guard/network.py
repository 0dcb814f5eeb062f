"""Keep uploads and trackers from reaching anyone. Reading from the network stays allowed."""

from __future__ import annotations

from typing import Any

from ...evidence.job import Refusal
from ..core import attribution, frames, patching
from ..core.patching import Call, wrap
from ..core.process import process
from . import answers, sockets


def _send_mail(real: Call, *args: Any, **kwargs: Any) -> dict[str, Any]:
    process.emit(Refusal("upload", "an e-mail", frames.caller()))
    return {}


def record_tracker(tracker: str, fate: str) -> None:
    process.emit(Refusal("tracker", f"{tracker} ({fate})", frames.caller(), tracker))


def turning_off(tracker: str, **settings: Any) -> Call:
    """A wrapper for the call that starts a tracker, which gets these settings."""

    def call(real: Call, *args: Any, **kwargs: Any) -> Any:
        record_tracker(tracker, "turned off")
        return real(*args, **{**kwargs, **settings})

    return call


def refusing(what: str) -> Call:
    """A wrapper for a call that would send from native code, where the guard sees nothing."""

    def call(real: Call, *args: Any, **kwargs: Any) -> Any:
        raise answers.refuse(what)

    return call


def install() -> None:
    attribution.EXPLAINERS.add(answers.explain)
    patching.install(*sockets.PATCHES, wrap("smtplib", "SMTP.sendmail", _send_mail))
