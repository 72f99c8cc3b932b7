"""Inputs that grow, as a source of units."""

import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from lofarfa.execution.journal import fingerprint
from lofarfa.execution.runner import Failure, attempt
from lofarfa.execution.survey import about, open_checked
from lofarfa.formats.chunk import Chunk
from lofarfa.formats.inputs import data_in
from lofarfa.formats.ms.tables import is_ms
from lofarfa.formats.selection import Selection
from lofarfa.formats.station_setup import sidecar_path
from lofarfa.settings.common import InputSettings

_SETTLE_S = 0.3  # an MS has no slots to count, so it must have stood still for this long
_UNIX_EPOCH_MJD_S = 40587 * 86400.0
_CLOCK_ERROR_S = 86400.0  # more than any time zone


@dataclass(frozen=True)
class Arrival:
    """Whole intervals of a chunk, which start at the integrations `starts`, found in the look numbered so.

    `is_first` says that nothing had come from its file before.
    """

    chunk: Chunk
    starts: range
    look: int
    is_first: bool

    def split(self, *, oldest: bool) -> "tuple[Arrival, Arrival]":
        """Its newest or oldest interval, and the others."""
        one, others = (self.starts[:1], self.starts[1:]) if oldest else (self.starts[-1:], self.starts[:-1])
        return replace(self, starts=one), replace(self, starts=others)

    @property
    def unit(self) -> Chunk:
        """The first interval."""
        return self.chunk.cut(self.starts[0], self.starts[0] + self.starts.step)

    @property
    def start_s(self) -> float:
        return float(self.chunk.times_s[self.starts[0]])

    def rank(self) -> tuple[int, bool, float]:
        """What came later is newer, whatever its date. In one look, a date in the future is a wrong one."""
        time_s = float(self.chunk.times_s[self.starts[-1]])
        return self.look, time_s < _UNIX_EPOCH_MJD_S + time.time() + _CLOCK_ERROR_S, time_s


def _mark(chunk: Chunk, count: int) -> tuple[int, float, int]:
    """Tells whether a file still starts with the `count` integrations that it did, by the last of them."""
    last = chunk.cut(count - 1, count)
    return count, float(last.times_s[0]), zlib.crc32(last.read().covariance.tobytes())


class Arrivals:
    """The whole intervals that have come since the last look. A file that was written anew starts again.

    `unreadable` says why, for each input that did not open when it last changed. With `takes_ends`,
    a shorter interval at the end of a file also comes, once the file has stopped growing.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        settings: InputSettings,
        interval_s: float | None,
        *,
        takes_ends: bool = False,
    ) -> None:
        self.paths, self.settings, self.interval_s, self.takes_ends = paths, settings, interval_s, takes_ends
        self._ends: dict[Path, list[tuple[tuple, Arrival]]] = {}
        self.unreadable: dict[Path, str] = {}
        self.looks = 0
        self._selection = Selection.of(settings)
        self._states: dict[Path, tuple[str, float]] = {}
        self._opened: dict[Path, str] = {}
        self._marks: dict[Path, dict[tuple, tuple[int, float, int]]] = {}

    def _changed(self) -> Iterator[Path]:
        for named in self.paths:
            with suppress(FileNotFoundError):  # old data may be cleared away at any moment
                for path in data_in(named) if named.is_dir() and not is_ms(named) else [named]:
                    # A sidecar may come after its data, and an MS is too large to look through each time.
                    parts = [*path.glob("table.f*")] if path.is_dir() else [path, sidecar_path(path)]
                    state = fingerprint(None, parts)
                    if self._states.get(path, ("",))[0] != state:
                        self._states[path] = state, time.monotonic()
                    still_s = time.monotonic() - self._states[path][1]
                    if path.is_dir() and not self.looks:
                        still_s = time.time() - max((part.stat().st_mtime for part in parts), default=0)
                    settled = not path.is_dir() or still_s > _SETTLE_S
                    if settled and self._opened.get(path) != state:
                        self._opened[path] = state
                        yield path

    def _new_in(self, path: Path) -> list[Arrival]:
        found, marks, is_first = [], {}, path not in self._marks
        self._ends.pop(path, None)
        chunks = open_checked(path, self.settings, growing=True)
        self._selection.refuse_unknown_inputs(chunks)
        for chunk in chunks:
            centre = None if chunk.phase_centre is None else chunk.phase_centre.tobytes()
            key, first = (float(chunk.frequencies_hz[0]), int(chunk.slots[0]), centre), 0
            mark = self._marks.get(path, {}).get(key)
            if mark and mark[0] <= len(chunk) and mark == _mark(chunk, mark[0]):
                marks[key], first = mark, mark[0]
            count = max(1, round((self.interval_s or 0) / chunk.integration_s))
            if starts := range(first, len(chunk) - count + 1, count):
                marks[key] = _mark(chunk, starts[-1] + count)
                found.append(Arrival(chunk, starts, self.looks, is_first))
            if self.takes_ends and (rest := (len(chunk) - first) % count):
                end = Arrival(chunk, range(len(chunk) - rest, len(chunk), rest), self.looks, is_first)
                self._ends.setdefault(path, []).append((key, end))
        self._marks[path] = marks
        return found

    def look(self) -> list[Arrival]:
        found = []
        for path in self._changed():
            self.unreadable.pop(path, None)
            if not isinstance(new := attempt(partial(self._new_in, path)), Failure):
                found += new
            elif path.exists():
                self.unreadable[path] = about(path, new.message)
        self.looks += 1
        return found + self.ends()

    def ends(self, *, at_once: bool = False) -> list[Arrival]:
        """Of the files that have missed an integration, and so are finished; or of all."""
        found = []
        for path, ends in list(self._ends.items()):
            still_s = time.monotonic() - self._states[path][1]
            if at_once or still_s > 2 * ends[0][1].chunk.integration_s:
                for key, end in self._ends.pop(path):
                    if not isinstance(mark := attempt(partial(_mark, end.chunk, len(end.chunk))), Failure):
                        self._marks[path][key] = mark
                    found.append(end)
        return found
