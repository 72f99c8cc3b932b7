"""The position, significance and Stokes parameters of an event, from the views of its channels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import adjoint
from lofarfa.sky import frames
from lofarfa.sky.flux_scale import Scale
from lofarfa.sky.imager import baseline_values
from lofarfa.sky.stokes import Stokes, beam_toward, to_stokes
from lofarfa.transients.maps import beamform, map_noise, map_size
from lofarfa.transients.steady import beam_sigma
from lofarfa.transients.views import DURING, View

_POINTING = 0.03  # of `beam_sigma`: what gains that err by 5° do to a position
_REFRACTION_RAD, _REFRACTION_HZ = np.radians(1 / 60), 60e6  # the ionosphere's, at that frequency
_STENCIL = np.array([(east, north) for east in (-1, 0, 1) for north in (-1, 0, 1)])
_CUT_OUT_PIXELS, _CUT_OUT_SIGMAS = 25, 8.0  # across, and from the middle to the edge


@dataclass(frozen=True, eq=False)
class Position:
    """An ICRS direction, with its standard errors toward east and north in degrees, and the SNR there."""

    direction: NDArray[np.float64]
    errors_deg: NDArray[np.float64]
    snr: float


def snr_toward(views: Sequence[View], directions: NDArray, when: int = DURING) -> NDArray[np.float64]:
    """(direction,) of all channels together; NaN if they have no data then."""
    variance = sum(view.variances[when] for view in views)
    total = np.sum([view.stokes_i(directions, when) for view in views], axis=0)
    return total / np.sqrt(variance if variance > 0.1 else np.nan)


def excess_noise(views: Sequence[View]) -> float:
    """By how much the whole sky scatters more than thermal noise would, under the event's own filter."""
    if any(view.strong for view in views):  # its own sidelobes would hide that
        return 1.0
    size, total = map_size(views[0].array, views[0].frequency_hz), 0.0
    for view in views:
        lefts = view.responses[..., None] * view.inverse
        own = np.array([view.part(view.sums[DURING], feed, feed) for feed in range(len(lefts))])
        fill = view.part(view.present, 0, 0).sum() / np.count_nonzero(view.responses[0]) ** 2
        variance = fill * (np.einsum("fii,fi->f", lefts, view.responses).real ** 2).sum()
        score = (lefts @ own @ adjoint(lefts)).sum(axis=0)
        score = np.append(2 * baseline_values(score), score.trace())[None]
        total += beamform(score, view.array, view.frequency_hz, size) / (view.level * np.sqrt(variance))
    scatter = map_noise(np.asarray(total))[0] / np.sqrt(sum(view.variances[DURING] for view in views))
    return max(float(scatter) - 0.05, 1.0)  # less twice the error of that scatter


def _directions(view: View, cosines: NDArray) -> NDArray[np.float64]:
    """(..., 3) ICRS vectors of (..., 2) direction cosines, east and north. None is below the horizon."""
    cosines = cosines / np.maximum(np.linalg.norm(cosines, axis=-1, keepdims=True), 1)
    up = np.sqrt(np.maximum(1 - np.vecdot(cosines, cosines), 0))
    return np.concatenate([cosines, up[..., None]], axis=-1) @ view.to_enu


def fit_position(views: Sequence[View], start: NDArray, noise: float) -> Position:
    """Newton's method on the SNR, whose square is twice the log-likelihood."""
    middle = views[len(views) // 2]
    sigma, cosines = beam_sigma(middle.array, middle.frequency_hz), (middle.to_enu @ start)[:2]
    step = sigma / 5
    for _ in range(4):
        snrs = snr_toward(views, _directions(middle, cosines + step * _STENCIL)).reshape(3, 3) / noise
        slope = np.array([snrs[2, 1] - snrs[0, 1], snrs[1, 2] - snrs[1, 0]]) / (2 * step)
        twist = (snrs[0, 2] + snrs[2, 0] - snrs[0, 0] - snrs[2, 2]) / 4
        bend = np.array([[-np.diff(snrs[:, 1], 2)[0], twist], [twist, -np.diff(snrs[1], 2)[0]]]) / step**2
        if np.linalg.eigvalsh(bend)[0] <= 0:
            bend = np.eye(2) * max(snrs[1, 1], 1) / sigma**2
        move = np.linalg.solve(bend, slope)
        cosines = cosines + move / max(float(np.linalg.norm(move)) / (sigma / 2), 1)
        if np.linalg.norm(move) < sigma / 50:
            break
    direction = _directions(middle, cosines)
    snr = float(snr_toward(views, direction[None])[0]) / noise
    covariance = np.linalg.inv(bend * max(snr, 1)) + (_POINTING * sigma) ** 2 * np.eye(2)
    # How the direction cosines change toward east and north on the sky. At the horizon one hardly does.
    slopes = (middle.to_enu @ frames.tangent_axes(direction)[:2].T)[:2]
    variances = np.linalg.inv(slopes.T @ np.linalg.solve(covariance, slopes) + np.eye(2)).diagonal()
    refraction = _REFRACTION_RAD * (_REFRACTION_HZ / middle.frequency_hz) ** 2
    return Position(direction, np.degrees(np.sqrt(variances + refraction**2)), snr)


def measure_stokes(
    views: Sequence[View], direction: NDArray, scales: Mapping[float, Scale], noise: float
) -> Stokes:
    """In Jy, through the beam: the mean over the channels by their noise. NaN where unmeasured.

    Where the X–Y phase is unknown it is taken as 0, so that only the length of (Q, U, V) holds.
    """
    found = []
    for view in views:
        if view.subband_hz in scales:
            values, variances = view.apparent(direction)
            scale = replace(
                scales[view.subband_hz],
                xy_phase=view.xy_phase,
                xy_error=np.nan_to_num(view.xy_error, posinf=0),
            )
            beam = beam_toward(view.array, view.to_enu @ direction, view.frequency_hz)
            stokes = to_stokes(*scale.apply(values, np.diag(variances) * noise**2), beam, scale.error)
            found.append([stokes.values, stokes.fit_errors, stokes.errors])
    values, own, whole = np.reshape(found, (-1, 3, 4)).swapaxes(0, 1)
    known = np.isfinite(values) & (own > 0)
    weights = np.where(known, own, np.inf) ** -2.0
    total = np.where(known.any(axis=0), weights.sum(axis=0), np.nan)

    def mean(parts: NDArray) -> NDArray:
        return (weights * np.where(known, parts, 0)).sum(axis=0) / total

    # The errors of the scale and of the beam are alike in all channels, and so do not average down.
    shared = mean(np.sqrt((whole**2 - own**2).clip(0)))
    return Stokes(mean(values), total**-0.5, np.hypot(total**-0.5, shared))


def stokes_columns(stokes: Stokes, has_xy_phase: bool) -> dict[str, float]:
    """Of candidates.ecsv. The polarised share is less the bias that noise gives it."""
    columns: dict[str, float] = {}
    for number, name in enumerate(("flux", "q", "u", "v") if has_xy_phase else ("flux",)):
        columns |= {name: stokes.values[number], f"{name}_error": stokes.errors[number]}
    total, squares = stokes.values[0], (stokes.values[1:] ** 2).sum() - (stokes.fit_errors[1:] ** 2).sum()
    share = np.sqrt(np.maximum(squares, 0)) / total
    error = np.hypot(stokes.errors[1:].max(), share * stokes.fit_errors[0]) / abs(total)
    return columns | {"polarised": share, "polarised_error": error}


def cut_outs(views: Sequence[View], direction: NDArray, noise: float) -> tuple[NDArray[np.float32], float]:
    """(3, north, east) SNRs before, during and after, east to the left, and half their width in degrees."""
    middle = views[len(views) // 2]
    half = min(_CUT_OUT_SIGMAS * beam_sigma(middle.array, middle.frequency_hz), 0.6)
    east, north = np.meshgrid(*[np.linspace(-half, half, _CUT_OUT_PIXELS)] * 2)
    offsets = np.stack([-east, north, np.sqrt(1 - east**2 - north**2)], axis=-1).reshape(-1, 3)
    directions = offsets @ frames.tangent_axes(direction)
    images = np.array([snr_toward(views, directions, when) for when in range(3)], np.float32) / noise
    images[:, directions @ middle.to_enu[2] < 0] = np.nan
    return images.reshape(3, *east.shape), float(np.degrees(half))
