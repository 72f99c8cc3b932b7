"""`lofarfa convert`: station files to Measurement Sets."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lofarfa.commands.epochs import file_stamp, safe_name, sky_key
from lofarfa.commands.run import Outcome, PathLike, Paths, Run, as_paths, start_run
from lofarfa.commands.survey import files_read, survey
from lofarfa.errors import InputError
from lofarfa.execution.journal import Journal
from lofarfa.execution.output import remove
from lofarfa.execution.runner import Failure
from lofarfa.formats.inputs import find_inputs
from lofarfa.formats.ms.writer import ms_bytes, write_ms
from lofarfa.formats.stretch import Stretch
from lofarfa.settings.image import ConvertSettings
from lofarfa.sky import stations
from lofarfa.stages.ingest import ingest_pieces

_LONGEST_GAP_S = 1200  # files further apart are separate observations


def _observations(stretches: Sequence[Stretch]) -> list[list[Stretch]]:
    """Stretches of one array, field and subband that follow each other in time."""
    by_subband: dict[Any, list[list[Stretch]]] = defaultdict(list)
    for stretch in sorted(stretches, key=lambda stretch: stretch.times_s[0]):
        band = stretch.frequencies_hz.tobytes(), stretch.polarisations
        groups = by_subband[stretch.array.key, sky_key(stretch), band, stretch.integration_s]
        if groups and 0 < stretch.times_s[0] - groups[-1][-1].times_s[-1] < _LONGEST_GAP_S:
            groups[-1].append(stretch)
        else:
            groups.append([stretch])
    return [group for groups in by_subband.values() for group in groups]


def _name(first: Stretch) -> str:
    start = file_stamp(first.times_s[0] - first.integration_s / 2).split(".")[0]
    frequency_hz = first.frequencies_hz.mean()
    band = (
        f"SB{stations.subband_number(frequency_hz, first.mode):03d}"
        if first.mode
        else f"{frequency_hz / 1e3:.0f}kHz"
    )
    return f"{safe_name(first.array.name)}_{start}_{band}"


def _convert(stretches: Sequence[Stretch], ms: Path) -> None:
    blocks = (block for stretch in stretches for block in ingest_pieces(stretch))
    in_jansky = all(stretch.in_jansky and not stretch.caltable for stretch in stretches)
    write_ms(ms, blocks, (stretches[0].times_s[0] + stretches[-1].times_s[-1]) / 2, in_jansky=in_jansky)


def _write_afresh(write: Callable[[Path], None], path: Path) -> None:
    remove(path)
    write(path)


def write_each(run: Run, writers: dict[Path, Callable[[Path], None]], label: str) -> None:
    """Let the workers write one file each. A file that fails is recorded and removed."""
    jobs = (partial(_write_afresh, write, path) for path, write in writers.items())
    results = run.runner.map(jobs, len(writers), label, journal=Journal(run.output.work / label))
    for result, path in zip(results, writers, strict=True):
        if isinstance(result, Failure):
            run.failures.append(f"{path.name}: {result.message}")
            remove(path)
    if not any(path.exists() for path in writers):
        raise InputError(run.failures[-1])


def convert(inputs: Paths, output: PathLike, **options: Any) -> Outcome:
    """Write station files as Measurement Sets, one per subband. Options: `ConvertSettings`."""
    settings, paths = ConvertSettings.parse(options), as_paths(inputs)
    found = find_inputs(paths, settings)
    with start_run({"convert": settings}, paths, output, files_read(found)) as run:
        writers: dict[Path, Callable[[Path], None]] = {}
        groups = _observations(survey(found, run.runner, run.failures))
        for number, group in enumerate(groups):
            path = run.folder / f"{_name(group[0])}.ms"
            writers[path.with_stem(f"{path.stem}_{number}") if path in writers else path] = partial(
                _convert, group
            )
        run.output.claim(path.name for path in writers)
        sizes = (
            ms_bytes(len(g[0].array), sum(map(len, g)), len(g[0].frequencies_hz), len(g[0].polarisations))
            for g in groups
        )
        run.output.require_space(sum(sizes), "convert fewer files")
        write_each(run, writers, "Converting")
    return run.outcome
