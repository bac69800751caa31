"""Swaps the files of a model in a folder that also holds others, so that at any moment one whole model loads from it.

Renames are atomic one file at a time only. So each name first becomes a link through `current` to its old content, one
rename of `current` turns them all to the new content, and then the links give way to the files themselves.
"""

import errno
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

_STAGE = ".publishing"


def swap(folder: Path, draft: Path, stale: Iterable[str]) -> None:
    """Move the draft's files into the folder, and remove the `stale` ones."""
    stage, names = folder / _STAGE, sorted({*os.listdir(draft), *stale})
    for file in draft.iterdir():
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())  # some file systems only now report a full disk
    try:
        (stage / "old").mkdir(parents=True)
        shutil.move(draft, stage / "new")
        if _keep_old(folder, names):
            for name in names:
                _link(folder / name, Path(_STAGE, "current", name), stage)
            _link(stage / "current", Path("new"), stage)
        else:
            for name in names:
                _move(stage / "new" / name, folder / name)
    finally:
        settle(folder)


def settle(folder: Path) -> None:
    """Turn the links of a swap, even of one that was killed, into plain files."""
    for path in list(folder.iterdir()):
        if path.is_symlink() and path.readlink() == Path(_STAGE, "current", path.name):
            _move(folder / path.readlink(), path)
    shutil.rmtree(folder / _STAGE, ignore_errors=True)


def _keep_old(folder: Path, names: list[str]) -> bool:
    """Points `current` at the present files. False on a file system that has no links."""
    try:
        (folder / _STAGE / "current").symlink_to("old", target_is_directory=True)
        for name in names:
            if (folder / name).exists():
                os.link((folder / name).resolve(), folder / _STAGE / "old" / name)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        return False
    return True


def _link(path: Path, target: Path, stage: Path) -> None:
    (stage / "link").symlink_to(target)
    (stage / "link").replace(path)


def _move(source: Path, path: Path) -> None:
    if source.exists():
        source.replace(path)
    else:
        path.unlink(missing_ok=True)
