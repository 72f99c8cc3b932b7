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

from lofarfa.factor.anderson import Iterate, extrapolated
from lofarfa.factor.blocks import Diagonal, Layout
from lofarfa.factor.secants import GaussNewton, Secants
from lofarfa.factor.stacks import applied, assign, distinct, energy, members, repeated

_ROUNDS = 30
_PATIENCE = 5  # rounds, in which the forecast must fall
_STEPS = 3  # of the loadings, in each round
_LEAST_CURVATURE = 0.5  # that they believe, over Gauss–Newton's. Along flatter valleys, Λ has to follow
# Most fits are done once Λ and Ψ agree, so the first rounds extrapolate those. What then is left lies in a
# few slow modes of the loadings. To extrapolate both at once is unstable.
_EARLY_ROUNDS, _MEMORY = 3, 4
_RUNAWAY = 100  # a forecast this far above the least so far
# What is still to be gained is forecast as the next term of the series of the rounds' gains, with shares of
# the loadings' last step and of the energy of the first equation's residual. The latter doubles where that
# has only fallen to `_SLOW` of the one before. These were fitted to 6,500 real and simulated matrices.
_OF_LAST_STEP, _OF_RESIDUAL, _SLOW = 0.25, 0.004, 0.025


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
        places, (least, earlier, last, gain) = np.arange(count), np.full((4, count), np.inf)
        for number in range(_ROUNDS):
            before = climb.misfit
            if (number or not is_warm) and not isinstance(layout, Diagonal):
                climb.refine_noise(accelerated=number <= _EARLY_ROUNDS)
            gains = climb.refine_loadings(accelerated=number > _EARLY_ROUNDS)
            earlier_gain, gain = gain, gains.sum(axis=0)
            # The more rounds it has taken, the flatter the valley, and the more a step falls short.
            forecast = _OF_LAST_STEP * gains[-1] * (1 + (number / _EARLY_ROUNDS) ** 2)
            forecast += gain * _fall(earlier_gain, gain)
            forecast += (
                _OF_RESIDUAL * climb.stiffness * climb.misfit * (1 + _fall(before, climb.misfit) / _SLOW)
            )
            if not number:  # the residual cannot yet show how far Ψ's own change has moved ΨΛΨ
                forecast += 0.01 * before
            converged, least = forecast <= tolerance, np.minimum(least, forecast)
            if number > _EARLY_ROUNDS:  # an extrapolation may strike a lull, or draw near to a saddle
                converged &= last * (number / _EARLY_ROUNDS) ** 2 <= tolerance
            last = forecast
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
            least, earlier, last, gain, tolerance = members((least, earlier, last, gain, tolerance), ~ends)
    assert solution is not None
    return solution


def _fall(before: NDArray, last: NDArray) -> NDArray:
    """Their ratio, but at most 1."""
    return last / (np.maximum(before, last) + np.finfo(last.dtype).tiny)


@dataclass
class _Climb:
    """The matrices that are still being iterated."""

    layout: Layout
    covariance: NDArray
    within: NDArray | None  # its blocks, unless there is but one
    weights: NDArray
    masked: NDArray  # 1 or 0, in the layout
    unmasked: NDArray
    metric: NDArray  # (n, 1, p) the diagonal of Ψ⁻¹
    stiffness: NDArray  # (n,) by which the residual's energy counts
    state: State
    noise: NDArray  # R̂ − AAᴴ − ΨΛΨ on the mask
    residual: NDArray  # and off it
    misfit: NDArray  # (n,) the energy of that
    of_noise: tuple[Iterate, ...] = ()  # the last rounds' Λ and ΨΛΨ
    of_loadings: tuple[Iterate, ...] = ()  # and their A and Ψ⁻¹A

    @classmethod
    def of(cls, covariance: NDArray, weights: NDArray, layout: Layout, start: NDArray | State) -> "_Climb":
        within, count = layout.take(covariance), len(covariance)
        unmasked, diagonal = layout.take(distinct(weights)), layout.diagonal(covariance.shape[-1])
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
        metric = start.inverse[diagonal][:, None].real.copy()
        data = covariance, None if within is covariance else within, weights, masked, unmasked
        return cls(layout, *data, metric, metric.max(axis=(1, 2)) ** 2, start, noise, residual, misfit)

    def refine_noise(self, *, accelerated: bool) -> None:
        """A step of Λ by Ψ⁻¹ r Ψ⁻¹, for the residual r."""
        layout, state = self.layout, self.state
        assert not isinstance(layout, Diagonal)
        multiplier, product = np.empty(state.multiplier.shape, state.multiplier.dtype), self.residual
        layout.each(_sandwich_to_packed, distinct(state.inverse), self.residual, multiplier)
        multiplier *= self.unmasked
        multiplier += state.multiplier
        layout.each(_sandwich_of_packed, self.noise, multiplier, product)
        earlier, self.of_noise = self.of_noise[-1:], ()
        if accelerated:
            self.of_noise = (*earlier, Iterate(product - state.product, (multiplier, product)))
            multiplier, product = extrapolated(self.of_noise)
        self.state = state._replace(multiplier=multiplier, product=product)

    def refine_loadings(self, *, accelerated: bool) -> NDArray:
        """Quasi-Newton steps, in which Ψ follows A. Returns (step, n) what each was to gain.

        The Ψ of Ψ⁻¹A does not follow, but stays that of ΨΛΨ, which it is there to undo. Else the steps would
        see a saddle wherever a factor lies mostly on masked baselines.
        """
        layout, (rows, duals, _, product, inverse) = self.layout, self.state
        left = (self.covariance if self.within is None else self.within) - product
        gains = np.zeros((_STEPS, len(rows)))
        if rows.size:
            if self.noise.size:
                duals = duals + layout.applied(inverse, rows - layout.applied(self.noise, duals))
            guess, secants = (
                GaussNewton.at(rows, distinct(self.weights), metric=self.metric),
                Secants.none(rows),
            )
            step, before = rows, None
            for number in range(_STEPS):
                noise = layout.outer(rows)
                np.subtract(left, noise, noise)
                noise *= self.masked
                overlaps = duals @ rows.conj().mT
                downhill = applied(self.covariance, duals) - overlaps @ rows - layout.applied(noise, duals)
                if before is not None:
                    secants = secants.learn(step, guess.stiffened(step, before - downhill, _LEAST_CURVATURE))
                step, before = secants.step(guess, downhill), downhill
                dual_step = layout.applied(inverse, step)
                rows, duals = rows + step, duals + dual_step
                gains[number] = np.abs(np.vecdot(downhill, dual_step).real).sum(axis=1)
            newest = Iterate((rows - self.state.rows) / guess.root, (rows, duals))
            self.of_loadings = (*self.of_loadings[1 - _MEMORY :], newest)
            if accelerated:
                rows, duals = extrapolated(self.of_loadings)
        self.state = State(rows, duals, *self.state[2:])
        self.noise, self.residual, self.misfit = _split(left, layout.outer(rows), self.masked)
        return gains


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
