"""The quadricovariance: all fourth-order cumulants of an array's samples, as one real symmetric matrix."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from math import isqrt

import numpy as np

from lofarfa.cumulant.hermitian import Coordinates
from lofarfa.cumulant.limits import require_room
from lofarfa.cumulant.samples import (
    N_GROUPS,
    PORTION,
    VoltageSamples,
    blocks_of,
    checked,
    contrasts,
    grouped_portions,
    in_double,
    mean_of,
    real_parts,
    require_enough,
)
from lofarfa.errors import InputError
from lofarfa.threads import available_threads

_SHARED_BYTES = 2**30  # that the threads may hold between them


@dataclass(frozen=True)
class Quadricovariance:
    """Fourth-order cumulants c_ijkl = cum(x_i, x_j*, x_k*, x_l) in the real coordinates h.

    Attributes
    ----------
    matrix : (D, D)
        K, which independent sources make Σ_r κ_r h(a_r a_rᴴ) h(a_r a_rᴴ)ᵀ.
    coordinates : Coordinates
    covariance : (J, J) or None
        Γ of the same samples; None for a cumulant that was given, not measured.
    groups : (4, D, D) or None
        K of four interleaved quarters of the samples.
    """

    matrix: np.ndarray
    coordinates: Coordinates
    covariance: np.ndarray | None = None
    groups: np.ndarray | None = field(default=None, repr=False)

    @cached_property
    def noise(self) -> np.ndarray:
        """(3, D, D) draws of the sampling noise in `matrix`; none where that is unknown."""
        return np.empty((0, *self.matrix.shape)) if self.groups is None else contrasts(self.groups)

    @classmethod
    def from_model(cls, mixing: np.ndarray, kurtoses: np.ndarray | float) -> "Quadricovariance":
        """The exact cumulant of independent sources with (J, R) `mixing` and (R,) `kurtoses`."""
        require_room(len(mixing))
        coordinates = Coordinates(len(mixing), np.iscomplexobj(mixing))
        outer = coordinates.pack_outer(mixing)
        return cls((outer.T * kurtoses) @ outer, coordinates)

    @classmethod
    def from_tensor(cls, tensor: np.ndarray) -> "Quadricovariance":
        """From c_ijkl as a (J, J, J, J) array, or as the (J², J²) matrix C[iJ+j, kJ+l]."""
        tensor = np.asarray(tensor)
        size = isqrt(isqrt(tensor.size))
        if not size or tensor.shape not in ((size,) * 4, (size**2,) * 2) or tensor.dtype.kind not in "iufc":
            raise InputError(f"a cumulant cannot have shape {tensor.shape}; give (J, J, J, J) or (J², J²)")
        require_room(size)
        tensor = tensor.reshape((size,) * 4)
        if not np.isfinite(tensor).all():
            raise InputError("the cumulant holds NaN or infinity; compute it from finite samples")
        mirrored = tensor.transpose(2, 3, 0, 1).conj() + tensor.transpose(1, 0, 3, 2).conj()
        if np.linalg.norm(tensor - mirrored / 2) > np.linalg.norm(tensor) / 2:
            raise InputError("the array lacks a cumulant's symmetries; give cum(x_i, x_j*, x_k*, x_l)")
        coordinates = Coordinates(size, np.iscomplexobj(tensor))
        rows, columns, weights = coordinates.layout
        half = tensor[rows, columns] * weights[:, None, None]
        matrix = coordinates.pack(half.conj() + half.swapaxes(1, 2)) / 2
        return cls((matrix + matrix.T) / 2, coordinates)

    def tensor(self) -> np.ndarray:
        """c_ijkl as a (J, J, J, J) array."""
        basis = self.coordinates.unpack(np.eye(len(self.matrix)))
        return np.tensordot(basis, self.coordinates.unpack(self.matrix).conj(), (0, 0))

    def transformed(self, transform: np.ndarray) -> "Quadricovariance":
        """The quadricovariance of T x, for T of shape (J', J)."""
        packed = self.coordinates.congruence(transform)
        return Quadricovariance(
            packed @ self.matrix @ packed.T,
            Coordinates(len(transform), self.coordinates.is_complex),
            None if self.covariance is None else transform @ self.covariance @ transform.conj().T,
            None if self.groups is None else packed @ self.groups @ packed.T,
        )


def quadricovariance(samples: VoltageSamples | Iterable[np.ndarray]) -> Quadricovariance:
    """Measure the fourth-order cumulants of real or complex samples, block by block.

    With the mean removed, Γ = Ê[x xᴴ] and S = Ê[x xᵀ]::

        c_ijkl = Ê[x_i x_j* x_k* x_l] − Γ_ij Γ_kl* − Γ_ik Γ_jl* − S_il S_jk*

    Parameters
    ----------
    samples : (J, N) array, memory map or HDF5 dataset, or an iterable of (J, n) blocks
        An iterable is read once. Instants at which any sensor is NaN are left out.
    """
    if hasattr(samples, "dtype") or (isinstance(samples, list | tuple) and np.ndim(samples[:1]) < 3):
        array = checked(samples)
        require_room(array.shape[0])
        mean, count = mean_of(array)
        return of_centred_blocks((block - mean for block in blocks_of(array)), count)
    # A stream's mean is known only at its end. One more sensor that always reads 1 collects the
    # lower moments, and taking the mean off is then a linear map of the enlarged array.
    coordinates, counts, fourth, second, pseudo = _moments(_with_constant_sensor(samples), None)
    centring = np.eye(coordinates.size - 1, coordinates.size, dtype=second.dtype)
    centring[:, -1] = -second[:, :-1, -1].sum(axis=0) / counts.sum()
    packed = coordinates.congruence(centring)
    return _cumulants(
        Coordinates(len(centring), coordinates.is_complex),
        counts,
        packed @ fourth @ packed.T,
        centring @ second @ centring.conj().T,
        centring @ pseudo @ centring.T,
    )


def of_centred_blocks(blocks: Iterable[np.ndarray], n_samples: int) -> Quadricovariance:
    """The quadricovariance of finite double-precision blocks whose overall mean is zero."""
    return _cumulants(*_moments(blocks, n_samples))


def _with_constant_sensor(stream: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Blocks less a first guess at their mean, which keeps the centring accurate, over a row of ones."""
    guess = None
    for given in stream:
        if np.ndim(given) != 2:
            raise InputError(f"a block has shape {np.shape(given)}; give blocks of shape (sensors, n)")
        require_room(len(given))
        block = in_double(given)
        if not block.size:
            continue
        if guess is None:
            guess = block.mean(axis=1, keepdims=True)
        if len(block) != len(guess) or block.dtype != guess.dtype:
            raise InputError(
                "blocks differ in sensors or type; give (sensors, n) blocks, all real or all complex"
            )
        yield np.vstack([block - guess, np.ones(block.shape[1])])


def _moments(
    blocks: Iterable[np.ndarray], n_samples: int | None
) -> tuple[Coordinates, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Per group: the count, and the sums of z zᵀ, x xᴴ and x xᵀ, with z = h(x xᴴ)."""
    portions = grouped_portions(blocks, n_samples)
    first = next(portions, None)
    if first is None:
        raise InputError("the stream holds no finite samples; give blocks of shape (sensors, n)")
    coordinates = Coordinates(len(first[1][0]), np.iscomplexobj(first[1][0]))
    size, dimension = coordinates.size, coordinates.dimension
    counts = np.zeros(N_GROUPS, int)
    fourth = np.zeros((N_GROUPS, dimension, dimension))
    second = np.zeros((N_GROUPS, 2 * size, 2 * size))

    def sums(portion: tuple[int, list[np.ndarray]]) -> tuple[int, int, np.ndarray, np.ndarray]:
        from lofarfa.cumulant.kernels import pack_outer_products

        group, runs = portion
        parts = real_parts(runs)
        outer = np.empty((dimension, parts.shape[1]))
        pack_outer_products(parts[:size], parts[size:], outer)
        return group, parts.shape[1], outer @ outer.T, parts @ parts.T

    # Whole portions share the cores far better than BLAS shares one product of this size.
    with available_threads(_SHARED_BYTES // (16 * dimension * (dimension + PORTION))) as threads:
        for group, count, of_fourth, of_second in threads.map(sums, chain([first], portions)):
            counts[group] += count
            fourth[group] += of_fourth
            second[group, : len(of_second), : len(of_second)] += of_second
    require_enough(counts.sum())
    join = np.hstack([np.eye(size), np.eye(size) * (1j if coordinates.is_complex else 0)])
    return coordinates, counts, fourth, join @ second @ join.conj().T, join @ second @ join.T


def _cumulants(
    coordinates: Coordinates, counts: np.ndarray, fourth: np.ndarray, second: np.ndarray, pseudo: np.ndarray
) -> Quadricovariance:
    """Cumulants of the whole record and of each group, from sums about the mean. `fourth` is reused."""
    from lofarfa.cumulant.kernels import moment_to_cumulant

    total = counts.sum()
    matrix, covariance = fourth.sum(axis=0) / total, second.sum(axis=0) / total
    moment_to_cumulant(matrix, covariance, pseudo.sum(axis=0) / total, *coordinates.layout)
    if not np.isfinite(matrix).all():
        raise InputError("the fourth power of the samples overflows; scale them down")
    if 2 * counts.min() < counts.max():  # A stream too short to fill every group.
        return Quadricovariance(matrix, coordinates, covariance)
    for group, count in enumerate(counts):
        fourth[group] /= count
        moment_to_cumulant(fourth[group], second[group] / count, pseudo[group] / count, *coordinates.layout)
    return Quadricovariance(matrix, coordinates, covariance, fourth)
