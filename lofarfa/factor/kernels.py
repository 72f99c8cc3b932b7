"""BLAS and LAPACK without wrappers: on small matrices, argument checks cost more than the arithmetic.

Matrices are in Fortran order, which these routines take without a copy.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

ADJOINT = 2  # BLAS's code for the conjugate transpose


class Kernels:
    """The routines for one dtype, under their complex names."""

    def __init__(self, dtype: np.dtype) -> None:
        from scipy.linalg import get_blas_funcs, get_lapack_funcs

        real = dtype.kind == "f"
        names = ("symm", "dot") if real else ("hemm", "dotc")
        self.hemm, self.dotc, self.gemm, self.trsm, self.axpy, self.nrm2 = get_blas_funcs(
            (*names, "gemm", "trsm", "axpy", "nrm2"), dtype=dtype
        )
        self.heev, self.heevr, self.potrf, self.potri, self.posv = get_lapack_funcs(
            (*(("syev", "syevr") if real else ("heev", "heevr")), "potrf", "potri", "posv"), dtype=dtype
        )
        self.trmm = get_blas_funcs("trmm", dtype=dtype)
        self.eps = float(np.finfo(dtype).eps)

    def plus_outer(self, matrix: NDArray, columns: NDArray, sign: float = 1.0) -> NDArray:
        """matrix + sign · columns columnsᴴ, as a new array."""
        if not columns.shape[1]:
            return matrix.copy(order="F")
        return self.gemm(sign, columns, columns, 1.0, matrix, 0, ADJOINT)

    def orthogonal(self, columns: NDArray) -> NDArray:
        """Rotate the columns until they are orthogonal. Their outer product stays as it is."""
        if columns.shape[1] < 2:
            return columns
        return self.gemm(1.0, columns, self.heev(self.gemm(-1.0, columns, columns, trans_a=ADJOINT))[1])


@cache
def kernels(dtype: np.dtype) -> Kernels:
    """The routines for arrays of this dtype."""
    return Kernels(dtype)
