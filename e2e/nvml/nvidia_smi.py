"""Answers gpu-check's questions to nvidia-smi about the first GPU, through NVIDIA's Python bindings."""

import sys

import pynvml  # type: ignore[import-untyped]


def main() -> None:
    pynvml.nvmlInit()
    device = pynvml.nvmlDeviceGetHandleByIndex(0)
    if sys.argv[1] == "-q":
        print(f"Minor Number : {pynvml.nvmlDeviceGetMinorNumber(device)}")
        return
    memory = pynvml.nvmlDeviceGetMemoryInfo(device, version=pynvml.nvmlMemory_v2)
    fields = {
        "uuid": pynvml.nvmlDeviceGetUUID(device),
        "name": pynvml.nvmlDeviceGetName(device),
        "pci.bus_id": pynvml.nvmlDeviceGetPciInfo(device).busId,
        "driver_version": pynvml.nvmlSystemGetDriverVersion(),
        **{f"memory.{figure}": str(getattr(memory, figure) >> 20) for figure in ("total", "reserved", "used")},
    }
    print(", ".join(fields[name] for name in sys.argv[1].removeprefix("--query-gpu=").split(",")))


if __name__ == "__main__":
    main()
