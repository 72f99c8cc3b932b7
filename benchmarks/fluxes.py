"""The accuracy of `image`'s fluxes and Stokes parameters, on skies that EveryBeam and a published map make.

It needs LOFARFA_DATA and the peers, as the tests do.
"""

import tempfile
from contextlib import suppress
from dataclasses import replace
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
COMPACT_CASES = [("RS208", "LBA_INNER", 50e6), ("CS302", "LBA_INNER", 70e6), ("RS407", "LBA_INNER", 36e6)]


def random_sky(array, time_s, stokes_jy, random):
    """With sources at random places above 30°. Also gives those, as `--light-curve` takes them."""
    elevations = np.degrees(np.arcsin(random.uniform(0.505, 1, len(stokes_jy))))
    enu = frames.enu_direction(random.uniform(0, 360, len(stokes_jy)), elevations)
    places = np.round(frames.ra_dec(enu @ array.icrs_to_enu(time_s)), 2).T.tolist()
    points = [Point("", tuple(place), tuple(stokes)) for place, stokes in zip(places, stokes_jy, strict=True)]
    gains = random_gains(len(array), random.integers(1000))
    sky = IndependentSky(
        array, (*BRIGHT, *points), gains=gains, xy_phase_deg=random.uniform(-180, 180), painted=BRIGHT[:4]
    )
    return sky, ["{},{}".format(*place) for place in places]


def measured(array, time_s, hz, stokes_jy, random):
    """The rows of such sources, from 10 s of raw data; none if `image` refuses."""
    sky, wanted = random_sky(array, time_s, stokes_jy, random)
    with tempfile.TemporaryDirectory() as name:
        ms = sky.write_ms(Path(name, "in.ms"), [time_s], [hz], 10)
        options = {"calibrate": True, "stokes": "IQUV", "size": 16, "plot": False, "workers": 1}
        try:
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


def absorbed(station, antenna_set, hz, count=24):
    """What the gains of `calibrate` take of one source, against the same sky seen without any gains."""
    array, random, losses = lofarfa.station_array(station, antenna_set), np.random.default_rng(1), []
    for time_s in START + np.arange(count) * 86164 / count:
        flux_jy = CAS_A.stokes_jy[0] * random.uniform(0.2, 0.6)
        sky, wanted = random_sky(array, time_s, [(flux_jy, 0, 0, 0)], random)
        with tempfile.TemporaryDirectory() as name, suppress(lofarfa.InputError):
            folder, options = Path(name), {"plot": False, "workers": 1}
            raw = sky.write_ms(folder / "raw.ms", [time_s], [hz], 10)
            ideal = replace(sky, gains=None).write_ms(folder / "ideal.ms", [time_s], [hz], 10)
            lofarfa.calibrate(raw, folder / "gains", **options)
            options |= {"light_curve": wanted, "size": 16}
            through = lofarfa.image(raw, folder / "a", caltable=folder / "gains/gains.h5", **options)
            without = lofarfa.image(ideal, folder / "b", calibrate=False, **options)
            after, before = (outcome.tables["light_curves"][0] for outcome in (through, without))
            if after["flag"] == before["flag"] == "ok":
                losses.append(100 * (before["flux"] - after["flux"]) / flux_jy)
    print(
        f"{array.label} at {hz / 1e6:.0f} MHz: the gains take {np.median(losses):.1f}% (median) and "
        f"{np.mean(losses):.1f}% (mean) of {len(losses)} sources of 0.2 to 0.6 × Cas A at 60 MHz"
    )


if __name__ == "__main__":
    for case in CASES:
        study(*case)
    for case in (CASES[-1], *COMPACT_CASES):
        absorbed(*case)
