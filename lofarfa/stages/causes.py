"""Putting a cause to every factor of a subband: a protected source, other sky, or a class of interference."""

from dataclasses import dataclass
from functools import cached_property

import erfa
import numpy as np
from numpy.typing import NDArray

from lofarfa.sky import catalogue, frames
from lofarfa.sky.bandwidth import beam_width
from lofarfa.sky.interference.excess import Cells, orthogonal
from lofarfa.sky.interference.rotation import by_feed, common, evenness, family, share_in, span, take_out
from lofarfa.sky.interference.tracking import field_match
from lofarfa.sky.interference.verdict import STRONG, Evidence, judge_all_sky, judge_tracked
from lofarfa.sky.interference.wavefront import Wavefront, fit_wavefront
from lofarfa.stages.policy import Policy
from lofarfa.stages.subband import Subband
from lofarfa.stages.witnesses import Witnesses

_SAME = 0.9  # the share of a signature that makes it one already judged
_RELATED = 0.5
_SHADOW = 0.05  # bandwidth and motion give a strong source a second factor, this much weaker or more
_FAINT = 0.03  # of the noise: a match this weak needs no closer look
_ASTRAY = 0.02  # direction cosines, by which the ionosphere and poor gains move a source
_JUPITER_BELOW_HZ = 45e6
_FEW_ANTENNAS = 12  # match almost any signature to some place in their field
_CLEAR = 5.0  # noise reaches 2
_GALACTIC_PLANE_DEG = 20.0


@dataclass(frozen=True, eq=False)
class Cause:
    """`kind` is a class or a source's name. `anchor` is (input, n) its signatures as geometry gives them.

    `calibrated` is (feed, antenna), the signature over the gains, if those are known.
    """

    kind: str
    removed: bool
    steady: bool
    signature: NDArray
    basis: NDArray
    anchor: NDArray | None = None
    wave: Wavefront | None = None
    calibrated: NDArray | None = None


Part = tuple[Cause, NDArray]  # with its (input, n) columns


class Judge:
    """Remembers its verdicts, so that an emitter is fitted once however many cells hold it."""

    def __init__(self, subband: Subband, policy: Policy, witnesses: Witnesses) -> None:
        self.subband, self.policy, self.witnesses = subband, policy, witnesses
        self.n_feeds, self.array = subband.n_feeds, subband.array
        self.tracks = subband.block.phase_centre is not None
        self.known: list[Cause] = []
        self.steady: list[Part] = []
        self.steady = self.explain(subband.steady, None, None)

    def power(self, columns: NDArray) -> float:
        """Per antenna, in the stronger feed, over the noise."""
        per_feed = (np.abs(columns) ** 2).reshape(self.n_feeds, -1).sum(axis=1)
        return float(per_feed.max() * self.n_feeds / self.subband.used.sum())

    def cause(self, kind: str, column: NDArray, steady: bool, **more: NDArray | Wavefront | None) -> Cause:
        removed = self.policy.removes(kind)
        return Cause(kind, removed, steady, column, family(column[:, None], self.n_feeds), **more)  # type: ignore[arg-type]

    @cached_property
    def protected(self) -> dict[str, NDArray]:
        """East, north and up of the sources that are never interference. Those the user named come first."""
        time_s = self.subband.time_s
        to_enu = self.array.icrs_to_enu(time_s)
        sources = (*self.policy.protect, *catalogue.SOURCES)
        places = {source.name: to_enu @ source.direction(time_s) for source in sources}
        if self.subband.frequency_hz < _JUPITER_BELOW_HZ:
            places["Jupiter"] = to_enu @ _jupiter_direction(time_s)
        return {name: enu for name, enu in places.items() if enu[2] > (-0.02 if self._flares(name) else 0.05)}

    def _flares(self, name: str) -> bool:
        return name in ("Sun", "Jupiter", *(source.name for source in self.policy.protect))

    def _source_at(self, wave: Wavefront, power: float, frequency_hz: float) -> str | None:
        beam = frames.SPEED_OF_LIGHT / frequency_hz / self.array.baseline_range_m[1]
        if not wave.found or self._is_curved(wave, frequency_hz):
            return None
        for name, enu in self.protected.items():
            plausible = self._flares(name) or power < STRONG or enu[2] > 0.26
            if plausible and np.linalg.norm((wave.enu - enu)[:2]) < _ASTRAY + 0.3 * beam:
                return name
        return None

    def _is_curved(self, wave: Wavefront, frequency_hz: float) -> bool:
        sag_m = wave.parameters[2] * self.array.baseline_range_m[1] ** 2 / 8
        return bool(2 * np.pi * sag_m * frequency_hz / frames.SPEED_OF_LIGHT > 1 and wave.match > 0.4)

    def sight(self, column: NDArray, frequency_hz: float) -> tuple[Wavefront | None, NDArray | None]:
        """A signature's wave and the gains that give it. A clear wave vouches for gains that the sky does not."""
        subband = self.subband
        options = [subband.gains] + ([subband.solved_gains] if self.policy.precise else [])
        if subband.gains is None or (self.policy.precise and subband.claim_match):
            options.append(subband.claimed_gains)
        best: tuple[Wavefront | None, NDArray | None] = (None, None)
        for gains in {id(gains): gains for gains in options if gains is not None}.values():
            calibrated = self._calibrated(column, gains)
            if np.linalg.norm(calibrated) < 0.3 * np.linalg.norm(column):
                continue  # it is in a feed whose gains are unknown
            wave = fit_wavefront(calibrated, self.array, frequency_hz)
            believed = subband.gains is not None or (wave.found and wave.match > 0.3)
            if believed and (best[0] is None or _sharper(wave, best[0])):
                best = wave, gains
        return best

    def _calibrated(self, column: NDArray, gains: NDArray) -> NDArray:
        return (column * np.exp(-1j * np.angle(gains)) * (gains != 0)).reshape(self.n_feeds, -1)

    def _protected_parts(
        self, loadings: NDArray, steady: bool, frequency_hz: float
    ) -> tuple[list[Part], NDArray]:
        parts: list[Part] = []
        gains = None if self.tracks else self.subband.gains
        if gains is None or not self.protected:
            return parts, loadings
        waves = self.subband.plane_waves(gains, np.array(list(self.protected.values())), frequency_hz)
        count = loadings.shape[1] / self.n_feeds
        least = float(np.clip((count + 5 * np.sqrt(count)) / len(self.array), 0.3, 0.8))
        basis = np.linalg.qr(loadings)[0]
        shares = share_in(span(by_feed(basis, self.n_feeds)), waves)
        for number in np.argsort(-shares.round(2), kind="stable")[: np.count_nonzero(shares > least / 2)]:
            anchor = common(loadings, span(by_feed(waves[:, [number]], self.n_feeds)), least)
            own, rest = take_out(loadings, anchor)
            if not own.size:
                continue
            name = list(self.protected)[number]
            if (power := self.power(own)) > _FAINT:
                wave = self.sight(basis @ (basis.conj().T @ anchor[:, 0]), frequency_hz)[0]
                if wave is None or self._source_at(wave, power, frequency_hz) is None:
                    continue
            parts.append((self.cause(name, orthogonal(own)[:, 0], steady, anchor=anchor), own))
            loadings = rest
        return parts, loadings

    @cached_property
    def given(self) -> NDArray:
        """(input, n) the signatures that the user gave."""
        if self.policy.signatures is None:
            return np.zeros((len(self.subband.scale), 0))
        columns = self.policy.signatures[self.subband.feeds].reshape(len(self.subband.scale), -1)
        columns = columns * (self.subband.used / self.subband.scale)[:, None]
        return columns[:, columns.any(axis=0)]

    def explain(self, loadings: NDArray, cell: int | None, differences: Cells | None) -> list[Part]:
        """Share out the factors of the reference, or those that a cell has beyond the sky."""
        if not loadings.size:
            return []
        if cell is not None and (recalled := self._recalled(loadings)):
            return recalled
        steady = cell is None
        frequency_hz = self.subband.frequency_hz if cell is None else float(self.subband.frequencies_hz[cell])
        parts: list[Part] = []
        if self.given.size:
            own, loadings = take_out(loadings, common(loadings, family(self.given, self.n_feeds), _RELATED))
            parts += [
                (self.sighted(column, steady, frequency_hz, "signature"), column[:, None]) for column in own.T
            ]
        if loadings.size:
            named, loadings = self._protected_parts(loadings, steady, frequency_hz)
            parts += named
        while loadings.size:
            column, rest = loadings[:, 0], loadings[:, 1:]
            if not (cause := self._inherited(column, parts, steady)):
                wave, gains = (None, None) if self.tracks else self.sight(column, frequency_hz)
                if rest.size and wave and wave.found and gains is not None:
                    column, rest, wave = self._unmixed(loadings, wave, gains, frequency_hz)
                cause = self._judged(column, wave, gains, cell, differences, frequency_hz)
            parts.append((cause, column[:, None]))
            loadings = rest
        self.known += [cause for cause, _ in parts if not steady and cause not in self.known]
        return parts

    def _recalled(self, loadings: NDArray) -> list[Part]:
        parts = []
        for column in loadings.T[..., None]:
            same = (cause for cause in self.known[:-30:-1] if share_in(cause.basis, column)[0] > _SAME)
            if (cause := next(same, None)) is None:
                return []
            parts.append((cause, column))
        return parts

    def _unmixed(
        self, loadings: NDArray, wave: Wavefront, gains: NDArray, frequency_hz: float
    ) -> tuple[NDArray, NDArray, Wavefront]:
        """Emitters of like power share their eigenvectors: turn the first factor toward its wave."""
        model = gains * np.tile(wave.signature(self.array, frequency_hz), self.n_feeds)
        feeds, basis = span(by_feed(model[:, None], self.n_feeds)), np.linalg.qr(loadings)[0]
        anchor = feeds @ (feeds.conj().T @ loadings[:, :1])
        refitted = self.sight(basis @ (basis.conj().T @ anchor[:, 0]), frequency_hz)[0]
        if refitted is None or refitted.match < 0.5:
            return loadings[:, 0], loadings[:, 1:], wave
        own, rest = take_out(loadings, anchor)
        return own[:, 0], rest, refitted

    def _inherited(self, column: NDArray, parts: list[Part], steady: bool) -> Cause | None:
        """The cause of a much stronger factor beside it, of the same one in the other polarisation, or the sky."""
        for cause, columns in parts:
            if share_in(cause.basis, column[:, None])[0] > _SAME:
                return cause
            if self.power(column) < _SHADOW * self.power(columns):
                around = family(columns, self.n_feeds, self.array.enu_m)
                if share_in(around, column[:, None])[0] > max(_RELATED, 2 * around.shape[1] / len(around)):
                    return cause
        return None if steady or not self._is_sky(column) else self.cause("variable", column, False)

    def _is_sky(self, column: NDArray) -> bool:
        """Whether it is a change in the steady factors that stay."""
        # Scintillation, motion and drifting gains change a source by less than it holds. Only one that is
        # known, or the target, may change by more.
        kept = [part for part in self.steady if not part[0].removed]
        slight = [columns for _, columns in kept if self.power(column) < 0.5 * self.power(columns)]
        known = [columns for cause, columns in kept if self.tracks or cause.kind in self.protected]
        groups = [np.hstack(group) for group in (slight, known) if group]
        if known:  # among few antennas, several factors span almost any signature
            feeds = np.hstack(known).reshape(self.n_feeds, len(self.array), -1)
            strongest = orthogonal(feeds)[..., : max(1, len(self.array) // 8)]
            groups[-1] = span(by_feed(strongest.reshape(len(column), -1), self.n_feeds))
        for columns in groups:
            sky = family(columns, self.n_feeds, self.array.enu_m)
            if share_in(sky, column[:, None])[0] > np.clip(5 * sky.shape[1] / len(column), 0.35, 0.7):
                return True
        return False

    def sighted(self, column: NDArray, steady: bool, frequency_hz: float, kind: str) -> Cause:
        """A cause whose class is given, with its place."""
        wave, gains = (None, None) if self.tracks else self.sight(column, frequency_hz)
        calibrated = None if gains is None else self._calibrated(column, gains)
        return self.cause(kind, column, steady, wave=wave, calibrated=calibrated)

    def _judged(
        self,
        column: NDArray,
        wave: Wavefront | None,
        gains: NDArray | None,
        cell: int | None,
        differences: Cells | None,
        frequency_hz: float,
    ) -> Cause:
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
        if not self.tracks:
            kind = (found and self._source_at(found, power, frequency_hz)) or judge_all_sky(seen)
        elif time_s is None:
            kind = "steady"
        else:
            kind = judge_tracked(seen, frequency_hz, self._in_field(column, time_s, frequency_hz))
        anchor = None
        if found and gains is not None and found.match > 0.7:
            model = gains * np.tile(found.signature(self.array, frequency_hz), self.n_feeds)
            feeds = span(by_feed(model[:, None], self.n_feeds))
            anchor = feeds @ (feeds.conj().T @ column[:, None])
        calibrated = None if gains is None else self._calibrated(column, gains)
        return self.cause(kind, column, steady, anchor=anchor, wave=wave, calibrated=calibrated)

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
        # A factor of the Galaxy can run away on a few close antennas, which the median ignores.
        power = np.median(np.abs(column.reshape(self.n_feeds, -1)) ** 2, axis=1).max()
        if wave is None:
            return bool(power < most)
        latitude = erfa.icrs2g(*erfa.c2s(wave.enu @ self.array.icrs_to_enu(self.subband.time_s)))[1]
        near_plane = abs(np.degrees(latitude)) < _GALACTIC_PLANE_DEG or wave.match < 0.35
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
            powers = (
                subband.cells[np.flatnonzero(times == times[cell])]
                .minus(subband.reference)
                .power_along(column)
                .real
            )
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


def _jupiter_direction(time_s: float) -> NDArray:
    mjd = time_s / erfa.DAYSEC
    offset = erfa.plan94(erfa.DJM0, mjd, 5)["p"] - erfa.plan94(erfa.DJM0, mjd, 3)["p"]
    return offset / np.linalg.norm(offset)


def _sharper(wave: Wavefront, other: Wavefront) -> bool:
    if abs(wave.match - other.match) > 0.1:
        return wave.match > other.match
    return bool(wave.covariance[:2, :2].trace() < other.covariance[:2, :2].trace())
