"""What ``diagnose`` and ``check`` report. ``report.py`` prints it."""

from dataclasses import dataclass

MAX_EVIDENCE = 10


@dataclass(frozen=True)
class Evidence:
    file: str
    line: int  # counted from 1; 0 in a file that has no lines, such as a dump
    text: str


@dataclass(frozen=True)
class Finding:
    summary: str  # what was seen, and on which rank
    entry: str | None = None  # a page under errors/
    ranks: tuple[int, ...] = ()  # the global ranks to look at; empty when they are not shown
    evidence: tuple[Evidence, ...] = ()
    cause: str = ""  # the likely cause: a guess, kept apart from what was seen
    advice: str = ""  # one next step
    page: str = ""  # a page of the site that teaches the fix, such as tutorials/data_parallel/ddp
    partial: bool = False  # it tells of a wait, an ending or a failure, but not of what led to it
