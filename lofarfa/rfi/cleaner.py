"""Cleaning one subband, cell by cell, of the causes that are to go."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.excess import Cells, adjoint, fit_excess, noise_edge, refine
from lofarfa.factor.rotation import common, family, share_in, take_out
from lofarfa.rfi import records
from lofarfa.rfi.causes import Cause, Judge, Part
from lofarfa.rfi.linking import Detection
from lofarfa.rfi.named import remove_named
from lofarfa.rfi.sources import SourceFit
from lofarfa.sky import frames
from lofarfa.sky.averaging import block_intervals
from lofarfa.sky.model_visibilities import Snapshot

_RUINED = 4.0  # times the usual residual
_NO_SKY = np.zeros((0, 0))


@dataclass(frozen=True, eq=False)
class Cleaned:
    """Each of a subband's own cells loses L Rᴴ, with (cell, input, term) factors in the data's units."""

    left: NDArray
    right: NDArray
    flagged: NDArray[np.bool_]
    detections: list[Detection]
    fits: list[dict[str, Any]]
    worst: Snapshot | None


class Cleaner:
    """Fits each cell's excess over the sky, which is the reference without its steady interferers."""

    def __init__(self, judge: Judge) -> None:
        self.judge, self.subband, self.policy = judge, judge.subband, judge.policy
        subband = self.subband
        self.cells, self.times = subband.cells[: len(subband.places)], subband.places[:, 0]
        self.steady = [
            (cause, column) for cause, columns in judge.steady if cause.removed for column in columns.T
        ]
        self.interferers = self._polished()
        self.sky = subband.reference.without(self.interferers[None])
        self.basis = family(self.interferers, subband.n_feeds) if self.steady else _NO_SKY
        self.ground: Cause | None = None
        self.removed = np.zeros((*self.cells.values.shape[:2], 0), np.complex64)
        self.flagged = np.zeros(len(self.cells), bool)
        self.ranks, self.steps = np.zeros((2, len(self.cells)), int)
        self.holds_sky = np.zeros(len(self.cells), bool)
        self.tally: records.Tally = defaultdict(list)

    def _polished(self) -> NDArray:
        """The steady interferers, refitted beside the catalogue so that they hold nothing of its sources."""
        subband, observer = self.subband, self.judge.observer
        columns = [column for _, column in self.steady]
        interferers = np.array(columns, np.complex64).reshape(-1, len(subband.scale)).T
        if not self.steady or subband.gains is None or self.policy.everything or not observer.protected:
            return interferers
        enu = np.array(list(observer.protected.values()))
        steering = frames.steering(subband.array.enu_m, subband.frequency_hz, enu)[None]
        gains = np.tile(subband.gains.reshape(subband.n_feeds, -1), (len(enu), 1, 1))
        kept = [(cause.kind, own) for cause, own in self.judge.steady if not cause.removed]
        others = [own for kind, own in kept if kind not in observer.protected]
        rest = subband.reference.on(subband.long).without(np.hstack([interferers[:, :0], *others])[None])
        fitted = interferers[None]
        for _ in range(3):
            model = SourceFit(rest.without(fitted), steering, subband.long).powers(gains).covariance(steering)
            fitted = refine(rest.minus(Cells(model, rest.present, rest.n_samples)), fitted, 10)[0]
        # The rotation that is nearest to the columns as they were judged.
        left, _, right = np.linalg.svd(adjoint(fitted[0]).astype(complex) @ interferers)
        return fitted[0] @ (left @ right)

    def _shares(self, loadings: NDArray, cell: int, differences: Cells) -> list[Part]:
        """The causes of a cell's factors, the steady ones first."""
        parts: list[Part] = []
        ground = self.subband.ground[cell]
        if ground.size:
            own, loadings = take_out(loadings, common(loadings, family(ground, self.subband.n_feeds), 0.5))
            self.ground = self.ground or self.judge.cause("ground-fixed", ground[:, 0], True)
            parts.append((self.ground, own))
        if self.steady and loadings.size:
            if (share_in(self.basis, loadings) > 0.9).all():
                own, loadings = loadings, loadings[:, :0]
            else:
                own, loadings = take_out(loadings, common(loadings, self.basis, 0.5))
            if len(self.steady) == 1:
                parts.append((self.steady[0][0], own))
            elif own.size:
                amounts = np.linalg.norm(np.linalg.lstsq(self.interferers, own)[0], axis=1)
                shares = (amounts * np.linalg.norm(self.interferers, axis=0)) ** 2
                parts += [
                    (cause, own * np.sqrt(share))
                    for (cause, _), share in zip(self.steady, shares / shares.sum(), strict=True)
                ]
        parts += self.judge.explain(loadings, cell, differences)
        return [part for part in parts if part[1].size]

    def _to_remove(self, loadings: NDArray, parts: list[Part]) -> NDArray:
        """The factors without those that stay, which their geometry pins down better than the fit does."""
        kept = [part for part in parts if not part[0].removed]
        if len(kept) in (0, len(parts)):
            return loadings[:, :0] if kept else loadings
        anchors = []
        for cause, columns in kept:
            anchor = columns
            if cause.anchor is not None:
                anchor = common(loadings, family(cause.anchor, self.subband.n_feeds), 0.5)
            anchors.append(anchor if anchor.shape == columns.shape else columns)
        return take_out(loadings, np.hstack(anchors))[1]

    def _clean(self, groups: NDArray | None) -> None:
        """One pass over the cells, or over the means of (cell,) groups, which show weaker interference."""
        differences = self.cells.without(self.removed).minus(self.sky)
        means = differences if groups is None else differences.grouped(groups)
        least_rms = self.subband.least_rms(means)
        excess = fit_excess(means, least_rms, self.sky)
        removed = np.zeros((*self.removed.shape[:2], excess.loadings.shape[2]), np.complex64)
        floors = np.maximum(
            excess.leftover, 0.5 * noise_edge(self.subband.used.sum()) / np.sqrt(means.n_samples)
        )
        for number in np.flatnonzero(excess.ranks):
            members = np.array([number]) if groups is None else np.flatnonzero(groups == number)
            loadings = excess.loadings[number, :, : excess.ranks[number]]
            parts = self._shares(loadings, int(members[len(members) // 2]), means[number : number + 1])
            taken = self._to_remove(loadings, parts)
            amounts = np.ones((len(members), taken.shape[1]))
            if len(members) > 1:
                for factor, column in enumerate(taken.T):
                    amounts[:, factor] = _amounts(differences[members], column)
            removed[members, :, : taken.shape[1]] = taken * np.sqrt(amounts)[:, None]
            self.holds_sky[members] |= any(not cause.removed for cause, _ in parts)
            self.ranks[members] += taken.shape[1]
            self.steps[members] += excess.steps[number]
            for cause, columns in parts:
                power = (np.abs(columns) ** 2).sum(axis=1)
                own = amounts[:, 0] if cause.removed and taken.size else np.ones(len(members))
                for member, amount in zip(members, own, strict=True):
                    if amount:
                        self.tally[self.times[member], cause].append((member, power * amount, floors[number]))
        self.removed = np.concatenate([self.removed, removed[..., removed.any(axis=(0, 1))]], axis=2)
        if groups is None and self.policy.interference:
            levels = excess.rms * np.sqrt(means.n_samples)
            usual = max(float(np.sort(levels)[len(levels) // 4]), 1)
            # A sky that moves or scintillates changes the data by less than they hold.
            beyond_sky = excess.rms > self.sky.rms()
            has_sky_event = np.isin(self.times, self.times[self.holds_sky])
            self.flagged = (levels > _RUINED * usual) & beyond_sky & ~has_sky_event

    def _remove_given(self) -> None:
        """Signatures that are too weak to stand out are still there: fit their powers alone."""
        given = self.judge.given
        kept = [columns for cause, columns in self.judge.steady if not cause.removed]
        sky = np.hstack([given[:, :0], *kept])[None]
        rest = self.cells.without(self.removed).without(sky).on(self.subband.long)
        products = (given.conj()[:, :, None] * given[:, None]).reshape(len(given), -1)
        weights = self.sky.present[0] * self.subband.long
        gram = np.vecdot(products.T, (weights @ products).T).real.reshape(given.shape[1], -1)
        along = np.vecdot(given.T, (rest.values @ given.astype(np.complex64)).swapaxes(1, 2)).real
        powers = (along @ np.linalg.pinv(gram, hermitian=True)).clip(0)
        for cell in np.flatnonzero(self.removed.any(axis=(1, 2))):
            taken = self.removed[cell][:, self.removed[cell].any(axis=0)]
            powers[cell] *= share_in(np.linalg.qr(taken)[0], given) < 0.5
        powers *= powers > 3 / np.sqrt(self.cells.n_samples[:, None] * gram.diagonal())
        weak = (given * np.sqrt(powers)[:, None]).astype(np.complex64)
        self.removed = np.concatenate([self.removed, weak], axis=2)
        for column, amounts in zip(given.T, powers.T, strict=True):
            if amounts.any():
                cause = self.judge.sighted(column, True, self.subband.frequency_hz, "signature")
                for cell in np.flatnonzero(amounts):
                    power = amounts[cell] * np.abs(column) ** 2
                    self.tally[self.times[cell], cause].append((cell, power, np.nan))

    def _projected(self, columns: NDArray) -> tuple[NDArray, NDArray]:
        """L and R of C − P C P, where P projects the columns out of the cleaned cells C."""
        basis, values, _ = np.linalg.svd(columns, full_matrices=False)
        basis = basis * (values > 1e-5 * values[:, :1])[:, None]
        autos = np.nan_to_num(self.subband.autos[: len(columns)] - (np.abs(self.removed) ** 2).sum(axis=2))
        images = self.cells.without(self.removed).values @ basis
        images = images + autos[..., None] * self.subband.has_autos * basis
        images -= 0.5 * basis @ (adjoint(basis) @ images)
        return np.concatenate([basis, images], axis=2), np.concatenate([images, basis], axis=2)

    def result(self) -> Cleaned:
        subband, block = self.subband, self.subband.block
        if self.steady or subband.ground.size or not subband.is_still:
            self._clean(None)
        bounds = block_intervals(block, self.policy.average_s)
        groups = np.unique(np.searchsorted(bounds, self.times, side="right"), return_inverse=True)[1]
        if groups.max() + 1 < len(groups):
            self._clean(groups)
        if self.judge.given.size:
            self._remove_given()
        terms, detections = [(self.removed, self.removed)], records.detections(subband, self.tally)
        if self.policy.project and self.removed.size:
            terms.append(self._projected(self.removed))
        fits = records.fit_rows(subband, self.ranks, self.steps, self.flagged)
        if self.policy.remove:
            cells = self.cells.without(self.removed)
            intervals = groups if self.policy.average_s else 0 * groups
            named = remove_named(subband, cells, ~self.flagged, intervals, self.policy)
            terms, detections, fits = terms + named.terms, detections + named.detections, fits + named.fits
        left, right = (np.concatenate(side, axis=2) for side in zip(*terms, strict=True))
        scale, worst = subband.scale[:, None], records.worst_moment(subband, left, right, self.flagged)
        return Cleaned(left * scale, right * scale, self.flagged, detections, fits, worst)


def _amounts(cells: Cells, column: NDArray) -> NDArray:
    """(cell,) how much each holds of a factor of their mean: all alike, unless the data say otherwise."""
    amounts = cells.power_along(column).real
    errors = cells.rms() / np.vdot(column, column).real
    if np.mean(((amounts - 1) / errors) ** 2) < 2.5:
        return np.ones(len(cells))
    return np.where(amounts > 3 * errors, amounts, 0) if np.median(amounts / errors) < 1 else amounts.clip(0)
