"""The command line: options to settings, and outcomes to lines of text."""

import argparse
import inspect
import os
import sys
from collections.abc import Sequence
from dataclasses import Field, fields
from typing import Any, NoReturn

from lofarfa import __version__
from lofarfa.errors import InputError, printable
from lofarfa.execution.tuning import quick_exit, tune_process
from lofarfa.settings.base import flag, value_type
from lofarfa.verbs import VERBS, Verb, load

_MOST_LINES = 12
#: The exit status of a run that finished, but in which some inputs or units failed.
SOME_FAILED = 3


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def _details(setting: Field) -> dict[str, Any]:
    """How argparse is to treat a setting."""
    kind, choices, many = value_type(setting)
    details: dict[str, Any] = {"help": setting.metadata["help"].replace("%", "%%")}
    if kind is bool:
        details["action"] = "store_true" if setting.default is False else argparse.BooleanOptionalAction
    else:
        details["action"] = "append" if many else "store"
        details["metavar"] = "{" + ",".join(choices) + "}" if choices else setting.metadata["metavar"]
        if setting.default not in (None, ()):
            details["help"] += f" (default {setting.default})"
    return details


def _verb_parser(name: str, verb: Verb) -> _Parser:
    parser = _Parser(
        f"lofarfa {name}", description=verb.summary, argument_default=argparse.SUPPRESS, allow_abbrev=False
    )
    if verb.inputs:
        parser.add_argument("inputs", nargs="+", metavar="INPUT", help=verb.inputs)
    if verb.writes:
        parser.add_argument(
            "-o",
            "--output",
            metavar="DIR",
            required=not verb.has_default_output,
            help="the folder for the results",
        )
    settings = load(verb.settings)
    # One group of options for each class that declares some, the verb's own first.
    owners = [owner for owner in settings.__mro__ if inspect.get_annotations(owner)]
    declared = {setting.name: setting for setting in fields(settings)}
    for owner in owners:
        group = parser.add_argument_group((owner.__doc__ or "").splitlines()[0].rstrip("."))
        for setting in (declared.pop(name) for name in inspect.get_annotations(owner) if name in declared):
            group.add_argument(flag(setting.name), **_details(setting))
    if verb.passes_on:
        parser.epilog = (
            f"It also takes the options of {', '.join(verb.passes_on)}, for every stage that has them."
        )
        others = {s.name: s for other in verb.passes_on[::-1] for s in fields(load(VERBS[other].settings))}
        for key in sorted(others.keys() - settings.names()):
            parser.add_argument(flag(key), **_details(others[key])).help = argparse.SUPPRESS
    return parser


def _parse(arguments: Sequence[str]) -> tuple[Verb, dict[str, Any]]:
    parser = _Parser(
        "lofarfa",
        description="Imaging, calibration and interference subtraction for all-sky radio arrays.",
        epilog="verbs:\n"
        + "\n".join(f"  {name:<11}{verb.summary}" for name, verb in VERBS.items())
        + "\n\n'lofarfa VERB --help' lists a verb's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"lofarfa {__version__}")
    parser.add_argument("verb", choices=VERBS, metavar="VERB", help="one of the verbs below")
    name = parser.parse_args(arguments[:1] or ["--help"]).verb
    return VERBS[name], vars(_verb_parser(name, VERBS[name]).parse_intermixed_args(arguments[1:]))


def _report(outcome: Any) -> None:
    if isinstance(outcome, str):
        print(printable(outcome))
        return
    for label, lines in (("note", outcome.notes), ("failed", outcome.failures)):
        for line in lines[:_MOST_LINES]:
            print(f"{label}: {printable(line)}", file=sys.stderr)
        if len(lines) > _MOST_LINES:
            print(f"{label}: {len(lines) - _MOST_LINES} more, listed in run.yaml", file=sys.stderr)
    names = [path.name for path in outcome.files]
    more = f" and {len(names) - _MOST_LINES} more" if len(names) > _MOST_LINES else ""
    print(printable(f"{outcome.output}: {', '.join(names[:_MOST_LINES])}{more}"))


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status. Without arguments, this process is the program's own."""
    verb, options = _parse(sys.argv[1:] if arguments is None else arguments)
    if arguments is not None:
        return _run(verb, options)
    tune_process()
    exit_with = quick_exit()
    return exit_with(_run(verb, options))


def _run(verb: Verb, options: dict[str, Any]) -> int:
    if verb.single_threaded and "numpy" not in sys.modules:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its threads take time to start, and workers use one each
    try:
        _report(outcome := load(verb.function)(**options))
    except InputError as error:
        problem = str(error)
    except BrokenPipeError:  # as from `lofarfa info ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        problem = f"{error}. Mend that, and the same command resumes"
    except MemoryError:
        problem = "out of memory: use fewer --workers or a smaller --size"
    except KeyboardInterrupt:
        print("lofarfa: interrupted; the same command resumes", file=sys.stderr)
        return 130
    else:
        return SOME_FAILED if getattr(outcome, "failures", ()) else 0
    print("lofarfa:", printable(" ".join(problem.splitlines())), file=sys.stderr)
    return 1
