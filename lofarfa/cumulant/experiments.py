"""Data after the three experiments of the FOOBI paper, for tests, benchmarks and the notebook.

The array's radius, the angles and the scaling of the noise are this project's choices, so results agree
with the paper's method but do not reproduce its figures.
"""

from dataclasses import replace

import numpy as np

from lofarfa.cumulant.moments import Quadricovariance

ELEVATIONS = np.pi * np.array([0.3, 0.3, 0.4, 0.0, 0.1, 0.6])
AZIMUTHS = np.pi * np.array([0.7, 0.9, 0.6, 0.8, 0.6, 0.2])
_RADIUS_WAVELENGTHS = 0.55


def circular_mixing(n_sensors: int, n_sources: int, azimuths: np.ndarray = AZIMUTHS) -> np.ndarray:
    """Unit steering vectors of up to six sources at a uniform circular array (experiments 1 and 2)."""
    angles = azimuths[:n_sources] - 2 * np.pi * np.arange(n_sensors)[:, None] / n_sensors
    paths = _RADIUS_WAVELENGTHS * np.cos(ELEVATIONS[:n_sources]) * np.cos(angles)
    return np.exp(2j * np.pi * paths) / np.sqrt(n_sensors)


def qam_mixture(mixing: np.ndarray, n_samples: int, snr_db: float, random: np.random.Generator) -> np.ndarray:
    """(sensors, N) samples of unit-power QAM4 sources, with unit columns in `mixing`, in white noise."""
    n_sensors, n_sources = mixing.shape
    symbols = random.choice([-1.0, 1.0], (n_sources, 2 * n_samples)).view(complex)
    noise = random.standard_normal((n_sensors, 2 * n_samples)).view(complex)
    return (mixing @ symbols + np.sqrt(n_sources / n_sensors) * 10 ** (-snr_db / 20) * noise) / np.sqrt(2)


def random_mixing(
    n_sensors: int, n_sources: int, random: np.random.Generator, *, is_complex: bool = True
) -> np.ndarray:
    """Gaussian columns of unit norm."""
    real, imaginary = random.standard_normal((2, n_sensors, n_sources))
    mixing = real + 1j * imaginary if is_complex else real
    return mixing / np.linalg.norm(mixing, axis=0)


def noisy_cumulant(mixing: np.ndarray, snr_db: float, random: np.random.Generator) -> Quadricovariance:
    """The cumulant of sources of unit kurtosis plus symmetric Gaussian noise (experiment 3)."""
    exact = Quadricovariance.from_model(mixing, 1.0)
    noise = random.standard_normal(exact.matrix.shape)
    noise += noise.T
    scale = np.linalg.norm(exact.matrix) / np.linalg.norm(noise) * 10 ** (-snr_db / 20)
    return replace(exact, matrix=exact.matrix + scale * noise)
