"""How a dataset numbers its classes: as its samples show, and as its own tables say."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from ...evidence.splits import Classes
from ..introspect import values
from ..loaders.datasets import leaf_datasets

_MOST_NAMES = 30_000
# Other tables hold words or names of people, which have no place in saved evidence.
_OF_LABELS = re.compile(r"class|label|categor|tag", re.I)


class FolderNumbers:
    """By field, the one number that the samples of each folder have. None once one has two."""

    def __init__(self) -> None:
        self.fields: dict[str, dict[str, int] | None] = {}

    def add(self, seen: Iterable[tuple[str, str, int]]) -> None:
        for path, folder, number in seen:
            table = self.fields.setdefault(path, {})
            is_clash = table is not None and table.setdefault(folder, number) != number
            if is_clash or len(table or ()) > _MOST_NAMES:
                self.fields[path] = None

    def absorb(self, stored: dict[str, dict[str, int] | None]) -> None:
        for path, table in stored.items():
            self.add((path, *entry) for entry in (table or {}).items())
            self.fields.update({path: None} if table is None else {})


def record(loader: str, dataset: Any, seen: FolderNumbers) -> Classes | None:
    by_folder = {path: table for path, table in seen.fields.items() if table and len(table) > 1}
    leaves = leaf_datasets(dataset)
    own = values.attributes(leaves[0]) if len(leaves) == 1 else {}
    tables = {
        name: table
        for name, value in own.items()
        if _OF_LABELS.search(name) and (table := _as_table(value))
    }
    found = Classes(loader, by_folder, tables, own.get("target_transform") is not None)
    return found if by_folder or tables else None


def _as_table(value: Any) -> dict[str, int]:
    if not isinstance(value, dict) or not 1 < len(value) <= _MOST_NAMES:
        return {}
    is_plain = all(isinstance(k, str) and values.number_type(n) is int for k, n in value.items())
    if not is_plain or sorted(value.values()) != list(range(len(value))):
        return {}
    return {str(name): int(number) for name, number in value.items()}
