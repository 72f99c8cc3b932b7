"""Seeded populations of natural events and of RFI, and what `subtract` does to them.

    python -m benchmarks.populations [FIRST_SEED STOP]

Each case is drawn from its own seed: a station, a time of day, one to four subbands, raw or calibrated data,
with or without cross hands.
"""

import sys
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

import lofarfa
from lofarfa.rfi.clean import clean
from lofarfa.rfi.policy import Policy
from lofarfa.settings.common import FitSettings
from lofarfa.sky import catalogue, frames
from lofarfa.sky.beam import element_beam, power_beam
from lofarfa.sky.block import Block
from lofarfa.sky.predict import products_to_matrix
from lofarfa.sky.simulation import Emitter, Scene

SUBBAND_HZ, N_TIMES = 195312.5, 10
FIELDS = (("CS002", "LBA_OUTER"), ("CS501", "LBA_OUTER"), ("RS509", "LBA_OUTER"), ("SE607", "LBA_INNER"))
RFI_KINDS = ("mast", "near-field", "reflection", "carrier", "aircraft", "satellite")


@dataclass(frozen=True)
class Case:
    """`emitters` has those of each subband, whose channels are at `frequencies_hz`."""

    kind: str
    label: str
    scene: Scene
    times_s: np.ndarray
    frequencies_hz: list[np.ndarray]
    emitters: list[tuple[Emitter, ...]]
    cross_hands: bool
    width_hz: float = SUBBAND_HZ

    def observe(self, subband: int, **changes: object) -> Block:
        scene = replace(self.scene, **{"emitters": self.emitters[subband]} | changes)
        scene.__dict__["_backgrounds"] = self.scene._backgrounds  # the Galaxy is the slow part
        frequencies_hz = self.frequencies_hz[subband]
        block = scene.observe(self.times_s, frequencies_hz, channel_width_hz=self.width_hz)
        block = replace(block, channels_per_subband=len(frequencies_hz), calibrated=not scene.gain_spread)
        return block if self.cross_hands else block.parallel_hands()


def _observation(random: np.random.Generator, seed: int) -> tuple[Scene, np.ndarray, float, bool]:
    array = lofarfa.station_array(*FIELDS[random.choice(len(FIELDS), p=[0.3, 0.3, 0.3, 0.1])])
    start_s = frames.parse_time("2021-01-01T00:00:00") + 10 * random.integers(365 * 8640)
    scene = Scene(array=array, gain_spread=float(random.integers(2)), seed=seed)
    return scene, start_s + 0.5 + np.arange(N_TIMES), random.uniform(35e6, 75e6), random.random() < 0.75


def natural_event(seed: int) -> Case:
    """From 12° to 90°, DM 0 to 100, index −4 to +1, unpolarised or circular, up to 5 × Cas A overhead.

    Half have that flux in the sky, and half after the beam, which is far brighter at low elevations.
    """
    random = np.random.default_rng([0, seed])
    scene, times_s, low_hz, cross_hands = _observation(random, seed)
    elevation, dm, index = (
        random.uniform(12, 90),
        random.choice([0, random.uniform(0, 100)]),
        random.uniform(-4, 1),
    )
    circular = random.choice([0, 0, 1, -1, random.uniform(-1, 1)])
    enu = frames.enu_direction(random.uniform(0, 360), elevation)
    place = tuple(map(float, frames.ra_dec(enu @ scene.array.icrs_to_enu(times_s[0]))))
    source = catalogue.Source("event", place, polarisation=(0, 0, circular))
    spacing_hz = SUBBAND_HZ if dm else 5e6
    frequencies_hz = low_hz + spacing_hz * np.arange(random.choice([1, 1, 2, 4]))
    spectrum = (frequencies_hz / low_hz) ** index
    times_cas_a = np.exp(random.uniform(np.log(0.1), np.log(5)))
    flux_jy = times_cas_a * catalogue.CAS_A.flux_jy(low_hz) * spectrum / spectrum.max()
    flux_jy /= power_beam(scene.array, enu, low_hz).mean() ** random.integers(2)
    start_s, length_s = times_s[0] + random.uniform(0, 3), random.choice([0.2, 1, 3, 6, 1e3])
    start_s -= 100 * (length_s > N_TIMES)
    emitters = []
    for hz, flux in zip(frequencies_hz, flux_jy, strict=True):
        # Each integration gets the share of the subband that the dispersed event fills in it.
        delays_s = (
            4.149e15 * dm * ((hz + SUBBAND_HZ * np.linspace(-0.5, 0.5, 16)) ** -2 - frequencies_hz[-1] ** -2)
        )
        begins_s = start_s + delays_s[:, None] - (times_s - 0.5)
        shares = ((begins_s + length_s).clip(0, 1) - begins_s.clip(0, 1)).mean(axis=0) / min(length_s, 1)
        emitters.append(
            tuple(
                Emitter(power=flux * share, source=source, jones=None, span_s=(time_s - 0.5, time_s + 0.5))
                for time_s, share in zip(times_s, shares, strict=True)
                if share
            )
        )
    label = f"{elevation:.0f}°, DM {dm:.0f}, V {circular:.1f}, {times_cas_a:.1f} Cas A, {length_s:g} s"
    kind = "circular" if circular else "unpolarised"
    return Case(kind, label, scene, times_s, list(frequencies_hz[:, None]), emitters, cross_hands)


def interferer(seed: int) -> Case:
    """One of `RFI_KINDS`, from −25 to +15 dB over the noise, or to −5 dB if it is aloft."""
    random, kind = np.random.default_rng([1, seed]), RFI_KINDS[seed % len(RFI_KINDS)]
    scene, times_s, hz, cross_hands = _observation(random, seed)
    on_ground = kind in ("mast", "near-field", "carrier")
    azimuth, power = random.uniform(0, 360), 10 ** random.uniform(-2.5, 1.5 if on_ground else -0.5)
    elevation = random.uniform(0, 3) if kind in ("mast", "near-field") else random.uniform(5, 70)
    angle, first = random.uniform(0, np.pi), random.integers(6)
    on = (
        times_s
        if kind != "reflection" and random.random() < 0.5
        else times_s[first : first + random.integers(3, 6)]
    )
    field = np.array([np.cos(angle), np.sin(angle)])
    if kind == "satellite":  # circular, linear or unpolarised
        field = [np.array([1, 1j]), field, None][random.integers(3)]
    speed = np.radians(
        {"aircraft": random.uniform(0.15, 1.5), "satellite": random.uniform(0.4, 1)}.get(kind, 0)
    )
    start, heading = frames.enu_direction(azimuth, elevation), random.normal(size=3)
    heading = np.cross(start, heading) / np.linalg.norm(np.cross(start, heading))
    heading *= np.sign(heading[2])
    channels = np.arange(16) if kind == "carrier" else np.zeros(1)
    width_hz = 3052.0 if kind == "carrier" else SUBBAND_HZ
    band_hz = hz + width_hz * (random.integers(len(channels)) + np.array([-0.5, 0.5]))
    distance_m = np.exp(random.uniform(np.log(20), np.log(1000)))
    emitters = []
    for time_s in on[: random.integers(1, 4) if kind == "reflection" else None]:
        for step_s in (-1 / 3, 0, 1 / 3) if speed else (0,):  # it moves within an integration too
            turn = speed * (time_s + step_s - on[0])
            enu = np.cos(turn) * start + np.sin(turn) * heading
            jones = None
            if field is not None:
                up = max(enu[2], 0.1)
                jones = element_beam(
                    scene.array, np.append(enu[:2] * np.sqrt(1 - up**2) / np.hypot(*enu[:2]), up), hz
                )
                jones = tuple(np.sqrt(2) * (jones @ field) / np.linalg.norm(jones @ field))
            where = {"point_enu_m": distance_m * enu} if kind == "near-field" else {"direction_enu": enu}
            span_s = (time_s - 0.5, time_s + 0.5)
            emitters.append(
                Emitter(
                    power=power / (3 if speed else 1),
                    jones=jones,
                    span_s=span_s,
                    band_hz=tuple(band_hz),
                    **where,
                )
            )
    label = f"{elevation:.0f}°, {10 * np.log10(power):.0f} dB, {len(on)} s" + f", {distance_m:.0f} m" * (
        kind == "near-field"
    )
    return Case(
        kind, label, scene, times_s, [hz + width_hz * channels], [tuple(emitters)], cross_hands, width_hz
    )


def _cleaned(block: Block) -> Block:
    return clean(block, Policy(), FitSettings()).change.applied(block)


def _crossed(block: Block) -> np.ndarray:
    """The cross-correlations; what is flagged is lost."""
    return np.nan_to_num(block.covariance) * ~np.eye(len(block.array), dtype=bool)


def fluence_kept(case: Case) -> float:
    """The share of an event that is left: what was taken is measured along the event's own visibilities."""
    whole = taken = 0.0
    for subband in range(len(case.emitters)):
        block = case.observe(subband)
        if (change := _crossed(block) - _crossed(_cleaned(block))).any() or len(case.emitters) > 1:
            on, off = (case.observe(subband, sample_noise=False, **own) for own in ({}, {"emitters": ()}))
            event = (_crossed(on) - _crossed(off))[:, :, :2]
            sizes = np.linalg.norm(event.reshape(len(event), -1), axis=1)
            along = np.vecdot(event.reshape(len(event), -1), change[:, :, :2].reshape(len(event), -1)).real
            whole, taken = whole + sizes.sum(), taken + (along[sizes > 0] / sizes[sizes > 0]).sum()
    return 1 - taken / whole if whole else 1.0


def rfi_left(case: Case) -> tuple[float, float, float]:
    """The error against the same data without RFI, in the sample where it is worst.

    Returns its greatest eigenvalue over the RFI's; its norm over the thermal noise's; and, which is far
    stricter, its greatest eigenvalue over the thermal noise's.
    """
    dirty, truth = case.observe(0), case.observe(0, emitters=())
    scale = np.diagonal(truth.covariance[0, 0, :2], axis1=1, axis2=2).real ** -0.5

    def eigenvalues(block: Block) -> np.ndarray:
        products = _crossed(block.corrected(scale)) - _crossed(truth.corrected(scale))
        products = products[np.abs(products).any(axis=(2, 3, 4))]
        return np.abs(np.linalg.eigvalsh(products_to_matrix(products) if case.cross_hands else products))

    left, sigma = eigenvalues(_cleaned(dirty)), case.width_hz**-0.5
    n_inputs = left.shape[-1]
    over_norm = np.linalg.norm(left, axis=-1).max() / (n_inputs * sigma)
    return left.max() / eigenvalues(dirty).max(), over_norm, left.max() / (2 * np.sqrt(n_inputs) * sigma)


def is_gone(case: Case) -> tuple[bool, bool]:
    """Whether RFI falls by 25 dB or into the noise: as a cleaned burst's distance from the quiet seconds
    measures that (within 1.3 times their own), and as the greatest eigenvalue does."""
    over_rfi, over_norm, over_edge = rfi_left(case)
    return over_rfi < 10**-2.5 or np.hypot(1, over_norm) < 1.3, over_rfi < 10**-2.5 or over_edge < 1


def _report(title: str, outcomes: list[tuple[str, bool]]) -> None:
    print(f"{title}: {sum(good for _, good in outcomes)} of {len(outcomes)}")
    for kind, count in Counter(kind for kind, _ in outcomes).items():
        print(f"  {kind:12} {outcomes.count((kind, True))} of {count}")


if __name__ == "__main__":
    seeds = range(*map(int, sys.argv[1:])) if sys.argv[1:] else range(300)
    kept = [(case.kind, fluence_kept(case) > 0.95) for case in map(natural_event, seeds)]
    _report("Natural events that keep 95% of their fluence", kept)
    gone = [(case.kind, is_gone(case)) for case in map(interferer, seeds)]
    for number, measure in enumerate(("norm", "greatest eigenvalue")):
        _report(
            f"RFI that falls by 25 dB, or below the noise's {measure}",
            [(k, both[number]) for k, both in gone],
        )
