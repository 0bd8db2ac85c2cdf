"""GPUs as nvidia-smi sees them. Amounts are MiB, here and in the other modules."""

from __future__ import annotations

import re
import subprocess
import time
from dataclasses import dataclass

from results import NotRun


def nvidia_smi(*arguments: str, env: dict[str, str] | None = None) -> str:
    try:
        done = subprocess.run(
            ["nvidia-smi", *arguments], env=env, capture_output=True, text=True, timeout=60, check=False
        )
    except FileNotFoundError:
        raise NotRun("nvidia-smi is missing") from None
    if done.returncode:
        raise NotRun(f"nvidia-smi failed: {(done.stdout + done.stderr).strip()}")
    return done.stdout


def query(fields: str, *arguments: str, env: dict[str, str] | None = None) -> list[list[str]]:
    text = nvidia_smi(f"--query-gpu={fields}", "--format=csv,noheader,nounits", *arguments, env=env)
    return [line.split(", ") for line in text.splitlines()]


@dataclass
class Gpu:
    uuid: str
    name: str
    pci_address: str
    driver_version: str

    def minor(self) -> int | None:
        found = re.search(r"Minor Number\s*: (\d+)", nvidia_smi("-q", f"--id={self.uuid}"))
        return int(found[1]) if found else None

    def memory(self, figure: str, env: dict[str, str] | None = None) -> int | None:
        """`total`, `reserved`, `used` or `free`; None where the GPU reports none."""
        [[text]] = query(f"memory.{figure}", f"--id={self.uuid}", env=env)
        return int(text) if text.isdigit() else None

    def used(self) -> int:
        """Waits for a steady figure, since the driver frees a dead process's memory late."""
        previous = None
        for _ in range(50):
            used = self.memory("used")
            if used is None:
                raise NotRun("this GPU does not report its memory")
            if used == previous:
                return used
            previous = used
            time.sleep(0.05)
        raise NotRun("the GPU is not idle")


def list_gpus() -> list[Gpu]:
    return [Gpu(*row) for row in query("uuid,name,pci.bus_id,driver_version")]
