"""What the process that leads a search keeps of it, whether the data are finished or still arrive."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lofarfa.calibration.need import Need, need_notes
from lofarfa.formats.chunk import Chunk
from lofarfa.settings.search import SearchSettings
from lofarfa.sky.flux_scale import Scale
from lofarfa.sky.mirror import MirrorVotes
from lofarfa.transients.coverage import Coverage
from lofarfa.transients.events import STEADY, Event, Findings
from lofarfa.transients.gains import RunningFluxScale
from lofarfa.transients.maps import MapResult, load_maps
from lofarfa.transients.spans import Mapped, sample_s

_REPEAT_S = 600.0
NEEDS_DIPOLES = "search takes only arrays of dipoles"
MOST_SHOWN = 40  # candidates with figures in the report


class SearchResults:
    """The units that are mapped, the events that are found, and why some channels were not searched."""

    def __init__(self, settings: SearchSettings) -> None:
        self.settings, self.scales, self.coverage = settings, RunningFluxScale(), Coverage()
        self.votes, self.needs = MirrorVotes(), Counter[Need]()
        self.units: list[Mapped] = []
        self.events: list[Event] = []
        self.problems: Counter[str] = Counter()
        self._latest: list[Event] = []
        self._listed_s: dict[tuple, float] = {}

    def add_unit(self, unit: Chunk, result: MapResult) -> None:
        path, problems, votes, need = result
        self.needs[need] += 1
        self.votes.add(unit.path.name, votes)
        self.problems.update(problems)
        if made := load_maps(path):
            step_s, times_s = sample_s(unit, self.settings), made[0].times_s
            bands = frozenset(maps.frequency_hz for maps in made)
            self.units.append(Mapped(path, unit.array, step_s, times_s[0], times_s[-1], bands))
            self.scales.add((maps.calibration for maps in made), unit.in_jansky)
            self.coverage.add(unit.array, step_s, made)

    def add_findings(self, findings: Findings) -> list[Event]:
        """Spans come in order of time. Returns the events that the one before had not found."""
        self.coverage.add_threshold(findings.threshold, findings.trials)
        new = [event for event in findings.events if not any(map(event.is_same, self._latest))]
        new = [event for event in new if self._is_news(event)]
        self._latest = findings.events
        self.events += new
        hidden = {id(event) for event in self.ranked()[MOST_SHOWN:]}
        self.events = [
            replace(event, pictures=None) if id(event) in hidden else event for event in self.events
        ]
        return new

    def _is_news(self, event: Event) -> bool:
        """What goes on all the time, as scintillation and steady RFI do, is listed only now and then."""
        row = event.row
        if not (
            event.veto
            and (
                event.veto.reason.startswith(STEADY) or (row["source"] and event.veto.kind == "scintillation")
            )
        ):
            return True
        key = row["array"], row["class"], row["source"] or row["frequency"]
        if event.span_s[0] < self._listed_s.get(key, -np.inf) + _REPEAT_S:
            return False
        self._listed_s[key] = event.span_s[0]
        return True

    def ranked(self) -> list[Event]:
        """The candidates, by falling SNR."""
        return sorted((event for event in self.events if not event.veto), key=lambda event: -event.row["snr"])

    def vetoed(self) -> list[Event]:
        """In order of time."""
        return sorted((event for event in self.events if event.veto), key=lambda event: event.row["time"])

    def commonest_problem(self) -> str:
        return self.problems.most_common(1)[0][0] if self.problems else "the inputs hold no usable data"

    def notes(self, scales: Mapping[float, Scale]) -> list[str]:
        summary, count = self.coverage.summary(), len(self.ranked())
        notes = [
            f"{count} candidate{'s' * (count != 1)} and {len(self.events) - count} vetoed above an SNR of "
            f"{summary['threshold']:.1f}, in {summary['searched_s']:g} s: see report.html",
            *need_notes(self.needs),
        ]
        if self.problems:
            notes.append(
                f"{self.problems.total()} parts of subbands were not searched ({self.commonest_problem()})"
            )
        if not scales:
            notes.append(
                "no calibrator was seen, so there are no fluxes: if one is high, check the station and time"
            )
        return notes
