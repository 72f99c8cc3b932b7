"""Factor analysis: arrays in, arrays out, and no astronomy."""

from lofarfa.factor.fit import FactorFit, fit_factors

__all__ = ["FactorFit", "fit_factors"]
