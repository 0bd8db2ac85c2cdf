"""Drives a workload through the line protocol of `gpu-alloc --serve`."""

from __future__ import annotations

import os
import signal
import subprocess
from contextlib import AbstractContextManager, suppress

from gpu import Gpu
from results import Failed, NotRun, require

LIMIT = 4096
STEP = 256
# As in src/interposer/layout.rs.
PROCESS_OVERHEAD = 256


class Session(AbstractContextManager["Session"]):
    def __init__(self, command: list[str], gpu: Gpu, env: dict[str, str] | None = None) -> None:
        env = {**(env or os.environ), "CUDA_VISIBLE_DEVICES": gpu.uuid}
        self.process = subprocess.Popen(
            command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, start_new_session=True
        )

    def __exit__(self, *_: object) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        # One that is stuck in the driver must not hold up the rest.
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout=5)

    def ask(self, command: str) -> str:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(f"{command}\n".encode())
        answer: str = self.process.stdout.readline().decode().strip()
        if answer.startswith("missing"):
            raise NotRun(answer)
        if not answer or answer.startswith("error"):
            raise Failed(f"`{command}`: {answer or 'the workload ended'}")
        return answer

    def alloc(self, mib: int) -> bool:
        return self.ask(f"alloc {mib}Mi") == "granted"

    def info(self) -> tuple[int, int]:
        """Total and free."""
        _, total, _, free = self.ask("info").split()
        return int(total), int(free)

    def fill(self) -> int:
        """Allocates up to a refusal, shows that the program recovers from it, and returns what it holds."""
        held = 0
        while self.alloc(STEP):
            held += STEP
            require(held <= LIMIT, f"{held}Mi were granted under a limit of {LIMIT}Mi")
        require(held >= LIMIT // 2, f"only {held}Mi were granted under a limit of {LIMIT}Mi")
        self.ask("free")
        require(self.alloc(STEP), "memory freed after a refusal could not be allocated again")
        total, _ = self.info()
        require(LIMIT - STEP < total <= LIMIT, f"the program sees a GPU of {total}Mi under a limit of {LIMIT}Mi")
        return held
