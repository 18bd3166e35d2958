"""Finds the line with which a rank left with no traceback: by ``sys.exit``, as a rule."""

from collections import Counter
from typing import NamedTuple

from rankbyrank.diagnose.logs import lines
from rankbyrank.diagnose.logs.departure import (
    MOST_AFTER,
    explains,
    gives_reason,
    likely,
    quits,
    ranks_gone,
    tail,
    victims,
)
from rankbyrank.diagnose.logs.events import Doubt, Event, grouped
from rankbyrank.diagnose.logs.job import Job, ranks_of
from rankbyrank.diagnose.logs.rules import RE, Index

_NEAR = 12  # lines from an error to the report of a failure, between which a launcher stops ranks


class Departure(NamedTuple):
    line: Event
    ranks: list[int]
    telling: bool  # the line gives a reason


def logged(job: Job) -> Event | None:
    """An error that was only logged is the cause if its rank then left, and the others lost it."""
    if len(gone := ranks_gone(job)) != 1:
        return _only_one_stops(job)
    lost, exited = likely(job, "lost"), set(ranks_of(likely(job, "exit"))) & set(gone)
    complaints = [event for event in job.events if event.role == "complaint"]
    grave = [e for e in complaints if e.rank is None and exited and RE.grave.search(e.text)]
    grave = [event for event in grave if not (lost and lost[0].before(event))]
    grave = _without_headings(grave, complaints, [e for e in victims(job) if e.raised], 1)
    complaints = [event for event in complaints if event.rank in gone] or grave
    return complaints[-1] if complaints else None


def _only_one_stops(job: Job) -> Event | None:
    """Above victims with no rank. Were the line a handler's, each of them would have one.

    But not if only rank 0 logs. The first traceback may have been taken for the line's own.
    """
    lost = victims(job)
    stops = [e for e in job.events if e.role == "complaint" and RE.quits.search(e.message)]
    if sum(event.copies for event in lost) < 2 or len({event.rank for event in stops}) != 1:
        return None
    last = stops[-1]
    bare = all(e.bare or (e is lost[0] and e.notice and e.rank == last.rank) for e in lost)
    return last if last.rank and bare and last.before(lost[0]) else None


def printed(job: Job, index: Index) -> Departure | None:
    """The last line of the rank that left or, failing that, the last before the failure."""
    followers, gone = set(ranks_of(likely(job, "lost"))), ranks_gone(job)
    exits = likely(job, "exit")
    exits = [event for event in exits if event.rank not in followers] or exits  # NCCL's abort
    untidy = any(event.entry == "abort_at_exit" for event in job.events)  # an exit may end in it
    signals = set() if untidy else {e.fields["signal"] for e in exits if "signal" in e.fields}
    if not (exits or len(gone) == 1) or signals - {"SIGABRT"}:
        return None
    tails = [list(tail(job, record, index)) for record in job.records]
    if exits and len(gone) != 1 and not ranks_of(exits):
        gone = _objector([event for each in tails for event in each], exits[0], followers) or gone
    own, closing, quitting = list[Event](), list[list[Event]](), list[Event]()
    passed, ranked = None, list[Event]()
    lost = grouped((event for event in victims(job) if event.raised), lambda event: event.file)
    by_exit = len(gone) == 1 and (untidy or all(e.fields.get("code") == "1" for e in exits))
    failures = {e.file: e.line for e in reversed(job.events) if e.doubt < Doubt.HANDLED}
    on_nodes = {e.source: e.line for e in reversed(exits) if e.labels}  # where nodes share a file
    for record, said_last in zip(job.records, tails, strict=True):
        own += [event for event in said_last if [event.rank] == gone][-1:]
        ranked += (event for event in said_last if event.rank is not None)
        failure = failures.get(record.name, record.end + 1)
        before = [e for e in said_last if e.line < on_nodes.get(e.source, failure)]
        before = [event for event in before if event.rank is None or len(gone) != 1]
        before = _without_headings(before, said_last, lost.get(record.name, []), len(gone))
        passed = passed or (_exit_message(before, exits) if by_exit else None)
        closing.append([e for e in before if e.rank not in followers][-2:])
        quitting += filter(quits, {e.rank: e for e in said_last if e.rank in gone}.values())
    if not exits:  # only the others' lost connections show that it left
        return next((Departure(event, gone, True) for event in own if quits(event)), None)
    above = [last[-1] for last in closing if last and last[-1].file in failures]
    adjoining = (e for e in above if _is_error(e) and failures[e.file] - e.line <= _NEAR)
    fatal = next(adjoining, None) if len(gone) <= 1 else None
    if fatal and RE.shell_error.search(fatal.message) and not (own or signals):
        by_task = all("task" in event.fields for event in exits)  # which may have been a node
        return Departure(fatal, [] if by_task else gone, True)
    if signals:  # native code says why it aborts. The script does not.
        return Departure(fatal, gone, True) if fatal else None
    if line := next((event for event in own if explains(event)), None):
        alike = {e.rank for e in ranked if lines.letters(e.message) == lines.letters(line.message)}
        return Departure(line, gone if len(alike) == 1 else [], True)
    if followers and quitting and ranks_of(quitting) == gone:
        return Departure(quitting[0], [] if RE.waited.search(quitting[0].message) else gone, True)
    for last in filter(None, closing):  # one more step may slip in before the ranks are stopped
        line = last[0] if last[-1].role == "progress" and not quits(last[-1]) else last[-1]
        if quits(line):
            alone = len(gone) == 1 and sum(map(quits, last)) == 1
            return Departure(line, gone if alone else [], True)
    if line := fatal or passed:
        return Departure(line, gone, True)
    line = next((event for event in own or above if event.role == "other"), None)
    return Departure(line, gone, False) if line else None


def _objector(said: list[Event], exit_: Event, victims: set[int]) -> list[int]:
    """For an exit with no rank, as DeepSpeed reports it: the one whose last line is a reason.

    Rank 0 may be the only one that logs.
    """
    last = {e.rank: e for e in said if e.rank not in (None, *victims) and not exit_.before(e)}
    reasons = [event for event in last.values() if gives_reason(event)]
    near = [e for e in reasons if e.file == exit_.file and exit_.line - e.line <= 2 * _NEAR]
    return ranks_of(near) if len(reasons) == 1 and reasons[0].rank else []


def _without_headings(
    before: list[Event], said: list[Event], lost: list[Event], gone: int
) -> list[Event]:
    """Without what the victims' handlers print above their tracebacks, once for each."""
    copies, count = Counter(event.message for event in said), sum(event.copies for event in lost)
    caught = lost[0].notice if count == 1 and lost[0].doubt == Doubt.LOGGED else ""

    def heads(event: Event) -> bool:
        return max(gone, 1) < copies[event.message] <= count or event.message in caught

    rest = [event for event in before if event.rank is not None or not heads(event)]
    return _up_to_stop(rest, copies) if gone == 1 else rest


def _up_to_stop(said: list[Event], copies: Counter[str]) -> list[Event]:
    """Victims may be stopped before their tracebacks. Their headings follow the one rank's word."""
    once = [event for event in said if copies[event.message] == 1]
    if once and once[-1].role == "progress" and not quits(once[-1]):  # one may slip in
        once.pop()
    return [e for e in said if e.line <= once[-1].line] if once and quits(once[-1]) else said


def _exit_message(said: list[Event], exits: list[Event]) -> Event | None:
    """As ``sys.exit`` prints it: with no logger's marks, once, and last or amid the last steps."""
    steps = [event.line for event in said if event.role == "progress"]
    styles = Counter(lines.letters(event.message) for event in said)
    for event in reversed(said[-MOST_AFTER - 1 :]):
        labelled = event.labels and any(event.source == each.source for each in exits)  # by srun
        text = event.text[lines.prefix(event.text, 1).end :] if labelled else event.text
        bare = text == event.message and not RE.attributed.search(text)
        once = event.role == "other" and styles[lines.letters(event.message)] == 1
        placed = steps[0] < event.line if steps else event is said[-1] or quits(event)
        if bare and once and placed and gives_reason(event):
            return event
    return None


def _is_error(event: Event) -> bool:
    """It starts as a shell's or C code's last words do. A logger's ERROR may be about anything."""
    excused = RE.handled.search(event.text) or RE.bystander.search(event.text)
    return (
        bool(RE.native.search(event.message) or RE.shell_error.search(event.message))
        and not excused
    )
