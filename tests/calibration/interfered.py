"""Random short observations: interferers that switch on and off, flags, and at times no autocorrelations."""

from collections import Counter
from dataclasses import replace

import numpy as np

from lofarfa.calibration.blocks import solve
from lofarfa.calibration.records import usable_gains
from lofarfa.sky import frames
from lofarfa.sky.array import AntennaArray
from lofarfa.sky.simulation import Emitter, Scene
from lofarfa.sky.stations import station_array
from tests.calibration.results import phase_errors_deg

KINDS = ("48 antennas", "14 to 32 antennas", "0 to 2 factors given")


def _emitter(random, times_s):
    """From a tenth of Cas A to far above the noise."""
    return Emitter(
        power=10 ** random.uniform(-2.7, random.choice([-1.5, 3])),
        point_enu_m=random.uniform(60, 900) * frames.enu_direction(random.uniform(0, 360), 1),
        span_s=(times_s[random.integers(3)] - 5, times_s[random.integers(2, 4)] + 5),
    )


def score(kind, seed):
    """Of one observation: the "gains" that hold, those "wrong" by 5 σ and 15°, and their "chi-squared"."""
    random, small, fixed = np.random.default_rng(seed), kind == KINDS[1], kind == KINDS[2]
    field = station_array(*[("CS002", "LBA_OUTER"), ("RS208", "LBA_INNER")][seed % 2])
    count = random.choice([14, 18, 24, 32] if small else [24, 48]) if small or fixed else 48
    array = AntennaArray(field.name, field.antenna_names[:count], field.itrf_m[:count])
    times_s, hz = 5.1e9 + random.uniform(0, 3e7) + 10 * np.arange(4), random.uniform(35e6, 80e6)
    emitters = tuple(_emitter(random, times_s) for _ in range(random.integers(not small, 3)))
    scene = Scene(array=array, gain_spread=1, emitters=emitters, seed=seed)
    block = scene.observe(times_s, hz).parallel_hands()

    data = block.covariance * 10.0 ** random.integers(-10, 10)
    lost = np.triu(random.random(data.shape) < random.choice([0, 0.01, 0.3]))
    data[lost | lost.mT] = random.choice([np.nan, 0, np.nan])
    if random.random() < 0.3:
        data[..., 3, :] = data[..., 3] = np.nan
    if random.random() < 0.2:
        data[..., np.arange(count), np.arange(count)] = np.nan
    if random.random() < 0.2:
        data[1] = np.nan

    n_factors = int(random.integers(3)) if fixed else None
    records = solve(replace(block, covariance=data.astype(np.complex64)), n_factors=n_factors).records[:, 0]
    true, stated = phase_errors_deg(usable_gains(records), scene.gains(hz)), np.degrees(records["errors"])
    return Counter(
        {
            "gains": int(np.isfinite(true).sum()),
            "wrong": int((true > np.maximum(15, 5 * stated)).sum()),
            "chi-squared": float(np.nansum((true / stated) ** 2)),
        }
    )
