"""A directory at the root that only this process and its children see."""

from __future__ import annotations

import ctypes
import os
import tempfile
from pathlib import Path

from results import NotRun

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_BIND, MS_MOVE, MS_REC, MS_UNBINDABLE, MS_PRIVATE = 0x1000, 0x2000, 0x4000, 0x20000, 0x40000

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
    """Moves to a root in a tmpfs, which shows the machine's top directories again beside the new one."""
    try:
        unshare_mounts()
        working_directory = Path.cwd()
        staging = Path(tempfile.mkdtemp())
        mount("tmpfs", staging, 0, "tmpfs")
        staging.chmod(0o755)
        # It would otherwise appear again inside itself.
        mount("", staging, MS_UNBINDABLE)
        for entry in Path("/").iterdir():
            twin = staging / entry.name
            if entry.is_symlink():
                twin.symlink_to(os.readlink(entry))
            elif entry != directory and entry.is_dir():
                twin.mkdir()
                mount(entry, twin, MS_BIND | MS_REC)
        os.chdir(staging)
        mount(".", Path("/"), MS_MOVE)
        os.chroot(".")
        os.chdir(working_directory)
        staging.rmdir()
        directory.mkdir()
    except OSError as error:
        raise NotRun(f"a private mount namespace needs root or user namespaces: {error}") from error
