"""The second pass: the matched filters over all of the sky, and one trigger for each event that they show."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.robust import robust_sigma
from lofarfa.transients.bank import Bank, inverse_sigma
from lofarfa.transients.maps import sky_pixels
from lofarfa.transients.spectra import Spectra
from lofarfa.transients.steady import beam_sigma

COARSE = 0.8  # what is left of an SNR when the nearest pixel, width and track all fit badly
_STRIP_VALUES, _TILE_VALUES = 2**23, 2**21  # of spectra that are loaded, and of sums that are made at once
_MOST_PEAKS = 256  # of a span; more are sidelobes of the strongest
_DYNAMIC_RANGE = 100  # beside a stronger event in the same place, rounding errors may pass for one
_DISPERSED_SIGMAS = 3.0
_FEW_BOXES = 32  # of which noise gives a scatter over `VARYING` less than once in 100 times
_MOST_VARYING = 8  # events of a source that varies all the time; the rest are more of the same
_PATCH = 3  # pixels from a peak to the edge of its patch
VARYING = 1.5  # a `Trigger.scatter` that noise does not give


@dataclass(frozen=True, eq=False)
class Pulse:
    """A boxcar in time and band. `start`, at the bank's first channel, and `width` are in samples.

    Sample k lasts from k to k + 1. A pulse that is shorter than a sample has all its power in one, or two.
    """

    channels: slice
    start: float
    width: float
    dm: float

    def starts(self, bank: Bank) -> NDArray[np.float64]:
        """(channel,) in each of its own."""
        return self.start + self.dm * bank.delays[self.channels]

    def shares(self, bank: Bank, count: int) -> NDArray[np.float32]:
        """(channel, time) its light curves, in all of the bank's channels."""
        shares = np.zeros((len(bank.delays), count), np.float32)
        shares[self.channels] = light_curve(np.arange(count), self.starts(bank)[:, None], self.width)
        return shares


def light_curve(samples: NDArray, start: NDArray | float, width: NDArray | float) -> NDArray:
    """The share of each sample that a pulse fills; or, if it is shorter, the share of it in each sample."""
    return (np.minimum(samples + 1, start + width) - np.maximum(samples, start)).clip(0) / np.minimum(
        width, 1
    )


@dataclass(frozen=True, eq=False)
class Trigger:
    """A pulse from an ICRS direction.

    Attributes
    ----------
    height : its mean SNR in one sample of one channel
    dm_error : NaN for a pulse in one channel
    scatter : of the same filter at other times in the same direction, where 1 is noise alone; NaN if too few
    """

    pulse: Pulse
    direction: NDArray[np.float64]
    snr: float
    height: float
    dm_error: float
    scatter: float


def threshold_snr(spectra: Spectra, per_hour: float) -> float:
    """The SNR that noise reaches so often. Each beam counts as often as a smooth field has peaks there."""
    sigma = beam_sigma(spectra.array, float(spectra.bank.frequencies_hz[0]))
    trials, snr = spectra.bank.trials * 3600 / spectra.bank.sample_s, 6.0
    for _ in range(3):  # a Gaussian field has area · z² / 2πσ² peaks above z for each tail probability
        snr = -NormalDist().inv_cdf(min(per_hour / (trials * snr**2 / (2 * sigma**2)), 0.01))
    return snr


def peak_map(spectra: Spectra, directions: NDArray) -> NDArray[np.float32]:
    """(direction,) the greatest SNR of any filter."""
    bank, peaks = spectra.bank, np.zeros(len(directions), np.float32)
    strip = max(_STRIP_VALUES // (len(bank.delays) * spectra.count), 16)
    tile = max(_TILE_VALUES // (max(len(bank.tree.tracks), 8) * spectra.count), 16)
    for first in range(0, len(directions), strip):
        values = spectra.toward(directions[first : first + strip])
        for start in range(0, values.shape[-1], tile):
            part = np.ascontiguousarray(values[..., start : start + tile])
            best = peaks[first + start :][: part.shape[-1]]
            for *_, snrs in bank.snrs(part, spectra.norms):
                np.maximum(best, snrs.reshape(-1, len(best)).max(axis=0), out=best)
    return peaks


def find_triggers(spectra: Spectra, threshold: float) -> list[Trigger]:
    """The events that may reach the threshold once they are measured, the strongest first."""
    size, (places, enu) = spectra.size, sky_pixels(spectra.size)
    side = size + 2 * _PATCH
    peaks, directions = np.zeros(side**2, np.float32), np.zeros((side**2, 3))
    padded = (places // size + _PATCH) * side + places % size + _PATCH
    directions[padded] = enu @ spectra.array.icrs_to_enu(spectra.time_s(spectra.count // 2))
    peaks[padded] = peak_map(spectra, directions[padded])
    offsets = np.arange(-_PATCH, _PATCH + 1)
    patch = offsets[:, None] * side + offsets
    high = np.flatnonzero(peaks > COARSE * threshold)
    high = high[peaks[high] >= peaks[high[:, None] + patch[2:-2, 2:-2].ravel()].max(axis=1)]
    high = high[np.argsort(-peaks[high], kind="stable")[:_MOST_PEAKS]]
    triggers: list[Trigger] = []
    step = max(_STRIP_VALUES // (patch.size * len(spectra.bank.delays) * spectra.count), 1)
    for some in (high[first : first + step] for first in range(0, len(high), step)):
        around = directions[some[:, None, None] + patch]
        values = spectra.toward(around.reshape(-1, 3)).reshape(-1, spectra.count, *around.shape[:-1])
        # A pixel that is higher than the middle one belongs to another peak.
        values *= peaks[some[:, None, None] + patch] <= peaks[some, None, None]
        for number, own in enumerate(around):
            triggers += _events_near(spectra, values[:, :, number], own, threshold)
    return sorted(triggers, key=lambda trigger: -trigger.snr)


def _events_near(
    spectra: Spectra, values: NDArray, directions: NDArray, threshold: float
) -> Iterator[Trigger]:
    """Each event in the (channel, time, row, column) spectra of a patch of sky, the strongest first.

    One peak of the map may hide others that are near it, but at other times.
    """
    bank, left, strongest = spectra.bank, values.copy(), 0.0
    taken, varying = np.zeros(left.shape[:2], bool), 0
    while varying < _MOST_VARYING:
        rough_snr, rough, pixel = _best_filter(spectra, left[:, :, 1:-1, 1:-1].reshape(*taken.shape, -1))
        if not rough_snr > COARSE * threshold:
            return
        row, column = divmod(pixel, left.shape[-1] - 2)
        pulse, snr, dm_error = _fitted(spectra, left[..., row + 1, column + 1], rough)
        margin, strongest = 1 + pulse.width / 2, max(strongest, snr)
        near = replace(pulse, start=pulse.start - margin, width=pulse.width + 2 * margin)
        touches = (taken & (near.shares(bank, spectra.count) > 0)).any()
        # What lies along the same sweep in other channels is the same event.
        along = replace(near, channels=slice(0, len(left))).shares(bank, spectra.count) > 0
        if not touches and snr > strongest / _DYNAMIC_RANGE:
            nine = np.s_[..., row : row + 3, column : column + 3]
            sums = np.tensordot(pulse.shares(bank, spectra.count), left[nine], 2).ravel()
            gain, direction = _between_pixels(
                sums, directions[row : row + 3, column : column + 3].reshape(9, 3)
            )
            scatter = _scatter(spectra, values[..., row + 1, column + 1], pulse, along)
            if gain and sums[4] > 0:
                yield Trigger(pulse, direction, snr * gain, float(snr**2 * gain / sums[4]), dm_error, scatter)
            varying += scatter > VARYING and snr < threshold * scatter
        taken |= along | (rough.shares(bank, spectra.count) > 0)
        spectra.leave_out(left.reshape(*taken.shape, -1), taken)


def _best_filter(spectra: Spectra, values: NDArray) -> tuple[float, Pulse, int]:
    """For (channel, time, pixel) spectra: the greatest SNR, with its filter and its pixel."""
    best, delays = (-np.inf, Pulse(slice(0, 1), 0, 1, 0), 0), spectra.bank.delays
    for band, width, tracks, snrs in spectra.bank.snrs(values, spectra.norms):
        track, start, pixel = place = np.unravel_index(snrs.argmax(), snrs.shape)
        if snrs[place] > best[0]:
            own = delays[band.channels]
            dm = band.tracks[tracks[track], -1] / (own[-1] - own[0]) if len(own) > 1 else 0.0
            best = float(snrs[place]), Pulse(band.channels, start - dm * own[0], width, dm), int(pixel)
    return best


def _sums(spectra: Spectra, totals: NDArray, starts: NDArray, width: float) -> tuple[NDArray, NDArray]:
    """hᵀy and its variance in each channel, for (..., channel) starts. `totals` are running sums of y."""
    count, channels = spectra.count, np.arange(len(totals))

    def up_to(ends: NDArray) -> NDArray:
        whole = ends.clip(0, count - 1e-6).astype(np.intp)
        low = totals[channels, whole]
        return low + (totals[channels, whole + 1] - low) * (ends.clip(0, count) - whole)

    first, last = np.floor(starts + 1e-9), np.ceil(starts + width - 1e-9)
    head, tail = light_curve(first, starts, width), light_curve(last - 1, starts, width)
    squares = np.where(last - first > 1, head**2 + tail**2 + last - first - 2, head**2)
    low, high = first.clip(0, count).astype(np.intp), last.clip(0, count).astype(np.intp)
    # The whole samples around it tell what share of the variance the steady sky's fit and gaps leave.
    boxes = spectra.variances[channels, low.clip(max=count - 1), high - low]
    return (up_to(starts + width) - up_to(starts)) / min(width, 1), boxes * squares / (last - first)


def _fitted(spectra: Spectra, spectrum: NDArray, rough: Pulse) -> tuple[Pulse, float, float]:
    """The pulse near a filter that fits a (channel, time) spectrum best, its SNR, and its DM's error."""
    bank, everywhere = spectra.bank, slice(0, len(spectrum))
    totals = np.pad(spectrum.astype(float).cumsum(axis=1), [(0, 0), (1, 0)])
    longest = 2 * bank.widths[-1] - 2

    def best_of(band: slice, starts: NDArray, dms: NDArray, widths: NDArray) -> tuple[Pulse, float, NDArray]:
        """`starts` are the middles of pulses in the middle of the band. Also the best SNR at each DM."""
        delays = bank.delays - bank.delays[band].mean()
        middles, snrs = starts[:, None] + dms[:, None, None] * delays, []
        for width in widths:
            begins = middles - width / 2 if dms.any() else np.floor(middles - width / 2 + 0.5)
            sums, variances = (part[..., band].sum(axis=-1) for part in _sums(spectra, totals, begins, width))
            snrs.append(sums * inverse_sigma(variances, max(width, 1)))
        width, dm, start = np.unravel_index(np.argmax(snrs), np.shape(snrs))
        begin = starts[start] + dms[dm] * delays[0] - widths[width] / 2
        pulse = Pulse(band, begin if dms.any() else np.floor(begin + 0.5), widths[width], dms[dm])
        return pulse, float(np.max(snrs)), np.max(snrs, axis=(0, 2))

    def undispersed(pulse: Pulse) -> tuple[Pulse, float]:
        middle, reach = pulse.starts(bank).mean() + pulse.width / 2, np.ceil(pulse.width) + 1
        starts = np.round(middle) + np.arange(-reach, reach + 0.1, 0.5)
        return best_of(
            pulse.channels, starts, np.zeros(1), np.arange(1, min(2 * reach, max(longest, 1)) + 1)
        )[:2]

    def dispersed(pulse: Pulse, band: slice) -> tuple[Pulse, float, float]:
        """Within a width of the pulse in its own channels, however far that is in the rest of the band."""
        own, span = bank.delays[pulse.channels], np.ptp(bank.delays[band])
        width = max(pulse.width, 1)
        reach = min(2 * width / np.ptp(own), bank.max_dm) if len(own) > 1 else bank.max_dm
        dms = np.unique(
            np.clip(
                pulse.dm + np.linspace(-1, 1, min(int(8 * reach * span / width), 400) | 1) * reach, 0, None
            )
        )
        drift = abs(own.mean() - bank.delays[band].mean()) * reach
        middle = pulse.start + pulse.width / 2 + pulse.dm * bank.delays[band].mean()
        starts = middle + np.linspace(-1, 1, min(int(8 * (1 + drift / width)), 100) | 1) * (width + drift)
        widths = np.unique((width * np.array([0.05, 0.5, 0.75, 1, 1.25, 1.5, 2])).clip(max=max(longest, 0.5)))
        best, snr, profile = best_of(band, starts, dms, widths)
        allowed = dms[profile**2 >= snr**2 - 1]
        return best, snr, float(np.ptp(allowed) + np.diff(dms).max(initial=0)) / 2

    def best_band(pulse: Pulse) -> slice:
        """The whole band, unless a part of it beats that by more than the many parts would by chance."""
        sums, variances = (
            np.pad(part.cumsum(), (1, 0))
            for part in _sums(spectra, totals, replace(pulse, channels=everywhere).starts(bank), pulse.width)
        )
        snrs = (sums - sums[:, None]) / np.sqrt(
            np.where((v := variances - variances[:, None]) > 0.1, v, np.inf)
        )
        first, stop = np.unravel_index(snrs.argmax(), snrs.shape)
        if max(snrs[0, -1], 0) ** 2 > snrs[first, stop] ** 2 - 4 * np.log(len(spectrum)):
            first, stop = 0, len(spectrum)
        seen = first + np.flatnonzero(np.diff(variances)[first:stop] > 0)
        return slice(int(seen[0]), int(seen[-1]) + 1) if len(seen) else pulse.channels

    pulse, dm_error = rough, np.nan
    if len(spectrum) > 1 and bank.max_dm:
        # The filter may have caught only a part of the sweep.
        pulse = dispersed(rough, everywhere)[0]
        pulse = replace(pulse, channels=best_band(pulse))
        if pulse.channels.stop - pulse.channels.start > 1:
            pulse, snr, dm_error = dispersed(pulse, pulse.channels)
            if snr**2 > undispersed(pulse)[1] ** 2 + _DISPERSED_SIGMAS**2:
                return pulse, snr, dm_error
    pulse = undispersed(pulse)[0]
    pulse, snr = undispersed(replace(pulse, channels=best_band(pulse)))
    return pulse, snr, dm_error if pulse.channels.stop - pulse.channels.start > 1 else np.nan


def _between_pixels(sums: NDArray, directions: NDArray) -> tuple[float, NDArray]:
    """From a parabola along each axis of nine pixels: its top over the middle pixel, and its direction.

    The top is 0 if a neighbour is clearly higher: the event then has a peak of its own.
    """
    if sums.max() > 1.2 * sums[4]:
        return 0.0, directions[4]
    gain, direction = 1.0, directions[4]
    for before, after in ((1, 7), (3, 5)):
        slope, bend = (sums[after] - sums[before]) / 2, 2 * sums[4] - sums[before] - sums[after]
        if bend > 0 and sums[4] > 0 and directions[[before, after]].any(axis=1).all():
            offset = float(np.clip(slope / bend, -1, 1))
            gain *= 1 + max(offset * slope - offset**2 * bend / 2, 0) / sums[4]
            direction = direction + offset * (directions[after] - directions[before]) / 2
    return gain, direction / np.linalg.norm(direction)


def _scatter(spectra: Spectra, spectrum: NDArray, pulse: Pulse, event: NDArray[np.bool_]) -> float:
    """`Trigger.scatter`, from a (channel, time) spectrum without the samples of the `event`.

    Where few boxcars of the pulse's width fit, shorter ones tell whether the place varies. What does is
    taken to be slower than the pulse, as scintillation that set off so long a filter must be.
    """
    rest = spectrum[..., None].copy()
    spectra.leave_out(rest, event)
    totals = np.pad(rest[..., 0].astype(float).cumsum(axis=1), [(0, 0), (1, 0)])
    others = (spectra.filled & ~event)[pulse.channels].sum(axis=1).max()
    width = min(pulse.width, max(others // (2 * _FEW_BOXES), 1))
    shifts = np.arange(-spectra.count, spectra.count, max(np.ceil(width), spectra.count // 256))
    shifts = shifts[(shifts < -width - pulse.width / 2) | (shifts > 1.5 * pulse.width + 1)]
    starts = replace(pulse, channels=slice(0, len(spectrum))).starts(spectra.bank) + shifts[:, None]
    sums, variances = (part[:, pulse.channels].sum(axis=1) for part in _sums(spectra, totals, starts, width))
    full = variances > variances.max(initial=0) / 2
    if full.sum() < _FEW_BOXES:
        return np.nan
    scatter = float(robust_sigma(sums[full] / np.sqrt(variances[full])))
    return scatter * np.sqrt(pulse.width / width) if scatter > VARYING else scatter
