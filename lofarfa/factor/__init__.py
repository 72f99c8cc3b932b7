"""Factor analysis: arrays in, arrays out, and no astronomy."""

from lofarfa.factor.fit import fit_factors
from lofarfa.factor.result import FactorFit

__all__ = ["FactorFit", "fit_factors"]
