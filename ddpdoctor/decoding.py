"""Tell how a user's text file is encoded."""

from __future__ import annotations

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")


def encoding_of(start: bytes) -> str:
    import chardet  # not needed for --help

    found = chardet.detect(start, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    return (found["encoding"] or "utf-8").lower()
