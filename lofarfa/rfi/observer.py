"""Measuring one factor of a subband, for the rules of `rfi.verdict`."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.excess import Cells, orthogonal
from lofarfa.factor.rotation import by_feed, evenness
from lofarfa.rfi.policy import Policy
from lofarfa.rfi.subband import Subband, phase_corrections
from lofarfa.rfi.tracking import field_match
from lofarfa.rfi.verdict import HORIZON_DEG, STRONG, Evidence, judge_all_sky, judge_tracked
from lofarfa.rfi.witnesses import Witnesses
from lofarfa.sky import catalogue, frames
from lofarfa.sky.bandwidth import beam_width
from lofarfa.sky.wavefront import Wavefront, fit_wavefront

_ASTRAY = 0.02  # direction cosines, by which the ionosphere and poor gains move a source
_JUPITER_BELOW_HZ = 45e6
_RISEN = 0.02  # the sine of the elevation
_FEW_ANTENNAS = 12  # match almost any signature to some place in their field
_CLEAR = 5.0  # noise reaches 2
_GALACTIC_PLANE_DEG = 20.0


class Observer:
    """Columns are (input,) signatures over the noise. A cell of None is the reference."""

    def __init__(self, subband: Subband, policy: Policy, witnesses: Witnesses) -> None:
        self.subband, self.policy, self.witnesses = subband, policy, witnesses
        self.n_feeds, self.array = subband.n_feeds, subband.array

    def classify(
        self,
        column: NDArray,
        wave: Wavefront | None,
        cell: int | None,
        differences: Cells | None,
        frequency_hz: float,
    ) -> str:
        """A class, or the name of a protected source."""
        subband, power, steady = self.subband, self.power(column), cell is None
        time_s = None if cell is None else float(subband.times_s[cell])
        found = wave if wave and wave.found else None
        holder = subband.reference.on(subband.long) if differences is None else differences
        scatter = holder.without(column[None, :, None]).rms()[0]
        seen = Evidence(
            steady=steady,
            power=power,
            evenness=evenness(column, self.n_feeds, subband.used),
            coherence=self._coherence(column, holder),
            clear=bool(np.vdot(column, column).real > _CLEAR * np.sqrt(subband.used.sum()) * scatter),
            galactic=self._could_be_galaxy(column, found),
            sun_in_view=self._sun_in_view(),
            narrow=self._is_narrow(column, cell),
            wave=wave,
            curved=bool(wave and self._is_curved(wave, frequency_hz)),
            broad=lambda: self.witnesses.broad(subband, time_s, power, found),
            ground_fixed=lambda: found is not None and self.witnesses.ground_fixed(subband, column, found),
        )
        if not subband.tracks:
            return (found and self.source_at(found, power, frequency_hz)) or judge_all_sky(seen)
        if time_s is None:
            return "steady"
        return judge_tracked(seen, frequency_hz, self._in_field(column, time_s, frequency_hz))

    def power(self, columns: NDArray) -> float:
        """Per antenna, in the stronger feed, over the noise."""
        per_feed = (np.abs(columns) ** 2).reshape(self.n_feeds, -1).sum(axis=1)
        return float(per_feed.max() * self.n_feeds / self.subband.used.sum())

    @cached_property
    def protected(self) -> dict[str, NDArray]:
        """East, north and up of the sources that are never interference. Those the user named come first."""
        time_s = self.subband.time_s
        to_enu = self.array.icrs_to_enu(time_s)
        sources = (*self.policy.protect, *catalogue.SOURCES)
        places = {source.name: to_enu @ source.direction(time_s) for source in sources}
        if self.subband.frequency_hz < _JUPITER_BELOW_HZ:
            places["Jupiter"] = to_enu @ frames.jupiter_direction(time_s)
        return {name: enu for name, enu in places.items() if enu[2] > (-0.02 if self._flares(name) else 0.05)}

    def _flares(self, name: str) -> bool:
        return name in ("Sun", "Jupiter", *(source.name for source in self.policy.protect))

    def source_at(self, wave: Wavefront, power: float, frequency_hz: float) -> str | None:
        beam = frames.SPEED_OF_LIGHT / frequency_hz / self.array.baseline_range_m[1]
        if not wave.found or self._is_curved(wave, frequency_hz):
            return None
        for name, enu in self.protected.items():
            plausible = self._flares(name) or power < STRONG or enu[2] > 0.26
            # One that has not quite risen can be heard only along the horizon, however wide the beam.
            plausible &= enu[2] > _RISEN or wave.elevation_deg < HORIZON_DEG
            if plausible and np.linalg.norm((wave.enu - enu)[:2]) < _ASTRAY + 0.3 * beam:
                return name
        return None

    def _is_curved(self, wave: Wavefront, frequency_hz: float) -> bool:
        sag_m = wave.parameters[2] * self.array.baseline_range_m[1] ** 2 / 8
        return bool(2 * np.pi * sag_m * frequency_hz / frames.SPEED_OF_LIGHT > 1 and wave.match > 0.4)

    def sight(self, column: NDArray, frequency_hz: float) -> tuple[Wavefront | None, NDArray | None]:
        """A signature's wave and the gains that give it. A clear wave vouches for unproven gains."""
        subband = self.subband
        if subband.tracks:
            return None, None
        options = [subband.gains] + ([subband.solved_gains] if self.policy.precise else [])
        if subband.gains is None or (self.policy.precise and subband.claim_match):
            options.append(subband.claimed_gains)
        best: tuple[Wavefront | None, NDArray | None] = (None, None)
        for gains in {id(gains): gains for gains in options if gains is not None}.values():
            calibrated = self.calibrated(column, gains)
            if np.linalg.norm(calibrated) < 0.3 * np.linalg.norm(column):
                continue  # it is in a feed whose gains are unknown
            wave = fit_wavefront(calibrated, self.array, frequency_hz)
            believed = subband.gains is not None or (wave.found and wave.match > 0.3)
            if believed and (best[0] is None or _sharper(wave, best[0])):
                best = wave, gains
        return best

    def calibrated(self, column: NDArray, gains: NDArray) -> NDArray:
        return (column * phase_corrections(gains)).reshape(self.n_feeds, -1)

    def _coherence(self, column: NDArray, holder: Cells) -> float:
        if self.n_feeds == 1:
            return 0.0
        first, second = by_feed(column[:, None], 2).T
        if not 0.02 < np.vdot(first, first).real / np.vdot(column, column).real < 0.98:
            return 0.0
        product = (holder.power_along(first) * holder.power_along(second)).real[0]
        return float(abs(holder.power_along(first, second)[0]) / np.sqrt(product)) if product > 0 else 0.0

    def _could_be_galaxy(self, column: NDArray, wave: Wavefront | None) -> bool:
        """The shorter the mask that the array allows, the more of the Galaxy gets into the factors."""
        most = STRONG if self.subband.mask_wavelengths >= 2 else 5 * STRONG
        if self.array.baseline_range_m[1] * self.subband.frequency_hz < 3 * frames.SPEED_OF_LIGHT:
            return True  # nothing is resolved
        # A factor of the Galaxy can run away on a few close antennas, which the median ignores.
        power = np.median(np.abs(column.reshape(self.n_feeds, -1)) ** 2, axis=1).max()
        if wave is None:
            return bool(power < most)
        latitude = frames.galactic_deg(wave.enu @ self.array.icrs_to_enu(self.subband.time_s))[1]
        near_plane = abs(latitude) < _GALACTIC_PLANE_DEG or wave.match < 0.35
        return bool(near_plane and power < most * np.clip(2 * wave.enu[2] ** 2, 0.06, 0.5))

    def _sun_in_view(self) -> bool:
        places = [enu for name, enu in self.protected.items() if self._flares(name)]
        if (centre := self.subband.block.phase_centre) is None:
            return bool(places)
        centre = self.array.icrs_to_enu(self.subband.time_s) @ centre
        reach = 2 * beam_width(self.array, self.subband.frequency_hz) + 0.01
        return any(np.linalg.norm(enu - centre) < reach for enu in places)

    def _is_narrow(self, column: NDArray, cell: int | None) -> bool:
        subband, (times, channels) = self.subband, self.subband.places.T
        if len(np.unique(channels)) < 4:
            return False
        if cell is None:
            powers = subband.cells[: len(times)].on(subband.long).power_along(column).real
            powers = np.bincount(channels, powers)[np.unique(channels)] / np.unique_counts(channels).counts
        else:
            same_time = subband.cells[np.flatnonzero(times == times[cell])]
            powers = same_time.minus(subband.reference).power_along(column).real
        # Noise alone gives the best of many channels a few times the typical scatter.
        middle = np.median(powers)
        scatter = 1.5 * np.median(np.abs(powers - middle))
        return bool(
            len(powers) >= 4 and abs(middle) < 0.15 * powers.max() and powers.max() - middle > 6 * scatter
        )

    def _in_field(self, column: NDArray, time_s: float, frequency_hz: float) -> bool | None:
        """The phases are taken as they are, and relative to the field's brightest factor."""
        centre, sky = self.subband.block.phase_centre, self.subband.steady
        assert centre is not None
        feed = np.linalg.norm(column.reshape(self.n_feeds, -1), axis=1).argmax()
        options = [self.subband.claimed_gains.reshape(self.n_feeds, -1)[feed]]
        if sky.size and (own := sky.reshape(self.n_feeds, len(self.array), -1)[feed]).any():
            options.append(orthogonal(own)[:, 0])
        signature = column.reshape(self.n_feeds, -1)[feed]
        calibrated = [signature * np.exp(-1j * np.angle(gains)) for gains in options]
        if len(self.array) < _FEW_ANTENNAS:
            return any(abs(np.sign(one).sum()) > 0.9 * np.count_nonzero(one) for one in calibrated) or None
        best = np.max([field_match(one, self.array, time_s, frequency_hz, centre) for one in calibrated])
        if best > max(0.4, 10 / len(self.array)):
            return True
        return False if len(options) > 1 and np.isfinite(best) else None


def _sharper(wave: Wavefront, other: Wavefront) -> bool:
    if abs(wave.match - other.match) > 0.1:
        return wave.match > other.match
    return wave.direction_variance < other.direction_variance
