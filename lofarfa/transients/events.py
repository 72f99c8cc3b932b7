"""The second pass over one span of time: from its maps to its events, measured, and vetoed or not."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.formats.chunk import Chunk
from lofarfa.settings.search import SearchSettings
from lofarfa.sky import catalogue, frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.flux_scale import Scale
from lofarfa.transients import measure, vetoes
from lofarfa.transients.bank import Bank
from lofarfa.transients.maps import load_maps
from lofarfa.transients.residual import Target
from lofarfa.transients.spectra import Spectra
from lofarfa.transients.triggers import Pulse, Trigger, find_triggers, threshold_snr
from lofarfa.transients.vetoes import Veto
from lofarfa.transients.views import View, view_of

STEADY = "steady: "  # begins the reason of RFI that does not vary
_SECOND_LOOK_SIGMAS = 0.7  # so far below the threshold, a trigger may still pass it once it is measured
_PLOTTED_WIDTHS, _PLOTTED_SAMPLES = 4, 20  # on either side of an event


@dataclass(frozen=True, eq=False)
class Pictures:
    """What the report shows of a candidate.

    Attributes
    ----------
    cut_outs, half_width_deg : as `measure.cut_outs` gives them
    spectrum : (channel, time) SNR of each sample, NaN without data, at `frequencies_hz` and `offsets_s`
    sweep_s : (channel,) the middle of the event; NaN outside its band
    curve, curve_error : (time,) along the sweep, at `curve_offsets_s`; in Jy, or in SNR without a scale
    """

    cut_outs: NDArray[np.float32]
    half_width_deg: float
    spectrum: NDArray[np.float32]
    frequencies_hz: NDArray[np.float64]
    offsets_s: NDArray[np.float64]
    sweep_s: NDArray[np.float64]
    curve_offsets_s: NDArray[np.float64]
    curve: NDArray[np.float64]
    curve_error: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Event:
    """A row of vetoed.ecsv if it has a `veto`, else of candidates.ecsv.

    `span_s` is from its start to its end, and `reach` the beam's width in radians.
    """

    row: dict[str, Any]
    direction: NDArray[np.float64]
    span_s: tuple[float, float]
    reach: float
    veto: Veto | None = None
    pictures: Pictures | None = None

    def is_same(self, other: "Event") -> bool:
        """Whether two spans of time have both found it."""
        together = self.span_s[0] < other.span_s[1] and other.span_s[0] < self.span_s[1]
        rows = self.row, other.row
        in_band = max(row["frequency_low"] for row in rows) < min(row["frequency_high"] for row in rows)
        return together and in_band and bool(np.linalg.norm(self.direction - other.direction) < self.reach)


@dataclass(frozen=True, eq=False)
class Findings:
    """The events of a span, the threshold that they passed, and the filters that each sample had."""

    events: list[Event]
    threshold: float
    trials: float


@dataclass(frozen=True, eq=False)
class SpanJob:
    """Searches the maps from `span_s[0]` to `span_s[1]`, and answers for the events within `own_s`.

    `paths` list the maps, and `chunks` hold their data, for a second look at what triggers.
    """

    array: AntennaArray
    bank: Bank
    span_s: tuple[float, float]
    own_s: tuple[float, float]
    paths: Sequence[Path]
    chunks: Sequence[Chunk]
    settings: SearchSettings
    scales: Mapping[float, Scale] = field(default_factory=dict)

    def __call__(self) -> Findings:
        units = [maps for path in self.paths for maps in load_maps(path)]
        count = round((self.span_s[1] - self.span_s[0]) / self.bank.sample_s) + 1
        spectra = Spectra(self.array, self.bank, self.span_s[0], count, units)
        threshold = threshold_snr(spectra, self.settings.false_alarms)
        triggers = find_triggers(spectra, threshold)
        worth = [trigger for trigger in triggers if trigger.snr > threshold - _SECOND_LOOK_SIGMAS]
        events = [*self._events(spectra, worth, threshold), *self._transmitters(spectra)]
        return Findings(events, threshold, self.bank.trials)

    def _transmitters(self, spectra: Spectra) -> Iterator[Event]:
        """One row for each channel and class of steady RFI, over the span's own time."""
        seen = defaultdict(list)
        for maps in spectra.units:
            for one in maps.transmitters if self.own_s[0] <= maps.times_s.mean() < self.own_s[1] else ():
                seen[maps.frequency_hz, one.found.kind].append((maps.times_s, one))
        for (hz, kind), own in seen.items():
            channel, one = (
                int(np.abs(self.bank.frequencies_hz - hz).argmin()),
                max((t for _, t in own), key=lambda t: t.snr),
            )
            first, last = (np.array([own[0][0][0], own[-1][0][-1]]) - spectra.start_s) / self.bank.sample_s
            pulse = Pulse(slice(channel, channel + 1), first, last - first + 1, 0)
            direction = one.enu @ self.array.icrs_to_enu(spectra.time_s((first + last) / 2))
            veto = Veto(kind, f"{STEADY}{one.found.reason}")
            yield self._event(
                spectra, Trigger(pulse, direction, one.snr, one.snr, np.nan, 1), veto, odds=one.found.odds
            )

    def _events(self, spectra: Spectra, triggers: Sequence[Trigger], threshold: float) -> Iterator[Event]:
        """The strongest trigger comes first, and accounts for any that are no more than its by-products."""
        earlier: list[tuple[Trigger, Event | None]] = []
        for trigger in triggers:
            to_enu = spectra.array.icrs_to_enu(vetoes.middle_s(spectra, trigger))
            is_stray = vetoes.restored_share(spectra, trigger, waves=False) > 0.5
            if any(_accounts_for(spectra, *pair, trigger, is_stray, to_enu) for pair in earlier):
                earlier.append((trigger, None))
                continue
            slack_s = (trigger.pulse.width + 2) * self.bank.sample_s
            event = None
            if self.own_s[0] - slack_s <= vetoes.middle_s(spectra, trigger) < self.own_s[1] + slack_s:
                parent = next(
                    (one for one, _ in earlier if vetoes.is_sidelobe(spectra, trigger, one, threshold)), None
                )
                if parent:
                    reason = f"a sidelobe of the event of SNR {parent.snr:.0f} at that time"
                    event = self._event(spectra, trigger, Veto("sidelobe", reason))
                else:
                    event = self._examined(spectra, trigger, is_stray, threshold)
            earlier.append((trigger, event))
            if event and event.row["snr"] > threshold:
                yield event

    def _examined(self, spectra: Spectra, trigger: Trigger, is_stray: bool, threshold: float) -> Event | None:
        """A trigger, measured in the data and put to the vetoes. None if the data do not bear it out."""
        if veto := vetoes.scintillation(spectra, trigger, threshold) or vetoes.beside_bright_source(
            spectra, trigger
        ):
            return self._event(spectra, trigger, veto, vetoes.source_at(spectra, trigger))
        pulse, target = trigger.pulse, Target(trigger.direction, is_stray)

        def look(*, cross_hands: bool) -> list[View]:
            channels = range(pulse.channels.start, pulse.channels.stop)
            found = (
                view_of(self.chunks, spectra, c, pulse, target, self.settings, cross_hands) for c in channels
            )
            return [view for view in found if view]

        # Most triggers below the threshold are noise, which the parallel hands show at half the cost.
        if trigger.snr < threshold and not is_stray:
            views = look(cross_hands=False)
            if not (
                views
                and measure.fit_position(views, trigger.direction, measure.excess_noise(views)).snr
                > threshold
            ):
                return None
        views = look(cross_hands=True)
        if not views:
            return None
        if is_stray:
            found = vetoes.classify_views(views, trigger.direction, False)
            veto = (
                Veto(found.kind, found.reason) if found.is_rfi else Veto("local", "it matches no plane wave")
            )
            return self._event(spectra, trigger, veto, odds=found.odds)
        noise = measure.excess_noise(views)
        position = measure.fit_position(views, trigger.direction, noise)
        if not position.snr > threshold:
            return None
        trigger = replace(trigger, direction=position.direction, snr=position.snr)
        source = vetoes.source_at(spectra, trigger)
        found = vetoes.classify_views(views, trigger.direction, pulse.dm > 0)
        veto = vetoes.as_rfi(found, float(views[0].to_enu[2] @ trigger.direction))
        event = self._event(spectra, trigger, veto, source, found.odds)
        stokes = measure.measure_stokes(views, trigger.direction, self.scales, noise)
        numbers = dict(zip(("ra_error", "dec_error"), position.errors_deg, strict=True))
        numbers |= measure.stokes_columns(stokes, all(np.isfinite(view.xy_error) for view in views))
        event.row.update({name: float(value) for name, value in numbers.items() if np.isfinite(value)})
        if veto or not self.settings.plot:
            return event
        return replace(event, pictures=_pictures(spectra, trigger, views, noise, stokes.values[0]))

    def _event(
        self,
        spectra: Spectra,
        trigger: Trigger,
        veto: Veto | None,
        source: catalogue.Source | None = None,
        odds: float = np.nan,
    ) -> Event:
        bank, pulse, time_s = self.bank, trigger.pulse, vetoes.middle_s(spectra, trigger)
        band_hz, half_hz = bank.frequencies_hz[pulse.channels], spectra.units[0].width_hz / 2
        azimuth, elevation = frames.azimuth_elevation(self.array.icrs_to_enu(time_s) @ trigger.direction)
        ra, dec = frames.ra_dec(trigger.direction)
        row = {
            "time": frames.iso_time(time_s),
            "ra": float(ra),
            "dec": float(dec),
            "frequency": float(band_hz.mean()),
            "duration": float(max(pulse.width, 1) * bank.sample_s),
            "dm": float(pulse.dm),
            "snr": float(trigger.snr),
            "dm_error": trigger.dm_error if np.isfinite(trigger.dm_error) else None,
            "frequency_low": float(band_hz.min() - half_hz),
            "frequency_high": float(band_hz.max() + half_hz),
            "azimuth": float(azimuth),
            "elevation": float(elevation),
            "source": source.name if source else "",
            "rfi_odds": float(odds) if np.isfinite(odds) else None,
            "array": self.array.label,
        }
        row |= {"class": veto.kind, "reason": veto.reason} if veto else {}
        starts = pulse.starts(bank)
        span_s = spectra.time_s(np.array([starts.min(), starts.max() + pulse.width]) - 0.5)
        reach = vetoes.SAME_PLACE * vetoes.beam_sigma(self.array, float(band_hz.mean()))
        return Event(row, trigger.direction, (span_s[0], span_s[1]), reach, veto)


def _accounts_for(
    spectra: Spectra,
    stronger: Trigger,
    event: Event | None,
    trigger: Trigger,
    is_stray: bool,
    to_enu: NDArray,
) -> bool:
    """Whether a trigger is more of a stronger one: of its main lobe, its scintillation, or its RFI."""
    kind = event.veto.kind if event and event.veto else ""
    is_near = vetoes.beams_apart(spectra, trigger, to_enu @ stronger.direction) < 1
    if is_near and kind == "scintillation":
        return True
    is_rfi = kind not in ("", "scintillation", "sidelobe")
    return bool((is_near or (is_stray and is_rfi)) and vetoes.overlap(spectra, trigger, stronger) > 0)


def _pictures(
    spectra: Spectra, trigger: Trigger, views: Sequence[View], noise: float, flux_jy: float
) -> Pictures:
    bank, pulse, time_s = spectra.bank, trigger.pulse, vetoes.middle_s(spectra, trigger)
    values, variances = spectra.toward(trigger.direction[None])[..., 0], spectra.variances[..., 1]
    starts, around = pulse.starts(bank), int(max(_PLOTTED_WIDTHS * pulse.width, _PLOTTED_SAMPLES))
    shown = np.arange(
        max(int(starts.min()) - around, 0), min(int(starts.max() + pulse.width) + around, spectra.count)
    )
    sweep_s = np.full(len(values), np.nan)
    sweep_s[pulse.channels] = spectra.time_s(starts + (pulse.width - 1) / 2) - time_s

    lags = np.arange(-around, around + int(pulse.width) + 1)
    samples = np.rint(starts[:, None] + lags).astype(int)
    inside, rows = (samples >= 0) & (samples < spectra.count), np.arange(len(values))[pulse.channels, None]
    total, weight = (
        (part[rows, samples.clip(0, spectra.count - 1)] * inside).sum(axis=0) for part in (values, variances)
    )
    weight = np.where(weight > 0, weight, np.nan)
    during = (lags >= 0) & (lags < max(round(pulse.width), 1))
    curve = total / weight
    curve -= np.nanmedian(curve[~during]) if np.isfinite(curve[~during]).any() else 0
    height = np.nansum(curve[during]) / max(np.isfinite(curve[during]).sum(), 1)
    scale = flux_jy / height if flux_jy > 0 and height > 0 else np.sqrt(np.nanmax(weight))
    with np.errstate(invalid="ignore"):
        spectrum = (values / np.sqrt(variances))[:, shown]
    return Pictures(
        *measure.cut_outs(views, trigger.direction, noise),
        spectrum,
        bank.frequencies_hz,
        spectra.time_s(shown) - time_s,
        sweep_s,
        (lags - (max(pulse.width, 1) - 1) / 2) * bank.sample_s,
        curve * scale,
        scale / np.sqrt(weight),
    )
