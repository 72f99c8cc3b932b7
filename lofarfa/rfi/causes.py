"""Putting a cause to every factor of a subband: a protected source, other sky, or a class of interference."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.excess import Cells, orthogonal
from lofarfa.factor.rotation import by_feed, common, family, projected, share_in, span, take_out
from lofarfa.rfi.observer import Observer
from lofarfa.rfi.policy import Policy
from lofarfa.rfi.subband import Subband
from lofarfa.rfi.witnesses import Witnesses
from lofarfa.sky.wavefront import Wavefront

_SAME = 0.9  # the share of a signature that makes it one already judged
_RELATED = 0.5
_SHADOW = 0.05  # bandwidth and motion give a strong source a second factor, this much weaker or more
_FAINT = 0.03  # of the noise: a match this weak needs no closer look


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
    anchor: NDArray | None
    wave: Wavefront | None
    calibrated: NDArray | None


Part = tuple[Cause, NDArray]  # with its (input, n) columns


class Judge:
    """Remembers its verdicts, so that an emitter is fitted once however many cells hold it."""

    def __init__(self, subband: Subband, policy: Policy, witnesses: Witnesses) -> None:
        self.subband, self.policy, self.observer = subband, policy, Observer(subband, policy, witnesses)
        self.n_feeds, self.array = subband.n_feeds, subband.array
        self.known: list[Cause] = []
        self.steady: list[Part] = []
        self.steady = self.explain(subband.steady, None, None)

    def cause(
        self,
        kind: str,
        column: NDArray,
        steady: bool,
        *,
        anchor: NDArray | None = None,
        wave: Wavefront | None = None,
        gains: NDArray | None = None,
    ) -> Cause:
        basis = family(column[:, None], self.n_feeds)
        calibrated = None if gains is None else self.observer.calibrated(column, gains)
        return Cause(kind, self.policy.removes(kind), steady, column, basis, anchor, wave, calibrated)

    def _protected_parts(
        self, loadings: NDArray, steady: bool, frequency_hz: float
    ) -> tuple[list[Part], NDArray]:
        parts: list[Part] = []
        if (gains := self.subband.gains) is None or not self.observer.protected:
            return parts, loadings
        waves = self.subband.plane_waves(
            gains, np.array(list(self.observer.protected.values())), frequency_hz
        )
        count = loadings.shape[1] / self.n_feeds
        least = float(np.clip((count + 5 * np.sqrt(count)) / len(self.array), 0.3, 0.8))
        basis = np.linalg.qr(loadings)[0]
        shares = share_in(span(by_feed(basis, self.n_feeds)), waves)
        for number in np.argsort(-shares.round(2), kind="stable")[: np.count_nonzero(shares > least / 2)]:
            anchor = common(loadings, span(by_feed(waves[:, [number]], self.n_feeds)), least)
            own, rest = take_out(loadings, anchor)
            if not own.size:
                continue
            name = list(self.observer.protected)[number]
            if (power := self.observer.power(own)) > _FAINT:
                wave = self.observer.sight(projected(basis, anchor[:, 0]), frequency_hz)[0]
                if wave is None or self.observer.source_at(wave, power, frequency_hz) is None:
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
                wave, gains = self.observer.sight(column, frequency_hz)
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
        anchor = projected(span(self.subband.wave_by_feed(gains, wave, frequency_hz)), loadings[:, :1])
        refitted = self.observer.sight(projected(np.linalg.qr(loadings)[0], anchor[:, 0]), frequency_hz)[0]
        if refitted is None or refitted.match < 0.5:
            return loadings[:, 0], loadings[:, 1:], wave
        own, rest = take_out(loadings, anchor)
        return own[:, 0], rest, refitted

    def _inherited(self, column: NDArray, parts: list[Part], steady: bool) -> Cause | None:
        """The cause of a much stronger factor beside it, of its other polarisation, or the sky."""
        for cause, columns in parts:
            if share_in(cause.basis, column[:, None])[0] > _SAME:
                return cause
            if self.observer.power(column) < _SHADOW * self.observer.power(columns):
                around = family(columns, self.n_feeds, self.array.enu_m)
                if share_in(around, column[:, None])[0] > max(_RELATED, 2 * around.shape[1] / len(around)):
                    return cause
        return None if steady or not self._is_sky(column) else self.cause("variable", column, False)

    def _is_sky(self, column: NDArray) -> bool:
        """Whether it is a change in the steady factors that stay."""
        # Scintillation, motion and drifting gains change a source by less than it holds. Only one that is
        # known, or the target, may change by more.
        kept = [part for part in self.steady if not part[0].removed]
        slight = [
            columns for _, columns in kept if self.observer.power(column) < 0.5 * self.observer.power(columns)
        ]
        known = [
            columns for cause, columns in kept if self.subband.tracks or cause.kind in self.observer.protected
        ]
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
        wave, gains = self.observer.sight(column, frequency_hz)
        return self.cause(kind, column, steady, wave=wave, gains=gains)

    def _judged(
        self,
        column: NDArray,
        wave: Wavefront | None,
        gains: NDArray | None,
        cell: int | None,
        differences: Cells | None,
        frequency_hz: float,
    ) -> Cause:
        kind, steady = self.observer.classify(column, wave, cell, differences, frequency_hz), cell is None
        anchor = None
        if wave and wave.found and gains is not None and wave.match > 0.7:
            anchor = projected(span(self.subband.wave_by_feed(gains, wave, frequency_hz)), column[:, None])
        return self.cause(kind, column, steady, anchor=anchor, wave=wave, gains=gains)
