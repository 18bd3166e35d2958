"""Finds where a log's last attempt starts, and which errors the job got over."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rankbyrank.diagnose.finding import Evidence
from rankbyrank.diagnose.logs.events import LAUNCHES, Doubt, Event, Record
from rankbyrank.diagnose.logs.lines import letters, quote
from rankbyrank.diagnose.logs.rules import RE

_PAUSE = 60  # seconds: a launch that comes sooner after a failure is taken for a script's
_SAID_AGAIN = 5  # lines
_BARS = 2  # of training and of validation
_UNDER_WAY = 5  # steps in all. Fewer are taken for a snippet


class Start(NamedTuple):
    line: int = 0  # the attempt has the lines after this one
    chained: bool = False  # a script went on to its next program, which may need the first's result


def last_start(record: Record, events: list[Event], everything: list[Event], again: bool) -> Start:
    """``events`` are those that may be failures. ``everything`` has the launchers' facts too.

    ``again`` is whether another file shows that the job started anew.
    """
    lines = [_resumed(record, events), _restarted(record, events), _requeued(record, events)]
    likely = [event for event in events if event.doubt < Doubt.HANDLED]
    lines.append(_prepared(record, events, everything))
    # When torchrun gives up, a table follows its report of a failure.
    lines += [e.line for e in likely[-1:] if again and e.fields.get("launcher") == "torchrun"]
    return max(Start(max(lines)), _relaunched(record, events, everything))


def picks_up(record: Record) -> bool:
    """Steps, a word of resuming, and more steps like them."""
    line, progress = record.restart
    return 0 < line <= record.resumed and record.progress - progress >= 2


def ran_to_end(record: Record) -> bool:
    """Steps, and then a word of finishing, or a last step such as ``epoch 3/3, batch 90/90``."""
    return record.progress >= 2 and bool(record.finish or _at_total(record))


def _at_total(record: Record) -> bool:
    totals = RE.out_of.findall(RE.not_count.sub("", record.step_row))
    return bool(totals) and all(int(a) == int(b) > 1 for a, b in totals)


def last_step(records: Sequence[Record]) -> Evidence | None:
    """If each log that has steps ends at one, and nothing says that it was to be the last."""
    if any(record.finish or record.completed or ran_to_end(record) for record in records):
        return None
    if sum(record.progress for record in records) < _UNDER_WAY:
        return None
    ends = []
    for record in (record for record in records if record.progress >= 2):
        number, row = next((e for e in reversed(record.last_rows()) if e[1].strip()), (0, ""))
        if not record.is_step(number, row) or RE.sums_up.search(row):
            return None
        ends.append(Evidence(record.name, number, quote(row)))
    return ends[0] if ends else None


def unsurvived(record: Record, events: list[Event]) -> Iterator[Event]:
    following = list(zip(events, _next_failures(events), strict=True))
    # Up to the launcher's report, whose copy of an error does not show that its rank lived on.
    fatal = [(e, until) for e, until in following if e.raised and e.doubt <= Doubt.UNCAUGHT]
    last_raised = {(event.rank, id(until)): event for event, until in fatal}
    routine = False  # it has got over a traceback before, which may be another program's
    familiar = set[tuple[str, str]]()  # errors that it has caught before
    grave = (e for e in events if (e.broken and e.doubt < Doubt.HANDLED) or _is_uncaught(e))
    failed = max((event.line for event in grave), default=0)
    for event, until in following:
        steps, finished = _went_on(record, event.line, event.progress, until)
        if event.doubt >= Doubt.LOGGED:
            enough = 50 if event.delayed and until else 2
            # With no line of the reader's, as in the snippets that it runs, any error will do.
            kind = event.origin if event.place else ("", "")
            enough = 1 if kind in familiar and event.raised and not until else enough
            # A batch script may say "done" whatever happened, even after a collective has failed.
            harmless = event.line > failed and event.role != "exit"
            survived = steps >= enough or (finished and (steps > 0 or harmless))
            familiar |= {kind} if survived and event.raised else set()
        elif event.doubt == Doubt.NONE:
            survived = False
        elif event.prefixed:  # the other ranks may get a few steps further
            again = last_raised.get((event.rank, id(until)), event).progress - event.progress
            survived = steps >= (1 if finished else 50) or 0 < again <= steps
        else:
            survived = steps >= (1 if finished or (routine and not until) else 3)
            routine |= survived
        if not survived:
            yield event


def overtaken(passed: list[Event], now: list[Event]) -> list[Event]:
    """The uncaught errors that only seem survived, since a buffer held another rank's steps back.

    Python buffers a redirected standard output, and writes it out as the process ends. It takes a
    failure that has no other cause, and no error that comes back, as a caught one would.
    """
    likely = [event for event in now if event.doubt < Doubt.HANDLED]
    errors = [event for event in passed if _is_uncaught(event)]
    if len({(event.file, event.progress) for event in errors}) != len({e.file for e in errors}):
        return []
    alive = {event.rank for event in likely if event.role != "exit"} - {None}
    errors = [event for event in errors if event.rank not in alive]
    if any(event.role in ("cause", "ending") for event in likely):
        fatal = {event.origin for event in likely if _is_uncaught(event) and event.place}
        return [event for event in errors if event.origin in fatal]
    crashed = {e.rank for e in likely if e.role == "exit" and "signal" not in e.fields}
    ranks = {event.rank for event in errors}
    fits = crashed and (None in crashed | ranks or crashed & ranks)
    flushed = any(
        e.role in ("lost", "symptom") or (e.role == "wait" and _is_uncaught(e)) for e in likely
    )
    return errors if fits or flushed else []


def _is_uncaught(event: Event) -> bool:
    return event.raised and event.doubt == Doubt.UNCAUGHT and event.role != "summary"


def _went_on(record: Record, line: int, progress: int, until: Event | None) -> tuple[int, bool]:
    """The progress from a line up to the next sure failure, and whether the work ended there."""
    if until:
        return until.progress - progress, False
    steps, finished = record.progress - progress, record.finish > line
    # A bar is drawn again as its process ends, and then a batch script says "done".
    closing = finished and steps <= _BARS and RE.bar_alone.search(record.step_row)
    return 0 if closing else steps, finished


def _next_failures(events: list[Event]) -> list[Event | None]:
    following: list[Event | None] = []
    failure = None
    for event in reversed(events):
        following.append(failure)
        failure = event if event.doubt == Doubt.NONE else failure
    return following[::-1]


def _resumed(record: Record, events: list[Event]) -> int:
    """The script says that it resumes, and gets somewhere."""
    line, progress = record.restart
    until = next((e for e in events if e.line > line and e.doubt == Doubt.NONE), None)
    steps, finished = _went_on(record, line, progress, until)
    # Output that was held in a buffer, or pasted below the errors, also says "resuming". But no
    # process is known to have ended before it, or its steps are not like those above the errors.
    ended = any(event.line < line and event.doubt == Doubt.NONE for event in events)
    alike = record.resumed >= line and (ended or not _fails_on(events, line))
    return line if steps >= 2 and (finished or (until and ended) or alike) else 0


def _fails_on(events: list[Event], line: int) -> bool:
    """Errors follow the line, and none is a new cause. Each rank's buffer comes with its own."""
    earlier = {event.origin for event in events if event.line < line}
    later = [event for event in events if event.line > line and event.doubt < Doubt.HANDLED]
    return bool(later) and all(
        event.role not in ("cause", "ending") or event.origin in earlier for event in later
    )


def _restarted(record: Record, events: list[Event]) -> int:
    """torchrun does not announce a restart: steps follow its report of a failure."""
    latest = 0
    for event, until in zip(events, _next_failures(events), strict=True):
        if event.fields.get("launcher") == "torchrun":
            steps, finished = _went_on(record, event.line, event.progress, until)
            gave_up = until and (until.role == "summary" or until.fields.get("launcher") == "table")
            if steps >= (1 if finished else 2) and not gave_up:
                latest = event.line
    last = next((event for event in reversed(events) if event.doubt < Doubt.HANDLED), None)
    reported = last and last.fields.get("launcher") == "torchrun"
    return last.line if last and reported and _starts_over(record, last.line) else latest


def _starts_over(record: Record, line: int) -> bool:
    """With no steps to go by: the script says again what it said before, and goes on."""
    rows = [
        (number, letters(row))
        for number, row in record.last_rows()
        if RE.words.search(row) and not RE.not_script.search(row)
    ]
    before = {style for number, style in rows if number < line}
    after = [style for number, style in rows if number > line]
    return len(after) >= _SAID_AGAIN and after[0] in before


def _requeued(record: Record, events: list[Event]) -> int:
    """Slurm appends the next run's output."""
    if not any(event.entry == "preempted" for event in events):
        return 0
    last = max(events, key=lambda event: (event.doubt == Doubt.NONE, event.line))
    steps, finished = _went_on(record, last.line, last.progress, None)
    return last.line if finished and steps >= 3 else 0


def _prepared(record: Record, events: list[Event], everything: list[Event]) -> int:
    """A probe or a helper failed, and then the training ran to its end.

    The steps may instead have been in a buffer, so it takes a launch between the failure and the
    first. For a mere kill or exit, most of the steps will do, in a job recorded as completed.
    """
    sure = [event for event in events if event.doubt <= Doubt.UNCAUGHT]
    if not sure or 2 * sure[-1].progress >= record.progress:
        return 0
    line, early = sure[-1].line, not sure[-1].progress
    launched = any(event.role in LAUNCHES and event.line > line for event in everything)
    aside = record.completed and not any(event.raised for event in sure) and _at_total(record)
    return line if ((early and launched) or aside) and ran_to_end(record) else 0


def _relaunched(record: Record, events: list[Event], everything: list[Event]) -> Start:
    """A launcher starts after one had failed, as in nohup.out. Another node's would be earlier."""
    launch = next((event for event in reversed(everything) if event.role in LAUNCHES), None)
    if not launch:
        return Start()
    ends = [e for e in events if e.line < launch.line and e.source == launch.source]
    ends = [event for event in ends if event.doubt == Doubt.NONE and event.time]
    began = ends and (launch.time or _untimed(launch, events, ends[-1]))
    if not began or began < ends[-1].time:
        return Start()
    paused = began - ends[-1].time >= _PAUSE
    same_steps = record.resumed >= launch.line
    failed = any(event.line > launch.line and event.doubt == Doubt.NONE for event in events)
    if failed or same_steps or (paused and not launch.progress):
        return Start(launch.line, chained=not (paused or same_steps))
    return Start()


def _untimed(launch: Event, events: list[Event], end: Event) -> int:
    """A time for a notice that has none, or 0 if other ranks fail after it, as on another node."""
    after = [e for e in events if e.line > launch.line and e.doubt < Doubt.HANDLED]
    before = {e.rank for e in events if e.line < launch.line} - {None}
    if after and before.isdisjoint(event.rank for event in after):
        return 0
    return next((event.time for event in after if event.time), end.time)
