"""A mapping that computes a value at each access, so that a whole model's state is never in host memory at once."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any


class LazyMapping(Mapping):
    def __init__(self, readers: Mapping[Any, Callable[[], Any]]) -> None:
        self._readers = readers

    def __getitem__(self, key: Any) -> Any:
        return self._readers[key]()

    def __contains__(self, key: object) -> bool:
        return key in self._readers

    def __iter__(self) -> Iterator[Any]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)
