"""The solver works on many matrices at once. Its records hold arrays with one entry for each matrix."""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Stack:
    """Every field is an array, or another stack, whose first axis counts the matrices."""

    def _values(self) -> list[Any]:
        return [getattr(self, field.name) for field in fields(self)]

    def __len__(self) -> int:
        return len(self._values()[0])

    def __getitem__(self, which: NDArray[np.bool_]) -> Self:
        return self if which.all() else type(self)(*(value[which] for value in self._values()))

    def updated(self, which: NDArray[np.bool_], part: Self) -> Self:
        """With those matrices replaced. Where factors differ in number, zero columns fill up."""
        if which.all():
            return part
        pairs = zip(self._values(), part._values(), strict=True)
        return type(self)(
            *(
                old.updated(which, new) if isinstance(old, Stack) else _put(old, which, new)
                for old, new in pairs
            )
        )


def _put(old: NDArray, which: NDArray[np.bool_], new: NDArray) -> NDArray:
    if old.shape[1:] == new.shape[1:]:
        merged = old.copy()
        merged[which] = new
        return merged
    merged = np.zeros((*old.shape[:-1], max(old.shape[-1], new.shape[-1])), old.dtype)
    merged[~which, ..., : old.shape[-1]], merged[which, ..., : new.shape[-1]] = old[~which], new
    return merged
