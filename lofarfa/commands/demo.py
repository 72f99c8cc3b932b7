"""`lofarfa demo`: the factor-analysis paper's experiment, simulated and imaged."""

from typing import Any

from lofarfa.commands.chain import run_steps
from lofarfa.commands.run import Outcome, PathLike, start_run
from lofarfa.commands.simulate import write_observation
from lofarfa.formats.inputs import find_inputs
from lofarfa.settings.common import RunSettings
from lofarfa.settings.image import ImageSettings
from lofarfa.settings.simulate import SimulateSettings


def demo(output: PathLike = "demo", **options: Any) -> Outcome:
    """Simulate 24 subband MSs into `output`/ms, and put them through the main job. Options: `RunSettings`."""
    with start_run({"demo": RunSettings.parse(options)}, [], output) as run:
        write_observation(run, run.folder / "ms", SimulateSettings())
        settings = ImageSettings()
        run_steps(run, {"image": settings}, find_inputs([run.folder / "ms"], settings))
    return run.outcome
