"""How a feature learns something from an integration or another feature without importing it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")
Listener = TypeVar("Listener", bound=Callable[..., Any])


class Registry(Generic[T]):
    """Declared by the feature that needs to know, and filled by those who do know."""

    def __init__(self, *items: T) -> None:
        # A tuple, so that one thread may add while another iterates.
        self._items = items

    def __iter__(self) -> Iterator[T]:
        return iter(self._items)

    def add(self, *items: T) -> None:
        self._items += items

    def remove(self, item: T) -> None:
        self._items = tuple(other for other in self._items if other != item)


class Event(Registry[Listener]):
    """A registry of functions, which are called in the order in which they were added."""

    def emit(self, *arguments: Any) -> None:
        for listener in self._items:
            listener(*arguments)

    def ask(self, *arguments: Any) -> Any:
        """The first answer that is not None."""
        for listener in self._items:
            answer = listener(*arguments)
            if answer is not None:
                return answer
        return None
