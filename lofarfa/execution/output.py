"""An output folder whose results appear whole or not at all, and in which only our own files are replaced."""

import glob
import json
import os
import shutil
import stat
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

from lofarfa.errors import InputError, Resumable
from lofarfa.execution.journal import size_on_disk
from lofarfa.formats.record import (
    KEPT,
    MOVING,
    RECORD,
    UNSTAMPED,
    WORK_FOLDER,
    Entry,
    Record,
    append_written,
    files_beneath,
    folders_above,
    read_record,
    write_record,
)

_TABLE = "table.dat"  # the file that makes a folder a Measurement Set
_UNLINKERS = 4
_DATE_STEP_NS = 2 * 10**9  # of the coarsest file system


def remove(path: Path) -> None:
    """Only for what lies in the work folder."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _stamp(path: Path) -> tuple[int, int] | None:
    """The size and date of a plain file."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if stat.S_ISREG((status := path.lstat()).st_mode):
            return status.st_size, status.st_mtime_ns
    return None


def _whole(name: str, names: Any) -> str:
    """The Measurement Set among `names` that a file is part of, or else the file itself."""
    return next((folder[:-1] for folder in folders_above(name) if folder + _TABLE in names), name)


def unchanged_results(folder: Path, record: Record) -> dict[str, Entry]:
    """The recorded files that are as they were written. An MS that was changed anywhere is the user's."""
    found, changed = {}, set()
    for name, (owner, written) in record.written.items():
        if name.endswith("/") or not os.path.lexists(folder / name):
            continue
        if not (stamp := _stamp(folder / name)):
            changed.add(_whole(name, record.written))
            continue
        found[name] = Entry(owner, stamp)
        is_same = stamp[1] <= record.date_ns + _DATE_STEP_NS if written == UNSTAMPED else stamp == written
        if not (is_same or name.endswith("/table.lock")):  # which readers touch too
            changed.add(_whole(name, record.written))
    return {name: entry for name, entry in found.items() if _whole(name, record.written) not in changed}


def _merge(source: Path, target: Path) -> None:
    """Move what a folder holds, over nothing. The files that mark an MS and a run as whole go last."""
    for path in sorted(source.iterdir(), key=lambda path: path.name in (_TABLE, RECORD)):
        if not os.path.lexists(there := target / path.name):
            path.rename(there)
        elif path.is_dir() and there.is_dir() and not there.is_symlink():
            _merge(path, there)
        else:
            raise Resumable(f"{there} is in the way: move it, and the same command resumes")


class Output:
    """Results are made in `staged`, a hidden folder inside `folder`, and moved up by `publish`.

    Call `recover`, then `begin`, and in the end `discard` or `close`.

    Attributes
    ----------
    owner : the stages of this run, as the record names them
    earlier : the record that the folder holds
    was_interrupted, was_moving : whether a run left its work behind, and whether that was whole
    resumed, restarted : whether such work was of the same job and is kept, or was of another
    """

    def __init__(self, folder: Path, owner: str, inputs: Iterable[Path]) -> None:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file: -o names a folder")
        if any((path / _TABLE).is_file() for path in (folder, *folder.parents)):
            raise InputError(f"{folder} is inside a Measurement Set: write the results elsewhere")
        self.folder, self.owner = folder, owner
        self.work = folder / WORK_FOLDER
        self.staged = self.work / "results"
        self.was_interrupted = os.path.lexists(self.work)
        self.was_moving = self.resumed = self.restarted = self._may_replace = False
        self._inputs = {path.resolve() for path in inputs}
        self._kept: set[str] = set()
        self._created = [path for path in (folder, *folder.parents) if not path.exists()]
        self._lock_file: IO | None = None

    def recover(self) -> None:
        """Finish any move that a kill cut short, whichever job it was, and read the record."""
        if self.was_interrupted:
            self._lock()
            self.was_moving = (self.folder / MOVING).exists()
        if self.was_moving:
            self._move()
        self._read_record()

    def _read_record(self) -> None:
        self.earlier = read_record(self.folder / RECORD)
        self._ours = unchanged_results(self.folder, self.earlier)
        self._resolved = cache(lambda name: (self.folder / name).resolve())

    def begin(self, identity: str, *, may_replace: bool) -> None:
        """Make the work folder. What an interrupted run left there is kept if it had the same identity."""
        self._identity, self._may_replace = identity, may_replace
        self.claim([RECORD])
        self._lock()
        marker = self.work / "identity"
        has_work = marker.exists() and not self.was_moving
        self.resumed = has_work and marker.read_text() == identity
        self.restarted = has_work and not self.resumed
        if not self.resumed:
            self.start_afresh()
        self.staged.mkdir(exist_ok=True)

    def start_afresh(self) -> None:
        """Drop all work so far."""
        self._clear_work()
        (self.work / "identity").write_text(self._identity)
        self.staged.mkdir()
        self.resumed = False

    def _lock(self) -> None:
        """Keep a second run out. The system frees the lock when this process ends, however it does."""
        if self._lock_file:
            return
        if not os.path.lexists(self.work):
            self.work.mkdir(mode=0o700, parents=True, exist_ok=True)
        status, lock = self.work.lstat(), self.work / "lock"
        if not stat.S_ISDIR(status.st_mode) or (any(self.work.iterdir()) and not lock.exists()):
            raise InputError(f"{self.work} is in the way, and lofarfa did not make it: move it")
        if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o022):
            raise InputError(f"{self.work} is not yours alone, so it cannot be resumed: remove it")
        file = lock.open("w")
        if os.name == "posix":
            import fcntl

            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                file.close()
                raise InputError(
                    f"another run is writing to {self.folder}: wait for it, or write elsewhere"
                ) from None
            except OSError:
                pass  # some cluster file systems have no locks
        self._lock_file = file

    def _is_input(self, name: str) -> bool:
        return self._resolved(_whole(name, self.earlier.written)) in self._inputs

    def _refuse_clash(self, name: str) -> None:
        target, cure = self.folder / name, "move it, or choose another folder"
        for path in (self.folder / above for above in folders_above(name)):
            if not os.path.lexists(path):
                return
            if path.is_symlink() or not path.is_dir():
                raise InputError(f"{path} is a file or link where the results need a folder: {cure}")
        if not os.path.lexists(target):
            return
        if self._is_input(name):
            raise InputError(f"{target} would replace an input: write the results to another folder")
        if name == RECORD:
            is_ours = bool(self.earlier.content)
        elif f"{name}/" in self.earlier.written and target.is_dir() and not (target / _TABLE).exists():
            return  # it was an MS of ours, and holds only what the user put there
        else:
            is_ours = name in self._ours or f"{name}/{_TABLE}" in self._ours
        if not is_ours:
            raise InputError(
                f"{target} was not written by lofarfa, or has changed since, "
                f"so even --overwrite does not replace it: {cure}"
            )
        if not self._may_replace:
            raise InputError(f"{target} exists: add --overwrite to replace it, or choose another folder")

    def claim(self, names: Iterable[str], *, keep: bool = False) -> None:
        """Refuse to go on if results of these names, in which * is any text, would replace what they may not.

        With `keep` they are data, which later runs replace by name but never clear away.
        """
        for name in names:
            pattern = glob.escape(name).replace("[*]", "*")
            matches = self.folder.glob(pattern) if "*" in name else ()
            for taken in (name, *(path.relative_to(self.folder).as_posix() for path in matches)):
                self._refuse_clash(taken)
            if keep:
                self._kept.add(name)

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

    def _entries(self, names: list[str]) -> dict[str, Entry]:
        """For staged files, and for the folders that they will bring with them."""
        entries, listed = {}, set(names)
        for name in names:
            owner = KEPT if _whole(name, listed) in self._kept else self.owner
            entries[name] = Entry(owner, _stamp(self.staged / name) or UNSTAMPED)
        for above in sorted({above for name in names for above in folders_above(name)}):
            if above in self.earlier.written or not (self.folder / above).exists():
                entries[above] = Entry(self.owner, UNSTAMPED)
        return entries

    def publish(self, content: dict[str, Any], *, clear: bool = True, changing: Collection[str] = ()) -> None:
        """Move the results up, and record them in a run.yaml of this content.

        With `clear`, they take the place of all that the same stages wrote earlier, but for kept data.
        The files named in `changing` stay ours while a run that goes on replaces them or appends to them.
        """
        remove(self.folder / MOVING)
        remove(self.staged / RECORD)
        names = list(files_beneath(self.staged))
        self._read_record()  # the user may have been at work in the folder meanwhile
        try:
            for name in (*names, RECORD):
                self._refuse_clash(name)
        except InputError as error:
            raise Resumable(str(error)) from None
        new, earlier = self._entries(names), self.earlier.written
        wholes = {_whole(name, new) for name in names}
        going = {
            name: entry.stamp
            for name, entry in self._ours.items()
            if (
                (clear and (entry.owner == self.owner or name in changing)) or _whole(name, earlier) in wholes
            )
            and not self._is_input(name)
        }
        staying = {
            name: self._ours.get(name, Entry(entry.owner, (0, 0)))  # which no file matches
            for name, entry in earlier.items()
            if name not in going and os.path.lexists(self.folder / name)
        }
        written = staying | new | {name: Entry(self.owner, UNSTAMPED) for name in changing}
        emptied = {above for name in going for above in folders_above(name)} & earlier.keys()
        (self.work / "going.json").write_text(json.dumps([going, sorted(emptied, reverse=True)]))
        write_record(self.staged / RECORD, content, written)
        shutil.copyfile(self.staged / RECORD, self.work / "record").rename(self.folder / MOVING)
        self._move()
        self._may_replace = True  # a run that goes on publishes again

    def _move(self) -> None:
        """Can be repeated after a kill at any point. The folder has no run.yaml while it is a mixture."""
        if not (self.staged / RECORD).exists():
            return
        if read_record(self.folder / RECORD).content:
            (self.folder / RECORD).unlink()
        going, emptied = json.loads((self.work / "going.json").read_text())

        def unlink(names: Iterable[str]) -> None:
            for name in names:
                if _stamp(self.folder / name) == tuple(going[name]):
                    (self.folder / name).unlink()

        unlink(name for name in going if name.endswith(_TABLE))
        by_size = sorted(going, key=going.get, reverse=True)
        with ThreadPoolExecutor(_UNLINKERS) as threads:  # to free a large file's pages takes a while
            list(threads.map(unlink, (by_size[first::_UNLINKERS] for first in range(_UNLINKERS))))
        for name in emptied:
            with suppress(OSError):  # something else is in it
                (self.folder / name).rmdir()
        (self.work / "going").write_text("[{}, []]")  # from here on, files of those names are the new ones
        (self.work / "going").replace(self.work / "going.json")
        _merge(self.staged, self.folder)

    def update(self, source: Path) -> None:
        """For a run that goes on after `publish`: move up what a folder holds, each file in one step.

        The names must have been claimed. Files at the top are among the `changing` ones.
        """
        names = list(files_beneath(source))
        added = {name: Entry(self.owner, _stamp(source / name) or UNSTAMPED) for name in names if "/" in name}
        for above in sorted({above for name in added for above in folders_above(name)}):
            if not (self.folder / above).exists():
                (self.folder / above).mkdir()
                added[above] = Entry(self.owner, UNSTAMPED)
        append_written(self.folder / RECORD, added)
        self.touch()
        for name in names:
            (source / name).replace(self.folder / name)

    def touch(self) -> None:
        """Call before a `changing` file is changed: one that is newer than the record is the user's."""
        os.utime(self.folder / RECORD)

    def results(self) -> list[str]:
        """The names at the top of the folder that hold what these stages wrote."""
        self._read_record()
        return sorted({name.split("/")[0] for name, entry in self._ours.items() if entry.owner == self.owner})

    def _clear_work(self) -> None:
        """The identity goes first, so that what a kill leaves of the rest is never resumed from."""
        remove(self.work / "identity")
        for path in sorted(self.work.iterdir(), key=lambda path: path == self.folder / MOVING):
            if path.name != "lock":
                remove(path)

    def close(self) -> None:
        """Stop, and keep the work for a later run."""
        if self._lock_file:
            self._lock_file.close()
            self._lock_file = None

    def discard(self) -> None:
        """Stop, and leave no work behind, nor any empty folder that was made for it."""
        if not self._lock_file:
            return
        with suppress(OSError):  # a worker of a cluster may still be writing
            self._clear_work()
            self.close()
            (self.work / "lock").unlink()
            for path in (self.work, *self._created):
                path.rmdir()
        self.close()
