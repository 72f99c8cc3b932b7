"""What each matrix of a stack holds beyond a reference: R_n − R_ref ≈ F_n F_nᴴ, on the measured entries."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MOST_FACTORS = 16
_LANCZOS_STEPS = 10
#: Added power gives a positive eigenvalue alone; a sky that moves or a gain that drifts gives a pair.
_LOPSIDED = 1.6
_MOST_ROUNDS = 8
_OUTLYING = 1.9
_FLICKER = 8.0


@dataclass(frozen=True, eq=False)
class Cells:
    """Matrices of neighbouring times and channels, scaled so that each input's noise is about 1.

    Attributes
    ----------
    values : (cell, input, input), zero on the diagonal and where missing
    present : (cell, input, input) float32, 1 where a cross-correlation was measured
    n_samples : (cell,)
    """

    values: NDArray[np.complex64]
    present: NDArray[np.float32]
    n_samples: NDArray[np.float64]

    def __getitem__(self, which: slice | NDArray | list[int]) -> "Cells":
        return Cells(self.values[which], self.present[which], self.n_samples[which])

    def __len__(self) -> int:
        return len(self.values)

    def mean(self, share: NDArray) -> "Cells":
        """One cell: the mean weighted by samples, of as much of each cell as its (cell,) share says."""
        weights = (self.n_samples * share).astype(np.float32)
        total = np.tensordot(weights, self.present, 1)
        mean = np.tensordot(weights.astype(np.complex64), self.values, 1) / np.where(total > 0, total, 1)
        return Cells(mean[None], (total > 0).astype(np.float32)[None], weights.sum(dtype=float)[None])

    def grouped(self, groups: NDArray) -> "Cells":
        """The mean of each group, for (cell,) group numbers from 0 with none unused."""
        parts = (self[np.flatnonzero(groups == number)] for number in range(groups.max() + 1))
        means = [vars(part.mean(np.ones(len(part)))) for part in parts]
        return Cells(**{name: np.concatenate([mean[name] for mean in means]) for name in means[0]})

    def minus(self, reference: "Cells") -> "Cells":
        """The differences from one cell, on the entries that both have."""
        present = self.present * reference.present
        values = self.values - reference.values
        values *= present
        return Cells(values, present, self.n_samples)

    def without(self, loadings: NDArray) -> "Cells":
        """Less F Fᴴ, for (cell, input, factor) loadings."""
        if not loadings.shape[-1]:
            return self
        loadings = loadings.astype(np.complex64)
        values = np.broadcast_to(loadings, (len(self), *loadings.shape[1:])) @ adjoint(loadings)
        values *= self.present
        return Cells(np.subtract(self.values, values, out=values), self.present, self.n_samples)

    def on(self, baselines: NDArray) -> "Cells":
        """With only the entries that are True in an (input, input) matrix."""
        return Cells(self.values * baselines, self.present * baselines, self.n_samples)

    def rms(self) -> NDArray[np.float64]:
        """(cell,) of the measured entries."""
        flat = self.values.reshape(len(self), -1).view(np.float32)
        return np.sqrt(np.vecdot(flat, flat) / self.present.sum(axis=(1, 2)).clip(1), dtype=float)

    def power_along(self, left: NDArray, right: NDArray | None = None) -> NDArray[np.complex128]:
        """(cell,) least-squares amounts of l rᴴ, for (input,) or (cell, input) vectors. By default r = l."""
        left = left.astype(np.complex64)
        right = left if right is None else right.astype(np.complex64)
        seen = np.vecdot(np.abs(left) ** 2, (self.present @ np.abs(right[..., None]) ** 2)[..., 0])
        return np.vecdot(left, (self.values @ right[..., None])[..., 0]) / np.where(seen > 0, seen, np.inf)


@dataclass(frozen=True, eq=False)
class Excess:
    """A low-rank fit of each cell.

    Attributes
    ----------
    loadings : (cell, input, factor), with orthogonal columns of falling length; spare ones are zero
    ranks, steps : (cell,) the factors, and the solver's steps
    leftover, rms : (cell,) the greatest eigenvalue and the typical entry of what is left
    """

    loadings: NDArray[np.complex64]
    ranks: NDArray[np.intp]
    steps: NDArray[np.intp]
    leftover: NDArray[np.float64]
    rms: NDArray[np.float64]


def adjoint(matrices: NDArray) -> NDArray:
    return matrices.conj().swapaxes(-1, -2)


def orthogonal(loadings: NDArray) -> NDArray:
    """The same F Fᴴ, from orthogonal columns of falling length."""
    left, values, _ = np.linalg.svd(loadings, full_matrices=False)
    return left * values[..., None, :]


def extremes(matrices: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Each Hermitian matrix's greatest eigenvalue, its unit vector, and its least, by Lanczos's method."""
    count, size, _ = matrices.shape
    steps = min(_LANCZOS_STEPS, size)
    basis, images = np.zeros((2, count, steps, size), matrices.dtype)
    rows = matrices.view(matrices.real.dtype)
    # A start from the data turns with the inputs' phases, so that they cannot affect the result.
    vector = matrices[np.arange(count), np.vecdot(rows, rows).argmax(axis=1)].conj()
    least_norm = 0
    for step in range(steps):
        norm = np.linalg.norm(vector, axis=1, keepdims=True)
        least_norm = least_norm if step else 1e-4 * norm
        basis[:, step] = vector / np.where(norm > least_norm, norm, np.inf)
        images[:, step] = vector = (matrices @ basis[:, step, :, None])[..., 0]
        for _ in range(2):
            done = basis[:, : step + 1]
            vector = vector - (np.vecdot(done, vector[:, None])[:, None] @ done)[:, 0]
    values, vectors = np.linalg.eigh(basis.conj() @ images.swapaxes(1, 2))
    return values[:, -1], (vectors[:, None, :, -1] @ basis)[:, 0], values[:, 0]


def refine(cells: Cells, loadings: NDArray, most_steps: int = 30) -> tuple[NDArray[np.complex64], int]:
    """Minimise ‖present ⊙ (values − F Fᴴ)‖ from (cell, input, factor) starts. Also returns the steps taken.

    Each input's row is solved for with the others held. Within the span of F that counts every change
    twice, so that part of the step is halved.
    """
    loadings = orthogonal(loadings).astype(np.complex64)
    count, size, rank = loadings.shape
    for steps in range(1, most_steps + 1):
        lengths = np.linalg.norm(loadings, axis=1, keepdims=True)
        lengths = np.maximum(lengths, 1e-4 * lengths.max(axis=2, keepdims=True))
        unit = loadings / lengths
        products = np.ascontiguousarray(unit.conj()[..., None] * unit[..., None, :]).reshape(count, size, -1)
        normal = (cells.present @ products.view(np.float32)).view(np.complex64)
        normal = normal.reshape(count, size, rank, rank)
        gradient = cells.values @ unit - ((unit * lengths**2)[..., None, :] @ normal)[..., 0, :]
        normal += np.float32(0.05) * np.eye(rank, dtype=np.float32)
        if rank == 1:
            step = gradient / normal[..., 0]
        else:
            step = np.linalg.solve(normal.swapaxes(-1, -2), gradient[..., None])[..., 0]
        step -= 0.5 * unit @ (adjoint(unit) @ step)
        loadings = orthogonal(loadings + step / lengths)
        settled = np.maximum(0.1 / np.sqrt(cells.n_samples), 1e-6 * lengths[:, 0, 0] ** 2)
        if (np.linalg.norm(step, axis=(1, 2)) < settled).all():
            return loadings, steps
    return loadings, most_steps


def noise_edge(size: float) -> float:
    """An eigenvalue that noise of unit entries does not reach: past the Tracy–Widom tail."""
    return 1.2 * (2 + 2.7 * size ** (-2 / 3)) * size**0.5


def strongest(cells: Cells, least_rms: NDArray, reference: Cells | None = None) -> tuple[NDArray, ...]:
    """Whether each cell holds added power, with its greatest eigenvalue, that vector and the cell's rms.

    A strong source in the `reference` that was subtracted flickers by its power over √N, which adds nothing.
    """
    top, vector, bottom = extremes(cells.values)
    rms, entries = cells.rms(), cells.present.sum(axis=(1, 2)).clip(1)
    # Several factors of like power must not pass for each other's noise, which shows on both sides of zero.
    noise = np.sqrt(np.maximum(rms**2 - top**2 / entries, 0))
    noise = np.maximum(np.minimum(noise, -bottom / entries**0.25), least_rms)
    found = (top > noise_edge(float(entries.max()) ** 0.5) * noise) & (top > -_LOPSIDED * bottom)
    if reference is not None:
        held = np.vecdot(vector, vector @ reference.values[0].T).real
        found &= top > _FLICKER * held / np.sqrt(cells.n_samples)
    return found, top, vector, rms


def quiet_cells(cells: Cells, least_rms: NDArray) -> tuple[NDArray[np.bool_], bool]:
    """(cell,) those that hold nothing beyond the mean of the chosen, and whether all differ by mere noise.

    Interference only ever adds power, so this finds the floor even where most cells are above it.
    """
    quiet, still = cells.n_samples > 0, True
    for _ in range(_MOST_ROUNDS):
        if quiet.sum() < 2:
            break
        part = cells if quiet.all() else cells[quiet]
        mean = cells.mean(quiet)
        found, _, _, rms = strongest(part.minus(mean), least_rms[quiet], mean)
        # What has no low rank is no burst, but must not spoil the mean either.
        levels = rms / least_rms[quiet]
        found |= levels > _OUTLYING * max(np.median(levels), 1)
        still &= not found.any()
        if found.all() or not found.any():
            break
        quiet[quiet] = ~found
    return quiet, still


def fit_excess(differences: Cells, least_rms: NDArray, reference: Cells | None = None) -> Excess:
    """Give each cell factors for as long as the next stands out from noise of at least this (cell,) rms."""
    count, size, _ = differences.values.shape
    most = int(np.clip(size // 4, 1, MOST_FACTORS))
    loadings, (ranks, steps) = np.zeros((count, size, most), np.complex64), np.zeros((2, count), np.intp)
    leftover, rms = np.zeros((2, count))
    active, residual = np.arange(count), differences
    for rank in range(most + 1):
        found, leftover[active], vector, rms[active] = strongest(residual, least_rms[active], reference)
        if rank == 0:
            least_rms = np.maximum(least_rms, 1e-6 * rms)  # single precision
        if rank == most or not found.any():
            break
        if not found.all():
            active, differences = active[found], differences[found]
        loadings[active, :, rank] = vector[found] * np.sqrt(leftover[active])[:, None]
        fitted, taken = refine(differences, loadings[active, :, : rank + 1])
        loadings[active, :, : rank + 1], ranks[active] = fitted, rank + 1
        steps[active] += taken
        residual = differences.without(fitted)
    return Excess(loadings[..., : ranks.max()], ranks, steps, leftover, rms)
