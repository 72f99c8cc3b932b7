"""The flux scale: the jansky in one unit of each subband's data, from the calibrators of a whole run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.robust import typical
from lofarfa.sky import catalogue
from lofarfa.sky.block import Block
from lofarfa.sky.galaxy import SPECTRAL_INDEX, jy_per_kelvin
from lofarfa.sky.photometry import Photometry
from lofarfa.sky.stokes import Beam, beam_toward

#: The sources that every photometric fit holds. Hydra A is the calibrator of the southern sky.
BRIGHT_SOURCES = (*catalogue.SOURCES, catalogue.HYDRA_A)
#: The others are ten times fainter, and confusion biases them, so they serve only without these.
PRIMARY_CALIBRATORS = (catalogue.CAS_A, catalogue.CYG_A)
WORST_SPECTRUM = 0.4  # its fractional error; with more, a source is no calibrator
DETECTION_SIGMAS = 4.0  # noise reaches that in one subband of 30,000
#: The r.m.s. by which a calibrator strays in one snapshot of a station, and how long that lasts.
_SCINTILLATION, _SCINTILLATION_S = 0.1, 60.0
#: No source that is high in the sky is off its published flux by this factor.
IMPLAUSIBLE = 3.0
_OUTLIER_SIGMAS = 2.0  # a calibrator that is further from the others counts as if it were that far
#: The errors of a system's SEFD that is carried over from another time, and per e-fold of frequency.
_SEFD_IN_TIME, _SEFD_IN_FREQUENCY = 0.2, 2.0
#: The coldest sky at 60 MHz, and the least solid angle of a dipole's beam.
_COLDEST_K, _NARROWEST_SR = 2500.0, 1.5

#: One calibrator in one snapshot. `source` indexes `BRIGHT_SOURCES`; `gain` is XX and YY over their
#: predictions in Jy, with the standard error `noise`; `model_error` is the fraction that the spectrum and
#: the beam may be off.
CALIBRATOR_SAMPLE = np.dtype(
    [
        ("time_s", "f8"),
        ("frequency_hz", "f8"),
        ("source", "u1"),
        ("gain", "f8", 2),
        ("noise", "f8", 2),
        ("model_error", "f4"),
    ]
)


@dataclass(frozen=True, eq=False)
class Scale:
    """What turns one subband's data into Jy.

    Attributes
    ----------
    jy_per_unit : (feed,)
    error : its standard error, as a fraction
    calibrators : their names
    borrowed : whether it comes from other subbands, since this one shows no calibrator
    xy_phase, xy_error : the phase that XY has in the data beyond the sky's, in radians
    """

    jy_per_unit: NDArray[np.float64]
    error: float = 0.0
    calibrators: tuple[str, ...] = ()
    borrowed: bool = False
    xy_phase: float = 0.0
    xy_error: float = 0.0

    @property
    def factors(self) -> NDArray[np.complex128]:
        """(4,) what multiplies XX, YY, XY and YX."""
        cross = np.sqrt(self.jy_per_unit.prod()) * np.exp(-1j * self.xy_phase)
        return np.array([*self.jy_per_unit, cross, cross.conjugate()])

    def apply(self, apparent: NDArray, covariance: NDArray) -> tuple[NDArray, NDArray]:
        """The (..., 4) values and (..., 4, 4) covariance of `Photometry`, in Jy."""
        xx, yy, cross, _ = self.factors
        matrix = np.diag([xx.real, yy.real, cross.real, cross.real])
        matrix[3, 2], matrix[2, 3] = cross.imag, -cross.imag
        values = np.nan_to_num(apparent) @ matrix.T
        turned = values[..., [0, 1, 3, 2]] * [0, 0, -self.xy_error, self.xy_error]
        covariance = matrix @ np.nan_to_num(covariance) @ matrix.T + turned[..., None] * turned[..., None, :]
        return np.where(np.isnan(apparent), np.nan, values), covariance


def least_sefd_jy(frequency_hz: float) -> float:
    """Of a single dipole, which sees at least the sky."""
    return _COLDEST_K * (frequency_hz / 60e6) ** SPECTRAL_INDEX * jy_per_kelvin(frequency_hz, _NARROWEST_SR)


def source_beams(block: Block, directions: NDArray) -> Beam:
    """(time, channel, source, ...) toward (time, source, 3) ICRS directions."""
    enu = directions @ block.array.icrs_to_enu(block.times_s).mT
    beams = [beam_toward(block.array, enu, hz) for hz in block.frequencies_hz.tolist()]
    for beam in beams if block.polarisations == ("I",) else ():
        beam.mueller[..., 0, :] = beam.mueller[..., :2, :].mean(axis=-2)
    return Beam(
        *(np.stack(parts, axis=1) for parts in zip(*(vars(beam).values() for beam in beams), strict=True))
    )


def calibrator_samples(block: Block, photometry: Photometry, beam: Beam) -> NDArray[np.void]:
    """The `CALIBRATOR_SAMPLE`s of a block's photometry, whose first sources are `BRIGHT_SOURCES`."""
    count, middle_s = len(BRIGHT_SOURCES), float(block.times_s.mean())
    fluxes_jy, errors = np.array(
        [[(s.flux_jy(hz, middle_s), s.flux_error(hz)) for s in BRIGHT_SOURCES] for hz in block.frequencies_hz]
    ).transpose(2, 0, 1)
    # A requested position may be a calibrator's own, but a calibrator must not be one with the Sun.
    alone = (photometry.leaders[..., :count, None] == photometry.leaders[..., None, :count]).sum(axis=-1) == 1
    measured = np.isfinite(photometry.apparent[:, :, :count, :2]).any(axis=-1)
    chosen = np.nonzero(beam.trusted[..., :count] & (errors < WORST_SPECTRUM) & alone & measured)
    times, channels, sources = chosen
    predicted_jy = beam.mueller[chosen][:, :2, 0] * fluxes_jy[channels, sources, None]
    samples = np.empty(len(times), CALIBRATOR_SAMPLE)
    samples["time_s"], samples["frequency_hz"] = block.times_s[times], block.frequencies_hz[channels]
    samples["source"], samples["model_error"] = (
        sources,
        np.hypot(errors[channels, sources], beam.errors[chosen][:, 0]),
    )
    samples["gain"] = photometry.apparent[chosen][:, :2] / predicted_jy
    samples["noise"] = photometry.errors[chosen][:, :2] / predicted_jy
    return samples


def solve_scale(samples: NDArray[np.void]) -> Scale | None:
    """From all `CALIBRATOR_SAMPLE`s of one subband; None if they show no calibrator.

    Each calibrator is averaged robustly over time, so that its scintillation stays its own, and then the
    calibrators by their errors. A feed without data takes the other's scale.
    """
    numbers = np.unique(samples["source"]).tolist()
    own = [samples[samples["source"] == number] for number in numbers]
    gains, noise = (
        np.reshape([[typical(feed) for feed in one[key].T] for one in own], (-1, 2))
        for key in ("gain", "noise")
    )
    spells = np.array(
        [len(np.unique((one["time_s"] - one["time_s"].min()) // _SCINTILLATION_S)) for one in own]
    )
    models = np.hypot([one["model_error"].mean() for one in own], _SCINTILLATION / np.sqrt(spells))
    live = [feed for feed in (0, 1) if np.isfinite(gains[:, feed]).any()]
    noise = np.maximum(noise, np.finfo(np.float32).eps * np.abs(gains))
    kept = np.all([_in_agreement(gains[:, feed], noise[:, feed]) for feed in live], axis=0)
    if not (live and kept.any()):
        return None
    if (primary := kept & [BRIGHT_SOURCES[number] in PRIMARY_CALIBRATORS for number in numbers]).any():
        kept = primary
    values, errors = np.transpose(
        [_mean_gain(gains[kept, feed], noise[kept, feed], models[kept]) for feed in live]
    )
    names = tuple(BRIGHT_SOURCES[number].name for number in np.compress(kept, numbers))
    return Scale(np.resize(1 / values, 2), float(errors.mean()), names) if (values > 0).all() else None


def _in_agreement(gains: NDArray, noise: NDArray) -> NDArray[np.bool_]:
    """The largest group of calibrators within `IMPLAUSIBLE` of one; of equal groups, the best detected.

    The others are not what the catalogue says: they are hidden, or interference stands in their place.
    """
    low, high = (gains + sign * DETECTION_SIGMAS * noise for sign in (-1, 1))
    agree = (high > gains[:, None] / IMPLAUSIBLE) & (low < gains[:, None] * IMPLAUSIBLE)
    snr = np.nan_to_num(gains / np.where(noise > 0, noise, np.inf))
    detected = snr > DETECTION_SIGMAS
    return agree[np.lexsort([snr, (agree & detected).sum(axis=1) * detected])[-1]]


def _mean_gain(gains: NDArray, noise: NDArray, model_errors: NDArray) -> tuple[float, float]:
    """One feed's gain and its fractional error, from (calibrator,) values; NaN unless it is detected."""
    weights = (noise.min() / noise) ** 2
    gain = weights @ gains / weights.sum()
    if not gain > DETECTION_SIGMAS * noise.min() / np.sqrt(weights.sum()):
        return np.nan, np.nan
    variances = (noise / gain) ** 2 + model_errors**2
    for _ in range(5):
        sigmas = np.abs(gains / gain - 1) / np.sqrt(variances)
        weights = _OUTLIER_SIGMAS / np.maximum(sigmas, _OUTLIER_SIGMAS) / variances
        gain = weights @ gains / weights.sum()
    scatter = weights @ (gains / gain - 1) ** 2 / max(len(gains) - 1, 1)
    return float(gain), float(np.sqrt(max(scatter, 1) / weights.sum()))


def borrow_scale(
    frequency_hz: float, powers: NDArray, others: Sequence[tuple[float, NDArray, Scale]]
) -> Scale:
    """For a subband without calibrators, from others' frequencies, (feed,) autocorrelations and scales.

    The bandpass is in the autocorrelations too, so their value in Jy, the SEFD, is smooth in frequency.
    """
    frequencies_hz, other_powers, scales = zip(*sorted(others, key=lambda other: other[0]), strict=True)
    if not np.isfinite([powers, *other_powers]).all():
        powers, other_powers = np.ones(2), (np.ones(2),) * len(scales)
    logs = np.log(np.multiply(other_powers, [scale.jy_per_unit for scale in scales]))
    sefds_jy = np.exp([np.interp(frequency_hz, frequencies_hz, feed) for feed in logs.T])
    distances = np.abs(np.log(np.divide(frequencies_hz, frequency_hz)))
    nearest = scales[distances.argmin()]
    error = np.linalg.norm([nearest.error, _SEFD_IN_TIME, _SEFD_IN_FREQUENCY * distances.min()])
    return replace(nearest, jy_per_unit=sefds_jy / powers, error=float(error), borrowed=True)
