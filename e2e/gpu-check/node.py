"""The daemon's discovery, the watchdog's measure of use, and the hook's cgroup limit."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import shlex
import struct
import tempfile
from pathlib import Path
from typing import Any

from gpu import Gpu, list_gpus
from programs import NOISE, PROGRAMS, VRAMSHARE, library_directories, mib, run, run_verify, verify_command
from results import NotApplicable, NotRun, Results, require
from session import LIMIT, PROCESS_OVERHEAD, STEP, Session
from workload import command_for

FIRST_BRANCH_WITH_CGROUP_LIMITS = 615


def has_cgroup_limits(gpu: Gpu) -> bool:
    return int(gpu.driver_version.split(".")[0]) >= FIRST_BRANCH_WITH_CGROUP_LIMITS


def keep_open(gpu: Gpu) -> str:
    """Until this process ends. Without persistence mode, each program would wait for the GPU to start anew."""
    if has_cgroup_limits(gpu):
        raise NotApplicable("from r615 that would hide a limit that vanishes when the GPU's last user closes it")
    path = f"/dev/nvidia{gpu.minor()}"
    try:
        os.open(path, os.O_RDWR)
    except OSError as error:
        raise NotRun(str(error)) from error
    return path


def discover(driver_root: Path, prefix: list[str]) -> tuple[str, dict[str, Any]]:
    """The driver's version, and the GPUs by UUID."""
    found = json.loads(run([*prefix, VRAMSHARE, "discover", f"--driver-root={driver_root}"]))
    return found["driverVersion"], {gpu["uuid"]: gpu for gpu in found["gpus"]}


def check_context(gpu: Gpu) -> str:
    answer = json.loads(run([*verify_command(gpu), "--probe=context"]))
    if "Err" in answer:
        raise NotRun(f"{answer['Err']}; so no workload that needs one is run")
    return f"it takes {answer['Ok']}"


def check_discovery(driver_root: Path) -> str:
    version, found = discover(driver_root, [])
    gpus = list_gpus()
    require(set(found) == {gpu.uuid for gpu in gpus}, f"the daemon finds {sorted(found)}, unlike nvidia-smi")
    for gpu in gpus:
        ours = found[gpu.uuid]
        # nvidia-smi gives the domain eight digits, and no address at all where /sys does not show the GPU.
        address = ours["pciAddress"].zfill(len("00000000:1a:00.0"))
        for field, value, expected in [
            ("driverVersion", version, gpu.driver_version),
            ("productName", ours["productName"], gpu.name),
            ("pciAddress", address, address if gpu.pci_address.startswith("[") else gpu.pci_address.lower()),
            ("minor", ours["minor"], gpu.minor()),
        ]:
            require(value == expected, f"{field} of {gpu.uuid} is {value}, and {expected} by nvidia-smi")
        total = gpu.memory("total")
        usable = total and total - (gpu.memory("reserved") or 0)
        for field, expected_mib in [("total", total), ("usable", usable)]:
            amount = mib(ours[field])
            # nvidia-smi rounds each figure by itself.
            agrees = abs(amount - expected_mib) <= 2 if amount and expected_mib else amount == expected_mib
            require(agrees, f"{field} of {gpu.uuid} is {amount}Mi, and {expected_mib}Mi by nvidia-smi")
    return f"{len(gpus)} GPUs agree with nvidia-smi"


def listed_use(driver_root: Path, gpu: Gpu) -> dict[int, int]:
    """By process ID, through the call and the structure that the watchdog uses."""
    # This process started before the loader's path was set.
    directory = next(iter(library_directories(driver_root)), Path())
    nvml, device = ctypes.CDLL(str(directory / "libnvidia-ml.so.1")), ctypes.c_void_p()
    entry, count = struct.Struct("IQII"), ctypes.c_uint(128)
    entries = ctypes.create_string_buffer(entry.size * count.value)
    status = (
        nvml.nvmlInit_v2()
        or nvml.nvmlDeviceGetHandleByUUID(gpu.uuid.encode(), ctypes.byref(device))
        or nvml.nvmlDeviceGetComputeRunningProcesses_v2(device, ctypes.byref(count), entries)
    )
    nvml.nvmlShutdown()
    require(status == 0, f"NVML answers {status}")
    return {pid: used >> 20 for pid, used, _, _ in list(entry.iter_unpack(entries))[: count.value]}


def check_process_list(driver_root: Path, gpu: Gpu, workload: list[str]) -> str:
    idle = gpu.used()
    with Session(workload, gpu) as session:
        require(session.alloc(LIMIT), f"{LIMIT}Mi were refused without a limit")
        used, listed = gpu.used() - idle, listed_use(driver_root, gpu)
        # In a container NVML may give the host's process IDs.
        own = listed.get(session.process.pid, sum(listed.values()))
    require(LIMIT <= own and abs(own - used) <= PROCESS_OVERHEAD, f"NVML lists {listed} for {used}Mi in use")
    return f"{own}Mi listed, {used}Mi in use"


def check_eviction(gpu: Gpu, has_context: bool) -> str:
    """A claim's request is safe from a neighbour's managed memory only if the driver evicts that."""
    if not has_context:
        raise NotRun("it needs a context")
    with Session(command_for("cuda-linear"), gpu) as owner, Session(command_for("cuda-managed"), gpu) as neighbour:
        require(owner.alloc(STEP) and neighbour.alloc(STEP), "the first allocations were refused")
        _, free = owner.info()
        managed = min(LIMIT, free // 2)
        require(neighbour.alloc(managed), "managed memory was refused")
        _, left = owner.info()
        figures = f"{managed}Mi of it lowered the free figure from {free}Mi to {left}Mi"
        require(free - left >= managed - NOISE, f"{figures}, so not all of it is on the GPU to be evicted")
        require(owner.alloc(free - 2 * STEP), f"{figures}, and could not be evicted")
        return f"{figures}, and was evicted"


def check_cgroup(driver_root: Path, gpu: Gpu, results: Results) -> str:
    if not has_cgroup_limits(gpu):
        raise NotApplicable("the driver is older than r615")
    cgroup = Path(f"/sys/fs/cgroup/vramshare-gpu-check-{os.getpid()}")
    try:
        cgroup.mkdir()
    except OSError as error:
        raise NotRun(f"cannot make a cgroup: {error}") from error
    try:
        join = f"echo $$ >{cgroup}/cgroup.procs"
        refusal = discover(driver_root, ["sh", "-c", f'{join} && exec "$@"', "sh"])[1][gpu.uuid]["cgroupRefusal"]
        if refusal:
            raise NotRun(refusal)
        with tempfile.TemporaryDirectory() as bundle:
            config = {"process": {"env": [f"NVIDIA_GPU_MEMORY_LIMIT={LIMIT}"]}}
            Path(bundle, "config.json").write_text(json.dumps(config))
            hook = [str(PROGRAMS / "vramshare-hook"), "apply-cuda-memory-limits", f"--gpu-id={gpu.uuid}"]
            hook.append(f"--driver-root={driver_root}")
            # The hook has ended before CUDA starts, as in a container.
            script = f"""{join} && printf '{{"pid": %s, "bundle": "%s"}}' $$ "$0" | {shlex.join(hook)} && exec "$@" """
            return run_verify(["sh", "-c", script, bundle, *verify_command(gpu)], None, results, "cgroup")
    finally:
        # A probe that timed out may still be in it, which must not hide why the check ended.
        with contextlib.suppress(OSError):
            (cgroup / "cgroup.kill").write_text("1")
            cgroup.rmdir()
