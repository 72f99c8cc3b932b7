"""From a quadricovariance to its rank-one terms, K = Σ_r κ_r h(a_r a_rᴴ) h(a_r a_rᴴ)ᵀ."""

from dataclasses import dataclass

import numpy as np

from lofarfa.cumulant.hermitian import Coordinates
from lofarfa.cumulant.rotations import JointRotation, by_diagonalisation, by_off_diagonalisation
from lofarfa.cumulant.spectrum import NEGLIGIBLE


@dataclass(frozen=True)
class Terms:
    """(J, R) unit `columns`, and for each the share of its matrix F_r, by norm, that is not rank one."""

    columns: np.ndarray
    impurity: np.ndarray
    rotation: JointRotation


def rank_one_terms(values: np.ndarray, vectors: np.ndarray, coordinates: Coordinates, method: str) -> Terms:
    """Combine the R eigenmatrices H_s = √|λ_s| h⁻¹(u_s) into matrices F_r ∝ a_r a_rᴴ and take their a_r."""
    weights = np.sqrt(np.maximum(np.abs(values / values[0]), NEGLIGIBLE))
    eigenmatrices = coordinates.unpack((vectors * weights).T)
    search = by_diagonalisation if method == "foobi" else by_off_diagonalisation
    rotation = (
        search(eigenmatrices, np.copysign(1.0, values)) if len(values) > 1 else JointRotation(np.eye(1))
    )
    spectra, directions = np.linalg.eigh(np.tensordot(rotation.matrix, eigenmatrices, (0, 0)))
    power = spectra**2
    columns = directions[np.arange(len(values)), :, power.argmax(axis=1)].T
    return Terms(columns, np.sqrt(1 - power.max(axis=1) / power.sum(axis=1)), rotation)


def fit_kurtoses(
    matrix: np.ndarray, columns: np.ndarray, coordinates: Coordinates
) -> tuple[np.ndarray, float]:
    """Least-squares κ for the given columns, and the residual ‖K − Σ κ_r f_r f_rᵀ‖ / ‖K‖."""
    outer = coordinates.pack_outer(columns)
    kurtoses = np.linalg.lstsq((outer @ outer.T) ** 2, np.sum(outer @ matrix * outer, axis=1))[0]
    scale = np.abs(matrix).max()
    misfit = matrix - (outer.T * kurtoses) @ outer
    return kurtoses, float(np.linalg.norm(misfit / scale) / np.linalg.norm(matrix / scale))
