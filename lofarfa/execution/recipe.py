"""`lofarfa run`: a recipe, or the run.yaml of an earlier run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lofarfa.errors import InputError
from lofarfa.execution.chain import run_chain, run_steps
from lofarfa.execution.inputs import Source, as_inputs, gather
from lofarfa.execution.run import AlreadyDone, Outcome, PathLike, Paths, Run, as_paths, carry_out
from lofarfa.formats.inputs import matching
from lofarfa.formats.record import RECORD, read_record
from lofarfa.formats.yaml_file import as_list, mapping, parse_yaml, read_yaml
from lofarfa.settings.base import refuse_unknown, setting_name
from lofarfa.settings.common import InputSettings, RunSettings
from lofarfa.settings.recipe import RecipeSettings
from lofarfa.verbs import VERBS, load

_KEYS = ["description", "inputs", "output", "settings", "stages", "version", "record", "written"]
_STAGES = [name for name, verb in VERBS.items() if verb.writes and not verb.passes_on]


def _stage_options(listed: Any) -> dict[str, dict[str, Any]]:
    """Each stage's own options. A stage is a name, or a mapping from its name to them."""
    stages: dict[str, dict[str, Any]] = {}
    for item in as_list(listed):
        for name, options in mapping(item if isinstance(item, dict) else {item: None}, "a stage").items():
            refuse_unknown([name], _STAGES, "stage")
            if name in stages:
                raise InputError(f"stage {name} is listed twice")
            stages[name] = mapping(options, f"stage {name}")
    if not stages:
        raise InputError(f"it lists no stages: choose from {', '.join(_STAGES)}")
    unchained = [
        name
        for number, name in enumerate(stages)
        if not (VERBS[name].step or (VERBS[name].makes_inputs and number == 0))
    ]
    if unchained and len(stages) > 1:
        raise InputError(f"stage {unchained[0]} cannot be chained there: give it a recipe of its own")
    return stages


def _beside(folder: Path, value: Any) -> Any:
    """A recipe's paths start at its own folder, and may have been typed on Windows."""
    if isinstance(value, list):
        return [_beside(folder, item) for item in value]
    return value and folder / Path(str(value).replace("\\", "/")).expanduser()


def stage_settings(content: dict[str, Any], folder: Path, overrides: dict[str, Any]) -> dict[str, Any]:
    """Each stage's settings, from a recipe that lies in `folder`."""
    own = _stage_options(content.get("stages"))
    classes = {name: load(VERBS[name].settings) for name in own}
    common = mapping(content.get("settings"), "'settings'")
    known = list(dict.fromkeys(key for settings in classes.values() for key in settings.names()))
    refuse_unknown([*common, *overrides], known, "setting")

    # The data are read once, so what one stage says about reading them holds for all.
    shared: dict[str, Any] = {}
    readers = [name for name in own if VERBS[name].inputs]
    for name in readers:
        for key in (*InputSettings.names(), *RunSettings.names()):
            if key in own[name] and shared.setdefault(key, own[name][key]) != own[name][key]:
                raise InputError(f"its stages disagree on {key}: set it once, under 'settings'")

    stages = {}
    for name, settings in classes.items():
        inherited = common | (shared if name in readers else {})
        options = {key: value for key, value in inherited.items() if key in settings.names()} | own[name]
        options |= {key: _beside(folder, options[key]) for key in settings.path_names() if key in options}
        try:
            stages[name] = settings.parse(
                options | {k: v for k, v in overrides.items() if k in settings.names()}
            )
        except InputError as error:
            raise InputError(f"stage {name}: {error}") from None
        if getattr(stages[name], "watch", False) and len(own) > 1:
            raise InputError(f"watch goes with the stage {name} alone")
    return stages


def run_stages(stages: dict[str, Any], inputs: Sequence[Source], output: PathLike) -> Outcome:
    """Run stages, given by verb with their settings. The first may make the inputs of the rest."""
    (first, settings), *others = stages.items()
    maker = VERBS[first].makes_inputs
    if maker and inputs:
        raise InputError(f"a recipe that starts with {first} takes no inputs")
    if not maker and not inputs:
        raise InputError("there are no inputs: list them under 'inputs', or name them after the recipe")
    if not others:
        return load(VERBS[first].function)(*([inputs] if inputs else []), output, **vars(settings))
    if not maker:
        return run_chain(stages, inputs, output)

    def work(started: Run) -> None:
        folder = started.folder / "data"
        load(maker)(started, folder, settings)
        run_steps(started, dict(others), gather([folder], others[0][1]))

    return carry_out(work, stages, [], output)


def run(inputs: Paths, output: PathLike | None = None, **options: Any) -> Outcome:
    """Run the recipe that `inputs` starts with. Any further inputs, and `output`, replace its own.

    All of the recipe is checked before any work starts. Options: `RecipeSettings` and those of its stages.
    """
    import yaml

    if not (named := as_inputs(inputs)):
        raise InputError("there is no recipe: name one, or the run.yaml of an earlier run")
    (recipe,), paths = as_paths(named[:1]), named[1:]
    overrides = {setting_name(k): v for k, v in options.items()}
    given = RecipeSettings.parse({k: overrides.pop(k) for k in RecipeSettings.names() if k in overrides})
    usual = vars(RecipeSettings())
    overrides |= {key: value for key, value in vars(given).items() if value != usual[key] and key != "set"}
    recipe = recipe / RECORD if (recipe / RECORD).is_file() else recipe
    content = read_record(recipe).content or read_yaml(recipe)
    try:
        for text in given.set:
            key, equals, value = text.partition("=")
            if not equals:
                raise InputError(f"--set takes KEY=VALUE, not {text!r}")
            overrides[setting_name(key)] = parse_yaml(value)
        refuse_unknown(content, _KEYS, "key")
        stages = stage_settings(content, recipe.parent, overrides)
        own_output = content.get("output") or (recipe.name == RECORD and ".")
        if not (output := output or _beside(recipe.parent, own_output)):
            raise InputError("it names no output: give -o")
    except (InputError, yaml.YAMLError) as error:
        raise InputError(f"{recipe.name}: {error}") from None
    listed = _beside(recipe.parent, [item for item in as_list(content.get("inputs")) if item])
    try:
        return run_stages(stages, paths or matching(listed), output)
    except AlreadyDone as done:
        return done.outcome
