"""The outcome of each check, printed and saved."""

from __future__ import annotations

import subprocess
from collections import Counter
from collections.abc import Callable
from pathlib import Path


class Failed(Exception):
    """The product, or an assumption that it rests on, is wrong."""


class NotRun(Exception):
    """Something that the check needs is missing."""


class NotApplicable(Exception):
    """The driver lacks the feature."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Failed(complaint)


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.counts: Counter[str] = Counter()
        path.write_text("")

    def say(self, line: str) -> None:
        print(line, flush=True)
        with self.path.open("a") as file:
            print(line, file=file)

    def record(self, verdict: str, name: str, detail: str) -> None:
        self.counts[verdict] += 1
        self.say(f"{verdict:<8}{name}: {detail}")

    def run(self, name: str, check: Callable[..., str], *arguments: object) -> None:
        """A check returns what it measured."""
        try:
            self.record("ok", name, check(*arguments))
        except NotRun as reason:
            self.record("NOT RUN", name, str(reason))
        except NotApplicable as reason:
            self.record("n/a", name, str(reason))
        except (Failed, OSError, ValueError, KeyError, subprocess.SubprocessError) as error:
            self.record("FAILED", name, str(error))

    def conclude(self) -> int:
        passed, failed, not_run = (self.counts[verdict] for verdict in ("ok", "FAILED", "NOT RUN"))
        word, status = ("FAILED", 1) if failed else ("INCOMPLETE", 2) if not_run else ("passed", 0)
        self.say(f"gpu-check {word}: {passed} ok, {failed} failed, {not_run} not run; see {self.path.parent}")
        return status
