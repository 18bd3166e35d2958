"""Finds what looks like the end of a rank, but was that of a helper or a subprocess, or is text."""

from collections.abc import Sequence

from rankbyrank.diagnose.logs import lines
from rankbyrank.diagnose.logs.events import Doubt, Event, Record
from rankbyrank.diagnose.logs.rules import RE

_LONGEST_PART = 60  # lines
_WHOLE_RUN = 5  # steps
_PARTICULARS = {"rank", "local", "task", "pid", "code"}  # as a launcher gives them


def strays(events: list[Event]) -> set[int]:
    """The ids of tracebacks that ended no rank, since torch prefixed the one that did.

    A subprocess printed them, or a handler. They stay if the rank then says that a command failed.
    """
    first = next((e for e in events if e.fields.get("launcher") == "torchrun"), None)
    errors = [e for e in events if e.role == "cause" and e.place and e.raised]
    errors = [event for event in errors if event.doubt <= Doubt.LOGGED]
    own = (e for e in errors if first and e.rank == first.rank and e.prefixed)
    if not (fatal := next(own, None)) or RE.relays.search(fatal.message):
        return set()
    bare = [e for e in errors if e.bare and not e.threaded]
    bare = [event for event in bare if event.doubt == Doubt.UNCAUGHT]
    return {id(e) for e in bare if e.source == fatal.source and e.line < fatal.line}


def habitual(events: list[Event], unsurvived: list[Event]) -> set[int]:
    """The ids of errors from code that fails as a matter of course, as a grader's samples do.

    The job has got over several kinds from the same place. So the last one, which too few steps
    follow, is no reason for another failure.
    """
    kept = {id(event) for event in unsurvived}
    passed = [event for event in events if id(event) not in kept]
    failed = any(event.doubt == Doubt.NONE or event.broken for event in unsurvived)
    if not failed or any(event.broken for event in passed):  # it was run again
        return set()
    kinds: dict[tuple[Doubt, str], set[str]] = {}
    for event in filter(_is_incidental, passed):
        kinds.setdefault(_site(event), set()).add(event.origin[1])
    return {id(e) for e in unsurvived if _is_incidental(e) and len(kinds.get(_site(e), ())) > 1}


def _is_incidental(event: Event) -> bool:
    weighty = event.entry or event.prefixed or event.threaded or event.delayed
    return event.role == "cause" and event.raised and not (weighty or RE.fatal.search(event.notice))


def _site(event: Event) -> tuple[Doubt, str]:
    """Each sample may have a temporary file of its own."""
    return event.doubt, "tmp" if RE.temporary.search(event.place) else event.place


def probes(records: Sequence[Record], passed: list[Event], events: list[Event]) -> set[int]:
    """The ids of errors on ranks that print no steps, which another got over before its first."""
    quiet = {record.name for record in records if not record.progress}
    early = {_wording(e) for e in passed if not e.progress and e.file not in quiet}
    printed = [e for e in events if e.role == "cause" and e.doubt == Doubt.LOGGED]
    printed = [e for e in printed if e.file in quiet and not (e.prefixed or e.delayed)]
    return {id(event) for event in printed if _wording(event) in early}


def _wording(event: Event) -> tuple[str, str]:
    return event.place, lines.letters(event.message)


def ignored(record: Record, events: list[Event]) -> set[int]:
    """The ids of last errors that Python printed and passed over, as in a handler at exit.

    Ranks that end together garble these, so that a notice is not above its traceback. But there
    are still as many notices as tracebacks.
    """
    errors = [e for e in events if e.doubt in (Doubt.UNCAUGHT, Doubt.LOGGED) and not e.prefixed]
    errors = [e for e in errors if e.raised or not e.message]  # or a traceback that seems cut off
    last: list[tuple[int, str]] = []  # from the first notice after the last step
    for number, row in record.last_rows() if errors and RE.ignored.search(record.tail) else ():
        if RE.ignored.search(row) or (last and not record.is_step(number, row)):
            last.append((number, row))
        else:
            last = []
    text = "\n".join(row for _, row in last)
    raised = sum(bool(RE.exception.search(row[lines.prefix(row).end :])) for _, row in last)
    notices = len(RE.ignored.findall(text)) + len(RE.link.findall(text))
    matched = last and notices >= max(raised, len(RE.header.findall(text)))
    return {id(event) for event in errors if matched and event.line > last[0][0]}


def tidied_up(record: Record, events: list[Event], completed: bool) -> bool:
    """What ran beside the training, such as a monitor, is stopped when that is done."""
    after = [event for event in events if event.doubt < Doubt.LOGGED]
    by = [event.fields.get("launcher") for event in after]
    cancel = next((e.line for e in after if completed and e.fields.get("launcher") == "step"), 0)
    after = [e for e in after if not (0 < cancel < e.line and e.fields.get("signal") == "SIGKILL")]
    stopped = all(event.role in ("stop", "summary") and not event.raised for event in after)
    if not (stopped and ("step" in by or set(by) == {"shell"})):
        return False
    return completed or any(0 < after[0].line - number <= 5 for number in record.finishes())


def only_samples(record: Record, events: list[Event]) -> bool:
    """Each error is within a prompt or a model's answer, up to the next such part or a step."""
    errors = [event for event in events if event.doubt < Doubt.HANDLED]
    if not errors or any(event.prefixed or "pid" in event.fields for event in errors):
        return False
    parts = _sample_parts(record, record.progress - errors[-1].progress >= 2)  # a bar may close
    at = {event.line for event in errors}
    alone = sum(not at.isdisjoint(part) for part in parts) == len(errors)  # unlike one with victims
    several = record.progress or record.finish or len(parts) > 1  # a paste may have a heading
    return bool(alone and several)


def _sample_parts(record: Record, up_to_steps: bool) -> list[range]:
    parts, start = [], 0
    for number, row in record.last_rows():
        starts = RE.sample_part.search(row[lines.prefix(row).end :])
        if starts or record.is_step(number, row):
            if start and number - start <= _LONGEST_PART and (starts or up_to_steps):
                parts.append(range(start, number))
            start = number if starts else 0
    return parts


def finished_anyway(record: Record, events: list[Event], finished: set[str]) -> bool:
    """In torchrun's --log-dir, a rank's own standard output says that it got to its end."""
    own = RE.file_local.search(record.name) and RE.stream.sub("", record.name) in finished
    printed = all(e.raised and e.doubt != Doubt.NONE and not e.prefixed for e in events)
    return bool(own) and printed and not record.finish


def were_data(records: Sequence[Record], errors: list[Event]) -> bool:
    """The words for an ending stand within other text, and the job then runs to its end."""
    by_name = {record.name: record for record in records}
    for event in errors:
        record = by_name[event.file]
        finished = record.finish > event.line and record.progress - event.progress >= _WHOLE_RUN
        if not finished or event.prefixed or _is_report(event):
            return False
    return True


def _is_report(event: Event) -> bool:
    """It has the form in which a shell, a launcher or a scheduler says that a process ended."""
    body = event.text[lines.prefix(event.text).end :].lstrip(" \t")
    formal = body.startswith(event.message[:12]) or RE.reporter.search(event.text)
    return event.doubt == Doubt.NONE and bool(formal or _PARTICULARS & event.fields.keys())
