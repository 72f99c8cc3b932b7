"""What a fit returns."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace

import numpy as np
from numpy.typing import NDArray

from lofarfa.factor.stacks import members, widened


@dataclass(frozen=True)
class FactorFit:
    """R̂ ≈ AAᴴ + Ψ for each matrix of a stack. For one matrix, the (...) fields are scalars.

    Attributes
    ----------
    loadings : (..., p, m)
        A, in the canonical rotation. m is the largest order in the stack; spare columns, and the
        rows of antennas that were left out, are zero.
    noise : (..., p, p)
        Ψ: positive semidefinite, and zero outside the mask. Where the autocorrelations are absent or
        ruined, its diagonal is a stand-in that makes it positive definite, not a measurement.
    n_factors : (...) int
    converged : (...) bool
    log_likelihood : (...) float
        Of the used antennas; per sample if the number of samples was not given. NaN for least squares.
    iterations : (...) int
    method : (...) str
        "likelihood" or "least-squares".
    status : (...) str
        "ok", or what went wrong.
    used : (..., p) bool
        False for antennas that were left out.
    fallback : (...) str
        Why no likelihood exists, such as "no autocorrelations"; empty where one does.
    """

    loadings: NDArray
    noise: NDArray
    n_factors: NDArray
    converged: NDArray
    log_likelihood: NDArray
    iterations: NDArray
    method: NDArray
    status: NDArray
    used: NDArray
    fallback: NDArray

    def __getitem__(self, index: int | tuple[int, ...]) -> "FactorFit":
        """The fit of one matrix of the stack, without spare columns."""
        loadings, *others = (getattr(self, field.name)[index] for field in fields(self))
        return FactorFit(loadings[..., : np.max(self.n_factors[index])], *others)

    def reshaped(self, shape: tuple[int, ...]) -> "FactorFit":
        """With these leading axes in place of the one."""
        arrays = (getattr(self, field.name) for field in fields(self))
        return FactorFit(*[array.reshape(shape + array.shape[1:])[()] for array in arrays])

    @classmethod
    def gathered(cls, pieces: Iterable[tuple[NDArray, "FactorFit"]], count: int) -> "FactorFit":
        """A stack of so many, from smaller stacks with their rising places in it."""
        places, parts, noise = [], [], None
        for own, part in pieces:
            if len(own) == count:
                return part
            noise = np.empty((count, *part.noise.shape[1:]), part.noise.dtype) if noise is None else noise
            noise[own] = part.noise
            places.append(own)
            parts.append(replace(part, noise=own))  # so that only one copy is ever held
        order = max(part.loadings.shape[-1] for part in parts)
        parts = [replace(part, loadings=widened(part.loadings, order)) for part in parts]
        joined = cls(
            *[np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)]
        )
        return replace(members(joined, np.concatenate(places).argsort()), noise=noise)  # type: ignore[arg-type]

    @classmethod
    def stack(cls, fits: list["FactorFit"], shape: tuple[int, ...]) -> "FactorFit":
        """Single fits, laid out along leading axes of this shape."""
        stacks = (cls(*[np.asarray(getattr(fit, field.name))[None] for field in fields(cls)]) for fit in fits)
        return cls.gathered(zip(np.arange(len(fits))[:, None], stacks, strict=True), len(fits)).reshaped(
            shape
        )
