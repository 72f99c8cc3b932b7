"""Imaging, calibration and interference subtraction for all-sky radio arrays.

Names are imported on first use, so that importing the package is instant.
"""

from typing import Any

from lofarfa.errors import InputError
from lofarfa.verbs import VERBS, load

__version__ = "0.2.0"

_PUBLIC = {name: verb.function for name, verb in VERBS.items()} | {
    "Observation": "formats.observation:Observation",
    "baseline_mask": "sky.mask:baseline_mask",
    "element_beam": "sky.beam:element_beam",
    "fit_factors": "factor:fit_factors",
    "foobi": "cumulant:foobi",
    "foobi2": "cumulant:foobi2",
    "name_factors": "imaging.naming:name_factors",
    "pixel_directions": "sky.imager:pixel_directions",
    "read": "conversion.info:read",
    "sky_image": "sky.imager:sky_image",
    "station_array": "sky.stations:station_array",
}
__all__ = ["InputError", *_PUBLIC]


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'lofarfa' has no attribute {name!r}")
    globals()[name] = load(_PUBLIC[name])
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
