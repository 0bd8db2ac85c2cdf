"""The outcome of each check, printed and saved."""

from __future__ import annotations

import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

SECONDS_FOR_ONE = 90

T = TypeVar("T")


class Failed(Exception):
    """The product, or an assumption that it rests on, is wrong."""


class NotRun(Exception):
    """Something that the check needs is missing."""


class NotApplicable(Exception):
    """The driver lacks the feature."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Failed(complaint)


def give_up(*_: object) -> None:
    raise NotRun("it ran out of time")


class Results:
    def __init__(self, directory: Path, seconds: int) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.path = directory / "results.txt"
        self.deadline = time.monotonic() + seconds
        self.counts: Counter[str] = Counter()
        self.path.write_text("")
        signal.signal(signal.SIGALRM, give_up)

    def say(self, line: str) -> None:
        print(line, flush=True)
        with self.path.open("a") as file:
            print(line, file=file)

    def record(self, verdict: str, name: str, detail: str) -> None:
        self.counts[verdict] += 1
        self.say(f"{verdict:<8}{name}: {detail}")

    def in_time(self, work: Callable[..., T], *arguments: object) -> T:
        seconds = min(SECONDS_FOR_ONE, self.deadline - time.monotonic())
        if seconds < 1:
            raise NotRun("no time is left")
        # The alarm repeats, since cleaning up waits for a child, and one that is stuck in the driver never ends.
        signal.setitimer(signal.ITIMER_REAL, seconds, 1)
        try:
            return work(*arguments)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def attempt(self, name: str, work: Callable[..., T], *arguments: object) -> T | None:
        """Returns what the work gives, or records why it gave nothing."""
        try:
            return self.in_time(work, *arguments)
        except (NotRun, subprocess.TimeoutExpired) as reason:
            self.record("NOT RUN", name, str(reason))
        except NotApplicable as reason:
            self.record("n/a", name, str(reason))
        except (Failed, OSError, ValueError, KeyError, subprocess.SubprocessError) as error:
            self.record("FAILED", name, str(error))
        return None

    def run(self, name: str, check: Callable[..., str], *arguments: object) -> bool:
        """A check returns what it measured. Says whether it passed."""
        detail = self.attempt(name, check, *arguments)
        if detail is not None:
            self.record("ok", name, detail)
        return detail is not None

    def conclude(self) -> int:
        passed, failed, not_run = (self.counts[verdict] for verdict in ("ok", "FAILED", "NOT RUN"))
        word, status = ("FAILED", 1) if failed else ("INCOMPLETE", 2) if not_run else ("passed", 0)
        self.say(f"gpu-check {word}: {passed} ok, {failed} failed, {not_run} not run; see {self.directory}")
        return status
