"""Factor analysis: arrays in, arrays out, and no astronomy.

Names are imported on first use, as most commands need only a few of the modules.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lofarfa.factor.fit import fit_factors as fit_factors
    from lofarfa.factor.result import FactorFit as FactorFit

_MODULES = {
    "bound": ("Bound", "cramer_rao_bound", "fisher_information", "parameter_vector"),
    "fit": ("fit_factors", "fit_least_squares"),
    "identify": ("degrees_of_freedom",),
    "likelihood": ("canonical_rotation", "fisher_score", "log_likelihood", "model_covariance"),
    "result": ("FactorFit",),
    "subspace": ("attenuation", "evd_loadings", "spatial_filter"),
}
_PUBLIC = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_PUBLIC[name]}"), name)


def __dir__() -> list[str]:
    return __all__
