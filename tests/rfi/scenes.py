"""Simulated observations, and measures of what cleaning does to them."""

import hashlib
from dataclasses import replace

import numpy as np

import lofarfa
from lofarfa.rfi import clean as stage
from lofarfa.rfi.policy import Policy
from lofarfa.settings.common import FitSettings
from lofarfa.sky import catalogue, frames
from lofarfa.sky.beam import power_beam
from lofarfa.sky.simulation import Emitter, Scene

START_S = frames.parse_time("2020-11-11T17:00:00")
TIMES_S = START_S + 0.5 + np.arange(8)
HZ = 60e6
ARRAY = lofarfa.station_array("CS002", "LBA_OUTER")
QUICK = {"workers": 1, "quiet": True}


def observe(*emitters, frequencies_hz=HZ, times_s=TIMES_S, width_hz=195312.5, **scene):
    scene = Scene(**{"array": ARRAY, "gain_spread": 1} | scene, emitters=emitters)
    return scene.observe(times_s, frequencies_hz, channel_width_hz=width_hz)


def second(number, length=1):
    return START_S + number, START_S + number + length


def transmitter(azimuth=135, elevation=0, power=10**0.5, **more):
    return Emitter(power=power, direction_enu=frames.enu_direction(azimuth, elevation), **more)


def flare(azimuth, elevation, times_cas_a=2, **more):
    """Fixed on the sky, in the fourth second."""
    enu = frames.enu_direction(azimuth, elevation)
    source = catalogue.Source("flare", tuple(map(float, frames.ra_dec(enu @ ARRAY.icrs_to_enu(START_S)))))
    power = (
        times_cas_a
        * Scene(array=ARRAY).apparent_jy(catalogue.CAS_A, START_S, HZ)
        / power_beam(ARRAY, enu, HZ).mean()
    )
    return Emitter(**{"power": power, "source": source, "span_s": second(3), "jones": None} | more)


def clean(block, **policy):
    found = stage.clean(block, Policy(**policy), FitSettings())
    return found.change.applied(block), found


def kinds(found, removed=True):
    return {seen.kind for seen in found.detections if seen.removed == removed}


def calibrated(block, **scene):
    """With the true gains taken out."""
    scene = Scene(**{"array": block.array, "gain_spread": 1} | scene)
    return block.corrected(1 / np.array([scene.gains(hz) for hz in block.frequencies_hz])[None])


def flux(block, source):
    """(time,) Stokes I of a calibrated block's first channel toward a source, on baselines beyond 4λ."""
    long = ~lofarfa.baseline_mask(block.array.enu_m, block.frequencies_hz[0])
    values = []
    for time, time_s in enumerate(block.times_s):
        vector = block.steering(time, 0, source.direction(time_s)[None])[:, 0]
        turned = block.covariance[time, 0, :2] * np.outer(vector.conj(), vector)
        values.append(np.nanmean(turned[:, long].real))
    return np.array(values)


def cross_norm(matrices):
    return np.linalg.norm(matrices[np.isfinite(matrices) & ~np.eye(matrices.shape[-1], dtype=bool)])


def left_db(cleaned, dirty, truth, which=np.s_[:]):
    """What is left of the interference, as a ratio of powers."""
    after, before = ((block.covariance - truth.covariance)[which] for block in (cleaned, dirty))
    return 10 * np.log10(cross_norm(after) / cross_norm(before))


def in_one_subband(block):
    return replace(block, channels_per_subband=len(block.frequencies_hz))


def digest(path):
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    return {
        file.relative_to(path): hashlib.sha256(file.read_bytes()).digest() for file in files if file.is_file()
    }


def random_columns(seed, *shape):
    return np.random.default_rng(seed).normal(size=(*shape, 2)) @ [1, 1j]
