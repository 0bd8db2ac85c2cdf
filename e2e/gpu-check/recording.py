"""Records the driver's answers to libcuda and NVML, in the format that e2e/recorder describes."""

from __future__ import annotations

import gzip
import json
import os
import subprocess
import tempfile
from pathlib import Path

from gpu import Gpu
from programs import PROGRAMS, verify_command
from results import NotRun, require


def record_one(command: list[str], path: Path) -> tuple[subprocess.CompletedProcess[str], int]:
    """Also gives the number of requests. They are saved however the program ends, since the last ones show why."""
    with tempfile.NamedTemporaryFile() as raw:
        env = {**os.environ, "LD_PRELOAD": str(PROGRAMS / "librm_recorder.so"), "RM_RECORDING": raw.name}
        try:
            done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        finally:
            lines = raw.readlines()
            path.write_bytes(gzip.compress(b"".join(lines)))
    return done, len(lines)


def record(gpu: Gpu, out: Path) -> str:
    # The probe makes a context, allocates plain and managed memory, and runs a kernel on the latter.
    commands = {"cuda": [*verify_command(gpu), "--probe=managed"], "nvml": ["nvidia-smi", "-q", f"--id={gpu.uuid}"]}
    runs = {name: record_one(command, out / f"answers-{name}.jsonl.gz") for name, command in commands.items()}
    counts = " and ".join(f"{count} requests of {name}" for name, (_, count) in runs.items())
    for name, (done, count) in runs.items():
        ending = f"{name} ended with status {done.returncode}: {done.stderr.strip()}"
        require(done.returncode == 0, f"{counts}, but {ending}")
        require(count, f"{name} made no request: {done.stdout.strip()}")
    answer = json.loads(runs["cuda"][0].stdout)
    if "Err" in answer:
        raise NotRun(f"{counts}, but those of cuda end early: {answer['Err']}")
    return counts
