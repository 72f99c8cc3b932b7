"""Antennas that are not where their inputs are said to be: exchanged, misplaced, or fitting nowhere."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.faults import EXCHANGED, MISFIT, MISPLACED, SIGMAS, SUSPECT_SIGMAS, UNSOLVED, Finding
from lofarfa.calibration.fit import MOST_MISFIT, TINY
from lofarfa.calibration.geometry import Responses
from lofarfa.calibration.held_out import Sample
from lofarfa.calibration.place_odds import (
    GALAXY_WAVELENGTHS,
    PlaceOdds,
    usual_matches,
    weighted_by_antenna,
    without_refraction,
)
from lofarfa.calibration.quality import HARMFUL_PHASE, LEAST_AMPLITUDE
from lofarfa.factor.robust import median
from lofarfa.factor.stacks import power
from lofarfa.sky import catalogue, frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.predict import POLARISATIONS, predict_diffuse

#: The chances that any antenna of a sound array is accused, and that any is doubted, and so gets no gain.
_FALSE_ALARM, _FALSE_DOUBT = 0.001, 0.01
_LEFT_OVER = 1 / 3  # of a χ², by a place that explains it
_IN_PLACE_ODDS = 5.0  # that clear one feed of two antennas whose other feeds are exchanged
_LEAST_NEIGHBOURS = 16  # with fewer, a dip in the Galaxy's visibilities can halve a match
_FEW_NEIGHBOURS = 0.125  # a share that cannot spoil a match, even with the opposite sign


def _scattered(responses: Responses) -> tuple[NDArray[np.bool_], NDArray[np.bool_], float]:
    """Of one feed's inputs: which see the sky, which of those no single gain fits, and the usual χ²."""
    signal = (responses.weights * power(responses.values)).sum(axis=-1)
    totals, terms = responses.totals[..., 0], np.count_nonzero(responses.values, axis=-1)
    # The most that noise alone gives. An input's weights are below the best one's where its gain errs more.
    noise = (terms + SUSPECT_SIGMAS * np.sqrt(terms)) * totals / totals.max(axis=1, keepdims=True)
    live = median((signal - noise) / totals) > LEAST_AMPLITUDE**2
    scatter = len(signal) * median(responses.scatter)  # a burst near one antenna must not move it
    scatter = np.minimum(2 * scatter, responses.scatter.sum(axis=0))
    usual = max(float(np.median(scatter[live])) if live.any() else 0, len(signal))
    chance = 1 + SIGMAS**2 / np.sqrt(min(len(signal), SIGMAS**2))  # the χ² of a few solutions has a long tail
    harmful = scatter > (HARMFUL_PHASE / 2) ** 2 * signal.sum(axis=0)
    return live, live & harmful & (scatter > chance * usual), usual


def _off_the_galaxy(responses: Responses) -> NDArray[np.bool_]:
    """(2, antenna) whose feeds match the Galaxy worse than chance allows; and not half as well."""
    off = []
    for feed in np.unique(responses.feeds):
        matches, usual, sigma = usual_matches(responses.of(responses.feeds == feed))
        off.append((matches < usual - SIGMAS * sigma) & np.stack([matches < usual, matches < usual / 2]))
    return np.all(off, axis=0)


def _mutual(odds: NDArray, least: float) -> Iterator[tuple[int, int]]:
    """The pairs that are each other's best partner, by more than those odds."""
    partners = odds.argmax(axis=1)
    for one in np.flatnonzero(odds.max(axis=1) > least).tolist():
        if one < partners[one] and partners[partners[one]] == one:
            yield one, int(partners[one])


def _exchanges(
    whole: PlaceOdds, by_feed: dict[int, PlaceOdds], live: NDArray, places_m: NDArray, scale: float
) -> Iterator[tuple[tuple[int, int], NDArray, NDArray]]:
    """Pairs of antennas, those of their (feed, 2) inputs that may have changed places, and the (2,) odds.

    The cables of one feed can be exchanged alone, but the other feed has to show that it is in place.
    """
    alone = {feed: odds.at_others(places_m, live[feed]) for feed, odds in by_feed.items()}
    kinds = whole.at_others(places_m, live[0] | live[1]), *alone.values()
    paired = np.maximum.reduce([odds + odds.T for odds in kinds]) / scale
    for pair in _mutual(paired, np.log(len(paired) ** 2 / 2 / _FALSE_DOUBT)):
        inputs = live[:, pair]
        for feed, odds in alone.items():
            if inputs[feed].any():
                inputs[feed] &= odds[pair, pair[::-1]][inputs[feed]].mean() > -np.log(_IN_PLACE_ODDS)
        yield pair, inputs, max((odds[pair, pair[::-1]] for odds in kinds), key=sum) / scale


def _galaxy_exchanges(array: AntennaArray, sample: Sample, suspects: NDArray) -> list[tuple[int, int]]:
    """The pairs of suspect antennas whose baselines show the Galaxy from each other's place."""
    own, hz = sample.array, sample.frequency_hz
    names = [array.antenna_names[antenna] for antenna in suspects]
    suspects = suspects[np.isin(names, own.antenna_names)]
    rows = [own.antenna_names.index(array.antenna_names[antenna]) for antenna in suspects]
    gains = sample.gains[sample.feeds]
    gains[:, rows] = np.nan
    with np.errstate(invalid="ignore"):
        data = np.nan_to_num(sample.covariance[:, rows] / gains[:, None].conj())
    # A calibrator looks the same from anywhere, but for a phase. The brightest gives that phase.
    enu = catalogue.directions_enu(own, sample.time_s, catalogue.CALIBRATORS)
    wavefronts = frames.steering(own.enu_m, hz, enu[enu[:, 2] > 0])
    points = wavefronts.conj().T * (data != 0)[:, :, None]
    toward = data[:, :, None] @ np.linalg.pinv(points)
    brightest = power(toward).sum(axis=(0, 1, 2)).argmax()
    seen = np.sign((data - (toward @ points)[:, :, 0]) * toward[..., brightest].conj())
    hands = [POLARISATIONS[feed] for feed in sample.feeds]
    galaxy = predict_diffuse(own, sample.time_s, hz, polarisations=hands, wavelengths=GALAXY_WAVELENGTHS)
    expected = np.sign(galaxy[:, rows] * wavefronts[rows, brightest, None].conj())
    counts = (np.abs(seen) @ np.abs(expected).mT).clip(1)
    sigmas = ((seen @ expected.conj().mT).real * np.sqrt(2 / counts)).mean(axis=0)
    return [(suspects[a], suspects[b]) for a, b in _mutual(np.minimum(sigmas, sigmas.T), SUSPECT_SIGMAS)]


def _exchanged(array: AntennaArray, pair: tuple[int, int], inputs: NDArray) -> Iterator[Finding]:
    """For the (feed, 2) inputs of a pair of antennas."""
    for (antenna, other), feeds in zip((pair, pair[::-1]), inputs.T, strict=True):
        for feed in np.flatnonzero(feeds).tolist():
            rcu = "" if array.rcus is None else f" (RCU {array.rcus[other, feed]})"
            reason = f"it has changed places with {array.antenna_names[other]}{rcu}"
            yield Finding(feed, int(antenna), EXCHANGED, reason)


def _offset_text(offset_m: NDArray) -> str:
    east_m, north_m, _ = offset_m
    across, along = "east" if east_m > 0 else "west", "north" if north_m > 0 else "south"
    return f"about {abs(east_m):.1f} m {across} and {abs(north_m):.1f} m {along} of its listed position"


def _explains(responses: Responses, antenna: int, offset_m: NDArray, feeds: NDArray, usual: NDArray) -> bool:
    """Whether that place accounts for the χ² of some feeds. The Galaxy's on short baselines remains."""
    own = replace(responses, values=responses.values[:, [antenna]], weights=responses.weights[:, [antenna]])
    own = own.of(feeds[responses.feeds])
    rest, before = own.less((own.wave_vectors @ offset_m)[:, None]).scatter.sum(), own.scatter.sum()
    return bool(rest < min(before, _LEFT_OVER * before + MOST_MISFIT * usual[feeds].sum()))


def _has_sound_neighbours(antenna: int, places_m: NDArray, faulty: NDArray, wavelength_m: float) -> bool:
    """Whether its match with the Galaxy, which the shortest baselines dominate, is its own doing."""
    lengths_m = np.linalg.norm(np.delete(places_m, antenna, 0) - places_m[antenna], axis=1)
    weights = (lengths_m < GALAXY_WAVELENGTHS * wavelength_m) / (lengths_m + TINY**0.5)
    spoilt = weights @ np.delete(faulty, antenna) > _FEW_NEIGHBOURS * weights.sum()
    return bool(not spoilt and np.count_nonzero(weights) >= _LEAST_NEIGHBOURS)


def position_faults(
    array: AntennaArray,
    responses: Responses,
    working: NDArray,
    turned: NDArray | bool = False,
    sample: Sample | None = None,
) -> list[Finding]:
    """Of the (feed, antenna) `working` inputs, those that see the sky from another place than is listed.

    The (antenna,) `turned` are those whose feeds have changed alike since the previous table, as a move
    would change them. They are few, so lower odds rule out chance.
    A sample of the data tells exchanged antennas from misplaced ones where the calibrators cannot.
    """
    if not len(responses.feeds):
        return []
    works, places_m, wavelength_m = working[responses.feeds], array.enu_m, responses.wavelength_m
    matches = np.where(works, responses.galaxy_matches, np.nan)
    responses = replace(responses, values=responses.values * works[..., None], galaxy_matches=matches)
    responses = weighted_by_antenna(responses, places_m)
    live, scattered, usual = np.zeros(working.shape, bool), np.zeros(working.shape, bool), np.zeros(2)
    for feed in np.unique(responses.feeds):
        live[feed], scattered[feed], usual[feed] = _scattered(responses.of(responses.feeds == feed))
    if not (left := live[0] | live[1]).any():
        return []
    responses = replace(responses, values=responses.values * live[responses.feeds, :, None])
    steady = without_refraction(responses, places_m)
    odds, turned = PlaceOdds.of(steady, left), np.broadcast_to(turned, len(array))
    least = np.log(np.where(turned, turned.sum(), left.sum()) / _FALSE_DOUBT)

    findings: list[Finding] = []
    offsets_m, significance, by_feed = np.zeros(places_m.shape), np.zeros(len(array)), {}
    if (odds.most > least).any() or scattered.any():
        offsets_m, significance, scale = odds.best_places(wavelength_m, left)
        by_feed = {f: PlaceOdds.of(steady.of(steady.feeds == f), live[f]) for f in (0, 1) if live[f].any()}
        for (one, other), inputs, theirs in _exchanges(odds, by_feed, live, places_m, scale):
            apart_m = places_m[other] - places_m[one]
            rivals = (
                (1 - _LEFT_OVER) * inputs.mean() * significance[[one, other]]
            )  # each one's best place nearby
            if (
                theirs.sum() > rivals.sum()
                and (theirs > rivals - least[[one, other]]).all()
                and _explains(responses, one, apart_m, inputs[:, 0], usual)
                and _explains(responses, other, -apart_m, inputs[:, 1], usual)
            ):
                findings += _exchanged(array, (one, other), inputs)
                left[[one, other]], significance[[one, other]] = False, np.inf
    suspect = scattered.any(axis=0) | (significance > least)
    certain = scattered.any(axis=0) | (significance > least + np.log(_FALSE_DOUBT / _FALSE_ALARM))

    off_galaxy, far_off_galaxy = _off_the_galaxy(responses)
    for antenna in np.flatnonzero(off_galaxy & ~suspect).tolist():
        off_galaxy[antenna] = _has_sound_neighbours(antenna, places_m, suspect, wavelength_m)
    left &= suspect | off_galaxy
    if sample and (lost := np.flatnonzero(left & off_galaxy)).size > 1:
        for pair in _galaxy_exchanges(array, sample, lost):
            findings += _exchanged(array, pair, live[:, pair])
            left[list(pair)] = False

    @cache
    def out_of_place(feed: int) -> NDArray[np.bool_]:
        """(antenna,) whether that feed is, given that the other is."""
        return scattered[feed] | (
            by_feed[feed].best_places(wavelength_m, live[feed])[1] > -np.log(_FALSE_DOUBT)
        )

    for antenna in np.flatnonzero(left).tolist():
        fault, feeds, offset_m = MISPLACED, np.flatnonzero(live[:, antenna]).tolist(), offsets_m[antenna]
        if off_galaxy[antenna] and not certain[antenna]:
            fault = MISPLACED if far_off_galaxy[antenna] else UNSOLVED
            reason = "its short baselines are not those of its listed position"
        elif not certain[antenna]:
            fault, reason = UNSOLVED, f"it may stand {_offset_text(offset_m)}: too few data tell"
        elif not scattered[:, antenna].any() or _explains(
            responses, antenna, offset_m, live[:, antenna], usual
        ):
            reason = f"it fits the sky far better {_offset_text(offset_m)}"
        else:
            fault, feeds = MISFIT, [feed for feed in feeds if out_of_place(feed)[antenna]]
            reason = "its baselines fit the sky neither from its listed position nor from near it"
        findings += [Finding(feed, antenna, fault, reason) for feed in feeds]
    return findings + [
        Finding(1 - one.feed, one.antenna, UNSOLVED, "its other feed is out of place")
        for one in findings
        if (working & ~live)[1 - one.feed, one.antenna]
    ]
