"""Puts the files' events together: what each signal means, and what the job survived."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rankbyrank.diagnose.logs import attempts, epilogue, excuses, lines, ranks, ray
from rankbyrank.diagnose.logs.caught import shared, survived_all
from rankbyrank.diagnose.logs.events import FACTS, Doubt, Event, Record, bound_times
from rankbyrank.diagnose.logs.rules import DATA, RE

_Log = tuple[Record, list[Event]]
_SIGNALS = {
    name: number
    for number, signal in DATA["signals"].items()
    for name in (number, *signal["names"])
}


@dataclass(frozen=True)
class Job:
    events: list[Event]  # of its last attempt
    earlier: list[Event]  # of the attempts before a restart
    chained: bool  # the last one is a script's next program, so the earlier failure comes first
    size: ranks.Size
    skimmed: bool  # some victims' lines are missing, so a rank's silence proves nothing
    launched: list[Event]  # what torchrun said of its processes, whether or not they failed
    nodes: list[Event]  # the line with which DeepSpeed's launcher starts on each
    survived: list[Event]  # errors and warnings that ended no process, but may explain a later one
    overtaken: list[Event]  # errors among `events` that steps follow in the log
    caught: list[Event]  # errors that would pass for failures, had the job not seemed to go on
    records: Sequence[Record]


def assemble(records: Sequence[Record]) -> Job:
    logs = _without_copies([(record, ray.unfold(record.events())) for record in records])
    everything = [event for _, events in logs for event in events]
    size = ranks.assign(records, everything)
    bound_times(everything)
    logs = _without_quotes(logs)
    _read_signals(everything)
    epilogue.drop(logs)
    old_files = _old_files(records)
    again = bool(old_files) or any(attempts.picks_up(r) for r, events in logs if not events)
    ended_well = _ended_well(logs)
    finished = {RE.stream.sub("", record.name) for record in records if record.finish}
    completed = any(record.completed for record in records)
    now, earlier, passed, chained = list[Event](), list[Event](), list[Event](), False
    for record, facts in logs:
        ignored = excuses.ignored(record, facts)
        events = [e for e in facts if e.role not in FACTS and id(e) not in ignored]
        tidied = excuses.tidied_up(record, events, completed)
        if tidied or excuses.finished_anyway(record, events, finished):
            continue
        start = attempts.last_start(record, events, facts, again or record.name in ended_well)
        unsurvived = list(attempts.unsurvived(record, events))
        if excuses.only_samples(record, unsurvived):
            continue
        chained |= start.chained
        kept = {id(event) for event in unsurvived} - excuses.habitual(events, unsurvived)
        for event in events:
            old = event.line <= start.line or record.name in old_files
            if id(event) in kept:
                (earlier if old else now).append(event)
            elif not old:
                passed.append(event)
    probes = excuses.probes(records, passed, now)
    now = [event for event in now if id(event) not in probes]
    by_all = shared(records, everything, passed, now)
    overtaken = [] if by_all else attempts.overtaken(passed, now)
    now, caught = [*overtaken, *now], list[Event]()
    if (excused := survived_all(records, everything, now, by_all, ended_well)) is not None:
        now, caught = [], excused or _last_errors(records, passed)
    strays = excuses.strays(now)
    now = [event for event in now if id(event) not in strays]
    skimmed = any(record.skimmed for record in records) or ray.hides_victims(now)
    launched = [
        e
        for e in everything
        if e.role in ("closed", "agent") or e.fields.get("launcher") in ("torchrun", "table")
    ]
    fatal = {id(event) for event in now if event.doubt < Doubt.HANDLED}
    survived = [e for e in everything if e.role in ("cause", "warning") and id(e) not in fatal]
    if earlier:  # these two may be about any attempt
        launched, survived = [], []
    nodes = [event for event in everything if event.role == "node"]
    return Job(
        now, earlier, chained, size, skimmed, launched, nodes, survived, overtaken, caught, records
    )


def earliest(events: Iterable[Event]) -> Event | None:
    first = None
    for event in events:
        if first is None or event.before(first):
            first = event
    return first


def ranks_of(events: Iterable[Event]) -> list[int]:
    return sorted({event.rank for event in events if event.rank is not None})


def ranks_besides(job: Job, events: Iterable[Event]) -> list[int]:
    return [] if job.skimmed else sorted(set(range(job.size.world)) - set(ranks_of(events)))


def tags_of(job: Job) -> set[int]:
    """The numbers with which the script tags its last lines."""
    tags = (lines.tag(row) for record in job.records for _, row in record.last_rows())
    return {tag for tag in tags if tag is not None}


def first_calls(job: Job) -> dict[int, Event]:
    """Each rank's first timeout that names its call."""
    calls: dict[int, Event] = {}
    for event in job.events:
        if event.role == "wait" and "op" in event.fields and event.rank is not None:
            calls.setdefault(event.rank, event)
    return calls


def failures(events: Iterable[Event]) -> list[Event]:
    """torchrun's reports of a process that failed."""
    return [event for event in events if event.fields.get("launcher") == "torchrun"]


def stopped_some(job: Job) -> bool:
    """Whether torchrun cleared up processes that had not failed."""
    return any(event.role == "closed" for event in job.launched)


def spawn_stopped(job: Job) -> int:
    """How many processes mp.spawn says that it cleared up."""
    return sum(len(RE.spawn_stops.findall(record.tail)) for record in job.records)


def spawned(job: Job) -> bool:
    """mp.spawn shows the error of only its first process to fail."""
    return any(RE.spawn_wrapper.search(event.message) for event in job.events)


def _last_errors(records: Sequence[Record], passed: list[Event]) -> list[Event]:
    """Those that no step follows. A word of finishing excused them, and it may be an echo."""
    steps = {record.name: record.progress for record in records}
    errors = (e for e in passed if e.role == "cause" and e.doubt == Doubt.LOGGED)
    return [event for event in errors if event.progress == steps[event.file]]


def _read_signals(events: list[Event]) -> None:
    """A signal is a cause or an ending, unless the launcher sent it to clear up."""
    closed = {event.process for event in events if event.role == "closed"}
    # One that failed by itself is not among them, though one on another node may share its number.
    # But with @record, torchrun may report a victim that it has stopped as the first to fail.
    failed = [event for event in failures(events) if event.fields["code"] != "-15"]
    closed -= {event.process for event in failed}
    crashes = {event.fields["code"] for event in failed} - {"-9"}
    # Nor is one that had crashed in the same way, before the launcher got to it.
    alike = [
        e for e in events if e.fields.get("code", "")[:1] == "-" and e.fields["code"] in crashes
    ]
    closed -= {event.process for event in alike}
    closed |= _stopped_in_table(events)
    for event in events:
        if event.role not in ("exit", "signal"):
            continue
        code = int(event.fields.get("code", 0))
        code -= 256 * (240 < code <= 250)  # a launcher that exits with its child's -9 gives 247
        number = str(-code if code < 0 else code - 128)  # a shell adds 128
        signal = DATA["signals"].get(_SIGNALS.get(event.fields.get("signal", number)), {})
        if signal:
            event.fields["signal"] = signal["names"][0]
        if event.fields.get("code") == "0" or event.process in closed:
            event.role = "closed"
        elif entry := signal.get("entry", "terminated" if event.role == "signal" else ""):
            event.role, event.entry = DATA["roles"][entry], entry
        elif event.role == "signal":
            event.role, event.entry = "stop", "terminated"


def _stopped_in_table(events: list[Event]) -> set[tuple[object, str | None]]:
    """A paste may have only torchrun's table. It lists those that it stopped above the first."""
    reported = {event.process for event in failures(events)}
    rows = [e for e in events if e.fields.get("launcher") == "table" and "pid" in e.fields]
    last = {e.source: e.line for e in rows if e.fields.get("code", "-15") != "-15"}
    rows = [e for e in rows if e.fields.get("code") == "-15" and e.line < last.get(e.source, 0)]
    return {event.process for event in rows} - reported


def _without_copies(logs: list[_Log]) -> list[_Log]:
    """What tee or a tracker copied to a second file would pass for a second node's.

    Two nodes' tracebacks may be alike, so it takes a launcher's line with a time as well.
    """
    seen, copies = set[str](), set[int]()
    for record, events in sorted(logs, key=lambda log: -len(log[1])):
        texts = {event.text for event in events}
        if texts <= seen and any(event.time and "pid" in event.fields for event in events):
            copies.add(id(record))
        seen |= texts
    return [(record, [] if id(record) in copies else events) for record, events in logs]


def _without_quotes(logs: list[_Log]) -> list[_Log]:
    """The program that submitted the job quotes one task's error, with no rank."""
    known = {e.message for _, events in logs for e in events if e.raised and e.rank is not None}

    def own(events: list[Event]) -> list[Event]:
        quotes = any(RE.quotes_task.search(event.message) for event in events)
        return [e for e in events if not (quotes and e.rank is None and e.message in known)]

    return [(record, own(events)) for record, events in logs]


def _ended_well(logs: list[_Log]) -> set[str]:
    """The files of standard error whose standard output, in a file beside it, ran to its end."""
    outputs = {RE.stream.sub("", record.name): record for record, events in logs if not events}
    names = (record.name for record, events in logs if events and not record.progress)
    pairs = ((name, outputs.get(RE.stream.sub("", name))) for name in names)
    return {name for name, output in pairs if output and attempts.ran_to_end(output)}


def _old_files(records: Sequence[Record]) -> set[str]:
    """torchrun's --log-dir has a folder for each attempt. A container's last is its "previous"."""
    numbered = [(r, int(m[1])) for r in records if (m := RE.file_local.search(r.name))]
    last = max((attempt for record, attempt in numbered if record.progress >= 2), default=0)
    previous = {record.name for record in records if RE.file_previous.search(record.name)}
    again = any(record.progress >= 2 for record in records if record.name not in previous)
    return {r.name for r, attempt in numbered if attempt < last} | (previous if again else set())
