"""Reads the script's own last lines: what each rank said, and which ranks are gone."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from re import Pattern

from rankbyrank.diagnose.logs import blame, lines
from rankbyrank.diagnose.logs.events import Doubt, Event, Record
from rankbyrank.diagnose.logs.job import Job, ranks_besides, ranks_of, spawned
from rankbyrank.diagnose.logs.rules import RE, Index, message_rule
from rankbyrank.diagnose.logs.tracebacks import said

_NOT_WORDS = ("header", "frame", "link", "rule", "raised")  # kinds of line
MOST_AFTER = 3  # lines that the other ranks may print while one exits


def done_alone(job: Job, index: Index) -> Event | None:
    """The last line of the one rank that the others lost, if only it says that its work is over."""
    return _says_alone(job, index, _is_over)


def quits_alone(job: Job, index: Index) -> Event | None:
    """Likewise, if it gives up. A victim's handler may say so too, so every rank must be known."""
    return _says_alone(job, index, RE.quits.search) if spawned(job) or job.size.known else None


def _says_alone(job: Job, index: Index, says: Callable[[str], object]) -> Event | None:
    lost = victims(job)
    followers = blame.followers(job, lost)
    if not followers or any(event.rank not in followers for event in likely(job, "exit")):
        return None
    if not any(says(row) for record in job.records for _, row in record.last_rows()):
        return None  # which is far quicker to see
    last = {speaker(e): e for record in job.records for e in tail(job, record, index)}
    done = [rank for rank, event in last.items() if says(event.message)]
    if len(done) != 1 or done[0] in (None, *followers):
        return None
    unheard = {*last, *ranks_besides(job, lost)} - {None, *done, *followers}
    return None if unheard and not spawned(job) else replace(last[done[0]], rank=done[0])


def _is_over(text: str) -> bool:
    return any(words.search(text) for words in (RE.over, RE.finish, RE.stops_early))


def stopped_early(job: Job, index: Index) -> Event | None:
    """The script's word of it, after its last steps. mp.spawn says nothing as a process returns."""
    if not (victims(job) and spawned(job)) or likely(job, "exit"):
        return None
    if not any(RE.stops_early.search(row) for r in job.records for _, row in r.last_rows()):
        return None
    said_last = [event for record in job.records for event in tail(job, record, index)]
    early = [n for n, event in enumerate(said_last) if RE.stops_early.search(event.message)]
    went_on = early and any(e.role == "progress" for e in said_last[early[-1] + MOST_AFTER :])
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
    """If it has none of its own, a word of stopping that has no rank."""
    said_last = [event for record in job.records for event in tail(job, record, index)]
    stops = [e for e in said_last if speaker(e) is None and RE.stops_early.search(e.message)]
    return [event for event in said_last if speaker(event) == rank][-2:] or stops[-1:]


def mishap(job: Job, ranks: list[int], index: Index) -> Event | None:
    """A line about an error or skipped work, with none like it from any other rank."""
    records = [r for r in job.records if ranks and RE.mishap.search(r.tail)]
    notable = [event for record in records for event in tail(job, record, index, RE.mishap)]
    return _first_unusual(reversed(notable), notable, ranks)


def parting(job: Job, ranks: list[int], index: Index) -> Event | None:
    """A rank's very last line, if it gives a reason to stop that no other rank's line does."""
    said_last = [event for record in job.records if ranks for event in tail(job, record, index)]
    last = {speaker(event): event for event in said_last}
    return _first_unusual(filter(explains, last.values()), said_last, ranks)


def explains(event: Event) -> bool:
    """As the last line of a rank that is known to be gone."""
    stops = RE.grave.search(event.text) or RE.stops_early.search(event.message)
    return bool(stops) or gives_reason(event)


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


def ranks_gone(job: Job) -> list[int]:
    """The ranks that are no victims: those that exited, or else those that the others lost."""
    lost = victims(job)
    if any(event.rank is None for event in lost):
        return []
    rest = ranks_besides(job, lost)
    return sorted(set(ranks_of(likely(job, "exit"))) & set(rest)) or (rest if lost else [])


def quits(event: Event) -> bool:
    """It says that it stops, or refuses to go on. A library's advice has a level, as a rule."""
    level = RE.warning.search(event.text) and not RE.complaint.search(event.message)
    advice = level or RE.advises.search(event.text)
    refuses = RE.refuses.search(event.message) and not (advice or RE.handled.search(event.text))
    return bool(refuses or RE.quits.search(event.message))


def gives_reason(event: Event) -> bool:
    failed = event.entry or RE.reason.search(event.message)
    return quits(event) or bool(failed and not RE.handled.search(event.text))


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
        role = "progress" if number in record.turns else role
        event = Event(role, record.name, number, lines.quote(line), Doubt.LOGGED, 0, labels)
        event.rank, event.message = job.size.rank_of(event), lines.quote(text)
        if look.phrase and index.role(look.phrase.entry) == "cause":
            event.entry = look.phrase.entry
        yield event
