"""What the model knows of the sky, for each matrix that is to be solved."""

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.stack import Stack
from lofarfa.factor.stacks import adjoint, diagonal
from lofarfa.sky import catalogue, frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.beam import element_beam
from lofarfa.sky.catalogue import CALIBRATORS
from lofarfa.sky.galaxy import GALAXY, DiffuseSky
from lofarfa.sky.mask import baseline_wavelengths
from lofarfa.sky.predict import POLARISATIONS, predict_diffuse

#: The Galaxy is modelled on baselines up to the first length, and outshines all else up to the second.
DIFFUSE_WAVELENGTHS, _SHORT_WAVELENGTHS = 6.0, 4.0
#: Whether each calibrator may have any flux.
VARIABLE = np.array([source.variable for source in CALIBRATORS])
_LOWEST = np.sin(np.radians(3))
#: The steps in time and frequency of the Galaxy's model. In half of one, 4 wavelengths turn by 7°.
_REFRESH_S, _REFRESH_SHARE = 120.0, 0.01
_STEPS_PER_BEAM = 8  # neighbouring steps in frequency share the Galaxy's brightness and the beam
_TOLERANCE = 3e-3  # of the Galaxy's visibilities: far below the errors of any model of it
_BRIGHT = 0.3  # of the brightest steady calibrator: those that set the flux scale
#: Apparent fluxes stray from the model by a quarter above 28° elevation, and by a factor of 2 below.
_HIGH, _HIGH_ERROR, _LOW_ERROR = np.sin(np.radians(28)), 0.25, np.log(2)
_MOST_EXCESS = np.exp(2 * _LOW_ERROR, dtype=np.float32)
_N_BLANK = 40  # so many give an r.m.s. to 10%


def _blank_directions() -> NDArray[np.float64]:
    """(direction, 3) spread evenly over an image of the whole sky, on a Fibonacci spiral."""
    steps = np.arange(_N_BLANK) + 0.5
    return frames.enu_direction(steps * 180 * (3 - 5**0.5), np.degrees(np.arccos(np.sqrt(steps / _N_BLANK))))


_BLANK = _blank_directions()


@dataclass(frozen=True, eq=False)
class SkyModel(Stack):
    """The calibrators and the Galaxy as one feed sees them through its beam.

    Attributes
    ----------
    wavefronts : (matrix, antenna, calibrator), zero for those that are down
    places : (matrix, calibrator, 2) the east and north of their directions
    fluxes_jy, flux_errors : (matrix, calibrator) apparent, and their standard errors as fractions
    cross_jy : (matrix, calibrator) their XY, which the beam gives them
    diffuse_jy : (matrix, antenna, antenna), zero on the diagonal and beyond `DIFFUSE_WAVELENGTHS`
    diffuse_cross_jy : the Galaxy's XY, on the longer of the `short` baselines, where coupling spoils it
        less; empty unless it was asked for
    short : (matrix, antenna, antenna) the baselines on which the Galaxy dominates
    total_jy : (matrix,) what the Galaxy would add to that diagonal
    positions : (matrix, antenna, 3) in wavelengths
    is_map : (matrix,) whether the diffuse sky is a map, and so good enough to serve without a calibrator
    """

    wavefronts: NDArray[np.complex64]
    places: NDArray[np.float64]
    fluxes_jy: NDArray[np.float32]
    flux_errors: NDArray[np.float64]
    cross_jy: NDArray[np.complex128]
    diffuse_jy: NDArray[np.complex64]
    diffuse_cross_jy: NDArray[np.complex64]
    short: NDArray[np.bool_]
    total_jy: NDArray[np.float32]
    positions: NDArray[np.float64]
    is_map: NDArray[np.bool_]

    def blank(self) -> NDArray[np.complex64]:
        """(matrix, antenna, direction) wavefronts from arbitrary directions, to sample an image with."""
        return frames.turns_to_phasors(self.positions @ _BLANK.T)

    def bounded(self, powers: NDArray) -> NDArray[np.float32]:
        """(..., matrix, calibrator) powers within zero and what the bright calibrators' flux scale allows.

        This keeps a faint calibrator from standing in for a transmitter on the horizon below it.
        """
        powers, steady_jy = np.maximum(powers, 0), self.fluxes_jy * ~VARIABLE
        bright = steady_jy > _BRIGHT * steady_jy.max(axis=-1, keepdims=True)
        per_jy = (powers / np.where(bright, steady_jy, np.inf)).max(axis=-1, keepdims=True)
        return np.where(VARIABLE, powers, np.minimum(powers, _MOST_EXCESS * per_jy * steady_jy))


@dataclass(frozen=True)
class _Place:
    """An array, as the key of a cache: each task brings its own copy."""

    key: tuple
    feed_azimuths_deg: tuple[float, float]
    array: AntennaArray = field(compare=False)


@lru_cache(maxsize=2)
def _slow_parts(
    place: _Place, span: float, steps: tuple[float, ...], diffuse: DiffuseSky, n_hands: int
) -> tuple[NDArray, ...]:
    """What changes slowly, in the middle of a step in time and of steps in frequency. Units share it.

    For each frequency: the calibrators' coherencies, the short baselines, the Galaxy's XX and YY, and their
    diagonals. A third hand is its XY.
    """
    array, time_s, hz = place.array, (span + 0.5) * _REFRESH_S, np.exp(np.array(steps) * _REFRESH_SHARE)
    enu = catalogue.directions_enu(array, time_s, CALIBRATORS)
    jones = np.array([element_beam(array, enu, own_hz) for own_hz in hz.tolist()])
    fluxes_jy = np.array([[source.flux_jy(own_hz, time_s) for source in CALIBRATORS] for own_hz in hz])
    hands = predict_diffuse(
        array,
        time_s,
        hz,
        diffuse,
        polarisations=POLARISATIONS[:n_hands],
        wavelengths=DIFFUSE_WAVELENGTHS,
        tolerance=_TOLERANCE,
    )
    totals_jy, lengths = hands[..., 0, 0].real.copy(), baseline_wavelengths(array.enu_m, hz)
    diagonal(hands)[...] = 0
    short = lengths <= _SHORT_WAVELENGTHS
    hands[:, 2:] *= (short & (lengths > _SHORT_WAVELENGTHS / 2))[:, None]
    return fluxes_jy[..., None, None] * (jones @ adjoint(jones)), short, hands, totals_jy


def sky_model(
    array: AntennaArray,
    times_s: NDArray,
    frequencies_hz: NDArray,
    feeds: NDArray,
    diffuse: DiffuseSky = GALAXY,
    *,
    cross_hands: bool = False,
) -> SkyModel:
    """For matrices at these (matrix,) times, frequencies and feeds."""
    moments_s, moments = np.unique(times_s, return_inverse=True)
    enu = (catalogue.directions(moments_s, CALIBRATORS) @ array.icrs_to_enu(moments_s).mT)[moments]
    positions = array.enu_m * (frequencies_hz / frames.SPEED_OF_LIGHT)[:, None, None]
    fluxes_jy, total_jy = np.empty(enu.shape[:2], np.float32), np.empty(len(enu), np.float32)
    cross_jy = np.empty(enu.shape[:2], complex)
    diffuse_jy = np.empty((len(enu), len(array), len(array)), np.complex64)
    diffuse_cross_jy = np.zeros(diffuse_jy.shape if cross_hands else (len(enu), 0, 0), np.complex64)
    short = np.empty(diffuse_jy.shape, bool)
    spans, steps = times_s // _REFRESH_S, np.rint(np.log(frequencies_hz) / _REFRESH_SHARE)
    place = _Place(array.key, array.feed_azimuths_deg, array)
    bands = steps // _STEPS_PER_BEAM
    for span, band in sorted(set(zip(spans.tolist(), bands.tolist(), strict=True))):
        own = np.flatnonzero((spans == span) & (bands == band))
        distinct, channels = np.unique(steps[own], return_inverse=True)
        parts = _slow_parts(place, span, tuple(distinct.tolist()), diffuse, 2 + cross_hands)  # type: ignore[arg-type]
        coherencies, shorts, galaxy, totals_jy = parts
        fluxes_jy[own] = coherencies[channels, :, feeds[own], feeds[own]].real
        cross_jy[own], total_jy[own] = coherencies[channels, :, 0, 1], totals_jy[channels, feeds[own]]
        for number, channel in zip(own.tolist(), channels.tolist(), strict=True):
            short[number], diffuse_jy[number] = shorts[channel], galaxy[channel, feeds[number]]
            if cross_hands:
                diffuse_cross_jy[number] = galaxy[channel, 2]
    up = enu[..., 2] > _LOWEST
    errors = np.where(VARIABLE, 1, np.where(enu[..., 2] > _HIGH, _HIGH_ERROR, _LOW_ERROR))
    return SkyModel(
        frames.turns_to_phasors(positions @ enu.mT) * up[:, None],
        enu[..., :2],
        fluxes_jy * up,
        errors,
        cross_jy * up,
        diffuse_jy,
        diffuse_cross_jy,
        short,
        total_jy,
        positions,
        np.full(len(enu), diffuse is not GALAXY),
    )


def calibrators_up(array: AntennaArray, times_s: NDArray) -> list[str]:
    """Those that were up at some of the times."""
    times_s = times_s[:: max(1, len(times_s) // 48)]
    zeniths = array.icrs_to_enu(times_s)[:, 2, :, None]
    highest = (catalogue.directions(times_s, CALIBRATORS) @ zeniths).max(axis=(0, 2))
    return [source.name for source, up in zip(CALIBRATORS, highest, strict=True) if up > _LOWEST]
