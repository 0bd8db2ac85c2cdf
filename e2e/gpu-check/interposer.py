"""libvramshare.so under real programs, with its files laid out as src/interposer/layout.rs describes."""

from __future__ import annotations

import os
import re
import shutil
import struct
from pathlib import Path

from gpu import Gpu, list_gpus
from mounts import make_private_directory
from results import NotRun, require
from session import LIMIT, PROCESS_OVERHEAD, STEP, Session
from workload import command_for

ROOT = Path("/opt/vramshare")
LEDGER_BYTES = 8192
ALLOCATING_REQUEST = re.compile(r"ioctl\(\w+, 0x(?:ffffffff)?(?:c030462b|c020462b|c0b8464a)\b")


class Share:
    def __init__(self, gpu: Gpu, library: Path, tracer: Path, out: Path) -> None:
        free = gpu.memory("free")
        if free is None or free < 2 * LIMIT:
            raise NotRun(f"the GPU must report {2 * LIMIT}Mi free")
        self.gpu, self.library, self.tracer, self.out = gpu, library, tracer, out
        self.raw_trace = ROOT / "trace"
        # Every GPU gets the limit, so that a replay need not know which of them a trace's device is.
        self.uuids = [each.uuid for each in list_gpus()]
        make_private_directory(ROOT)

    def file(self, uuid: str, kind: str) -> Path:
        root = Path("/").stat()
        path = ROOT / uuid / kind / f"{root.st_dev}-{root.st_ino}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        return path

    def set_limit(self, mib: int) -> None:
        for uuid in self.uuids:
            # Running processes have the file mapped, so it is overwritten and never truncated.
            with self.file(uuid, "limits").open("r+b") as file:
                file.write(b"VRAMLIM1" + struct.pack("<Q", mib << 20))

    def reset(self, limit: int = LIMIT) -> dict[str, str]:
        """Returns the environment of a limited, traced program."""
        self.set_limit(limit)
        for uuid in self.uuids:
            self.file(uuid, "ledgers").write_bytes(bytes(LEDGER_BYTES))
        self.raw_trace.write_text("")
        return {**os.environ, "LD_PRELOAD": f"{self.tracer}:{self.library}", "RM_TRACE": str(self.raw_trace)}

    def charged(self) -> int:
        """What the ledger holds for allocations, in the one process that has made any."""
        ledger = self.file(self.gpu.uuid, "ledgers").read_bytes()
        slots: tuple[int, ...] = struct.unpack(f"<{LEDGER_BYTES // 8}Q", ledger)[1:]
        return max((sum(slots) >> 20) - PROCESS_OVERHEAD, 0)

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

    def check_against_strace(self, workload: list[str]) -> str:
        if not shutil.which("strace"):
            raise NotRun("strace is missing")
        log = self.out / "strace.txt"
        with Session(
            ["strace", "-f", "-o", str(log), "-e", "trace=ioctl", "-e", "raw=ioctl", *workload], self.gpu, self.reset()
        ) as session:
            require(session.alloc(STEP), "the first allocation was refused")
        by_kernel = len(ALLOCATING_REQUEST.findall(log.read_text()))
        by_library = self.raw_trace.read_text().count("# request")
        require(
            0 < by_library == by_kernel, f"the kernel saw {by_kernel} allocating requests, the library {by_library}"
        )
        return f"{by_kernel} allocating requests"

    def check_workload(self, name: str, workload: list[str]) -> str:
        idle = self.gpu.used()
        try:
            with Session(workload, self.gpu, self.reset()) as session:
                held = session.fill()
                used, charged = self.gpu.used() - idle, self.charged()
        finally:
            self.save_trace(name)
        figures = f"{held}Mi granted, {charged}Mi charged, {used}Mi in use: {used - charged}Mi uncharged"
        require(charged >= held, f"the ledger misses what the program holds; {figures}")
        require(used - charged <= PROCESS_OVERHEAD, f"{PROCESS_OVERHEAD}Mi per process is too little; {figures}")
        require(charged - used < STEP, f"the ledger holds what the driver has freed; {figures}")
        return figures

    def measure_managed_memory(self) -> str:
        idle = self.gpu.used()
        with Session(command_for("cuda-managed"), self.gpu, self.reset()) as session:
            require(session.alloc(LIMIT // 2), "the allocation was refused")
            return f"{LIMIT // 2}Mi touched, {self.charged()}Mi charged, {self.gpu.used() - idle}Mi in use"

    def save_trace(self, name: str) -> None:
        lines = [line for line in self.raw_trace.read_text().splitlines() if not line.startswith("#")]
        if lines:
            header = [f"# limit {LIMIT << 20}", f"# {name} on {self.gpu.name}, driver {self.gpu.driver_version}"]
            (self.out / f"{name}.trace").write_text("\n".join([*header, *lines, ""]))
