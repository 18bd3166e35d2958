"""Reads a rank's own last lines, as when it left with no traceback: by ``sys.exit``, as a rule."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from re import Pattern
from typing import NamedTuple

from rankbyrank.diagnose.logs import lines
from rankbyrank.diagnose.logs.events import Doubt, Event, Record, grouped
from rankbyrank.diagnose.logs.job import Job, ranks_besides, ranks_of, spawned
from rankbyrank.diagnose.logs.rules import RE, Index, message_rule
from rankbyrank.diagnose.logs.tracebacks import said

_NOT_WORDS = ("header", "frame", "link", "rule", "raised")  # kinds of line
_MOST_AFTER = 3  # lines that the other ranks may print while one exits
_NEAR = 12  # lines from an error to the report of a failure, between which a launcher stops ranks


class Departure(NamedTuple):
    line: Event
    ranks: list[int]
    telling: bool  # the line gives a reason


def logged(job: Job) -> Event | None:
    """An error that was only logged is the cause if its rank then left, and the others lost it."""
    if len(gone := _gone(job)) != 1:
        return _only_one_stops(job)
    lost, exited = likely(job, "lost"), set(ranks_of(likely(job, "exit"))) & set(gone)
    complaints = [event for event in job.events if event.role == "complaint"]
    grave = [e for e in complaints if e.rank is None and exited and RE.grave.search(e.text)]
    grave = [event for event in grave if not (lost and lost[0].before(event))]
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
    exits, gone = likely(job, "exit"), _gone(job)
    untidy = any(event.entry == "abort_at_exit" for event in job.events)  # an exit may end in it
    signals = set() if untidy else {e.fields["signal"] for e in exits if "signal" in e.fields}
    if not (exits or len(gone) == 1) or signals - {"SIGABRT"}:
        return None
    own, closing, quitting = list[Event](), list[list[Event]](), list[Event]()
    followers, passed = set(ranks_of(likely(job, "lost"))), None
    lost = grouped((event for event in victims(job) if event.raised), lambda event: event.file)
    by_exit = len(gone) == 1 and all(event.fields.get("code") == "1" for event in exits)
    failures = {e.file: e.line for e in reversed(job.events) if e.doubt < Doubt.HANDLED}
    for record in job.records:
        said_last = list(tail(job, record, index))
        own += [event for event in said_last if [event.rank] == gone][-1:]
        failure = failures.get(record.name, record.end + 1)
        before = [e for e in said_last if e.line < failure and (e.rank is None or len(gone) != 1)]
        before = _without_headings(before, said_last, lost.get(record.name, []), len(gone))
        passed = passed or (_exit_message(before) if by_exit else None)
        closing.append([e for e in before if e.rank not in followers][-2:])
        quitting += filter(_quits, {e.rank: e for e in said_last if e.rank in gone}.values())
    if not exits:  # only the others' lost connections show that it left
        return next((Departure(event, gone, True) for event in own if _quits(event)), None)
    above = [last[-1] for last in closing if last and last[-1].file in failures]
    adjoining = (e for e in above if _is_error(e) and failures[e.file] - e.line <= _NEAR)
    fatal = next(adjoining, None) if len(gone) <= 1 else None
    if signals:  # native code says why it aborts. The script does not.
        return Departure(fatal, gone, True) if fatal else None
    if line := next((event for event in own if _gives_reason(event)), None):
        return Departure(line, gone, True)
    if followers and quitting and ranks_of(quitting) == gone:
        return Departure(quitting[0], gone, True)
    for last in filter(None, closing):  # one more step may slip in before the ranks are stopped
        line = last[0] if last[-1].role == "progress" and not _quits(last[-1]) else last[-1]
        if _quits(line):
            alone = len(gone) == 1 and sum(map(_quits, last)) == 1
            return Departure(line, gone if alone else [], True)
    if line := fatal or passed:
        return Departure(line, gone, True)
    line = next((event for event in own or above if event.role == "other"), None)
    return Departure(line, gone, False) if line else None


def _without_headings(
    before: list[Event], said: list[Event], lost: list[Event], gone: int
) -> list[Event]:
    """Without what the victims' handlers print above their tracebacks, once for each."""
    copies, count = Counter(event.message for event in said), sum(event.copies for event in lost)
    caught = lost[0].notice if count == 1 and lost[0].doubt == Doubt.LOGGED else ""

    def heads(event: Event) -> bool:
        return max(gone, 1) < copies[event.message] <= count or event.message in caught

    return [event for event in before if event.rank is not None or not heads(event)]


def _exit_message(said: list[Event]) -> Event | None:
    """As ``sys.exit`` prints it: with no logger's marks, once, and amid the last steps."""
    steps = [event.line for event in said if event.role == "progress"]
    styles = Counter(lines.letters(event.message) for event in said)
    for event in reversed(said[-_MOST_AFTER - 1 :]):
        bare = event.text == event.message and not RE.attributed.search(event.text)
        once = event.role == "other" and styles[lines.letters(event.message)] == 1
        if bare and once and steps and steps[0] < event.line and _gives_reason(event):
            return event
    return None


def done_alone(job: Job, index: Index) -> Event | None:
    """The last line of the one rank that the others lost, if only it says that its work is over."""
    lost = victims(job)
    followers = set(ranks_of(lost))
    if not lost or any(event.rank not in followers for event in (*likely(job, "exit"), *lost)):
        return None
    if not any(RE.over.search(row) for record in job.records for _, row in record.last_rows()):
        return None  # which is far quicker to see
    last = {speaker(e): e for record in job.records for e in tail(job, record, index)}
    done = [rank for rank, event in last.items() if RE.over.search(event.message)]
    if len(done) != 1 or done[0] in (None, *followers):
        return None
    unheard = {*last, *ranks_besides(job, lost)} - {None, *done, *followers}
    return None if unheard and not spawned(job) else replace(last[done[0]], rank=done[0])


def stopped_early(job: Job, index: Index) -> Event | None:
    """The script's word of it, after its last steps. mp.spawn says nothing as a process returns."""
    if not (victims(job) and spawned(job)) or likely(job, "exit"):
        return None
    said_last = [event for record in job.records for event in tail(job, record, index)]
    early = [n for n, event in enumerate(said_last) if RE.stops_early.search(event.message)]
    went_on = early and any(e.role == "progress" for e in said_last[early[-1] + _MOST_AFTER :])
    return said_last[early[-1]] if early and not went_on else None


def exited_well(job: Job, waiting: list[int]) -> list[Event]:
    """DeepSpeed's reports of a clean exit, if they are of no more ranks than were left waiting."""
    exits = []
    for record in job.records:
        for number, line in record.last_rows() if RE.exits_well.search(record.tail) else ():
            if found := RE.exits_well.search(line):
                labels = lines.prefix(line).who(line)
                event = Event("exit", record.name, number, lines.quote(line), Doubt.NONE, 0, labels)
                event.fields = {"pid": found[1]}
                exits.append(replace(event, rank=job.size.rank_of(event)))
    ranks = ranks_of(exits)
    apart = len(ranks) == len(exits) <= len(waiting) and set(ranks).isdisjoint(waiting)
    return exits if apart and not job.earlier else []


def last_lines(job: Job, rank: int, index: Index) -> list[Event]:
    said_last = (event for record in job.records for event in tail(job, record, index))
    return [event for event in said_last if speaker(event) == rank][-2:]


def mishap(job: Job, ranks: list[int], index: Index) -> Event | None:
    """A line about an error or skipped work, with none like it from any other rank."""
    records = [r for r in job.records if ranks and RE.mishap.search(r.tail)]
    notable = [event for record in records for event in tail(job, record, index, RE.mishap)]
    return _first_unusual(reversed(notable), notable, ranks)


def parting(job: Job, ranks: list[int], index: Index) -> Event | None:
    """A rank's very last line, if it gives a reason to stop that no other rank's line does."""
    said_last = [event for record in job.records if ranks for event in tail(job, record, index)]
    last = {speaker(event): event for event in said_last}
    return _first_unusual(filter(_gives_reason, last.values()), said_last, ranks)


def _first_unusual(events: Iterable[Event], among: list[Event], ranks: list[int]) -> Event | None:
    """The first that no rule knows, and that is like no line from outside ``ranks``."""
    usual = {lines.letters(e.message) for e in among if speaker(e) not in ranks}
    own = (e for e in events if lines.letters(e.message) not in usual)
    return next((replace(e, rank=speaker(e)) for e in own if not message_rule(e.message)), None)


def speaker(event: Event) -> int | None:
    return lines.tag(event.text) if event.rank is None else event.rank


def likely(job: Job, role: str) -> list[Event]:
    return [event for event in job.events if event.role == role and event.doubt < Doubt.HANDLED]


def victims(job: Job) -> list[Event]:
    """A rank that aborts as it exits has lost nobody."""
    return [event for event in likely(job, "lost") if event.entry != "abort_at_exit"]


def _gone(job: Job) -> list[int]:
    """The ranks that are no victims: those that exited, or else those that the others lost."""
    lost = victims(job)
    if any(event.rank is None for event in lost):
        return []
    rest = ranks_besides(job, lost)
    return sorted(set(ranks_of(likely(job, "exit"))) & set(rest)) or (rest if lost else [])


def _quits(event: Event) -> bool:
    """It says that it stops, or refuses to go on. A library's advice has a level, as a rule."""
    level = RE.warning.search(event.text) and not RE.complaint.search(event.message)
    advice = level or RE.advises.search(event.text)
    refuses = RE.refuses.search(event.message) and not (advice or RE.handled.search(event.text))
    return bool(refuses or RE.quits.search(event.message))


def _is_error(event: Event) -> bool:
    """It starts as C code's last words do. A logger's ERROR may be about anything."""
    excused = RE.handled.search(event.text) or RE.bystander.search(event.text)
    return bool(RE.native.search(event.message)) and not excused


def _gives_reason(event: Event) -> bool:
    failed = event.entry or RE.reason.search(event.message)
    return _quits(event) or bool(failed and not RE.handled.search(event.text))


def tail(
    job: Job, record: Record, index: Index, only: Pattern[str] | None = None
) -> Iterator[Event]:
    """The script's own lines at the end of a log."""
    for number, row in record.last_rows():
        line = RE.bar.sub("", row)
        prefix = lines.prefix(line)
        text = line[prefix.end :]
        if (only and not only.search(text)) or not RE.words.search(text):
            continue
        if RE.not_script.search(line):
            continue
        if (look := lines.look(line, lines.shapes(line), index)).kind in _NOT_WORDS:
            continue
        labels = said(RE.speaker, text) | prefix.who(line)
        role = look.mark or ("introduction" if look.kind == "introduction" else "other")
        event = Event(role, record.name, number, lines.quote(line), Doubt.LOGGED, 0, labels)
        event.rank, event.message = job.size.rank_of(event), lines.quote(text)
        if look.phrase and index.role(look.phrase.entry) == "cause":
            event.entry = look.phrase.entry
        yield event
