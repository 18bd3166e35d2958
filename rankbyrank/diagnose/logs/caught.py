"""With no sure sign of a failure, finds other signs than steps that the job got over its errors."""

from collections.abc import Iterator, Sequence

from rankbyrank.diagnose.logs import lines, loops
from rankbyrank.diagnose.logs.attempts import ran_to_end
from rankbyrank.diagnose.logs.events import Doubt, Event, Record, grouped
from rankbyrank.diagnose.logs.excuses import were_data
from rankbyrank.diagnose.logs.rules import RE
from rankbyrank.diagnose.logs.tracebacks import NEAR

_SAID = 3  # lines that follow another program's error


def survived_all(
    records: Sequence[Record],
    everything: list[Event],
    events: list[Event],
    by_all: bool,
    ended_well: set[str],
) -> list[Event] | None:
    """If the job got over all of ``events``, the errors among them to warn of.

    ``everything`` has the launchers' facts too, and ``by_all`` is the answer of ``shared``.
    """
    errors = [event for event in events if event.doubt < Doubt.HANDLED]
    if all(event.doubt == Doubt.LOGGED for event in errors):
        # Standard output, in a file of its own, may be what shows that the job got over them.
        troubled = {event.file for event in errors}
        finished = any(r.finish for r in records if r.name not in troubled)
        done = not errors or (finished and not any(event.broken for event in errors))
        outrun = troubled <= ended_well and not any(map(_ends_a_rank, errors))
        if done or outrun or _got_over(records, everything, errors):
            return [event for event in errors if event.role == "cause"]
    went_on = by_all or _was_watched(records, everything, errors) or were_data(records, errors)
    went_on = went_on or _were_afterwards(records, errors)
    return errors if went_on or _peer_finished(records, everything, errors) else None


def _were_afterwards(records: Sequence[Record], errors: list[Event]) -> bool:
    """A later program's, once the training had finished, in a job that is recorded as completed."""
    if not any(record.completed for record in records):
        return False
    finishes = {r.name: min(r.finishes(), default=r.end) for r in records if r.progress}
    steps = {record.name: record.progress for record in records}
    return all(
        e.role == "cause"
        and e.raised
        and e.bare
        and e.doubt != Doubt.NONE
        and e.line > finishes.get(e.file, e.line)
        and e.progress == steps[e.file]
        for e in errors
    )


def _peer_finished(records: Sequence[Record], everything: list[Event], errors: list[Event]) -> bool:
    """A rank that prints no steps has an error last, but the one that does got to the end.

    It takes some sign that the error is a rank's of this job, and not another job's. Rank 0 is
    not excused: it often works on after the others have finished, to save the model.
    """
    launched = _launched(everything)
    for event in errors:
        printed = event.role == "cause" and event.doubt != Doubt.NONE
        ours = event.rank is not None or event.file in launched or RE.handled.search(event.notice)
        fatal = _ends_a_rank(event) or RE.fatal.search(event.notice)
        if not (printed and ours) or fatal or event.rank == 0:
            return False
    troubled = {RE.stream.sub("", event.file) for event in errors}
    stepping = [record for record in records if record.progress]
    apart = all(RE.stream.sub("", record.name) not in troubled for record in stepping)
    return apart and any(map(ran_to_end, stepping))


def _ends_a_rank(event: Event) -> bool:
    """Torch prefixes only a fatal error. The other ranks may outlast a lost batch or collective."""
    return event.prefixed or event.delayed or event.broken


def _got_over(records: Sequence[Record], everything: list[Event], errors: list[Event]) -> bool:
    """``errors`` were only printed."""
    by_file = _by_file(errors)
    others = [record for record in records if record.name not in by_file]
    troubled = (record for record in records if record.name in by_file)
    return _unreported(others, everything, errors) or all(
        _goes_on(record, by_file[record.name]) for record in troubled
    )


def _was_watched(records: Sequence[Record], everything: list[Event], errors: list[Event]) -> bool:
    """torchrun reports a failed process at once. Here it does not, and the script's work goes on.

    So a handler printed these errors, or a subprocess did.
    """
    launches = {event.file: event.line for event in everything if event.role == "agent"}
    finishes = {record.name: record.finish for record in records}
    for event in errors:
        ended = event.doubt == Doubt.NONE or (event.doubt == Doubt.UNCAUGHT and event.entry)
        ended = ended and not (event.fields.get("own") and event.line < finishes[event.file])
        stuck = event.delayed or event.threaded
        watched = launches.get(event.file, event.line) < event.line
        if event.role != "cause" or event.prefixed or ended or stuck or not watched:
            return False
    if any(event.role == "complaint" and RE.grave.search(event.text) for event in everything):
        return False
    by_file = _by_file(errors)
    notices = _by_file([event for event in everything if event.role == "complaint"])
    return all(
        _works_on(r, by_file[r.name]) or _were_extras(r, by_file[r.name], notices.get(r.name, []))
        for r in records
        if r.name in by_file
    )


def _were_extras(record: Record, errors: list[Event], notices: list[Event]) -> bool:
    """A plot or the like fails once the script has finished, or again and again between steps."""
    if len({e.origin for e in errors}) == 1 < len({e.progress for e in errors}) and errors[0].place:
        return True
    said = [e for e in notices if record.finish < e.line < errors[0].line]
    named = any(RE.optional.search(event.message) for event in said)
    optional = named or all(RE.optional.search(event.message) for event in errors)
    return optional and 0 < record.finish < errors[-1].line


def shared(
    records: Sequence[Record], everything: list[Event], passed: list[Event], events: list[Event]
) -> bool:
    """The job has got over the same error, earlier or in another rank's file, and logs on.

    Under torchrun a caught one may be last, since it would report a process that failed.
    """
    errors = [event for event in events if event.doubt < Doubt.HANDLED]
    survived = {event.origin for event in passed if event.place}
    by_file = _by_file(errors)
    if any(e.prefixed or e.role != "cause" or e.origin not in survived for e in errors):
        return False
    launched = _launched(everything)
    stuck = any(e.delayed or e.threaded or e.doubt != Doubt.LOGGED for e in errors)
    watched = launched >= by_file.keys() and not stuck
    return all(_logs_on(r, by_file[r.name][-1], watched) for r in records if r.name in by_file)


def _logs_on(record: Record, error: Event, watched: bool = False) -> bool:
    """A file with steps of its own has none after the error, so more is asked of it."""
    rows = [row for _, row, _ in _said_after(record, error.line) if _reads_like_log(row)]
    quits = any(RE.winds_up.search(row) or RE.quits.search(row) for row in rows)
    caught = error.doubt == Doubt.LOGGED and not quits
    return (caught or not record.progress) if rows else watched


def _works_on(record: Record, errors: list[Event]) -> bool:
    """Lines just below an error may be more of its message, unless they read like a log's."""
    first, last = min(event.line for event in errors), max(errors, key=lambda event: event.line)
    work = [
        number
        for number, row, text in _said_after(record, first)
        if not (RE.winds_up.search(text) or RE.quits.search(text))
        and (_reads_like_log(row) or not any(0 <= number - e.line <= NEAR for e in errors))
    ]
    # When all ranks fail alike and exit with 0, what follows had been in their buffers.
    twins = [e.line for e in errors if e is not last and e.origin == last.origin]
    alike = last.copies > 1 and not twins
    alike |= bool(twins) and not any(min(twins) < number < last.line for number in work)
    return len(work) >= 2 and work[-1] > last.line and not alike


def _reads_like_log(row: str) -> bool:
    """A logger's own time or tag passes for a prefix, and may follow a collector's."""
    return any(RE.logged.search(row[lines.prefix(row, most).end :][:100]) for most in range(3))


def _launched(everything: list[Event]) -> set[str]:
    """The files in which torchrun starts, and so would report a process that failed."""
    return {event.file for event in everything if event.role == "agent"}


def _by_file(errors: list[Event]) -> dict[str, list[Event]]:
    return grouped(errors, lambda event: event.file)


def _said_after(record: Record, line: int) -> Iterator[tuple[int, str, str]]:
    for number, row, text in loops.untroubled(record):
        if number > line and RE.words.search(text):
            yield number, row, text


def _unreported(others: list[Record], everything: list[Event], errors: list[Event]) -> bool:
    """The steps are in another file than the errors, and torchrun saw no process fail."""
    launched = _launched(everything)
    return (
        all(event.role == "cause" and not event.delayed and not event.progress for event in errors)
        and all(e.file in launched or (launched and RE.file_local.search(e.file)) for e in errors)
        and any(record.progress >= 2 for record in others)
    )


def _goes_on(record: Record, errors: list[Event]) -> bool:
    if any(map(_ends_a_rank, errors)):
        return False
    if record.progress and all(event.of_library for event in errors):
        aside = all(event.threaded for event in errors) and ran_to_end(record)
        if aside or _logs_on(record, errors[-1]):
            return True
    said = [text for _, _, text in _said_after(record, max(event.line for event in errors))]
    if all(RE.bystander.search(event.text) for event in errors) and len(said) >= _SAID:
        return True
    if all(event.role != "cause" and (event.raised or event.role != "symptom") for event in errors):
        return False
    closed = said and (RE.over.search(said[-1]) or RE.results.search(said[-1]))
    if record.progress and closed and all(event.role == "cause" for event in errors):
        return True
    optional = all(RE.routine.search(event.message) and not event.place for event in errors)
    began = optional and any(map(RE.begins.search, said))
    work = [text for text in said if RE.work.search(text)]
    return began or loops.counts_up(work) or loops.reaches_total(work)
