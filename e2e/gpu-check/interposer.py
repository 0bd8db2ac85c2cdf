"""libvramshare.so under real programs, with its files laid out as src/interposer/layout.rs describes."""

from __future__ import annotations

import os
import struct
from pathlib import Path

from gpu import Gpu
from mounts import make_private_directory
from programs import PROGRAMS, run_verify, verify_command
from results import NotRun, Results, require
from session import LIMIT, PROCESS_OVERHEAD, STEP, Session

ROOT = Path("/.vramshare")
LEDGER_BYTES = 8192
EXPORTS_BYTES = 696296


class Share:
    def __init__(self, gpu: Gpu) -> None:
        free = gpu.memory("free")
        if free is None or free < 2 * LIMIT:
            raise NotRun(f"the GPU must report {2 * LIMIT}Mi free")
        self.gpu = gpu
        make_private_directory(ROOT)

    def file(self, name: str) -> Path:
        path = ROOT / self.gpu.uuid / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        return path

    def set_limit(self, mib: int) -> None:
        # Running processes have the file mapped, so it is overwritten and never truncated.
        with self.file("limit").open("r+b") as file:
            file.write(b"VRAMLIM1" + struct.pack("<Q", mib << 20))

    def reset(self, limit: int = LIMIT) -> dict[str, str]:
        """Returns the environment of a limited program."""
        self.set_limit(limit)
        # The request and the limit, which are equal for a fixed share.
        self.file("limit.bounds").write_bytes(b"VRAMBND1" + struct.pack("<QQ", limit << 20, limit << 20))
        self.file("ledger").write_bytes(bytes(LEDGER_BYTES))
        self.file("ledger.exports").write_bytes(bytes(EXPORTS_BYTES))
        return {**os.environ, "LD_PRELOAD": str(PROGRAMS / "libvramshare.so")}

    def charged(self) -> int:
        """What the ledger holds for allocations, in the one process that has made any."""
        slots: tuple[int, ...] = struct.unpack(f"<{LEDGER_BYTES // 8}Q", self.file("ledger").read_bytes())[1:]
        return max((sum(slots) >> 20) - PROCESS_OVERHEAD, 0)

    def verify(self, results: Results) -> str:
        return run_verify(verify_command(self.gpu), self.reset(), results, "interposer")

    def check_nvidia_smi(self) -> str:
        total = self.gpu.memory("total", self.reset())
        require(total == LIMIT, f"it shows {total}Mi under a limit of {LIMIT}Mi")
        return f"{total}Mi"

    def check_first_refusal(self, workload: list[str]) -> str:
        with Session(workload, self.gpu, self.reset(PROCESS_OVERHEAD)) as session:
            require(not session.alloc(STEP), "memory was granted with no room for it")
            self.set_limit(LIMIT)
            require(session.alloc(STEP), "the program did not recover when its limit rose")
        return "out of memory, then granted when the limit rose"

    def check_workload(self, workload: list[str]) -> str:
        idle = self.gpu.used()
        with Session(workload, self.gpu, self.reset()) as session:
            held = session.fill()
            used, charged = self.gpu.used() - idle, self.charged()
        figures = f"{held}Mi granted, {charged}Mi charged, {used}Mi in use: {used - charged}Mi uncharged"
        require(charged >= held, f"the ledger misses what the program holds; {figures}")
        require(used - charged <= PROCESS_OVERHEAD, f"{PROCESS_OVERHEAD}Mi per process is too little; {figures}")
        require(charged - used < STEP, f"the ledger holds what the driver has freed; {figures}")
        return figures
