"""Factor analysis: arrays in, arrays out, and no astronomy."""

from lofarfa.factor.bound import Bound, cramer_rao_bound, fisher_information, parameter_vector
from lofarfa.factor.fit import fit_factors, fit_least_squares
from lofarfa.factor.identify import degrees_of_freedom
from lofarfa.factor.likelihood import canonical_rotation, fisher_score, log_likelihood, model_covariance
from lofarfa.factor.result import FactorFit
from lofarfa.factor.subspace import attenuation, evd_loadings, spatial_filter

__all__ = [
    "Bound",
    "FactorFit",
    "attenuation",
    "canonical_rotation",
    "cramer_rao_bound",
    "degrees_of_freedom",
    "evd_loadings",
    "fisher_information",
    "fisher_score",
    "fit_factors",
    "fit_least_squares",
    "log_likelihood",
    "model_covariance",
    "parameter_vector",
    "spatial_filter",
]
