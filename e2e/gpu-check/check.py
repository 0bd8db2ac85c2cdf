"""Checks vramshare against a real, idle GPU. Needs no network or cluster.

Exits 0 if every check passed, 1 if one failed, and 2 if some could not be run.
"""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import interposer
import node
from gpu import Gpu, list_gpus
from results import NotRun, Results
from workload import BUILT_IN

REPOSITORY = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target"))


def built(pattern: str, *cargo_arguments: str) -> Path:
    """The newest such file of a release or debug build, built now if there is none."""

    def newest() -> Path | None:
        found = [path for profile in ("release", "debug") for path in (TARGET / profile).glob(pattern)]
        return max(found, key=lambda path: path.stat().st_mtime, default=None)

    command = ["cargo", "build", *cargo_arguments]
    if not newest() and shutil.which("cargo"):
        subprocess.run(command, cwd=REPOSITORY, check=False)
    path = newest()
    if not path:
        raise NotRun(f"{TARGET}/debug/{pattern} is missing; `{shlex.join(command)}` builds it")
    return path.resolve()


def check_node(results: Results, gpu: Gpu, workloads: dict[str, list[str]]) -> None:
    def daemon() -> Path:
        return built("vramshare", "--bin", "vramshare")

    def hook() -> Path:
        return built("vramshare-hook", "--bin", "vramshare-hook")

    results.run("discovery", lambda: node.check_discovery(daemon()))
    first = next(iter(workloads.values()))
    results.run("process list", node.check_process_list, gpu, first)
    results.run("cgroup limit", lambda: node.check_cgroup(daemon(), hook(), gpu, first))


def check_interposer(results: Results, gpu: Gpu, workloads: dict[str, list[str]], out: Path) -> None:
    try:
        library = built("build/vramshare-interposer-*/out/libvramshare.so", "-p", "vramshare-interposer")
        tracer = built("examples/librm_trace.so", "-p", "gpu-alloc", "--example", "rm_trace")
        share = interposer.Share(gpu, library, tracer, out)
    except NotRun as reason:
        results.record("NOT RUN", "interposer", str(reason))
        return
    first = next(iter(workloads.values()))
    results.run("nvidia-smi shows the share", share.check_nvidia_smi)
    results.run("refusal at start-up", share.check_first_refusal, first)
    results.run("every request passes the library", share.check_against_strace, first)
    for name, command in workloads.items():
        results.run(name, share.check_workload, name, command)
    if "cuda-linear" in workloads:
        results.run("managed memory", share.measure_managed_memory)


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--gpu", metavar="UUID", help="the GPU to use; by default the first")
    parser.add_argument("--only", choices=["node", "interposer"], help="run one half of the checks")
    parser.add_argument("--workload", metavar="COMMAND", help="a program to use in place of those in workload.py")
    arguments = parser.parse_args()

    out = Path(os.environ.get("OUT", TARGET / "gpu-check")).resolve()
    out.mkdir(parents=True, exist_ok=True)
    results = Results(out / "results.txt")
    workloads = {"custom": shlex.split(arguments.workload)} if arguments.workload else BUILT_IN
    try:
        gpu = next((gpu for gpu in list_gpus() if arguments.gpu in (None, gpu.uuid)), None)
        if not gpu:
            raise NotRun(f"nvidia-smi lists no {arguments.gpu or 'GPU'}")
    except NotRun as reason:
        results.record("NOT RUN", "everything", str(reason))
        return results.conclude()

    results.say(f"{gpu.name}, {gpu.uuid}, driver {gpu.driver_version}")
    if arguments.only != "interposer":
        check_node(results, gpu, workloads)
    if arguments.only != "node":
        check_interposer(results, gpu, workloads, out)
    return results.conclude()


if __name__ == "__main__":
    sys.exit(main())
