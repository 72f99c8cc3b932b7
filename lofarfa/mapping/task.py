"""What a worker does with one unit: calibrate it, take off RFI and the bright sources, and add it up."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.calibration.examined import Examination, Examined
from lofarfa.calibration.need import Need, needs_of
from lofarfa.calibration.self_calibration import self_calibrate
from lofarfa.calibration.status import MIRRORED
from lofarfa.execution.step import Done, Task
from lofarfa.formats.sky_map import diffuse_sky
from lofarfa.mapping.compact import DETECTION_SNR
from lofarfa.mapping.snapshots import SubbandCoverage, Sums, without_bright_sources
from lofarfa.rfi.clean import clean_together, without_rfi
from lofarfa.rfi.policy import Policy
from lofarfa.settings.common import FitSettings
from lofarfa.settings.map import MapSettings
from lofarfa.sky import catalogue
from lofarfa.sky.averaging import STEADY_SKY_S, average
from lofarfa.sky.block import Block, feeds
from lofarfa.sky.flux_scale import BRIGHT_SOURCES, calibrator_samples, source_beams
from lofarfa.sky.frames import iso_time
from lofarfa.sky.galaxy import DiffuseSky
from lofarfa.sky.imager import baseline_values
from lofarfa.sky.mirror import vote
from lofarfa.sky.photometry import measure_sources


@dataclass(frozen=True, eq=False)
class Reduced:
    """What is kept of a unit.

    Attributes
    ----------
    sums : by frequency and sidereal bin
    calibrators : the samples that the flux scale is solved from
    has_own_scale : whether gains have changed the units that the input declares
    votes : how many more snapshots show the sky the right way round than mirrored
    unsolved : why self-calibrations failed
    examined : what self-calibration showed of the geometry; None if there was none
    need : the unit's, for gains from the sky
    """

    sums: dict[tuple[float, int], Sums]
    calibrators: NDArray[np.void]
    has_own_scale: bool
    votes: int
    unsolved: Counter[str]
    examined: Examined | None
    need: Need


@dataclass(frozen=True, eq=False)
class MapTask:
    settings: MapSettings
    removes_rfi: bool
    examination: Examination

    def __call__(self, incoming: Block) -> Done:
        return self.together([incoming])[0]

    def together(self, incoming: Sequence[Block], _tasks: Sequence[Task] = ()) -> list[Done]:
        settings, diffuse = self.settings, diffuse_sky(self.settings.sky_model)
        cleaned = _without_rfi(incoming, diffuse) if self.removes_rfi else incoming
        blocks = [average(block.parallel_hands(), settings.average) for block in cleaned]
        needs = needs_of(incoming, blocks, settings.calibrate, None, diffuse)
        raw = [number for number, need in enumerate(needs) if need.solves]
        found = self_calibrate([blocks[n] for n in raw], self.examination, None, diffuse) if raw else []
        solved = dict(zip(raw, found, strict=True))
        return [
            _reduce(own, needs[n], *solved.get(n, (blocks[n], [], None))) for n, own in enumerate(incoming)
        ]


def _without_rfi(blocks: Sequence[Block], diffuse: DiffuseSky) -> list[Block]:
    if any(np.ptp(block.times_s) > STEADY_SKY_S for block in blocks):
        return [without_rfi(block, diffuse) for block in blocks]
    cleanings = clean_together(blocks, [Policy(diffuse=diffuse)] * len(blocks), FitSettings())
    return [own.change.applied(block) for block, own in zip(blocks, cleanings, strict=True)]


def _reduce(incoming: Block, need: Need, block: Block, failed: list[dict], examined: Examined | None) -> Done:
    """`block` is what cleaning, averaging and any self-calibration have made of `incoming`."""
    sums, first_times, rows = _add_up(block)
    calibrators, votes = _measure_calibrators(block.at(first_times))
    unsolved = Counter(row["status"] for row in failed)
    has_own_scale = need.solves or incoming.gains is not None
    rows += [row | {"status": f"not calibrated: {row['status']}"} for row in failed]
    return Done(
        incoming,
        rows,
        Reduced(sums, calibrators, has_own_scale, votes - unsolved[MIRRORED], unsolved, examined, need),
    )


def _add_up(block: Block) -> tuple[dict[tuple[float, int], Sums], NDArray[np.intp], list[dict]]:
    """The sums, the times at which one of them starts, and the rows of fits.ecsv."""
    sums: dict[tuple[float, int], Sums] = {}
    first_times, rows, own = set(), [], feeds(block.polarisations)[:, 0]
    weights = np.broadcast_to(block.weights, block.covariance.shape)
    for channel, frequency_hz in enumerate(block.frequencies_hz.tolist()):
        subband = SubbandCoverage(block.array, frequency_hz)
        data, shares = np.full((2, 2, len(subband.lengths)), np.nan, np.complex64)
        for time, time_s in enumerate(block.times_s.tolist()):
            data[own], shares[own] = (
                baseline_values(values[time, channel]) for values in (block.covariance, weights)
            )
            # The input's own weights have any scale, so they only share the samples out among the baselines.
            relative = np.where(np.isfinite(data), shares.real, 0)
            if not (relative.any() and block.n_samples[time, channel]):
                continue
            relative *= block.n_samples[time, channel] / relative[relative > 0].mean()
            part = without_bright_sources(subband, time_s, float(block.durations_s[time]), data, relative)
            if (key := (frequency_hz, subband.sidereal_bin(time_s))) not in sums:
                first_times.add(time)
            sums[key] = sums[key] + part if key in sums else part
            rows.append(
                {
                    "time": iso_time(time_s),
                    "frequency": frequency_hz,
                    "status": "ok",
                    "method": "least-squares",
                }
            )
    return sums, np.array(sorted(first_times) or [0]), rows


def _measure_calibrators(block: Block) -> tuple[NDArray[np.void], int]:
    """The flux scale's samples, and the votes on whether the sources stand opposite their places."""
    directions = catalogue.directions(block.times_s, BRIGHT_SOURCES)
    beams, right = source_beams(block, directions), measure_sources(block, directions)
    mirrored = measure_sources(replace(block, covariance=block.covariance.conj()), directions)
    with np.errstate(invalid="ignore", divide="ignore"):
        snrs = [
            np.nan_to_num(fit.apparent / fit.errors)[..., :2].max(axis=-1) * beams.trusted
            for fit in (right, mirrored)
        ]
    votes = sum(
        vote(snrs[0][place], snrs[1][place], DETECTION_SNR) for place in np.ndindex(snrs[0].shape[:2])
    )
    return calibrator_samples(block, right, beams), votes
