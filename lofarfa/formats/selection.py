"""--exclude, --times and --frequencies: the part of the inputs that a run works on."""

import fnmatch
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.formats.chunk import Chunk, distinct_arrays
from lofarfa.settings.common import InputSettings
from lofarfa.sky import frames, stations
from lofarfa.sky.array import AntennaArray

_DAY_S = 86400.0
_HERTZ = {"": 1e6, "hz": 1.0, "khz": 1e3, "mhz": 1e6, "ghz": 1e9}
_CLOCK = r"(\d{1,2}):(\d\d)(?::(\d\d(?:\.\d*)?))?"
_BETWEEN = r"\.\.+|[,~/–]|\bto\b"

Spans = list[tuple[float, float]]


def _pairs(texts: Sequence[str], between: str, option: str, example: str) -> list[tuple[str, str]]:
    """The ends of each span, however they are spread over the texts. A lone value is both ends."""
    ends = [end.strip() for text in texts for end in re.split(between, text, flags=re.IGNORECASE)]
    ends *= 2 if len(ends) == 1 else 1
    if len(ends) % 2 or not any(ends):
        raise InputError(f"{option} takes spans such as {example}, not {' '.join(texts)!r}")
    return list(zip(ends[::2], ends[1::2], strict=True))


def _frequency_spans(texts: Sequence[str]) -> Spans:
    spans = []
    for ends in _pairs(texts, rf"{_BETWEEN}|:|(?<!e)-", "--frequencies", "45..60"):
        found = [re.fullmatch(r"(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+|) *([kmg]?hz|)", end.lower()) for end in ends]
        if not (found[0] and found[1]):
            raise InputError(f"--frequencies takes MHz, as 45..60, not {'..'.join(ends)!r}")
        (low, low_unit), (high, high_unit) = found[0].groups(), found[1].groups()
        low_hz = float(low or 0) * _HERTZ[low_unit or high_unit]
        high_hz = float(high or "inf") * _HERTZ[high_unit or low_unit]
        spans.append((min(low_hz, high_hz), max(low_hz, high_hz)))
    return spans


def _time_s(text: str, *, is_end: bool) -> float:
    """MJD seconds, or seconds of the day. A date alone stands for all of its day."""
    if clock := re.fullmatch(rf"{_CLOCK} *(?:Z|UTC)?", text, re.IGNORECASE):
        hours, minutes, seconds = (float(part or 0) for part in clock.groups())
        if minutes < 60 and seconds < 61 and (total := 3600 * hours + 60 * minutes + seconds) <= _DAY_S:
            return total
    try:
        time_s = frames.parse_time(re.sub(r" *UTC$", "", text.upper()))
    except InputError:
        raise InputError(
            f"--times takes UTC, as 13:07..13:30 or 2020-11-11T13:07..2020-11-11T13:30, not {text!r}"
        ) from None
    return time_s + _DAY_S * (is_end and bool(re.fullmatch(r"\d{4}-?\d\d-?\d\d", text)))


def _time_spans(texts: Sequence[str]) -> tuple[Spans, Spans]:
    """Those with a date, and those of every day."""
    dated, daily = [], []
    between = rf"{_BETWEEN}|(?<=:\d\d) *- *(?=\d{{4}}-)"
    clocks = [re.sub(r"^([\d:.]+:[\d.]+) *- *([\d:.]+)$", r"\1..\2", text.strip()) for text in texts]
    for first, last in _pairs(clocks, between, "--times", "13:07..13:30"):
        start_s = _time_s(first, is_end=False) if first else None
        end_s = _time_s(last, is_end=True) if last else None
        if all(end is None or end <= _DAY_S for end in (start_s, end_s)):
            start_s, end_s = start_s or 0.0, _DAY_S if end_s is None else end_s
            daily += [(start_s, end_s)] if start_s <= end_s else [(start_s, _DAY_S), (0.0, end_s)]
            continue
        if start_s is not None and end_s is not None and end_s <= _DAY_S:  # the next time the clock says so
            end_s = start_s + (end_s - start_s) % _DAY_S
        if start_s is not None and (start_s <= _DAY_S or (end_s is not None and end_s < start_s)):
            raise InputError(f"--times {first}..{last} must start with a date, and before it ends")
        dated.append((-np.inf if start_s is None else start_s, np.inf if end_s is None else end_s))
    return dated, daily


def _inside(middles: NDArray, width: float, spans: Spans) -> NDArray[np.bool_]:
    """Which samples have their middle in a span, to rounding. A span of no length takes the one it is in."""
    chosen = np.zeros(len(middles), bool)
    for low, high in spans:
        if low == high:
            chosen |= (middles - width / 2 <= low) & (low < middles + width / 2)
        else:
            chosen |= (low - width * 1e-3 <= middles) & (middles <= high + width * 1e-3)
    return chosen


def _runs(chosen: NDArray[np.bool_]) -> list[list[int]]:
    return np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2).tolist()


def _words(texts: Sequence[str]) -> list[str]:
    """Such as "5", "CS002LBA007 X" and "RCU 92", as ingest and antennas.ecsv name inputs."""
    bare = (re.sub(r"\(.*?\)", "", text) for text in texts)
    return [word for text in bare for word in re.findall(r"(?i)(?:rcus? +)?[^\s,;]+(?: +[xyrl]\b)?", text)]


def _numbered(word: str, numbers: NDArray) -> NDArray[np.bool_] | None:
    if not (found := re.fullmatch(r"(\d+)(?:(?:-|\.\.|~)(\d+))?", word)):
        return None
    first, last = int(found[1]), int(found[2] or found[1])
    return (first <= numbers) & (numbers <= last) & (last <= numbers.max())


def _named_inputs(word: str, names: Sequence[str], rcus: NDArray | None) -> NDArray[np.bool_]:
    """(feed, antenna). A name goes before a number, and a whole name before one with a feed."""
    word, nothing = word.lower(), np.zeros((2, len(names)), bool)
    with_feed = re.fullmatch(r"(.+?)[ :_./-]?([xyrl])", word)
    readings = [(word, [[True], [True]])]
    readings += [(with_feed[1], [[with_feed[2] in "xr"], [with_feed[2] in "yl"]])] if with_feed else []
    for antennas, hands in readings:
        chosen: NDArray | None = np.array([fnmatch.fnmatchcase(name.lower(), antennas) for name in names])
        if not np.any(chosen) and not all(name.isdigit() for name in names):
            chosen = _numbered(antennas, np.arange(len(names)))
        if chosen is not None and chosen.any():
            return chosen & hands
    if (by_rcu := re.fullmatch(r"rcus?[ :_]*(.+)", word)) and rcus is not None:
        return nothing if (chosen := _numbered(by_rcu[1], rcus.T)) is None else chosen
    return nothing


def excluded_inputs(texts: Sequence[str], names: Sequence[str], rcus: NDArray | None) -> dict[str, NDArray]:
    """(feed, antenna) the inputs that each word of --exclude names."""
    return {word: _named_inputs(word, names, rcus) for word in _words(texts)}


@lru_cache(maxsize=16)
def _excluded(texts: tuple[str, ...], array: AntennaArray) -> dict[str, NDArray]:
    return excluded_inputs(texts, array.antenna_names, stations.with_rcus(array).rcus)


def refuse_unmatched(words: Sequence[str], names: Sequence[str]) -> None:
    if words:
        raise InputError(
            f"--exclude {words[0]} matches no antenna: give a name such as {names[0]} or a number from 0 to "
            f"{len(names) - 1}, with X or Y for one input, or at a LOFAR station RCU92"
        )


@dataclass(frozen=True)
class Selection:
    """Spans are in MJD seconds, seconds of the UTC day, and hertz. None of a kind selects everything."""

    exclude: tuple[str, ...]
    dated: Spans
    daily: Spans
    bands: Spans

    @classmethod
    def of(cls, settings: InputSettings) -> "Selection":
        times = _time_spans(settings.times) if settings.times else ([], [])
        return cls(
            settings.exclude, *times, _frequency_spans(settings.frequencies) if settings.frequencies else []
        )

    def _in_time(self, chunk: Chunk) -> list[Chunk]:
        if not (self.dated or self.daily):
            return [chunk]
        chosen = _inside(chunk.times_s, chunk.integration_s, self.dated)
        chosen |= _inside(chunk.times_s % _DAY_S, chunk.integration_s, self.daily)
        return [chunk.cut(start, stop) for start, stop in _runs(chosen)]

    def _in_band(self, chunk: Chunk) -> Iterator[Chunk]:
        """Subbands stay as they are, but for those that an end of a span cuts short."""
        chosen = _inside(chunk.frequencies_hz, chunk.channel_width_hz, self.bands or [(0, np.inf)])
        if chosen.all():
            yield chunk
            return
        size = chunk.channels_per_subband
        for start, stop in _runs(chosen):
            edges = sorted({start, stop, min(start + -start % size, stop), max(stop - stop % size, start)})
            for first, last in itertools.pairwise(edges):
                yield chunk.cut_channels(first, last, min(size, last - first))

    def apply(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        """The selected parts, which know the inputs to leave out."""
        parts = [part for chunk in chunks for span in self._in_time(chunk) for part in self._in_band(span)]
        if not _words(self.exclude):
            return parts
        return [
            replace(part, excluded=np.any(list(_excluded(self.exclude, part.array).values()), axis=0))
            for part in parts
        ]

    def refuse_unknown_inputs(self, chunks: Sequence[Chunk]) -> None:
        """Each word of --exclude must name something in one of the arrays."""
        if self.exclude and chunks:
            found = [_excluded(self.exclude, array) for array in distinct_arrays(chunks)]
            unknown = [word for word in found[0] if not any(own[word].any() for own in found)]
            refuse_unmatched(unknown, chunks[0].array.antenna_names)
