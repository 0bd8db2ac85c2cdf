"""Checks the stand-in NVML's limit calls through NVIDIA's own bindings, so that it cannot share a mistake with ours.

Run it on a test node, with the driver root's library directory in LD_LIBRARY_PATH.
"""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

import pynvml  # type: ignore[import-untyped]

GIB = 1 << 30
NO_CEILING = 2**64 - 1


def set_limits(cgroup: Path, soft: int, hard: int) -> None:
    limits = pynvml.c_nvmlSetMemoryLimits_v1_t()
    limits.nameSpace, limits.softLimit, limits.hardLimit = bytes(cgroup), soft, hard
    pynvml.nvmlDeviceSetMemoryLimits_v1(pynvml.nvmlDeviceGetHandleByIndex(0), limits)


def get_limits(cgroup: Path) -> tuple[int, int, int]:
    limits = pynvml.c_nvmlGetMemoryLimits_v1_t()
    limits.nameSpace = bytes(cgroup)
    pynvml.nvmlDeviceGetMemoryLimits_v1(pynvml.nvmlDeviceGetHandleByIndex(0), limits)
    return limits.softLimit, limits.hardLimit, limits.currentUsed


def error_of(call: Callable[[], object]) -> int:
    try:
        call()
    except pynvml.NVMLError as error:
        return int(error.value)
    return int(pynvml.NVML_SUCCESS)


def main() -> None:
    cgroup = Path("/sys/fs/cgroup/bindings")
    cgroup.mkdir()
    pynvml.nvmlInit()
    device = pynvml.nvmlDeviceGetHandleByIndex(0)
    memory = pynvml.nvmlDeviceGetMemoryInfo(device, pynvml.nvmlMemory_v2)
    assert memory.total - memory.reserved == 80 * GIB
    assert pynvml.nvmlDeviceGetPciInfo(device).busId == "00000000:1A:00.0"

    assert error_of(lambda: get_limits(cgroup)) == pynvml.NVML_ERROR_NOT_SUPPORTED
    assert error_of(lambda: set_limits(cgroup, 2, 1)) == pynvml.NVML_ERROR_INVALID_ARGUMENT
    assert error_of(lambda: set_limits(cgroup, 0, memory.total + 1)) == pynvml.NVML_ERROR_INVALID_ARGUMENT
    assert error_of(lambda: set_limits(cgroup / "absent", 0, GIB)) == pynvml.NVML_ERROR_OPERATING_SYSTEM

    set_limits(cgroup, 2 * GIB, 4 * GIB)
    script = f"echo $$ >{cgroup}/cgroup.procs; exec gpu-alloc 3Gi --hold --gpu {pynvml.nvmlDeviceGetUUID(device)}"
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE) as workload:
        try:
            assert workload.stdout and b"granted" in workload.stdout.readline()
            assert get_limits(cgroup) == (2 * GIB, 4 * GIB, 3 * GIB)
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses_v2(device)
            assert [(process.pid, process.usedGpuMemory) for process in processes] == [(workload.pid, 3 * GIB)]
        finally:
            workload.kill()

    set_limits(cgroup, 0, NO_CEILING)
    assert get_limits(cgroup)[:2] == (0, NO_CEILING)

    pynvml.nvmlShutdown()
    os.setuid(65534)
    pynvml.nvmlInit()
    assert error_of(lambda: set_limits(cgroup, 0, GIB)) == pynvml.NVML_ERROR_NO_PERMISSION
    print("the bindings agree")


if __name__ == "__main__":
    main()
