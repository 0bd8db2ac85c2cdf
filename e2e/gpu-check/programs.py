"""The packed programs, the driver that they run on, and what `vramshare verify` says."""

from __future__ import annotations

import json
import os
import subprocess
from pathlib import Path

from gpu import Gpu
from results import Failed, NotRun, Results, require
from session import LIMIT

PROGRAMS = Path(__file__).resolve().parent / "bin"
VRAMSHARE = str(PROGRAMS / "vramshare")
# A container image with the driver mounted, the GPU Operator, and GKE. Otherwise it is the host's own.
DRIVER_ROOTS = ["/usr/local/nvidia", "/run/nvidia/driver", "/home/kubernetes/bin/nvidia"]
LIBRARY_DIRECTORIES = ["lib64", "usr/lib64", "usr/lib/x86_64-linux-gnu"]
# NVML rounds, and the driver allocates page tables in steps.
NOISE = 16


def library_directories(driver_root: Path) -> list[Path]:
    return [driver_root / name for name in LIBRARY_DIRECTORIES if (driver_root / name / "libnvidia-ml.so.1").exists()]


def find_driver_root() -> Path:
    return next((root for root in map(Path, DRIVER_ROOTS) if library_directories(root)), Path("/"))


def use_driver(driver_root: Path) -> None:
    """Lets the programs that are started from here on find its libraries and nvidia-smi."""
    if driver_root == Path("/"):
        return
    programs = [driver_root / "bin", driver_root / "usr/bin"]
    for name, directories in [("LD_LIBRARY_PATH", library_directories(driver_root)), ("PATH", programs)]:
        os.environ[name] = os.pathsep.join(filter(None, [os.environ.get(name), *map(str, directories)]))


def run(command: list[str], stdin: str = "", env: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, input=stdin, env=env, capture_output=True, text=True, check=False)
    require(done.returncode == 0, f"{Path(command[0]).name} failed: {done.stderr.strip()}")
    return done.stdout


def mib(quantity: str | None) -> int | None:
    if quantity is None:
        return None
    return 0 if quantity == "0" else int(quantity[:-2]) * {"Mi": 1, "Gi": 1024}[quantity[-2:]]


def verify_command(gpu: Gpu) -> list[str]:
    return [VRAMSHARE, "verify", f"--limit={LIMIT}Mi", f"--gpu={gpu.uuid}"]


def run_verify(command: list[str], env: dict[str, str] | None, results: Results, mode: str) -> str:
    """Also judges the costs, which `verify` cannot: here the GPU is idle, so they are exact."""
    path = results.directory / f"verify-{mode}.json"
    done = subprocess.run([*command, f"--report={path}"], env=env, capture_output=True, text=True, check=False)
    for line in filter(None, (done.stderr + done.stdout).splitlines()):
        results.say(f"    {line}")
    if done.returncode not in (0, 2):
        raise Failed("see above")
    report = json.loads(path.read_text())
    charged, real = (
        sum(mib(report[part][figure]) or 0 for part in ("process", "context")) for figure in ("charged", "real")
    )
    figures = f"a process with its context takes {real}Mi of the GPU and is charged {charged}Mi"
    if done.returncode:
        raise NotRun("see above")
    # A cgroup limit is known to leave the driver's own memory out, and this measures how much that is.
    require(mode == "cgroup" or real <= charged + NOISE, figures)
    return figures
