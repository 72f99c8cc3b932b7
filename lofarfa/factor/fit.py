"""Factor analysis of a stack of covariance matrices."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.factor.identify import max_factors, unmasked
from lofarfa.factor.least_squares import refine


@dataclass(frozen=True)
class FactorFit:
    loadings: NDArray
    noise: NDArray
    n_factors: NDArray
    converged: NDArray
    log_likelihood: NDArray
    iterations: NDArray
    method: NDArray
    status: NDArray
    used: NDArray


def _one(r, m, mask):
    p = len(r)
    ok = np.isfinite(r)
    r = np.where(ok, r, 0)
    used = ((r != 0) & ~np.eye(p, dtype=bool)).any(1)
    ix = np.ix_(used, used)
    full, noise = np.zeros((p, 0), r.dtype), np.zeros_like(r)
    if used.sum() < 3:
        return full, noise, 0, False, np.nan, 0, "least-squares", "no data", used
    r, w = r[ix], (unmasked(mask) & ok)[ix]
    d = r.diagonal().real
    s = np.sqrt(d if (d > 0).all() else np.sqrt((abs(r) ** 2).mean(1)))
    r = r / np.outer(s, s)
    top = max_factors(w.sum(1))
    if m is not None and m > top:
        raise InputError(f"{m} factors cannot be identified; use at most {top}")
    a, data, its = np.zeros((len(r), 0), r.dtype), r * w, 0
    for _ in range(min(top, 6) if m is None else m):
        e, v = np.linalg.eigh(data - w * (a @ a.conj().T))
        if m is None and e[-1] <= max(2.9, (0.15 * len(e) * w.mean()) ** 0.5) * e.std():
            break
        a, its, _ = refine(data, w * 1.0, np.c_[a, v[:, -1] * np.sqrt(e[-1] / w.mean())], 30, 1e-4)
    full = np.zeros((p, a.shape[1]), r.dtype)
    full[used] = a * s[:, None]
    noise[ix] = ~w * (r - a @ a.conj().T) * np.outer(s, s)
    return full, noise, a.shape[1], True, np.nan, its, "least-squares", "ok", used


def fit_factors(covariance, n_factors=None, *, mask=None, n_samples=None, order="bright", solver="quasi-newton", workers=None):
    r = np.asarray(covariance)
    r = r.astype(np.result_type(r, float))
    lead, p = r.shape[:-2], r.shape[-1]
    mask = np.broadcast_to(np.eye(p, dtype=bool) if mask is None else mask, r.shape)
    fits = [_one(r[i], n_factors, mask[i]) for i in np.ndindex(lead)]
    m = max(f[2] for f in fits)
    fits = [(np.pad(f[0], ((0, 0), (0, m - f[2]))), *f[1:]) for f in fits]
    return FactorFit(*(np.array(c).reshape(lead + np.shape(c[0]))[()] for c in zip(*fits, strict=True)))
