"""Factor analysis of a stack of covariance matrices."""

from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lofarfa.errors import InputError
from lofarfa.factor.estimate import NOT_HERMITIAN, Estimator, Piece, fit_batch
from lofarfa.factor.identify import max_factors, unmasked
from lofarfa.factor.maximise import SOLVERS
from lofarfa.factor.order import ORDERS
from lofarfa.factor.parallel import all_fits
from lofarfa.factor.result import FactorFit
from lofarfa.factor.stacks import as_stack, batches, every
from lofarfa.threads import one_thread

MAX_ANTENNAS = 4096
_REUSED_BYTES = 31 * 2**20


def fit_factors(
    covariance: ArrayLike,
    n_factors: int | None = None,
    *,
    mask: ArrayLike | None = None,
    n_samples: ArrayLike | None = None,
    order: str = "bright",
    solver: str = "quasi-newton",
    workers: int | None = None,
) -> FactorFit:
    """Fit R = AAᴴ + Ψ, with Ψ positive semidefinite and zero outside a mask.

    The fit maximises the likelihood where one exists, and is least squares on the unmasked baselines
    where none does. A matrix that cannot be fitted gets a status and does not stop the stack. A stack is
    far quicker than its matrices one by one, and a time series quicker still.

    Parameters
    ----------
    covariance : (..., p, p)
        Hermitian or real symmetric, of any scale, NaN where missing.
    n_factors : int, optional
        By default `order` chooses it for each matrix.
    mask : (..., p, p) bool, optional
        True where Ψ is free. By default only the diagonal is: classical factor analysis.
    n_samples : (...) float, optional
        Independent samples in each matrix: bandwidth × time, for a correlator.
    order : {"bright", "lrt", "mdl"}
        The factors that stand out from the rest of the sky, the likelihood-ratio test, or minimum
        description length. The last two need `n_samples`.
    solver : {"quasi-newton", "scoring", "steepest-ascent", "least-squares"}
    workers : int, optional
        Cores to share a large stack between. By default, all.

    Raises
    ------
    InputError
        If the mask cannot identify so many factors, or an argument is malformed.

    Examples
    --------
    >>> a = np.exp(1j * np.arange(6))
    >>> fit = fit_factors(np.outer(a, a.conj()) + np.diag([1.0, 2, 3, 4, 5, 6]))
    >>> int(fit.n_factors), fit.noise.diagonal().real.round(3)
    (1, array([1., 2., 3., 4., 5., 6.]))
    """
    matrices = _checked_matrices(covariance)
    shape, p = matrices.shape[:-2], matrices.shape[-1]
    estimator = _checked_estimator(n_factors, order, solver, n_samples is not None, workers)
    fitted = _checked_mask(mask, matrices.shape)
    counts = _checked_counts(n_samples, shape)
    matrices, fitted, counts = as_stack(matrices), as_stack(fitted), counts.ravel()

    def fit(part: slice) -> list[Piece]:
        pieces = fit_batch(matrices[part], fitted[part], counts[part], estimator)
        return [(places + part.start, own) for places, own in pieces]

    # Once glibc has freed so large a block, it keeps lesser ones for reuse. Else it would hand each
    # temporary array back to the system, and faulting them in again would take as long as the fit.
    np.empty(_REUSED_BYTES, np.uint8)
    with one_thread():
        parts = batches(len(counts), p)
        fits = FactorFit.gathered(all_fits(fit, parts, workers), len(counts))
    for index in np.flatnonzero((fits.status != "ok") | (fits.n_factors == 0)):
        _refuse_unidentified(matrices[index], fitted[index], n_factors, mask is not None)
    if every(fits.status == NOT_HERMITIAN):
        raise InputError(f"the {p} × {p} covariance is not Hermitian; fill both triangles, or one with NaN")
    return fits.reshaped(shape)


def fit_least_squares(
    covariance: ArrayLike,
    n_factors: int | None = None,
    *,
    mask: ArrayLike | None = None,
    n_samples: ArrayLike | None = None,
    workers: int | None = None,
) -> FactorFit:
    """Minimise Σ |R̂ − AAᴴ|²_ij / (ψ_i ψ_j) over the measured, unmasked baselines.

    ψ is each antenna's noise power: from the autocorrelations if they are sound, else from the size of
    its cross-correlations. The arguments are those of `fit_factors`.
    """
    return fit_factors(
        covariance, n_factors, mask=mask, n_samples=n_samples, solver="least-squares", workers=workers
    )


def _checked_matrices(covariance: ArrayLike) -> NDArray:
    matrices = np.asarray(covariance)
    if matrices.dtype.kind not in "fciu":
        raise InputError(f"the covariance holds {matrices.dtype}; give real or complex numbers")
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2] or not matrices.size:
        raise InputError(f"the covariance has shape {matrices.shape}; give square matrices, (..., p, p)")
    if matrices.shape[-1] > MAX_ANTENNAS:
        raise InputError(f"the covariance has {matrices.shape[-1]} antennas; fit at most {MAX_ANTENNAS}")
    if isinstance(covariance, np.ma.MaskedArray):
        return np.where(covariance.mask, np.nan, matrices)
    return matrices


def _checked_estimator(
    n_factors: int | None, order: str, solver: str, counted: bool, workers: int | None
) -> Estimator:
    for name, value, least in (("n_factors", n_factors, 0), ("workers", workers, 1)):
        if value is not None and not (isinstance(value, Integral) and value >= least):
            raise InputError(f"{name} is {value!r}; give a whole number of at least {least}, or None")
    for name, choice, choices in (("order", order, ORDERS), ("solver", solver, (*SOLVERS, "least-squares"))):
        if choice not in choices:
            raise InputError(f"{name} {choice!r} is unknown; use one of {', '.join(choices)}")
    if n_factors is None and order != "bright" and not counted:
        raise InputError(f"order {order!r} depends on the number of samples; give n_samples")
    return Estimator(n_factors, order, solver)


def _checked_mask(mask: ArrayLike | None, shape: tuple[int, ...]) -> NDArray:
    mask = np.zeros(shape[-2:], bool) if mask is None else np.asarray(mask)
    if mask.shape[-2:] != shape[-2:]:
        raise InputError(f"the mask has shape {mask.shape}; give one that fits the covariance's {shape}")
    return _broadcast("the mask", unmasked(mask), shape)


def _checked_counts(n_samples: ArrayLike | None, shape: tuple[int, ...]) -> NDArray:
    """Samples per matrix; 0 for unknown."""
    counts = np.asarray(0 if n_samples is None else n_samples, float)
    if n_samples is not None and not 0 < counts.min() <= counts.max() < np.inf:
        raise InputError("n_samples must be positive and finite; leave it out if it is unknown")
    return _broadcast("n_samples", counts, shape)


def _broadcast(name: str, values: NDArray, shape: tuple[int, ...]) -> NDArray:
    try:
        return values if values.shape == shape else np.broadcast_to(values, shape)
    except ValueError:
        raise InputError(f"{name} has shape {values.shape}; give one that broadcasts to {shape}") from None


def _refuse_unidentified(matrix: NDArray, fitted: NDArray, n_factors: int | None, masked: bool) -> None:
    """Refuse what the mask rules out, with or without the dead antennas. Gaps in the data get a status."""
    real = matrix.dtype.kind != "c"
    wanted = int(masked) if n_factors is None else n_factors
    if (most := max_factors(fitted.sum(axis=1), real=real)) >= wanted:
        return
    alive = np.nan_to_num(matrix).any(axis=1)
    most = max(most, max_factors(fitted[alive][:, alive].sum(axis=1), real=real))
    if most < wanted and alive.any():
        raise InputError(
            f"{len(alive)} antennas with {fitted.sum() // 2} unmasked baselines identify at most "
            f"{most} factors, not {wanted}; ask for fewer{' or mask fewer baselines' * masked}"
        )
