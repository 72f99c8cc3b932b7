"""The accuracy of `image`'s fluxes and Stokes parameters, on skies that EveryBeam and a published map make.

It needs LOFARFA_DATA and the peers, as the tests do.
"""

import tempfile
from pathlib import Path

import numpy as np

import lofarfa
from lofarfa.sky import frames
from tests.independent_sky import BRIGHT, CAS_A, IndependentSky, Point, random_gains

START = frames.parse_time("2020-11-11T00:00:00")
CASES = [
    ("CS002", "LBA_OUTER", 60e6),
    ("RS509", "LBA_SPARSE_EVEN", 70e6),
    ("IE613", "LBA_INNER", 45e6),
    ("CS002", "LBA_INNER", 60e6),
]


def measured(array, time_s, hz, stokes_jy, random):
    """The rows of sources at random places above 30°, from 10 s of raw data; none if `image` refuses."""
    elevations = np.degrees(np.arcsin(random.uniform(0.505, 1, len(stokes_jy))))
    enu = frames.enu_direction(random.uniform(0, 360, len(stokes_jy)), elevations)
    places = np.round(frames.ra_dec(enu @ array.icrs_to_enu(time_s)), 2).T.tolist()
    points = [Point("", tuple(place), tuple(stokes)) for place, stokes in zip(places, stokes_jy, strict=True)]
    gains = random_gains(len(array), random.integers(1000))
    sky = IndependentSky(
        array, (*BRIGHT, *points), gains=gains, xy_phase_deg=random.uniform(-180, 180), painted=BRIGHT[:4]
    )
    with tempfile.TemporaryDirectory() as name:
        ms = sky.write_ms(Path(name, "in.ms"), [time_s], [hz], 10)
        options = {"calibrate": True, "stokes": "IQUV", "size": 16, "plot": False, "workers": 1}
        try:
            wanted = ["{},{}".format(*place) for place in places]
            outcome = lofarfa.image(ms, Path(name, "out"), light_curve=wanted, **options)
        except lofarfa.InputError:
            return []
        return [row for row in outcome.tables["light_curves"] if row["flag"] == "ok"]


def study(station, antenna_set, hz, count=24):
    array, random = lofarfa.station_array(station, antenna_set), np.random.default_rng(0)
    bright, faint = [], []
    for time_s in START + np.arange(count) * 86164 / count:
        truth = CAS_A.stokes(hz)[0] / 3 * np.array([1, *random.uniform(-0.3, 0.3, 3)])
        for row in measured(array, time_s, hz, [truth], random):
            values, errors = (
                [row[name + kind] for name in ("flux", "q", "u", "v")] for kind in ("", "_error")
            )
            bright.append(np.array([values - truth, errors]) / truth[0])
        rows = measured(array, time_s, hz, [(400, 0, 0, 0)] * 6, random)
        faint += [abs(row["flux"] - 400) < row["flux_error"] for row in rows]
    misses = np.abs(bright)[:, 0]
    print(
        f"{array.label} at {hz / 1e6:.0f} MHz: {len(bright)} of {count} bright sources measured; "
        f"median error of I, Q, U, V {np.round(100 * np.median(misses, axis=0), 1)}% of I; "
        f"all four within 5% in {np.sum(misses.max(axis=1) < 0.05)}, "
        f"within three errors in {np.sum((misses < 3 * np.array(bright)[:, 1]).all(axis=1))}. "
        f"Errors cover {np.mean(faint):.0%} of {len(faint)} faint sources"
    )
    return np.array(bright)


if __name__ == "__main__":
    for case in CASES:
        study(*case)
