"""`lofarfa demo`: the factor-analysis paper's experiment, simulated and imaged."""

from pathlib import Path
from typing import Any

from lofarfa.errors import InputError
from lofarfa.execution.recipe import run_stages, stage_settings
from lofarfa.execution.run import Outcome, PathLike
from lofarfa.formats.ms.tables import casacore_tables


def demo(output: PathLike = "demo", **options: Any) -> Outcome:
    """Simulate 24 subbands into `output`/data and image them. Options: those of `simulate` and `image`.

    They are MSs, or XST files where python-casacore is not installed.
    """
    try:
        casacore_tables()
    except InputError:
        options = {"format": "xst"} | options
    return run_stages(stage_settings({"stages": ["simulate", "image"]}, Path(), options), [], output)
