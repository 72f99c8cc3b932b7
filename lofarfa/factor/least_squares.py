"""Low-rank fit to the unmasked baselines."""

import numpy as np


def refine(data, weight, a, steps, tolerance):
    p, m = a.shape
    for step in range(1, steps + 1):
        gram = (weight @ (a.conj()[:, None, :] * a[:, :, None]).reshape(p, -1)).reshape(p, m, m).conj()
        g = a.conj().T @ a
        gram += 1e-3 * np.diag(g.diagonal())
        residual = data - weight * (a @ a.conj().T)
        r = residual @ a
        delta = np.linalg.solve(gram, r[..., None])[..., 0]
        a = a + 0.5 * delta
        if np.vdot(delta, r).real < tolerance * np.vdot(residual, residual).real:
            return a, step, True
    return a, steps, False
