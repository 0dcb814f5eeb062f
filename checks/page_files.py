"""Attach to each check its page from `pages/`, which has a file for each family."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ddpdoctor.finding import Check, Page
from ddpdoctor.toml import tomllib

_PROSE = ("why", "fixes", "wrong")


def with_pages(checks: list[Check]) -> list[Check]:
    pages = {}
    for path in Path(__file__).with_name("pages").glob("*.toml"):
        for name, page in tomllib.loads(path.read_text("utf-8")).items():
            page.update({key: " ".join(page[key].split()) for key in _PROSE if key in page})
            pages[name] = Page(**page)
    return [replace(check, page=pages[check.name]) for check in checks]
