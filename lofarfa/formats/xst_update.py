"""A copy of an XST or ACC file with some slots changed, and all else bit for bit."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from lofarfa.formats.xst import DTYPE, StationChunk, rcu_index
from lofarfa.sky.model_visibilities import ModelVisibilities


@contextmanager
def changed_copy(source: Path, target: Path) -> Iterator[Callable[[StationChunk, ModelVisibilities], None]]:
    """Gives the function that changes a unit. The format has no flags, so what is flagged becomes zero."""
    shutil.copyfile(source, target)
    with target.open("r+b") as file:

        def apply(unit: StationChunk, change: ModelVisibilities) -> None:
            index, shape = rcu_index(unit.array, unit.polarisations), (unit.n_rcus, unit.n_rcus)
            has_flags = change.has_flags
            for time in np.flatnonzero(change.touched[:, 0]):
                stored = np.zeros(shape, DTYPE)
                if not change.flagged[time, 0]:
                    removed = np.zeros(shape, np.complex64)
                    removed.ravel()[index] = change.matrices(time, unit.polarisations)[0]
                    removed = (removed + removed.conj().T) / 2  # exactly Hermitian, as the station's are
                    stored = unit.cut(time, time + 1).read_stored()[0]
                    np.subtract(stored, removed, out=stored, where=(stored != 0) & (removed != 0))
                    if has_flags[time, 0]:
                        stored.ravel()[index[change.flags(time, unit.polarisations)[0]]] = 0
                file.seek(int(unit.slots[time]) * stored.nbytes)
                file.write(stored.data)

        yield apply
