"""The solver works on many matrices at once. Its records hold arrays with one entry for each matrix."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import members, with_members


@dataclass(frozen=True, eq=False)
class Stack:
    """Every field is an array, or another stack, whose first axis counts the matrices."""

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def __getitem__(self, which: NDArray[np.bool_]) -> Self:
        return members(self, which)

    def updated(self, which: NDArray[np.bool_], part: Self) -> Self:
        """With those matrices replaced."""
        return with_members(self, which, part)
