"""Interferers whose signatures the user gives, as `unmix` found them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.factor.stacks import orthogonal, power
from lofarfa.formats.chunk import Chunk, distinct_arrays
from lofarfa.formats.signatures import read_signatures
from lofarfa.rfi.background import Background
from lofarfa.rfi.linking import Detection
from lofarfa.rfi.policy import Policy
from lofarfa.rfi.samples import Samples
from lofarfa.rfi.signatures import normalised, share_in
from lofarfa.rfi.subband import Region, Subband
from lofarfa.rfi.subtraction import Term

_SIGMAS = 3.0


def load_signatures(path: Path, chunks: Sequence[Chunk]) -> tuple[NDArray, float | None]:
    """(feed, antenna, n), and their frequency. Those of one polarisation are tried on each feed."""
    given = read_signatures(path)
    if not given.reliable:
        raise InputError(f"{path.name} is unreliable ({given.problems[0]}): unmix more samples first")
    n_antennas, n_sources = len(given.mixing) // given.n_polarisations, given.mixing.shape[1]
    if n_sources >= n_antennas:
        raise InputError(
            f"{path.name} holds {n_sources} signatures for {n_antennas} antennas, which would take the "
            "sky with them: subtract needs fewer interferers than antennas"
        )
    for array in distinct_arrays(chunks):
        other_set = given.antenna_set and array.antenna_set and given.antenna_set != array.antenna_set
        if (
            n_antennas != len(array)
            or other_set
            or (given.station.upper() or array.name.upper()) != array.name.upper()
        ):
            made_for = " ".join(f"{n_antennas} antennas {given.station} {given.antenna_set}".split())
            raise InputError(
                f"{path.name} is for {made_for}, not the {len(array)} of {array.label}: unmix its voltages"
            )
    probe = Policy(signatures_hz=given.frequency_hz)
    if not any(probe.covers(chunk.frequencies_hz, chunk.channel_width_hz) for chunk in chunks):
        raise InputError(
            f"{path.name} holds for {given.frequency_hz:.0f} Hz, and no input has that frequency"
        )
    mixing = given.mixing.reshape(n_antennas, given.n_polarisations, n_sources).swapaxes(0, 1)
    if given.n_polarisations == 1:
        mixing = np.concatenate([mixing * [[[1]], [[0]]], mixing * [[[0]], [[1]]]], axis=2)
    return mixing, given.frequency_hz


def given_columns(subband: Subband, policy: Policy) -> NDArray:
    """(input, n) the signatures that hold in this subband, whitened."""
    if policy.signatures is None or not policy.covers(subband.frequencies_hz, subband.channel_width_hz):
        return np.zeros((len(subband.used), 0), np.complex64)
    columns = policy.signatures[subband.feeds].reshape(len(subband.used), -1)
    columns = columns * (subband.used / subband.scale)[:, None]
    return normalised(columns[:, columns.any(axis=0)]).astype(np.complex64)


def remove_weak(
    background: Background, given: NDArray, region: Region, rest: Samples, taken: NDArray
) -> tuple[Term, list[Detection]]:
    """Signatures that are too weak to stand out as factors are still there: fit their powers alone.

    `rest` is a region's samples less the steady sky's factors and the (sample, input, n) ones `taken`.
    """
    subband, block = background.subband, background.subband.block
    weights = background.reference.matrix.present[0] * subband.long
    products = (given.conj()[:, :, None] * given[:, None]).reshape(len(given), -1)
    gram = np.vecdot(products.T, (weights @ products).T).real.reshape(given.shape[1], -1)
    along = np.vecdot(given.T, (rest.on(subband.long).values @ given).mT).real
    powers = (along @ np.linalg.pinv(gram, hermitian=True)).clip(0)
    powers *= share_in(normalised(orthogonal(taken)), given) < 0.5
    powers *= powers > _SIGMAS / np.sqrt(rest.n_samples[:, None] * gram.diagonal())
    detections = []
    for column, amounts in zip(given.T, powers.T, strict=True):
        wave = (
            background.fit_wave(column[:, None], background.reference.frequency_hz) if amounts.any() else None
        )
        for time in np.unique(region.times[amounts > 0]):
            held = (region.times == time) & (amounts > 0)
            own = amounts[held].mean() * power(column) / subband.used.sum()
            detection = Detection(
                time_s=float(block.times_s[time]),
                frequency_hz=float(subband.frequencies_hz[region.channels[held]].mean()),
                bandwidth_hz=float(held.sum() * subband.channel_width_hz),
                kind="signature",
                removed=True,
                steady=True,
                power=float(own @ subband.scale**2),
                over_noise=float(own.sum()),
                suppression=np.nan,
                signature=column,
                wave=wave if wave and wave.found else None,
            )
            detections.append(detection)
    weak = given * np.sqrt(powers, dtype=np.float32)[:, None]
    return Term(region, weak, weak), detections
