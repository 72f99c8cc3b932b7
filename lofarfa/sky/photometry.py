"""Photometry: one weighted least-squares fit of several point sources to the unmasked baselines.

A source's *apparent* values are the four real numbers XX, YY, Re XY and Im XY that it adds to the data, in
the data's units. `sky.flux_scale` puts them in Jy, and `sky.stokes` takes the beam out.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import adjoint, diagonal, power
from lofarfa.sky import frames
from lofarfa.sky.block import Block, feeds
from lofarfa.sky.block_fit import masked_matrices
from lofarfa.sky.galaxy import DiffuseSky
from lofarfa.sky.noise import fit_noise
from lofarfa.sky.predict import predict_diffuse

#: Sources whose wavefronts share more of their power than this, a fifth of a beam apart, are fitted as one.
BLENDED = 0.9
#: A signature that shares more than this with a source's wavefront is that source.
SAME_LOBE = 0.5
_N_PROBES = 16  # their scatter gives an error to 18%
_PROBE_BEAMS = (1.5, 4.0)  # from a source, in widths of the array's beam
_RIDGE = 1e-5  # above the rounding error of the sums, which are in single precision
_BATCH_ELEMENTS = 2**16  # of each product's matrices, so that they stay in the cache


@dataclass(frozen=True, eq=False)
class Photometry:
    """The fit of a block. Leading axes are (time, channel); NaN stands for what was not measured.

    Attributes
    ----------
    apparent : (..., source, 4)
    covariance : (..., source, 4, 4) of those. It comes from the residual around each source, and so holds
        thermal noise, confusion and the errors of the gains
    leaders : (..., source) the first of the sources that it was fitted as one with, or itself
    others : (..., other, 4) like `apparent`, the factor on each other signature's f fᴴ
    variance : (..., feed) of a baseline's residual in XX and in YY
    """

    apparent: NDArray[np.float64]
    covariance: NDArray[np.float64]
    leaders: NDArray[np.intp]
    others: NDArray[np.float64]
    variance: NDArray[np.float64]

    @property
    def blended(self) -> NDArray[np.bool_]:
        """(..., source) whether its values are those of several sources together."""
        return (self.leaders[..., None] == self.leaders[..., None, :]).sum(axis=-1) > 1

    @property
    def errors(self) -> NDArray[np.float64]:
        """(..., source, 4) standard errors."""
        return np.sqrt(diagonal(self.covariance))


def measure_sources(
    block: Block,
    directions: NDArray,
    *,
    mask: float | None = None,
    usable: NDArray | None = None,
    others: NDArray | None = None,
) -> Photometry:
    """Fit point sources to each time and channel of an averaged, calibrated block.

    Parameters
    ----------
    directions : (source, 3) or (time, source, 3) ICRS unit vectors, the brightest sources first
    mask : in wavelengths, as `--mask`
    usable : (time, channel, antenna, antenna) the baselines to fit, in place of that mask
    others : (time, channel, antenna, other) signatures of whatever else the data hold, such as RFI, with
        a mean power of 1 or padded with zeros. They are fitted too.
    """
    n_times, n_channels, _, n_antennas, _ = block.covariance.shape
    directions = np.broadcast_to(directions, (n_times, *directions.shape[-2:]))
    to_enu = block.array.icrs_to_enu(block.times_s)
    up = np.vecdot(directions, to_enu[:, None, 2]) > 0
    shown = np.flatnonzero(up.any(axis=0))
    paths_m = block.array.enu_m @ to_enu @ block.offsets(directions[:, shown]).mT
    usable = _unmasked(block, mask) if usable is None else usable
    others = np.zeros((n_times, n_channels, n_antennas, 0)) if others is None else others

    shape = (n_times, n_channels, directions.shape[1])
    apparent, covariance = np.full((*shape, 4), np.nan), np.full((*shape, 4, 4), np.nan)
    nuisance, variance = np.full((*shape[:2], others.shape[-1], 4), np.nan), np.full((*shape[:2], 2), np.nan)
    leaders, probes = np.tile(np.arange(shape[2]), (*shape[:2], 1)), _probe_ramps(block.array.enu_m.tobytes())
    hands, slots = _products(block.polarisations)
    places = np.argwhere(usable.any(axis=(2, 3)))
    step = max(1, _BATCH_ELEMENTS // n_antennas**2)
    for times, channels in (places[start : start + step].T for start in range(0, len(places), step)):
        turns = paths_m[times] * (block.frequencies_hz[channels, None, None] / frames.SPEED_OF_LIGHT)
        fit = _fit(
            block.covariance[times[:, None], channels[:, None], hands],
            usable[times, channels],
            frames.turns_to_phasors(turns) * up[times][:, None, shown],
            others[times, channels].astype(np.complex64),
            block.array.enu_m,
            probes,
            slots,
        )
        own = times[:, None], channels[:, None], shown
        apparent[own], covariance[own], leaders[own] = fit.apparent, fit.covariance, shown[fit.leaders]
        nuisance[times, channels], variance[times, channels] = fit.others, fit.variance
    return Photometry(apparent, covariance, leaders, nuisance, variance)


def without_diffuse(block: Block, sky: DiffuseSky, usable: NDArray) -> Block:
    """Less a diffuse sky, scaled to each product on the baselines that are not `usable` for photometry."""
    covariance = block.covariance.copy()
    for time, channel in np.argwhere(usable.any(axis=(2, 3))).tolist():
        data, hz = covariance[time, channel], block.frequencies_hz[channel]
        model = predict_diffuse(block.array, block.times_s[time], hz, sky, polarisations=block.polarisations)
        short = np.isfinite(data) & ~usable[time, channel] & ~np.eye(len(block.array), dtype=bool)
        template = (model * short).reshape(len(model), -1).astype(complex)
        sums = np.vecdot(template, np.where(short, data, 0).reshape(template.shape))
        data -= model * (sums / np.vecdot(template, template).real.clip(np.finfo(float).tiny))[:, None, None]
    return replace(block, covariance=covariance)


def _unmasked(block: Block, wavelengths: float | None) -> NDArray[np.bool_]:
    usable = np.zeros((*block.covariance.shape[:2], *block.covariance.shape[3:]), bool)
    for place, mask, _ in masked_matrices(block, wavelengths):
        usable[place[:2]] = ~mask
    return usable


def _products(polarisations: tuple[str, ...]) -> tuple[list[int], list[int]]:
    """Which of a block's products to fit, and where each goes among XX, YY and XY. YX holds nothing new."""
    slots = {(0, 0): 0, (1, 1): 1, (0, 1): 2}
    pairs = {hand: (row, column) for hand, (row, column) in enumerate(feeds(polarisations).tolist())}
    hands = [hand for hand, pair in pairs.items() if pair in slots]
    return hands, [slots[pairs[hand]] for hand in hands]


@lru_cache(maxsize=4)
def _probe_ramps(enu: bytes) -> NDArray[np.complex64]:
    """(antenna, probe) phase slopes that move any wavefront to places on a spiral around it."""
    enu_m = np.frombuffer(enu).reshape(-1, 3)
    positions = np.linalg.svd(enu_m[:, :2], full_matrices=False)[0] * np.sqrt(len(enu_m))
    # Over positions of unit variance, the beam is exp(−slope²), which has this width at half power.
    radii = 2 * np.sqrt(np.log(2) * np.linspace(_PROBE_BEAMS[0] ** 2, _PROBE_BEAMS[1] ** 2, _N_PROBES))
    angles = np.pi * (3 - np.sqrt(5)) * np.arange(_N_PROBES)
    return frames.phasors(
        (positions @ (radii * np.stack([np.cos(angles), np.sin(angles)]))).astype(np.float32)
    )


def _fit(
    data: NDArray,
    usable: NDArray,
    wavefronts: NDArray,
    others: NDArray,
    enu_m: NDArray,
    probes: NDArray,
    slots: list[int],
) -> Photometry:
    """Fit (n, product, p, p) data. A first fit gives the noise and the errors of the gains for the second.

    All products share their weights, so that confusion enters them alike and cancels in Q, U and V.
    """
    n_sources, n_parallel = wavefronts.shape[-1], sum(slot < 2 for slot in slots)
    data, usable, present, units = _prepared(data, usable)
    leaders, wavefronts, others = _distinct(wavefronts, others)

    total = data[:, :n_parallel].sum(axis=1, keepdims=True)
    columns = np.concatenate([wavefronts, others], axis=-1)
    amounts, _ = _solve(total, usable.astype(np.float32), columns)
    sources = _model(wavefronts, amounts[..., :n_sources])[:, 0]
    residual = total[:, 0] - sources - _model(others, amounts[..., n_sources:])[:, 0]
    weights = fit_noise(residual, usable, enu_m, np.inf).weights(usable)
    weights /= weights.max(axis=(1, 2), keepdims=True).clip(np.finfo(np.float32).tiny)
    wavefronts = columns[..., :n_sources] = wavefronts * _gains(residual, sources, weights)[..., None]

    amounts, spreads = _solve(data, weights, columns)
    residual = data - _model(columns, amounts)
    weighted = residual * weights[:, None]
    around = (wavefronts[..., None] * probes[:, None]).reshape(*wavefronts.shape[:2], -1)
    errors = (
        _beams(weighted, around).reshape(*data.shape[:2], n_sources, _N_PROBES)
        * spreads[:, None, :n_sources, None]
    )
    flat = [stack[:, :n_parallel].reshape(len(data), n_parallel, -1) for stack in (residual, weighted)]
    squares = np.vecdot(*flat).real / weights.sum(axis=(1, 2))[:, None].clip(1)

    units = np.where(present, units, np.nan)
    values = _as_apparent(np.where(columns.any(axis=1)[:, None], amounts, np.nan) * units[..., None], slots)
    errors = _as_apparent(errors * units[..., None, None], slots)
    variance = _as_apparent(squares * units[:, :n_parallel] ** 2, slots[:n_parallel])[:, :2]
    own = np.arange(len(data))[:, None], leaders
    return Photometry(
        values[own], (errors.mT @ errors)[own] / _N_PROBES, leaders, values[:, n_sources:], variance
    )


def _prepared(data: NDArray, usable: NDArray) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """Finite data of about unit size, the baselines that they share, and each product's presence and unit."""
    finite = np.isfinite(data)
    present = (finite & usable[:, None]).any(axis=(2, 3))
    usable = usable & (finite | ~present[..., None, None]).all(axis=1)
    usable &= usable.mT
    data = np.where(finite & usable[:, None], data, 0)
    sizes = np.abs(data.real).max(axis=(2, 3)).astype(float)
    present &= sizes > 0
    units = np.where(present, sizes, 1)
    data *= (1 / units).astype(data.real.dtype)[..., None, None]
    return data.astype(np.complex64, copy=False), usable, present, units


def _distinct(wavefronts: NDArray, others: NDArray) -> tuple[NDArray[np.intp], NDArray, NDArray]:
    """(n, source) the first source that each is blended with; and both sets without the repeated columns."""
    n_antennas, n_sources = wavefronts.shape[1:]
    shares = power(adjoint(wavefronts) @ np.concatenate([wavefronts, others], axis=-1)) / n_antennas**2
    alike = (shares[..., :n_sources] > BLENDED) | np.eye(n_sources, dtype=bool)
    leaders = alike.argmax(axis=1) if n_sources else np.zeros((len(others), 0), np.intp)
    while (leaders != (further := np.take_along_axis(leaders, leaders, 1))).any():
        leaders = further
    is_source = (shares[..., n_sources:] > SAME_LOBE).any(axis=1)
    return leaders, wavefronts * (leaders == np.arange(n_sources))[:, None], others * ~is_source[:, None]


def _beams(matrices: NDArray, columns: NDArray) -> NDArray:
    """(n, product, column) aᴴ M a."""
    return np.vecdot(columns.mT[:, None], columns.mT[:, None] @ matrices.mT)


def _model(columns: NDArray, amounts: NDArray) -> NDArray:
    """(n, product, p, p) Σ c a aᴴ of (n, product, column) amounts."""
    return (columns[:, None] * amounts[:, :, None].astype(np.complex64)) @ adjoint(columns)[:, None]


def _solve(data: NDArray, weights: NDArray, columns: NDArray) -> tuple[NDArray, NDArray]:
    """(n, product, column) amounts, and (n, column) what turns the scatter of `_beams` into their errors."""
    count = columns.shape[-1]
    normal = np.zeros((len(data), count, count))
    for first in range(count):
        pairs = (columns[..., first, None].conj() * columns[..., first:]).view(np.float32)
        sums = np.einsum("nik,nik->nk", pairs, weights @ pairs)
        normal[:, first, first:] = normal[:, first:, first] = sums[:, ::2] + sums[:, 1::2]
    sizes = np.where(diagonal(normal) > 0, diagonal(normal), 1)
    diagonal(normal)[:] = sizes * (1 + _RIDGE)
    inverse = np.linalg.inv(normal)
    return _beams(data * weights[:, None], columns) @ inverse, np.sqrt(diagonal(inverse) / sizes)


def _gains(residual: NDArray, sources: NDArray, weights: NDArray) -> NDArray[np.complex64]:
    """(n, p) the gains that are left in the data, about a mean of 1, as far as the sources show them.

    Through an old table, each source's sidelobes on the others are not those of its wavefront. One step of
    StEFCal from unit gains mends that. It is shrunk by the share of it that noise explains. Steps
    larger than the gains themselves mean data that are not calibrated, and are not taken.
    """
    weighted = sources * weights
    strengths = np.vecdot(weighted, sources).real
    strengths = np.where(strengths > 0, strengths, np.inf)
    pulls = weighted.conj() * residual
    steps = pulls.sum(axis=-1) / strengths
    chance = (np.vecdot(pulls, pulls).real / strengths / strengths).sum(axis=-1)
    found = power(steps).sum(axis=-1)
    kept = 1 - np.divide(chance, found, out=np.ones_like(found), where=found > chance)
    return 1 + steps * (kept * (found < steps.shape[-1]))[:, None]


def _as_apparent(products: NDArray, slots: list[int]) -> NDArray[np.float64]:
    """(n, ..., 4) of (n, product, ...)."""
    values = np.full((len(products), *products.shape[2:], 4), np.nan)
    for number, slot in enumerate(slots):
        values[..., slot] = products[:, number].real
        if slot == 2:
            values[..., 3] = np.where(np.isnan(values[..., 2]), np.nan, products[:, number].imag)
    return values
