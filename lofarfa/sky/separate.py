"""The former names of `sky.block_fit`."""

from lofarfa.sky.block_fit import MatrixFit as Separation
from lofarfa.sky.block_fit import Place, fit_row, masked_matrices, place_row
from lofarfa.sky.block_fit import fit_block as separate

__all__ = ["Place", "Separation", "fit_row", "masked_matrices", "place_row", "separate"]
