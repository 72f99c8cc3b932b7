"""Covariances with a known truth, and the real station matrices. The benchmark uses them too."""

from typing import NamedTuple

import numpy as np

from lofarfa.formats.ingest import ingest
from lofarfa.formats.inputs import open_input
from lofarfa.settings.common import InputSettings
from lofarfa.sky import catalogue, frames
from lofarfa.sky.mask import choose_mask
from lofarfa.sky.simulation import Scene, sample_covariance

ANTENNA_SETS = {"cs501": "LBA_OUTER", "rs509": "LBA_SPARSE_EVEN", "se607": "LBA_INNER", "ie613": "LBA_INNER"}


class Case(NamedTuple):
    name: str
    covariance: np.ndarray
    mask: np.ndarray
    n_samples: float
    positions_m: np.ndarray
    frequency_hz: float
    signatures: dict


def cases_of(block, name):
    """One case for each time and parallel hand of the block's first channel, under the default mask."""
    positions_m, frequency_hz = block.array.enu_m, block.frequencies_hz[0]
    for time, hands in enumerate(block.covariance[:, 0, : block.n_parallel]):
        vectors = block.steering(time, 0, catalogue.directions(block.times_s[time])).T
        signatures = {source.name: vector for source, vector in zip(catalogue.SOURCES, vectors, strict=True)}
        for hand, matrix in zip(block.polarisations, hands, strict=False):
            mask, count = (
                choose_mask(positions_m, frequency_hz, present=np.isfinite(matrix))[0],
                block.n_samples[time, 0],
            )
            yield Case(f"{name} {hand}", matrix, mask, count, positions_m, frequency_hz, signatures)


def station_cases(folder, average_s=10):
    """Every low-band matrix in a folder of real observations, with its CalTable applied."""
    (table,) = folder.glob("CalTable*")
    subband = {"rs509": 350, "se607": 307}.get(folder.name)
    settings = InputSettings(
        station=folder.name, antenna_set=ANTENNA_SETS[folder.name], caltable=table, subband=subband
    )
    for path in sorted(folder.glob("2*.dat")):
        if "sb101" not in path.name:
            yield from cases_of(
                ingest(open_input(path, settings)[0], average_s).apply_gains(), f"{folder.name} {path.stem}"
            )


def simulated(array, frequency_hz, time="2020-11-11T17:00:00", **scene):
    """Ten seconds of the whole sky: the bright sources, the Galaxy, and sample noise."""
    block = Scene(array=array, **scene).observe(frames.parse_time(time), frequency_hz, 10.0)
    return next(cases_of(block, array.label))


def band(p, width):
    """A mask of each antenna's neighbours."""
    return np.abs(np.subtract.outer(np.arange(p), np.arange(p))) <= width


def truth(rng, p, powers, width=0, real=False):
    """Loadings of equal amplitudes, and unequal noise that is correlated between neighbours."""
    loadings = (
        rng.standard_normal((p, len(powers))) if real else np.exp(2j * np.pi * rng.random((p, len(powers))))
    )
    amplitude = np.sqrt(rng.uniform(0.7, 2, p)) * (1 if real else np.exp(2j * np.pi * rng.random(p)))
    correlation = np.eye(p) + 0.25 / max(width, 1) * (band(p, width) - np.eye(p))
    return loadings * np.sqrt(powers), correlation * np.outer(amplitude, amplitude.conj())


def observed(rng, loadings, noise, n_samples):
    """A sample covariance."""
    model = loadings @ loadings.conj().T + noise
    if np.iscomplexobj(model):
        return sample_covariance(model, n_samples, rng)
    samples = np.linalg.cholesky(model) @ rng.standard_normal((len(model), int(n_samples)))
    return samples @ samples.T / n_samples


def captured(fit, vector):
    """The part of a signature's power that lies in the fitted subspace."""
    basis = np.linalg.qr(fit.loadings[fit.used])[0]
    return np.linalg.norm(basis.conj().T @ vector[fit.used]) ** 2 / np.linalg.norm(vector[fit.used]) ** 2


def least_noise_eigenvalue(fit):
    noise = fit.noise[fit.used][:, fit.used]
    amplitude = np.sqrt(noise.diagonal().real)
    return np.linalg.eigvalsh(noise / np.outer(amplitude, amplitude))[0]
