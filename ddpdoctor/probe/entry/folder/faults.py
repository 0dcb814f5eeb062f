"""What can be wrong with a file. Reports show these names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


class BadFile(Exception):
    pass


class EmptyFile(BadFile):
    pass


class BrokenLink(BadFile):
    pass


class TruncatedImage(BadFile):
    pass


class UndecodableImage(BadFile):
    pass


class TruncatedFile(BadFile):
    pass


class UndecodableFile(BadFile):
    pass


class BadMember(BadFile):
    pass


class MislabelledImage(UserWarning):
    pass


class DecodersDisagree(UserWarning):
    pass


class DamagedMedia(UserWarning):
    pass


class NotDecoded(Exception):
    """No fault of the file's. The text says why, in the same words for all files of its kind."""


def lacking(what: str, package: str) -> NotDecoded:
    return NotDecoded(f"{what} needs a decoder: pip install {package}")


@contextlib.contextmanager
def decoding(library: str) -> Iterator[None]:
    """What a library raises about a file is the file's fault."""
    try:
        yield
    except (BadFile, NotDecoded, MemoryError):
        raise
    except Exception as error:
        raise UndecodableFile(f"{library}: {str(error) or type(error).__name__}") from None
