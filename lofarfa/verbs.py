"""The table of verbs. Their code is named, not imported, so that starting costs nothing."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any


@dataclass(frozen=True)
class Verb:
    """`function(inputs, output, **options)` does the job, and `settings` declares its options.

    A verb that has a `step` can be chained in a recipe. Verbs without inputs or output lack that argument.
    """

    summary: str
    function: str
    settings: str
    step: str = ""
    makes_inputs: str = ""  # function(run, folder, settings) that makes the inputs of later stages
    inputs: str = "Measurement Sets, station files, folders of them, or a manifest"
    writes: bool = True
    has_default_output: bool = False
    passes_on: tuple[str, ...] = ()  # the verbs whose options it also takes, and hands to them
    single_threaded: bool = True  # whether its processes each want one BLAS thread


def load(name: str) -> Any:
    """What "module:attribute" names, within this package."""
    module, attribute = name.split(":")
    return getattr(import_module(f"lofarfa.{module}"), attribute)


VERBS = {
    "image": Verb(
        "isolate the bright sources, and image the sky with and without them",
        "imaging.image:image",
        "settings.image:ImageSettings",
        "imaging.image:ImageStep",
    ),
    "calibrate": Verb(
        "solve gains from the sky, and write a station's table and a report on its antennas",
        "calibration.calibrate:calibrate",
        "settings.calibrate:CalibrateSettings",
        "calibration.calibrate:CalibrateStep",
    ),
    "subtract": Verb(
        "remove interference or named sources, and keep the sky",
        "rfi.subtract:subtract",
        "settings.subtract:SubtractSettings",
        "rfi.subtract:SubtractStep",
    ),
    "locate": Verb(
        "find interferers, and give each a position or a bearing",
        "rfi.locate:locate",
        "settings.subtract:LocateSettings",
        "rfi.locate:LocateStep",
    ),
    "map": Verb(
        "make one deconvolved map of the sky, in kelvin, from any number of snapshots",
        "mapping.map:map_sky",
        "settings.map:MapSettings",
        "mapping.map:MapStep",
    ),
    "search": Verb(
        "search blindly for transients, over duration, bandwidth and dispersion measure",
        "transients.search:search",
        "settings.search:SearchSettings",
        "transients.search:SearchStep",
    ),
    "unmix": Verb(
        "separate man-made signals in voltage samples, even more of them than antennas",
        "unmixing.unmix:unmix",
        "settings.unmix:UnmixSettings",
        inputs="a .npy or HDF5 file of voltage samples, or its folder",
        single_threaded=False,
    ),
    "convert": Verb(
        "write station files as Measurement Sets, one per subband",
        "conversion.convert:convert",
        "settings.image:ConvertSettings",
    ),
    "simulate": Verb(
        "write Measurement Sets of a sky with known truth",
        "simulation.simulate:simulate",
        "settings.simulate:SimulateSettings",
        makes_inputs="simulation.simulate:write_observation",
        inputs="",
    ),
    "demo": Verb(
        "simulate the factor-analysis paper's experiment and image it",
        "simulation.demo:demo",
        "settings.common:RunSettings",
        inputs="",
        has_default_output=True,
        passes_on=("simulate", "image"),
    ),
    "run": Verb(
        "run a recipe, or the run.yaml of an earlier run",
        "execution.recipe:run",
        "settings.recipe:RecipeSettings",
        inputs="the recipe, then any inputs that replace its own",
        has_default_output=True,
        passes_on=("image", "calibrate", "subtract", "locate", "map", "search", "unmix", "simulate"),
    ),
    "info": Verb(
        "say what inputs hold", "conversion.info:info", "settings.common:InputSettings", writes=False
    ),
}
