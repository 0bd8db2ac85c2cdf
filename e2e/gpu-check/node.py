"""The daemon's discovery, the watchdog's measure of use, and the hook's cgroup limit."""

from __future__ import annotations

import ctypes
import json
import os
import re
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from gpu import Gpu, list_gpus, nvidia_smi
from results import NotApplicable, NotRun, require
from session import LIMIT, PROCESS_OVERHEAD, Session

FIRST_BRANCH_WITH_CGROUP_LIMITS = 615


def run(command: list[str], stdin: str = "") -> str:
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120, check=False)
    require(done.returncode == 0, f"{Path(command[0]).name} failed: {done.stderr.strip()}")
    return done.stdout


def discover(daemon: Path) -> tuple[str, dict[str, Any]]:
    """The driver's version, and the GPUs by UUID."""
    found = json.loads(run([str(daemon), "discover", "--driver-root", "/"]))
    return found["driverVersion"], {gpu["uuid"]: gpu for gpu in found["gpus"]}


def mib(quantity: str | None) -> int | None:
    return None if quantity is None else int(quantity[:-2]) * {"Mi": 1, "Gi": 1024}[quantity[-2:]]


def check_discovery(daemon: Path) -> str:
    version, found = discover(daemon)
    gpus = list_gpus()
    require(set(found) == {gpu.uuid for gpu in gpus}, f"the daemon finds {sorted(found)}, unlike nvidia-smi")
    for gpu in gpus:
        ours = found[gpu.uuid]
        minor = re.search(r"Minor Number\s*: (\d+)", nvidia_smi("-q", f"--id={gpu.uuid}"))
        for field, value, expected in [
            ("driverVersion", version, gpu.driver_version),
            ("productName", ours["productName"], gpu.name),
            # nvidia-smi gives the domain eight digits.
            ("pciAddress", ours["pciAddress"].zfill(len(gpu.pci_address)), gpu.pci_address.lower()),
            ("minor", ours["minor"], int(minor[1]) if minor else None),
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


def listed_use(gpu: Gpu) -> dict[int, int]:
    """By process ID, through the call and the structure that the watchdog uses."""
    nvml, device = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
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


def check_process_list(gpu: Gpu, workload: list[str]) -> str:
    idle = gpu.used()
    with Session(workload, gpu) as session:
        require(session.alloc(LIMIT), f"{LIMIT}Mi were refused without a limit")
        used, listed = gpu.used() - idle, listed_use(gpu)
        # In a container NVML may give the host's process IDs.
        own = listed.get(session.process.pid, sum(listed.values()))
    require(LIMIT <= own and abs(own - used) <= PROCESS_OVERHEAD, f"NVML lists {listed} for {used}Mi in use")
    return f"{own}Mi listed, {used}Mi in use"


def check_cgroup(daemon: Path, hook: Path, gpu: Gpu, workload: list[str]) -> str:
    refusal = discover(daemon)[1][gpu.uuid]["cgroupRefusal"]
    if refusal:
        has_calls = int(gpu.driver_version.split(".")[0]) >= FIRST_BRANCH_WITH_CGROUP_LIMITS
        raise (NotRun if has_calls else NotApplicable)(refusal)
    cgroup = Path(f"/sys/fs/cgroup/vramshare-gpu-check-{os.getpid()}")
    cgroup.mkdir()
    try:
        # The workload touches the GPU only when first asked, by when it is in its cgroup.
        with Session(workload, gpu) as session, tempfile.TemporaryDirectory() as bundle:
            (cgroup / "cgroup.procs").write_text(str(session.process.pid))
            config = {"process": {"env": [f"NVIDIA_GPU_MEMORY_LIMIT={LIMIT}"]}}
            Path(bundle, "config.json").write_text(json.dumps(config))
            state = json.dumps({"pid": session.process.pid, "bundle": bundle})
            run([str(hook), "apply-cuda-memory-limits", "--gpu-id", gpu.uuid, "--driver-root", "/"], state)
            granted, listed = session.fill(), sum(listed_use(gpu).values())
            require(listed <= LIMIT + PROCESS_OVERHEAD, f"NVML lists {listed}Mi under a limit of {LIMIT}Mi")
            return f"{granted}Mi of {LIMIT}Mi granted, {listed}Mi listed"
    finally:
        cgroup.rmdir()
