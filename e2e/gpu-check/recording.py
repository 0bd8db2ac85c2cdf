"""Records the driver's answers to libcuda and NVML, in the format that e2e/recorder describes."""

from __future__ import annotations

import gzip
import os
import subprocess
import tempfile
from pathlib import Path

from gpu import Gpu
from programs import PROGRAMS, verify_command
from results import require


def record(gpu: Gpu, out: Path) -> str:
    # The probe makes a context, allocates plain and managed memory, and runs a kernel on the latter.
    commands = {"cuda": [*verify_command(gpu), "--probe=managed"], "nvml": ["nvidia-smi", "-q", f"--id={gpu.uuid}"]}
    counts = []
    for name, command in commands.items():
        with tempfile.NamedTemporaryFile() as raw:
            env = {**os.environ, "LD_PRELOAD": str(PROGRAMS / "librm_recorder.so"), "RM_RECORDING": raw.name}
            subprocess.run(command, env=env, capture_output=True, check=False)
            lines = raw.readlines()
        require(lines, f"{command[0]} made no request")
        (out / f"answers-{name}.jsonl.gz").write_bytes(gzip.compress(b"".join(lines)))
        counts.append(f"{len(lines)} requests of {name}")
    return " and ".join(counts)
