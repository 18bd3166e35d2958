"""What a run leaves behind. Pages, terminal output and test verdicts are functions of this."""

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

UNKNOWN_BACKEND = "an unknown backend"
EXIT_LINE = "(pid: 0)"  # in the line that stands in for torchrun's report, which no rank printed
SHARED_GPU_NOTE = (
    "all ranks shared one card, which shows nothing about NVLink, speed or picking the wrong GPU."
)


@dataclass(frozen=True)
class Figure:
    rank: int
    png: bytes
    alt: str


@dataclass(frozen=True)
class CellOutput:
    texts: tuple[str, ...]  # one for each process, in rank order
    figures: tuple[Figure, ...] = ()


@dataclass(frozen=True)
class Stamp:
    torch: str
    backend: str
    device: str
    ranks: int
    seconds: float
    shared_gpu: bool = False  # all ranks were on one card


@dataclass(frozen=True)
class Fault:
    kind: Literal["raised", "exited", "killed", "hung", "not-started"]
    message: str  # for people; the first line names the rank, the file and the line
    rank: int | None = None
    line: int | None = None  # the innermost line of the page itself
    exception: str = ""  # the class name, if one was raised
    detail: str = ""  # the traceback, or a dead rank's last output
    summary: str = ""  # the exception without its traceback
    exit_code: int | None = None  # of a rank that exited or, if negative, was killed
    apart: tuple[int, ...] = ()  # at a deadline, the few that were not in the others' collective
    others: tuple["Fault", ...] = ()  # what other ranks raised, unless for the loss of a peer

    @property
    def headline(self) -> str:
        """The message without the traceback."""
        return self.message.removesuffix(self.detail).strip() if self.exception else self.message


@dataclass(frozen=True)
class Result:
    cells: tuple[CellOutput, ...]
    stamp: Stamp
    fault: Fault | None = None
    leftovers: tuple[str, ...] = ()  # the programs that outlived a reader's script, and were ended

    def text(self, rank: int) -> str:
        """All that one rank printed."""
        return "".join(cell.texts[rank] for cell in self.cells)

    def logs(self, printed: bool = True) -> list[tuple[str, list[str]]]:
        """For a diagnosis: each rank's output as torchrun would log it, the rank at fault first.

        They stay apart, or another rank's steps would seem to come after the error. Without
        ``printed``, only the tracebacks that ended ranks are kept.
        """
        fault, count = self.fault, len(self.cells[0].texts) if self.cells else 0
        culprit = fault.rank if fault else None
        faults = (fault, *fault.others) if fault else ()
        tracebacks = {each.rank: each.detail for each in faults if each.exception}
        logs: list[tuple[str, list[str]]] = []
        for rank in sorted(range(max(count, 1)), key=lambda rank: rank != culprit):
            prefix = f"[rank{rank}]: " if count > 1 else ""
            said = [s * (printed or s.startswith(prefix)) for s in self.text(rank).splitlines()]
            said += tracebacks.get(rank, "").splitlines()
            lines = [prefix + line.removeprefix(prefix) for line in said]
            if fault and fault.exit_code and not logs:
                lines.append(
                    f"failed (exitcode: {fault.exit_code}) local_rank: {culprit} {EXIT_LINE}"
                )
                lines.append("nnodes=1")  # so that local rank is a global one
            name = f"rank {rank}'s output" if count > 1 else "the run's output"
            logs.append((name, ["".join(f"{line}\n" for line in lines)]))
        return logs


def describe(stamp: Stamp, driver: bool) -> str:
    ranks = f"{stamp.ranks} rank{'s' * (stamp.ranks > 1)}"
    if driver:
        ranks = f"jobs of up to {ranks}" if stamp.ranks > 1 else "one process"
    backend = "" if stamp.backend == "none" else f" with {stamp.backend}"
    device = f"one shared {stamp.device}" if stamp.shared_gpu else stamp.device
    return f"{ranks} on {device}{backend}, torch {stamp.torch}, {stamp.seconds:.1f} s"


def jobs_backend(cells: Iterable[CellOutput]) -> str:
    """The backend that a driver page's jobs report. One job on gloo outweighs any on NCCL."""
    output = "\n".join(text for cell in cells for text in cell.texts)
    named = re.findall(r"\bbackend (gloo|nccl)\b", output)
    return "gloo" if "gloo" in named else "nccl" if named else UNKNOWN_BACKEND


def merge(texts: Sequence[str]) -> list[tuple[tuple[int, ...], str]]:
    """Group the ranks that printed the same text, leaving out the silent ones."""
    groups: dict[str, list[int]] = {}
    for rank, text in enumerate(texts):
        if text.strip():
            groups.setdefault(text.strip("\n"), []).append(rank)
    return [(tuple(ranks), text) for text, ranks in groups.items()]


def label(ranks: Iterable[int]) -> str:
    """Name a set of ranks: "rank 1", "ranks 0-3", "ranks 0, 2"."""
    ordered = sorted(ranks)
    spans = []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        spans.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(spans)
