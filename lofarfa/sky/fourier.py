"""The Fourier sum from points anywhere on the sky to an array's baselines, and its adjoint.

    V_b = Σₚ fₚ exp(+2πi b·sₚ)

It is a non-uniform FFT of type 3 in the plane that fits the array best. The points are spread onto a grid of
direction cosines, and that grid is transformed to the baselines, so new points need no new plan. The w term
is interpolated in n between a few planes; a flat array has one.
"""

import math

import numpy as np
from numpy.typing import NDArray

from lofarfa.errors import InputError
from lofarfa.sky.nufft import plane_count
from lofarfa.sky.planes import finufft_plan

_OVERSAMPLING = 1.25
_MARGIN = 12  # grid cells that the kernel's wings need
_MOST_PLANES = 100


class BaselineTransform:
    """The sum for (3, baseline) `uvw` in wavelengths, along east, north and up.

    Call `look_at`, then `forward` and `adjoint`. One instance serves one thread. If fluxes are `real`,
    two planes share each spreading, as its real and imaginary parts.
    """

    def __init__(self, uvw: NDArray, n_sums: int = 1, tolerance: float = 1e-4, *, real: bool = False) -> None:
        # The small weight on "up" settles the plane of baselines that lie along a line.
        moments = uvw @ uvw.T
        axes = np.linalg.eigh(moments + 1e-9 * moments.trace() * np.diag([1, 1, 0]))[1].T[::-1]
        axes = axes * np.copysign(1, axes[2, 2]) if abs(axes[2, 2]) > np.cos(np.pi / 6) else np.eye(3)
        u, v, w = axes @ uvw
        self._axes, self._n_sums = axes, n_sums

        # n runs from just below the array's plane, where a tilted array still has sky, to 1.
        low = -np.sqrt(max(0.0, 1 - axes[2, 2] ** 2))
        self._middle, self._half = (1 + low) / 2, (1 - low) / 2
        count = plane_count(2 * np.pi * self._half * w, np.full((1, len(w)), 1 / len(w)), tolerance)
        if count > _MOST_PLANES:
            raise InputError("the antennas are too far from one plane for a model of the whole sky")
        nodes = np.polynomial.chebyshev.chebpts1(count)
        at_nodes = np.exp(2j * np.pi * np.outer(self._middle + self._half * nodes, w))
        w_terms = np.linalg.solve(np.polynomial.chebyshev.chebvander(nodes, count - 1), at_nodes)

        cell = 1 / (2 * _OVERSAMPLING * max(np.abs(u).max(), np.abs(v).max(), 1))
        size = 2 * math.ceil(1 / cell + _MARGIN / 2)
        self._radians_per_cosine = 2 * np.pi / (size * cell)
        self._paired, kernel = real and count > 1, (tolerance / 10, _OVERSAMPLING)
        n_spread = n_sums * (-(-count // 2) if self._paired else count)
        self._spreader = finufft_plan(1, (n_spread, size, size), *kernel, spreadinterponly=1, spread_sort=0)
        self._to_baselines = finufft_plan(2, (n_sums * count, size, size), *kernel, isign=1)
        angles = (2 * np.pi * cell * np.stack([u, v])).astype(np.float32)
        self._to_baselines.setpts(*angles)

        # A point at the centre shows the spreading kernel, whose transform is to be divided out.
        self._spreader.setpts(*np.zeros((2, 1), np.float32))
        profile = self._spreader.execute(np.ones((n_spread, 1), np.complex64))[0].real.sum(axis=0)
        (wings,) = profile.nonzero()
        along_u, along_v = np.cos(angles[..., None] * (wings - size // 2).astype(np.float32)) @ profile[wings]
        self._factors = (w_terms * (profile.sum() / (along_u * along_v))).astype(np.complex64)

    def look_at(self, directions: NDArray, to_enu: NDArray | None = None) -> None:
        """Set (3, point) unit vectors above the horizon: east, north and up, once `to_enu` turns them."""
        rotation = self._axes if to_enu is None else self._axes @ to_enu
        scales = np.array([[self._radians_per_cosine], [self._radians_per_cosine], [1 / self._half]])
        x, y, n = (scales * rotation).astype(np.float32) @ directions.astype(np.float32, copy=False)
        self._spreader.setpts(x, y)
        self._depths = None
        if (count := len(self._factors)) > 1:
            n -= np.float32(self._middle / self._half)
            depths = np.polynomial.chebyshev.chebvander(n, count - 1).T
            self._depths = _in_pairs(depths[None])[0] if self._paired else depths

    def forward(self, fluxes: NDArray) -> NDArray[np.complex64]:
        """(sum, baseline) visibilities of (sum, point) fluxes."""
        strengths = fluxes if self._depths is None else fluxes[:, None] * self._depths
        grids = self._spreader.execute(
            np.ascontiguousarray(strengths, np.complex64).reshape(-1, fluxes.shape[-1])
        )
        if self._paired:
            shape, parts = grids.shape[1:], np.stack([grids.real, grids.imag], axis=1)
            parts = parts.reshape(self._n_sums, -1, *shape)[:, : len(self._factors)]
            grids = parts.astype(np.complex64).reshape(-1, *shape)
        planes = self._to_baselines.execute(grids)
        return (planes.reshape(self._n_sums, *self._factors.shape) * self._factors).sum(axis=1)

    def adjoint(self, visibilities: NDArray) -> NDArray[np.float32]:
        """(sum, point) Re Σ_b V_b exp(−2πi b·sₚ): the adjoint of `forward` on real fluxes."""
        planes = (visibilities[:, None] * self._factors.conj()).astype(np.complex64, copy=False)
        grids = self._to_baselines.execute_adjoint(planes.reshape(-1, planes.shape[-1]))
        if self._paired:
            shape = grids.shape[1:]
            grids = _in_pairs(grids.real.reshape(self._n_sums, -1, *shape)).reshape(-1, *shape)
        values = self._spreader.execute_adjoint(grids)
        if self._depths is None:
            return values.real
        return (values.reshape(self._n_sums, *self._depths.shape) * self._depths.conj()).real.sum(axis=1)


def _in_pairs(planes: NDArray[np.float32]) -> NDArray[np.complex64]:
    """Each two of (sum, plane, ...) as one complex plane."""
    pairs = planes[:, ::2].astype(np.complex64, order="C")
    pairs.imag[:, : planes.shape[1] // 2] = planes[:, 1::2]
    return pairs
