"""Checks vramshare against a real, idle GPU, within eight minutes. Needs root, and no network or cluster.

Results go to $OUT, or else to ./gpu-check-results. Exits 0 if every check passed, 1 if one failed, and 2 if some could
not be run.
"""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from pathlib import Path

import interposer
import node
import recording
from gpu import Gpu, list_gpus
from programs import PROGRAMS, find_driver_root, use_driver
from results import NotRun, Results
from workload import BUILT_IN

SECONDS_IN_ALL = 470


def check_node(results: Results, gpu: Gpu, driver_root: Path, workloads: dict[str, list[str]]) -> None:
    results.run("discovery", node.check_discovery, driver_root)
    results.run("cgroup limit", node.check_cgroup, driver_root, gpu, results)
    if workloads:
        results.run("process list", node.check_process_list, driver_root, gpu, next(iter(workloads.values())))


def check_interposer(results: Results, gpu: Gpu, workloads: dict[str, list[str]]) -> None:
    share = results.attempt("interposer", interposer.Share, gpu)
    if not share:
        return
    results.run("verify under the interposer", share.verify, results)
    results.run("nvidia-smi shows the share", share.check_nvidia_smi)
    if workloads:
        results.run("refusal at start-up", share.check_first_refusal, next(iter(workloads.values())))
    for name, command in workloads.items():
        results.run(name, share.check_workload, command)


def find_gpu(uuid: str | None) -> Gpu:
    for gpu in list_gpus():
        if uuid in (None, gpu.uuid):
            return gpu
    raise NotRun(f"nvidia-smi lists no {uuid or 'GPU'}")


def check(results: Results, arguments: argparse.Namespace) -> None:
    if not PROGRAMS.is_dir():
        results.record("NOT RUN", "everything", f"{PROGRAMS} is missing; run what `make gpu-check-pack` makes")
        return
    driver_root = arguments.driver_root or find_driver_root()
    use_driver(driver_root)
    gpu = results.attempt("everything", find_gpu, arguments.gpu)
    if not gpu:
        return
    results.say(f"{gpu.name}, {gpu.uuid}, driver {gpu.driver_version} under {driver_root}")

    results.run("recorded answers", recording.record, gpu, results.directory)
    results.run("the GPU is kept open", node.keep_open, gpu)
    # The built-in workloads all need a context, and without one they would say nothing about limits.
    has_context = results.run("a context without a limit", node.check_context, gpu)
    workloads = {"custom": shlex.split(arguments.workload)} if arguments.workload else BUILT_IN if has_context else {}
    if arguments.only != "interposer":
        check_node(results, gpu, driver_root, workloads)
    if arguments.only != "node":
        check_interposer(results, gpu, workloads)
    # This comes last, since it can hang the GPU.
    if arguments.eviction:
        results.run("managed memory makes way", node.check_eviction, gpu, has_context)


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--gpu", metavar="UUID", help="the GPU to use; by default the first")
    parser.add_argument("--driver-root", type=Path, help="where the driver is installed; by default it is looked for")
    parser.add_argument("--only", choices=["node", "interposer"], help="run one half of the checks")
    parser.add_argument("--workload", metavar="COMMAND", help="a program to use in place of those in workload.py")
    parser.add_argument("--seconds", type=int, default=SECONDS_IN_ALL, help="a shorter time for all checks")
    parser.add_argument("--eviction", action="store_true", help="also oversubscribe the GPU, which can hang it")
    arguments = parser.parse_args()

    results = Results(Path(os.environ.get("OUT", "gpu-check-results")).resolve(), arguments.seconds)
    check(results, arguments)
    return results.conclude()


if __name__ == "__main__":
    sys.exit(main())
