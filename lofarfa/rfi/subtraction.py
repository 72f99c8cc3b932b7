"""From classified components to what each time–frequency sample loses."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.low_rank import factor_step, fit_low_rank
from lofarfa.factor.stacks import adjoint, orthogonal, power
from lofarfa.rfi.background import Background
from lofarfa.rfi.bursts import steady_columns
from lofarfa.rfi.components import Component, Part, RegionFactors, anchor
from lofarfa.rfi.excess import exceeds_noise, fit_excess, noise_edge
from lofarfa.rfi.samples import Samples
from lofarfa.rfi.signatures import take_out
from lofarfa.rfi.subband import STRONG, Region, Subband, autocorrelations

_BATCH_ELEMENTS = 2**18  # of matrices that are fitted together: they stay in the cache
_STEPS = 4
_SIGMAS = 3.0


class Term(NamedTuple):
    """The samples of a region lose L Rᴴ. Both broadcast to (sample, input, n), and are in whitened units."""

    region: Region
    left: NDArray
    right: NDArray


def batches(subband: Subband, region: Region) -> Iterator[Region]:
    """A region in pieces that are quick to work on."""
    step = max(1, _BATCH_ELEMENTS // len(subband.used) ** 2)
    for start in range(0, len(region.times), step):
        yield Region(region.times[start : start + step], region.channels[start : start + step])


def all_samples(subband: Subband) -> Region:
    return Region(*np.nonzero(subband.n_samples > 0))


def gather(subband: Subband, terms: Sequence[Term]) -> tuple[NDArray, NDArray]:
    """(time, channel, input, term) L and R of all the terms."""
    counts = np.zeros(subband.n_samples.shape, np.intp)
    for term in terms:
        counts[term.region] += term.left.shape[-1]
    left, right = np.zeros((2, *counts.shape, counts.max(), len(subband.used)), np.complex64)
    for (times, channels), own_left, own_right in terms:
        counts[times, channels] -= own_left.shape[-1]
        places = (
            times[:, None],
            channels[:, None],
            counts[times, channels, None] + np.arange(own_left.shape[-1]),
        )
        left[places], right[places] = own_left.mT, own_right.mT
    return left.mT, right.mT


def _amounts(differences: Samples, columns: NDArray, usual: float) -> NDArray:
    """(sample, column) how much each holds of factors of their mean: the `usual`, unless the data differ."""
    amounts, seen = (part.diagonal(0, 1, 2).real for part in differences.amounts(columns))
    errors = differences.rms()[:, None] / np.sqrt(np.where(seen > 0, seen, np.nan))
    alike = ~(np.abs(amounts - usual) > (_SIGMAS + 1) * errors).any(axis=0)
    return np.where(alike, usual, amounts.clip(0))


def _stepped(differences: Samples, start: NDArray) -> tuple[NDArray, bool]:
    """A few Gauss–Newton steps of all samples at once, and whether the last was lost in the noise."""
    loadings = np.broadcast_to(orthogonal(start).astype(np.complex64), (len(differences), *start.shape))
    size, present = start.shape[0], differences.present
    for _ in range(_STEPS):
        products = (loadings.conj()[..., None] * loadings[..., None, :]).reshape(len(loadings), size, -1)
        seen = (present @ products.view(np.float32)).view(np.complex64).reshape(*loadings.shape, -1)
        gradient = differences.values @ loadings - (loadings[..., None] * seen).sum(axis=-2)
        step = factor_step(loadings, gradient, present, ridge=1e-3)
        loadings = orthogonal(loadings + step)
        change = (power(step).sum(axis=1) * power(loadings).sum(axis=1)).sum(axis=1)
        if (change < size / differences.n_samples).all():
            return loadings, True
    return loadings, False


def _refitted(subband: Subband, differences: Samples, start: NDArray, *, may_grow: bool) -> NDArray:
    """(sample, input, n) each sample's own factors, from those of the mean."""
    loadings, settled = _stepped(differences, start)
    if settled and not subband.block.tracks:
        return loadings
    fit = fit_low_rank(differences.values, differences.present, loadings, tolerance=1e-2, max_steps=10)
    residual = Samples(fit.residual, differences.present, differences.n_samples)
    # From outside the field of a large array, each channel has a signature of its own.
    poor = np.flatnonzero(residual.rms() ** 2 > 2 * subband.variance(residual.n_samples))
    if not (may_grow and len(poor) and exceeds_noise(subband, residual[poor].sizes).any()):
        return fit.loadings
    anew = fit_excess(subband, differences[poor])
    better = anew.residual.rms() < residual.rms()[poor]
    loadings = np.pad(fit.loadings, [(0, 0), (0, 0), (0, max(0, anew.loadings.shape[-1] - start.shape[1]))])
    loadings[poor[better]] = 0
    loadings[poor[better], :, : anew.loadings.shape[-1]] = anew.loadings[better]
    return loadings


def _region_terms(background: Background, fit: RegionFactors, kept: list[Part]) -> Iterator[Term]:
    """What a region loses: its factors but for the kept."""
    subband, region = background.subband, fit.region
    assert region is not None
    anchors = np.hstack([fit.loadings[:, :0], *(anchor(background, part) for part in kept)])
    staying, going = take_out(fit.loadings, anchors)
    if len(region.times) == 1 or fit.sky is None:
        yield Term(region, going, going)
        return
    # A strong factor's products with the noise differ from sample to sample, and so it is fitted in each.
    least = max(
        STRONG * subband.used.sum() / subband.n_feeds,
        2 * noise_edge(subband, subband.n_samples[region].min()),
    )
    staying = orthogonal(staying)
    strong, stays = (power(columns).sum(axis=0) > least for columns in (going, staying))
    for batch in batches(subband, region):
        differences = subband.samples(batch).minus(fit.sky).without(staying[:, ~stays])
        if strong.any():
            start = np.hstack([going[:, strong], staying[:, stays]])
            loadings = _refitted(subband, differences, start, may_grow=not stays.any())
            own = take_out(loadings, staying[:, stays])[1]
            yield Term(batch, own, own)
        if not strong.all():
            differences = differences.without(loadings if strong.any() else staying[:, stays])
            own = going[:, ~strong] * np.sqrt(_amounts(differences, going[:, ~strong], 1.0))[:, None]
            yield Term(batch, own, own)


def component_terms(
    background: Background,
    components: Sequence[Component],
    fits: Sequence[RegionFactors],
    varying: Sequence[Component],
    removed: Collection[Component],
    bursts: Collection[Component],
) -> list[Term]:
    """What goes with the `removed` components, and with the `bursts`, which leave their steady parts.

    The `varying` ones are wholly in the fits that are `whole`. Elsewhere they are at their steady level.
    """
    subband, going = background.subband, {*removed, *bursts}
    if not going:
        return []
    parts: dict[RegionFactors, list[tuple[Component, Part]]] = {fit: [] for fit in fits}
    for component in components:
        for part in component.parts:
            parts.get(part.fit, []).append((component, part))
    terms: list[Term] = []
    unfitted = subband.n_samples > 0
    for fit, own in parts.items():
        if fit.whole and own:
            unfitted[fit.region] = False
        if any(component in going for component, _ in own):
            terms += _region_terms(background, fit, [part for c, part in own if c not in going])
    for region, sign, chosen in (
        (Region(*np.nonzero(unfitted)), 1, [c for c in removed if c in varying]),
        (all_samples(subband), 1, [c for c in removed if c not in varying]),
        (
            Region(*np.nonzero((subband.n_samples > 0) & ~unfitted)),
            -1,
            [c for c in bursts if c in varying and c not in removed],
        ),
    ):
        if (columns := steady_columns(subband, chosen)).size:
            terms.append(Term(region, columns, sign * columns))
    return terms


def projection_terms(subband: Subband, terms: Sequence[Term]) -> Iterator[Term]:
    """C − P C P, where P projects what the terms take out of each cleaned sample C."""
    taken = gather(subband, terms)[0]
    for batch in batches(subband, Region(*np.nonzero(taken.any(axis=(2, 3))))):
        columns = taken[batch]
        basis, values, _ = np.linalg.svd(columns, full_matrices=False)
        basis = basis * (values > 1e-5 * values[:, :1])[:, None]
        autos = autocorrelations(subband, subband.products(batch)) / subband.scale**2
        autos = np.nan_to_num(autos / subband.bandpass[batch.channels, None] - power(columns).sum(axis=2))
        images = subband.samples(batch).without(columns).values @ basis
        images = images + autos[..., None] * subband.has_autos * basis
        images -= 0.5 * basis @ (adjoint(basis) @ images)
        yield Term(batch, np.concatenate([basis, images], axis=2), np.concatenate([images, basis], axis=2))
