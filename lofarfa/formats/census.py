"""How much of an input is flagged or otherwise unusable, and why."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from lofarfa.formats.chunk import EMPTY, FLAGGED, NO_WEIGHT, USABLE, Chunk

_MOST_ELEMENTS = 2**21  # of the matrices of one polarisation


def take_census(chunks: Sequence[Chunk]) -> tuple[Counter[str], bool]:
    """The counts of `Chunk.census`, and whether they are of all the data or of an even sample."""
    ends = np.cumsum([len(chunk) for chunk in chunks])
    size = max(len(chunk.frequencies_hz) * len(chunk.array) ** 2 for chunk in chunks)
    if ends[-1] * size <= _MOST_ELEMENTS:
        return sum((chunk.census() for chunk in chunks), Counter()), True
    count = int(np.clip(_MOST_ELEMENTS // size, 4, 64))
    places = np.unique(((np.arange(count) + 0.5) * ends[-1] / count).astype(int))
    counts: Counter[str] = Counter()
    for place, number in zip(places, np.searchsorted(ends, places, side="right"), strict=True):
        time = place - ends[number] + len(chunks[number])
        counts += chunks[number].cut(time, time + 1).census()
    return counts, len(places) == ends[-1]


def describe_census(chunks: Sequence[Chunk]) -> str:
    """Such as "36.0% of the cross-correlations; 2.0% more have weight 0"."""
    counts, is_whole = take_census(chunks)
    total = max(1, counts.total())
    parts = [
        f"{counts[FLAGGED] / total:.1%} of {'the' if is_whole else 'a sample of the'} cross-correlations"
    ]
    parts += [f"{counts[cause] / total:.1%} {cause}" for cause in (NO_WEIGHT, EMPTY) if counts[cause]]
    return "; ".join(parts)


def why_unusable(chunks: Sequence[Chunk]) -> str:
    """The cause, for chunks that have given no cross-correlation."""
    counts = take_census(chunks)[0]
    if not counts.total():
        return "there are only autocorrelations"
    if counts[USABLE]:
        return "all are of inputs that are dead, excluded, or without a gain in --caltable"
    if counts[NO_WEIGHT] == counts.total():
        return "every weight is 0"
    return "all " + " or ".join(cause for cause in (FLAGGED, NO_WEIGHT, EMPTY) if counts[cause])
