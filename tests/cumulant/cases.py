"""The accuracy experiments and their pass limits. Tests run a few of each, the benchmark all."""

import numpy as np

from lofarfa.cumulant import foobi, foobi2, foobi_from_cumulant, mixing_error
from lofarfa.cumulant.experiments import circular_mixing, noisy_cumulant, qam_mixture, random_mixing
from lofarfa.sky.stations import station_array
from lofarfa.sky.voltages import simulate_voltages

#: (sensors, sources, method) -> {SNR in dB: limit on the mean error}
CIRCLE_LIMITS = {
    (4, 5, foobi): {8: 0.10, 16: 0.07, 24: 0.07},
    (4, 5, foobi2): {8: 0.10, 16: 0.07, 24: 0.07},
    (4, 6, foobi): {8: 0.20, 16: 0.11, 24: 0.10},
    (4, 6, foobi2): {8: 0.20, 16: 0.11, 24: 0.10},
    (3, 5, foobi2): {8: 0.16, 16: 0.10, 24: 0.10},
}
CUMULANT_LIMITS = {0: 1.2 * 0.079, 10: 1.2 * 0.023, 20: 1.2 * 0.0073, 30: 1.2 * 0.0023, 40: 1.2 * 0.0007}
#: (antennas, power in dB, its spread) -> limit on the median error; None where the method fails
SCENES = {
    (4, 10, 3): 1.5 * 0.033,
    (4, 10, 10): None,
    (8, 10, 3): 1.5 * 0.008,
    (8, 0, 3): 1.5 * 0.023,
    (8, -10, 3): None,
    (48, 0, 3): 1.5 * 0.026,
}


def circle_error(n_sensors, n_sources, method, snr_db, n_runs):
    random, mixing = np.random.default_rng(snr_db), circular_mixing(n_sensors, n_sources)
    results = (
        method(qam_mixture(mixing, 5000, snr_db, random), n_sources, whiten=False) for _ in range(n_runs)
    )
    return np.mean([mixing_error(mixing, result.mixing) for result in results])


def cumulant_error(snr_db, n_runs):
    random = np.random.default_rng(snr_db)
    mixings = [random_mixing(18, 25, random) for _ in range(n_runs)]
    results = [foobi_from_cumulant(noisy_cumulant(mixing, snr_db, random), 25) for mixing in mixings]
    return np.mean([mixing_error(a, result.mixing) for a, result in zip(mixings, results, strict=True)])


def scene(n_antennas, power_db, spread_db, seed, n_samples=100_000):
    positions_m = station_array("CS002", "LBA_OUTER").enu_m[:n_antennas]
    return simulate_voltages(positions_m, 60e6, n_samples, power_db=power_db, spread_db=spread_db, seed=seed)


def scene_outcomes(n_antennas, power_db, spread_db, n_runs):
    """The error and the reliability of each run."""
    errors, reliable = [], []
    for seed in range(n_runs):
        truth = scene(n_antennas, power_db, spread_db, seed)
        result = foobi(truth.samples, 6)
        errors.append(mixing_error(truth.mixing, result.mixing))
        reliable.append(result.reliable)
    return np.array(errors), np.array(reliable)
