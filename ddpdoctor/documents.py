"""Read a JSON file that ddpdoctor saved earlier."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from .errors import WrongUse


def read_json(name: str) -> Any:
    """With the standard parser, since a file name that is not UTF-8 is saved as lone surrogates."""
    try:
        return json.loads(Path(name).read_bytes())
    except OSError as error:
        raise WrongUse(f"cannot read {name}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise WrongUse(f"{name} is not JSON, or is cut off: {error}") from error
