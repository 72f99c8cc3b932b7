"""The Fourier sum from points anywhere on the sky to an array's baselines, and its adjoint.

    V_b = Σₚ fₚ exp(+2πi b·sₚ)

It is a non-uniform FFT of type 3 in the plane that fits the array best. The points are spread onto a grid of
direction cosines, and that grid is transformed to the baselines, so new points need no new plan. The w term
is interpolated in n between a few planes; a flat array has one.
"""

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
    two planes share each grid, as its real and imaginary parts.
    """

    def __init__(self, uvw: NDArray, n_sums: int = 1, tolerance: float = 1e-4, *, real: bool = False) -> None:
        # The small weight on "up" settles the plane of baselines that lie along a line.
        moments = uvw @ uvw.T
        axes = np.linalg.eigh(moments + 1e-9 * moments.trace() * np.diag([1, 1, 0]))[1].T[::-1]
        axes = axes * np.copysign(1, axes[2, 2]) if abs(axes[2, 2]) > np.cos(np.pi / 6) else np.eye(3)
        u, v, w = axes @ uvw
        self._axes, self._n_sums = axes, n_sums
        self.target: object = None

        # n runs from just below the array's plane, where a tilted array still has sky, to 1.
        low = -np.sqrt(max(0.0, 1 - axes[2, 2] ** 2))
        self._middle, self._half = (1 + low) / 2, (1 - low) / 2
        count = plane_count(2 * np.pi * self._half * w, np.full((1, len(w)), 1 / len(w)), tolerance)
        if count > _MOST_PLANES:
            raise InputError("the antennas are too far from one plane for a model of the whole sky")
        nodes = np.polynomial.chebyshev.chebpts1(count)
        at_nodes = np.exp(2j * np.pi * np.outer(self._middle + self._half * nodes, w))
        w_terms = np.linalg.solve(np.polynomial.chebyshev.chebvander(nodes, count - 1), at_nodes)

        uv = np.stack([u, v])
        cells = 1 / (2 * _OVERSAMPLING * np.abs(uv).max(axis=1, initial=1))
        sizes = 2 * np.ceil(1 / cells + _MARGIN / 2).astype(int)
        self._scales = np.append(2 * np.pi / (sizes * cells), 1 / self._half)[:, None]
        self._count, self._paired = count, real and count > 1
        shape = n_sums * (-(-count // 2) if self._paired else count), *sizes.tolist()
        self._spreader = finufft_plan(
            1, shape, tolerance / 10, _OVERSAMPLING, spreadinterponly=1, spread_sort=0
        )
        self._to_baselines = finufft_plan(2, shape, tolerance / 10, _OVERSAMPLING, isign=1)
        angles = (2 * np.pi * cells[:, None] * uv).astype(np.float32)
        self._to_baselines.setpts(*np.hstack([angles, -angles]) if self._paired else angles)

        # A point at the centre shows the spreading kernel, whose transform is to be divided out.
        self._spreader.setpts(*np.zeros((2, 1), np.float32))
        profile = self._spreader.execute(np.ones((shape[0], 1), np.complex64))[0].real.sum(axis=1)
        (wings,) = profile.nonzero()
        offsets = (wings - len(profile) // 2).astype(np.float32)
        factors = w_terms * (
            profile.sum() / (np.cos(angles[..., None] * offsets) @ profile[wings]).prod(axis=0)
        )
        if self._paired:  # a pair's transform at b and at −b gives both of its planes
            factors = np.hstack([_in_pairs(factors, -1j), _in_pairs(factors, 1j)]) / 2
        self._factors = factors.astype(np.complex64)

    def look_at(self, directions: NDArray, to_enu: NDArray | None = None, target: object = None) -> None:
        """Set (3, point) unit vectors above the horizon: east, north and up, once `to_enu` turns them.

        `target` is kept, for the caller to know them again.
        """
        self.target = target
        rotation = self._axes if to_enu is None else self._axes @ to_enu
        x, y, n = (self._scales * rotation).astype(np.float32) @ directions.astype(np.float32, copy=False)
        self._spreader.setpts(x, y)
        self._depths = None
        if self._count > 1:
            n -= np.float32(self._middle / self._half)
            depths = np.polynomial.chebyshev.chebvander(n, self._count - 1).T
            self._depths = _in_pairs(depths, 1j) if self._paired else depths

    def forward(self, fluxes: NDArray) -> NDArray[np.complex64]:
        """(sum, baseline) visibilities of (sum, point) fluxes."""
        strengths = fluxes if self._depths is None else fluxes[:, None] * self._depths
        strengths = np.ascontiguousarray(strengths, np.complex64).reshape(-1, fluxes.shape[-1])
        planes = self._to_baselines.execute(self._spreader.execute(strengths))
        planes = planes.reshape(self._n_sums, *self._factors.shape)
        if not self._paired:
            return (planes * self._factors).sum(axis=1)
        half = planes.shape[-1] // 2
        np.conjugate(planes[..., half:], out=planes[..., half:])
        return (planes * self._factors).reshape(self._n_sums, -1, half).sum(axis=1)

    def adjoint(self, visibilities: NDArray) -> NDArray[np.float32]:
        """(sum, point) Re Σ_b V_b exp(−2πi b·sₚ): the adjoint of `forward` on real fluxes."""
        half = visibilities.shape[-1]
        planes = np.tile(visibilities.astype(np.complex64), 1 + self._paired)[:, None] * self._factors.conj()
        np.conjugate(planes[..., half:], out=planes[..., half:])
        grids = self._to_baselines.execute_adjoint(planes.reshape(-1, planes.shape[-1]))
        values = self._spreader.execute_adjoint(grids)
        if self._depths is None:
            return values.real
        return (values.reshape(self._n_sums, *self._depths.shape) * self._depths.conj()).real.sum(axis=1)


def _in_pairs(planes: NDArray, unit: complex) -> NDArray[np.complex64]:
    """Each even one of (plane, ...) plus the next times i or −i."""
    pairs = planes[::2].astype(np.complex64, order="C")
    pairs[: len(planes) // 2] += unit * planes[1::2]
    return pairs
