"""The likelihood's maximum away from the constraint on Ψ, for a stack of whitened matrices at once.

The score vanishes where

    R̂ = AAᴴ + Ψ + ΨΛΨ,    Λ = 0 on the mask,    (R̂ − AAᴴ − Ψ) Ψ⁻¹A = 0.

Λ is then R⁻¹(R̂ − R)R⁻¹. The first equation gives Ψ on the mask and Λ off it, and needs no inverse but a
rough one to precondition with. The last needs only products with the m columns of A. So a round of this
iteration takes the work of three matrix products, of Ψ's blocks alone, where the gradient and its
preconditioner take four and an inverse. No round is sure to climb, and a matrix that does not settle is
left to `maximise`.

Λ is held *packed*, as the real matrix Re Λ + Im Λ. A product that makes or uses it is then half the work.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.blocks import Diagonal, Layout
from lofarfa.factor.secants import GaussNewton, Secants
from lofarfa.factor.stacks import applied, assign, distinct, energy, inner, members, repeated

_ROUNDS = 30
_PATIENCE = 5  # rounds, in which the forecast must fall
_STEPS = 2  # of the loadings, in each round
_RUNAWAY = 100  # a forecast this far above the least so far
# What is still to be gained is forecast from the energy of the first equation's residual, and from the gain
# of the loadings' last step. Each counts by a share, which doubles where it has only fallen to so much of
# the one before. These were fitted to some 1800 real and simulated matrices.
_OF_RESIDUAL, _OF_LAST_STEP = (0.0045, 0.022), (0.06, 0.2)


class State(NamedTuple):
    """Where the iteration stands. That of a similar matrix is a good start. Matrices are in a `Layout`."""

    rows: NDArray  # (n, m, p) the columns of A
    duals: NDArray  # (n, m, p) those of Ψ⁻¹A
    multiplier: NDArray  # Λ, packed
    product: NDArray  # ΨΛΨ
    inverse: NDArray  # about Ψ⁻¹ at the start

    def loadings_only(self) -> "State":
        """A copy without the rest, which is costly to copy."""
        return State(self.rows.copy(), *[part[:, :0].copy() for part in self[1:]])


class Solution(NamedTuple):
    state: State
    noise: NDArray  # Ψ, in the layout
    steps: NDArray
    converged: NDArray


def solve(
    covariance: NDArray, weights: NDArray, layout: Layout, start: NDArray | State, tolerance: NDArray
) -> Solution:
    """From (n, m, p) orthogonal rows or earlier states, to (n,) `tolerance` in log det R + tr R⁻¹R̂.

    `weights` are 0 on the mask and 1 elsewhere. Only a fit from rows returns a state to start others from.
    """
    count, is_warm = len(covariance), isinstance(start, State)
    with np.errstate(all="ignore"):  # what runs away is given up
        climb, solution = _Climb.of(covariance, weights, layout, start), None
        places, (least, earlier) = np.arange(count), np.full((2, count), np.inf)
        for number in range(_ROUNDS):
            before = climb.misfit
            if (number or not is_warm) and not isinstance(layout, Diagonal):
                climb.refine_noise()
            # The more rounds it has taken, the flatter the valley, and the more the forecast falls short.
            forecast = _remainder(climb.refine_loadings(), *_OF_LAST_STEP) * (1 + (number / 3) ** 2)
            forecast += _remainder([before, climb.misfit], *_OF_RESIDUAL) * climb.stiffness
            if not number:  # the residual cannot yet show how far Ψ's own change has moved ΨΛΨ
                forecast += 0.01 * before
            converged, least = forecast <= tolerance, np.minimum(least, forecast)
            ends = converged | ~(forecast < _RUNAWAY * least) | (number == _ROUNDS - 1)
            if number % _PATIENCE == 1:
                ends, earlier = ends | (least >= earlier), least
            if not (ended := np.count_nonzero(ends)):
                continue
            state = climb.state.loadings_only() if is_warm else climb.state
            now = Solution(state, climb.noise, np.full(len(ends), number + 1), converged)
            if solution is None:
                solution = now  # the others go on in copies
            else:
                assign(solution, places[ends], members(now, ends))
            if ended == len(ends):
                break
            climb, places = members((climb, places), ~ends)
            least, earlier, tolerance = members((least, earlier, tolerance), ~ends)
    assert solution is not None
    return solution


def _remainder(falling: list[NDArray], share: float, slow: float) -> NDArray:
    before, last = falling
    return share * last * (1 + last / (slow * np.maximum(before, last) + np.finfo(last.dtype).tiny))


@dataclass
class _Climb:
    """The matrices that are still being iterated."""

    layout: Layout
    covariance: NDArray
    within: NDArray | None  # its blocks, unless there is but one
    masked: NDArray  # 1 or 0
    unmasked: NDArray
    metric: NDArray  # (n, 1, p) the diagonal of Ψ⁻¹
    stiffness: NDArray  # (n,) by which the residual's energy counts
    state: State
    guess: GaussNewton
    secants: Secants
    noise: NDArray  # R̂ − AAᴴ − ΨΛΨ on the mask
    residual: NDArray  # and off it
    misfit: NDArray  # (n,) the energy of that
    last: tuple[NDArray, ...] = ()  # the last round's new Λ and ΨΛΨ before they were mixed, and its move

    @classmethod
    def of(cls, covariance: NDArray, weights: NDArray, layout: Layout, start: NDArray | State) -> "_Climb":
        within, weights, count = layout.take(covariance), distinct(weights), len(covariance)
        unmasked, diagonal = layout.take(weights), layout.diagonal(covariance.shape[-1])
        masked, unmasked = repeated((1 - unmasked).astype(within.dtype), count), repeated(unmasked, count)
        if isinstance(start, State):  # with the misfit that its own fit began with
            noise, residual, misfit = within[:, :0], within[:, :0], repeated(energy(start.multiplier), count)
        else:
            noise, residual, misfit = _split(within, layout.outer(start), masked)
            inverse, zero = layout.inverse(noise)[0], np.zeros_like(noise)
            duals = layout.applied(inverse, start)
            # Steps of Λ overshoot by about as much as the antennas' noise is correlated.
            overshoot = (inverse[diagonal].real * noise[diagonal].real).mean(axis=1, dtype=float)
            inverse.view(weights.dtype).T[...] *= (np.abs(overshoot) ** -0.5).astype(weights.dtype)
            start = State(start, duals, zero.real.copy(), zero, inverse)
        start = State(*[repeated(part, count) for part in start])
        metric = start.inverse[diagonal][:, None].copy()
        steps = GaussNewton.at(start.rows, weights, metric=metric), Secants.none(start.rows)
        data = covariance, None if within is covariance else within, masked, unmasked
        stiffness = metric.real.max(axis=(1, 2)) ** 2
        return cls(layout, *data, metric, stiffness, start, *steps, noise, residual, misfit)

    def refine_noise(self) -> None:
        """A step of Λ by Ψ⁻¹ r Ψ⁻¹, for the residual r."""
        layout, state = self.layout, self.state
        assert not isinstance(layout, Diagonal)
        multiplier, product = np.empty(state.multiplier.shape, state.multiplier.dtype), self.residual
        layout.each(_sandwich_to_packed, distinct(state.inverse), self.residual, multiplier)
        multiplier *= self.unmasked
        multiplier += state.multiplier
        layout.each(_sandwich_of_packed, self.noise, multiplier, product)
        last, self.last = self.last, (multiplier, product, move := product - state.product)
        if last:  # Anderson's acceleration
            size, overlap = energy(move), inner(move, last[2])
            share = (size - overlap) / (size - 2 * overlap + energy(last[2]) + np.finfo(size.dtype).tiny)
            for old, new in zip(last[:2], self.last[:2], strict=True):
                old -= new
                old.view(share.dtype).T[...] *= share
                old += new
            multiplier, product = last[:2]
        self.state = state._replace(multiplier=multiplier, product=product)

    def refine_loadings(self) -> list[NDArray]:
        """Quasi-Newton steps, in which Ψ follows A. Returns (n,) what each of the last two was to gain."""
        layout, (rows, duals, _, product, inverse) = self.layout, self.state
        within = self.covariance if self.within is None else self.within
        left, before, gains = within - product, None, [np.zeros(len(rows))] * 2
        for _ in range(_STEPS if rows.size else 0):
            noise = layout.outer(rows)
            np.subtract(left, noise, noise)
            noise *= self.masked
            duals = duals + layout.applied(inverse, rows - layout.applied(noise, duals))
            overlaps = duals @ rows.conj().mT
            downhill = applied(self.covariance, duals) - overlaps @ rows - layout.applied(noise, duals)
            if before is not None:
                self.secants = self.secants.learn(before[0], before[1] - downhill)
            step = self.secants.step(self.guess, downhill)
            dual_step, before = step * self.metric, (step, downhill)
            rows, duals = rows + step, duals + dual_step
            gains.append(np.abs(np.vecdot(downhill, dual_step).real).sum(axis=1))
        self.state = State(rows, duals, *self.state[2:])
        self.noise, self.residual, self.misfit = _split(left, layout.outer(rows), self.masked)
        return gains[-2:]


def _sandwich_to_packed(outside: NDArray, inside: NDArray, out: NDArray) -> None:
    """Of Hermitian matrices. Re + Im of a product is the real inner product of its factors, one turned."""
    turned = outside * (1 + 1j) if outside.dtype.kind == "c" else outside
    np.matmul((outside @ inside).view(out.dtype), turned.view(out.dtype).mT, out)


def _sandwich_of_packed(outside: NDArray, packed: NDArray, out: NDArray) -> None:
    """The inside is the Hermitian part of (1 + i) × packed."""
    half = outside @ (packed @ outside.view(packed.dtype)).view(outside.dtype)
    half *= (1 + 1j) / 2 if outside.dtype.kind == "c" else 0.5
    np.conjugate(half.mT, out)
    out += half


def _split(data: NDArray, model: NDArray, masked: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """The difference on the mask; that off it, in the model's place; and (n,) the latter's energy."""
    difference = np.subtract(data, model, model)
    noise = difference * masked
    difference -= noise
    return noise, difference, energy(difference)
