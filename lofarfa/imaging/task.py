"""What watch.py calls, until it uses live.py."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from lofarfa.execution.step import Done, Task
from lofarfa.imaging.live import LiveImaging, LiveResult, _LiveTask


def ImageTask(settings: Any, _: Any, epochs: Any, prefix: str) -> Task:
    def task(block: Any) -> Done:
        done = _LiveTask(settings, epochs[0], Path(prefix))(block)
        result, (sources, curves) = done.result, done.result.rows.values()
        images = {epochs[0].name: result.images} if result.images else {}
        made = SimpleNamespace(
            images=images, sources=sources, light_curves=curves, handedness=-result.mirrored
        )
        return Done(block, done.fits, made)

    return task


def write_epoch(folder: Path, epoch: Any, images: Any, settings: Any) -> None:
    LiveImaging(settings).write_newest(folder, LiveResult(epoch, images, {}, False))
