"""What a fit returns."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SCALARS: dict[type, Any] = {bool: np.bool_, int: np.intp, float: np.float64, str: np.str_}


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

    @classmethod
    def of(cls, *values: Any) -> "FactorFit":
        """One matrix's fit, from arrays and plain Python values."""
        return cls(*[_SCALARS[type(value)](value) if type(value) in _SCALARS else value for value in values])

    @classmethod
    def stack(cls, fits: list["FactorFit"], shape: tuple[int, ...]) -> "FactorFit":
        """Single fits, laid out along leading axes of this shape."""
        order = max(fit.loadings.shape[1] for fit in fits)
        loadings = np.zeros((len(fits), len(fits[0].used), order), fits[0].noise.dtype)
        for padded, fit in zip(loadings, fits, strict=True):
            padded[:, : fit.loadings.shape[1]] = fit.loadings
        others = [np.array([getattr(fit, field.name) for fit in fits]) for field in fields(cls)[1:]]
        return cls(*[array.reshape(shape + array.shape[1:]) for array in (loadings, *others)])
