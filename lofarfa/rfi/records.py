"""What is reported of a cleaned subband."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.excess import adjoint
from lofarfa.rfi.causes import Cause
from lofarfa.rfi.linking import Detection
from lofarfa.rfi.subband import Subband, phase_corrections
from lofarfa.sky import frames
from lofarfa.sky.model_visibilities import Snapshot

BEYOND_REPAIR = "flagged: more is left than noise and the sky explain"
#: For each time and cause: the cells, with the (input,) power in each and the greatest eigenvalue left.
Tally = dict[tuple[int, Cause], list[tuple[int, NDArray, float]]]


def detections(subband: Subband, tally: Tally) -> list[Detection]:
    """One for each time and cause."""
    block, found = subband.block, []
    n_channels = np.bincount(subband.places[:, 0])
    for (time, cause), entries in tally.items():
        cells = sorted({cell for cell, _, _ in entries})
        power = np.sum([power for _, power, _ in entries], axis=0) / len(cells)
        floor = float(np.max([floor for _, _, floor in entries]))
        held_hz = subband.frequencies_hz[cells] if len(cells) < n_channels[time] else block.frequencies_hz
        found.append(
            Detection(
                time_s=float(block.times_s[time]),
                frequency_hz=float(held_hz.mean()),
                bandwidth_hz=len(cells) * block.channel_width_hz,
                kind=cause.kind,
                removed=cause.removed,
                steady=cause.steady,
                power=float(power @ subband.scale**2 / subband.used.sum()),
                over_noise=float(power.sum() / subband.used.sum()),
                suppression=float(power.sum() / floor) if cause.removed else np.nan,
                signature=cause.signature,
                wave=cause.wave if cause.wave and cause.wave.found else None,
                calibrated=cause.calibrated,
            )
        )
    return found


def worst_moment(subband: Subband, left: NDArray, right: NDArray, flagged: NDArray) -> Snapshot | None:
    """The cell that loses the most, unless the array tracks a field."""
    if subband.tracks:
        return None
    losses = np.abs(np.vecdot(right, left).sum(axis=1)) * ~flagged
    cell = int(losses.argmax())
    gains = subband.claimed_gains if subband.gains is None else subband.gains
    turns = phase_corrections(gains)
    before = subband.cells.values[cell]
    both = np.array([before, before - left[cell] @ adjoint(right[cell]) * subband.cells.present[cell]])
    both = (both * np.outer(turns, turns.conj())).reshape(2, *(subband.n_feeds, len(subband.array)) * 2)
    matrices = (np.trace(both, axis1=1, axis2=3) / subband.n_feeds).astype(np.complex64)
    time_s, frequency_hz = float(subband.times_s[cell]), float(subband.frequencies_hz[cell])
    return Snapshot(
        float(losses[cell]), subband.array, time_s, frequency_hz, matrices, subband.gains is not None
    )


def fit_rows(subband: Subband, ranks: NDArray, steps: NDArray, flagged: NDArray) -> list[dict[str, Any]]:
    """A row of fits.ecsv for each integration, from what was done to each cell."""
    block, layout, times = subband.block, subband.layout, subband.places[:, 0]
    common_part = {
        "frequency": float(block.frequencies_hz.mean()),
        "polarisation": " ".join(block.polarisations[hand] for hand in np.sort(layout, axis=None)),
        "mask": round(subband.mask_wavelengths, 3),
        "method": "least-squares",
        "n_antennas": int(subband.used.reshape(len(layout), -1).any(axis=0).sum()),
    }
    rows = []
    for time in np.unique(times):
        own = times == time
        work = {"n_factors": int(ranks[own].max()), "iterations": int(steps[own].max())}
        status = BEYOND_REPAIR if flagged[own].any() else "ok"
        rows.append(common_part | work | {"time": frames.iso_time(block.times_s[time]), "status": status})
    return rows
