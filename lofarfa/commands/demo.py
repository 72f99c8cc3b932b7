"""`lofarfa demo`: the factor-analysis paper's experiment, simulated and imaged."""

from typing import Any

from lofarfa.commands.recipe import run_stages
from lofarfa.commands.run import Outcome, PathLike
from lofarfa.settings.common import RunSettings
from lofarfa.settings.image import ImageSettings
from lofarfa.settings.simulate import SimulateSettings


def demo(output: PathLike = "demo", **options: Any) -> Outcome:
    """Simulate 24 subband MSs into `output`/data and image them. Options: `RunSettings`."""
    how = vars(RunSettings.parse(options))
    return run_stages({"simulate": SimulateSettings(**how), "image": ImageSettings(**how)}, [], output)
