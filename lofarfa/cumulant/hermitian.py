"""Real orthonormal coordinates of Hermitian matrices.

    h(M) = (M_ii ; √2 Re M_ij ; √2 Im M_ij),  i < j,   so that h(X)·h(Y) = tr XY

There are D = J² of them, or J(J+1)/2 for real symmetric matrices, which have no third part.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Coordinates:
    """The map h for `size` × `size` matrices, complex Hermitian or real symmetric."""

    size: int
    is_complex: bool

    @cached_property
    def layout(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Row i, column j and weight w of each coordinate: h(M)_p = Re(w_p M[i_p, j_p])."""
        diagonal = np.arange(self.size)
        upper_rows, upper_columns = np.triu_indices(self.size, 1)
        parts = np.sqrt(2) * np.array([1, -1j] if self.is_complex else [1])
        return (
            np.concatenate([diagonal, np.tile(upper_rows, len(parts))]),
            np.concatenate([diagonal, np.tile(upper_columns, len(parts))]),
            np.concatenate([np.ones(self.size), np.repeat(parts, len(upper_rows))]),
        )

    @property
    def dimension(self) -> int:
        return self.size**2 if self.is_complex else self.size * (self.size + 1) // 2

    def pack(self, matrices: np.ndarray) -> np.ndarray:
        """h: Hermitian (..., J, J) to real (..., D)."""
        rows, columns, weights = self.layout
        return (weights * matrices[..., rows, columns]).real

    def unpack(self, vectors: np.ndarray) -> np.ndarray:
        """h⁻¹: real (..., D) to Hermitian (..., J, J)."""
        rows, columns, weights = self.layout
        n_real = self.size * (self.size + 1) // 2
        halves = vectors * weights.conj() / 2
        upper = np.zeros((*vectors.shape[:-1], self.size, self.size), weights.dtype)
        upper[..., rows[:n_real], columns[:n_real]] = halves[..., :n_real]
        upper[..., rows[n_real:], columns[n_real:]] += halves[..., n_real:]
        return upper + upper.conj().swapaxes(-1, -2)

    def pack_outer(self, columns: np.ndarray) -> np.ndarray:
        """h(a aᴴ) of each column a: (J, R) to (R, D)."""
        return self.pack(columns.T[:, :, None] * columns.T[:, None, :].conj())

    def congruence(self, transform: np.ndarray) -> np.ndarray:
        """The (D', D) matrix that takes h(M) to h(T M Tᴴ), for T of shape (J', J)."""
        basis = self.unpack(np.eye(self.dimension))
        return Coordinates(len(transform), self.is_complex).pack(transform @ basis @ transform.conj().T).T
