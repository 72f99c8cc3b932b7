"""An output folder whose results appear whole or not at all."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from lofarfa.errors import InputError, Resumable
from lofarfa.execution.journal import size_on_disk

WORK_FOLDER = ".unfinished"
RECORD = "run.yaml"


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


class Output:
    """Results are made in `staged`, a hidden folder inside `folder`, and moved up by `publish`.

    Parameters
    ----------
    identity : of the job. Work left by an interrupted run is kept if it had the same.
    inputs : never replaced, whatever `overwrite` says
    """

    def __init__(self, folder: Path, identity: str, inputs: Iterable[Path], *, overwrite: bool) -> None:
        self.folder, self.overwrite = folder, overwrite
        resolved = [path.resolve() for path in inputs]
        self._protected = {
            *resolved,
            *(parent for path in {p.parent for p in resolved} for parent in (path, *path.parents)),
        }
        self.work = folder / WORK_FOLDER
        self.staged = self.work / "results"
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file: -o names a folder")
        if any((path / "table.dat").is_file() for path in (folder, *folder.parents)):
            raise InputError(f"{folder} is inside a Measurement Set: write the results elsewhere")
        self.claim([RECORD])
        self._created = [path for path in (folder, *folder.parents) if not path.exists()]
        self.work.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = self.work.lstat()
        if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
            raise InputError(f"{self.work} is not yours alone, so it cannot be resumed: remove it")
        self._lock()

        marker = self.work / "identity"
        self.restarted = marker.exists() and marker.read_text() != identity
        self.resumed = marker.exists() and not self.restarted
        if not self.resumed:
            for path in self.work.iterdir():
                if path.name != "lock":
                    remove(path)
            marker.write_text(identity)
        self.staged.mkdir(exist_ok=True)

    def _lock(self) -> None:
        """Keep a second run out. The system frees the lock when this process ends, however it does."""
        self._lock_file = (self.work / "lock").open("w")
        if os.name == "posix":
            import fcntl

            try:
                fcntl.lockf(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                self._lock_file.close()
                raise InputError(
                    f"another run is writing to {self.folder}: wait for it, or write elsewhere"
                ) from None
            except OSError:
                pass  # some cluster file systems have no locks

    def claim(self, names: Iterable[str]) -> None:
        """Refuse to go on if results of these names would replace what they may not."""
        for name in names:
            target = self.folder / name
            if not os.path.lexists(target):
                continue
            if target.resolve() in self._protected:
                raise InputError(f"{target} would replace an input: write the results to another folder")
            if not self.overwrite:
                raise InputError(f"{target} exists: add --overwrite to replace it, or choose another folder")

    def require_space(self, n_bytes: float, cure: str) -> None:
        """Refuse results that the disk cannot hold. An interrupted run's work counts as room."""
        free = shutil.disk_usage(self.work).free
        if n_bytes > free:
            free += size_on_disk(self.work)
        if n_bytes > free:
            raise InputError(
                f"the results take {n_bytes / 1e6:,.0f} MB, and the disk of {self.folder} has "
                f"{free / 1e6:,.0f} MB of space left: free some, or {cure}"
            )

    def publish(self, stale: Iterable[str]) -> None:
        """Move the results up, the record last, in place of an earlier run's `stale` ones."""
        names = sorted((path.name for path in self.staged.iterdir()), key=lambda name: name == RECORD)
        stale = [name for name in stale if (self.folder / name).resolve() not in self._protected]
        replaced = sorted({*names, *stale}, key=lambda name: name != RECORD)
        try:
            self.claim(replaced)
        except InputError as error:
            raise Resumable(str(error)) from None
        for name in replaced:
            remove(self.folder / name)
        for name in names:
            (self.staged / name).rename(self.folder / name)
        self._created = []
        self.discard()

    def release(self) -> None:
        """Stop, and keep the work for a later run."""
        self._lock_file.close()

    def discard(self) -> None:
        """Stop, and leave nothing."""
        self.release()
        shutil.rmtree(self.work, ignore_errors=True)
        for path in self._created:
            if not any(path.iterdir()):
                path.rmdir()
