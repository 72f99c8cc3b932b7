"""Anderson's acceleration of a fixed-point iteration, for each member of a stack."""

from collections.abc import Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import real_view

_RIDGE = 0.03  # keeps moves that are nearly parallel from being set off against each other


class Iterate(NamedTuple):
    move: NDArray  # (n, ...) from where the iteration stood, in units in which all directions count alike
    values: tuple[NDArray, ...]  # (n, ...) each: where that led


def extrapolated(iterates: Sequence[Iterate]) -> tuple[NDArray, ...]:
    """The mixture of their values, with shares that add up to 1, whose mixed move is least."""
    *earlier, last = iterates
    if not earlier:
        return last.values
    moves, count = [real_view(one.move) for one in iterates], len(iterates)
    overlaps = np.empty((len(last.move), count, count))
    for row, column in combinations_with_replacement(range(count), 2):
        overlaps[:, row, column] = overlaps[:, column, row] = np.vecdot(moves[row], moves[column])
    overlaps[~np.isfinite(overlaps)] = 0  # of a fit that has run away
    overlaps += np.eye(count) * (_RIDGE * overlaps + np.finfo(moves[0].dtype).tiny)
    shares = np.linalg.solve(overlaps, np.ones(count))
    shares = (shares.T / shares.sum(axis=1)).astype(moves[0].dtype)
    mixed = []
    for number, total in enumerate(last.values):
        for share, one in zip(shares, earlier, strict=False):
            part = one.values[number] - last.values[number]
            part.view(share.dtype).T[...] *= share
            total = np.add(part, total, part)
        mixed.append(total)
    return tuple(mixed)
