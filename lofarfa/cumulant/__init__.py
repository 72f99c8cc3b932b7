"""Source separation from fourth-order cumulants: arrays in, arrays out."""

from lofarfa.cumulant.limits import max_sources
from lofarfa.cumulant.matching import match_columns, mixing_error
from lofarfa.cumulant.methods import foobi, foobi2, foobi2_from_cumulant, foobi_from_cumulant
from lofarfa.cumulant.moments import Quadricovariance, quadricovariance
from lofarfa.cumulant.separation import Separation

__all__ = [
    "Quadricovariance",
    "Separation",
    "foobi",
    "foobi2",
    "foobi2_from_cumulant",
    "foobi_from_cumulant",
    "match_columns",
    "max_sources",
    "mixing_error",
    "quadricovariance",
]
