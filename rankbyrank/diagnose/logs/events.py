"""Events, and the bounded record of them that one file leaves."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from rankbyrank.diagnose.logs.rules import RE, Phrase

MOST_KEPT = 8192  # different events from the start of a file, and as many from its end
_MORE_CAUSES = 256  # from between those, where thousands of victims would crowd them out
VOICES = ("wait", "status", "lost", "symptom")  # the roles that show a rank was not silent
AGENT = ("closed", "signal", "agent", "node")  # the roles of lines that only a launcher prints
LAUNCHES = ("agent", "node")  # and of those that it prints as it starts
FACTS = ("row", "closed", "agent", "node", "warning")  # these explain others, and are no failure
Labels = dict[str, str]


class Doubt(IntEnum):
    """How likely it is that the job carried on."""

    NONE = 0  # a launcher, a scheduler or the C++ runtime said that a process ended
    UNCAUGHT = 1  # a traceback from the top of the program
    LOGGED = 2  # an error that the script may have caught and printed
    HANDLED = 3  # one that it says it retries or skips
    HARMLESS = 4


@dataclass(slots=True)
class Event:
    """Mutable, since an exception arrives a line at a time and its rank may be learnt last."""

    role: str
    file: str
    line: int
    text: str
    doubt: Doubt
    progress: int  # the lines of progress before it, in its file
    labels: dict[str, str]  # who: the groups of its prefixes, and `said` or `pid` from its text
    fields: dict[str, str] = field(default_factory=dict)  # the groups of its rule
    entry: str = ""
    phrase: Phrase | None = None
    message: str = ""
    raised: bool = False
    detail: str = ""  # the line that the message leads on to
    notice: str = ""  # a logger's line about it, above its traceback
    place: str = ""  # the last frame in the reader's own code
    call: str = ""  # the collective that it came from, or a library's function that runs some
    delayed: bool = False  # a loader's worker works ahead, so the job stops some steps later
    threaded: bool = False  # it ended a thread other than the main one
    launching: bool = False  # it ended a launcher, such as torchrun, and no rank
    traced: bool = False  # the log has its traceback from the first line
    tangled: bool = False  # its traceback's lines alternate with another's
    relayed: bool = False  # it may be another rank's, and the line that would say so is cut off
    table: tuple[str, ...] = ()  # a value for each rank, if the message lists them
    context: tuple[tuple[int, str], ...] = ()  # more lines to quote
    copies: int = 1
    rank: int | None = None
    since: int = 0  # it came between these two times, where the lines around it give any
    by: int = 0

    @property
    def source(self) -> tuple[str, str, str]:
        return _source(self.file, self.labels)

    @property
    def process(self) -> tuple[object, str | None]:
        """The one that a launcher's line is about."""
        return self.source, self.fields.get("pid")

    @property
    def bare(self) -> bool:
        """Nothing says which process printed it. A prefix may name its node."""
        return self.rank is None and self.labels.keys() <= {"node", "task"}

    @property
    def prefixed(self) -> bool:
        """As by torch, on a fatal error. A checkpoint's error gives its rank even if caught."""
        return bool(RE.rank.search(self.text)) if "owner" in self.labels else "rank" in self.labels

    @property
    def of_library(self) -> bool:
        """A library caught it, or lost a thread to it. It has none of the reader's frames."""
        printed = self.role == "cause" and self.traced and self.doubt == Doubt.LOGGED
        return printed and not (self.place or self.entry or self.delayed or self.prefixed)

    @property
    def broken(self) -> bool:
        """A collective failed."""
        return self.role in ("wait", "lost") and bool(RE.gloo.search(self.text) or self.call)

    @property
    def origin(self) -> tuple[str, str]:
        """The reader's line that raised it, and the kind of exception."""
        return self.place, self.message.split(":")[0]

    @property
    def time(self) -> int:
        """In seconds, with no year and 31 days to a month. 0 if the line has none."""
        found = RE.time.search(self.text)
        month, day, hour, minute, second = map(int, found.groups()) if found else (0,) * 5
        return (((month * 31 + day) * 24 + hour) * 60 + minute) * 60 + second

    def before(self, other: "Event") -> bool:
        if self.file == other.file:
            return self.line < other.line
        return 0 < (self.by or self.time) < (other.since or other.time)


def bound_times(events: list[Event]) -> None:
    """A traceback has no time of its own, so the launcher's lines on its node lend it theirs."""
    timed = [(event, event.time) for event in events]
    last, following = dict[object, int](), dict[object, int]()
    for event, time in timed:
        event.since = last[event.source] = time or last.get(event.source, 0)
    for event, time in reversed(timed):
        event.by = following[event.source] = time or following.get(event.source, 0)


class Introduction(NamedTuple):
    """A line that gives a process's rank, as most programs print at the start."""

    file: str
    labels: tuple[tuple[str, str], ...]
    rank: int
    size: int  # or 0
    pid: str  # these three may be empty
    host: str
    local: str

    @property
    def source(self) -> tuple[str, str, str]:
        return _source(self.file, dict(self.labels))


def _source(file: str, labels: Labels) -> tuple[str, str, str]:
    """As near as the log comes to naming the node."""
    return file, labels.get("node", ""), labels.get("task", "")


@dataclass
class Record:
    """Of an event that repeats, it keeps the first and the latest."""

    name: str
    progress: int = 0
    turns: set[int] = field(default_factory=set)  # its last lines of a loop in words of its own
    taken: int = 0  # lines that needed a close reading, most of them errors
    finish: int = 0  # the last line that says that the work is done
    completed: bool = False  # so Slurm's record says
    other_jobs: tuple[int, str] | None = None  # a failure in its table of several jobs
    restart: tuple[int, int] = (0, 0)  # the last line that speaks of one, and the progress there
    resumed: int = 0  # the last such line, or launch, after which steps look like those before it
    tail: str = ""  # its last lines
    end: int = 1  # and the number of the last
    world: int = 0
    nodes: int = 0
    roster: set[Introduction] = field(default_factory=set)
    skimmed: bool = False  # some victims' lines were passed over, or cut off its start
    warnings: dict[str, tuple[int, str]] = field(default_factory=dict)  # the first of each entry
    _first: dict[object, Event] = field(default_factory=dict)
    _latest: OrderedDict[object, Event] = field(default_factory=OrderedDict)

    def add(self, key: object, event: Event) -> None:
        room = MOST_KEPT + _MORE_CAUSES * (event.role == "cause" and event.doubt < Doubt.LOGGED)
        if key not in self._first and len(self._first) < room:
            self._first[key] = event
            return
        if (replaced := self._latest.pop(key, None)) and replaced.progress == event.progress:
            event.copies += replaced.copies
        self._latest[key] = event
        if len(self._latest) > MOST_KEPT:
            key, dropped = self._latest.popitem(last=False)
            self.skimmed |= dropped.role in VOICES and key not in self._first

    def last_rows(self) -> list[tuple[int, str]]:
        """Numbered, and as a terminal is left showing them once a progress bar has redrawn them."""
        rows = [row.rstrip("\r").rpartition("\r")[2][:1000] for row in self.tail.split("\n")]
        return list(enumerate(rows, self.end - len(rows) + 1))

    def finishes(self) -> list[int]:
        """The numbers of its last lines that say that the work is done."""
        return [number for number, row in self.last_rows() if RE.finish.search(row)]

    def is_step(self, number: int, row: str) -> bool:
        return number in self.turns or bool(RE.progress.search(row))

    @cached_property
    def step_row(self) -> str:
        """Its last step's line, if not that of a best loss. Ask only once the file is read."""
        steps = (row for n, row in reversed(self.last_rows()) if self.is_step(n, row))
        return next(
            (row for row in steps if RE.out_of.search(row) or not RE.sums_up.search(row)), ""
        )

    def events(self) -> list[Event]:
        return sorted([*self._first.values(), *self._latest.values()], key=lambda e: e.line)


def grouped(events: Iterable[Event], key: Callable[[Event], str]) -> dict[str, list[Event]]:
    alike: dict[str, list[Event]] = {}
    for event in events:
        alike.setdefault(key(event), []).append(event)
    return alike
