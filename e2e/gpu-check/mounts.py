"""A directory under /opt that only this process and its children see."""

from __future__ import annotations

import ctypes
import os
import tempfile
from pathlib import Path

from results import NotRun

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_BIND, MS_MOVE, MS_REC, MS_PRIVATE = 0x1000, 0x2000, 0x4000, 0x40000

libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def mount(source: Path | str, target: Path, flags: int, kind: str = "") -> None:
    checked(libc.mount(os.fsencode(source), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), None))


def unshare_mounts() -> None:
    if libc.unshare(CLONE_NEWNS):
        uid, gid = os.getuid(), os.getgid()
        checked(libc.unshare(CLONE_NEWUSER | CLONE_NEWNS))
        for name, text in [("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")]:
            Path("/proc/self", name).write_text(text)
    mount("", Path("/"), MS_REC | MS_PRIVATE)


def make_private_directory(directory: Path) -> None:
    """Covers the parent with a tmpfs, and shows its other entries again: Python or CUDA may be among them."""
    try:
        unshare_mounts()
        staging = Path(tempfile.mkdtemp())
        mount("tmpfs", staging, 0, "tmpfs")
        for entry in directory.parent.iterdir():
            if entry != directory and entry.exists():
                twin = staging / entry.name
                twin.mkdir() if entry.is_dir() else twin.touch()
                mount(entry, twin, MS_BIND | MS_REC)
        mount(staging, directory.parent, MS_MOVE)
        staging.rmdir()
        directory.mkdir()
    except OSError as error:
        raise NotRun(f"a private mount namespace needs root or user namespaces: {error}") from error
