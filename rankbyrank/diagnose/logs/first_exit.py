"""Finds a rank that failed and exited before the trouble that would pass for the cause.

A launcher stops only its own node's ranks, and NCCL need not notice that a peer has gone. So the
other nodes time out, report a network error, lose the rendezvous, or hang until the job is ended.
"""

from dataclasses import replace

from rankbyrank.diagnose.finding import Finding
from rankbyrank.diagnose.logs import causes, errors, last_words
from rankbyrank.diagnose.logs.departure import likely
from rankbyrank.diagnose.logs.events import VOICES, Doubt, Event
from rankbyrank.diagnose.logs.job import Job, earliest, ranks_of
from rankbyrank.diagnose.logs.rules import Index, say
from rankbyrank.diagnose.logs.unexplained import departed, from_words, last_line, status_of, stuck
from rankbyrank.diagnose.logs.writing import brief, compose, extended, name, title, what_followed

_LINGERS = 300  # seconds. An exit nearer to an ending may be at the scheduler's warning of it


def finding(job: Job, lead: Event, index: Index) -> Finding | None:
    if lead.role not in ("wait", "symptom", "ending") or lead.entry == "node_failure":
        return None
    first = earliest([lead, *likely(job, "wait"), *likely(job, "symptom")]) or lead
    exits = _exits_before(job, first)
    found = _from_exits(job, exits, first, index) if exits else None
    if not found:
        return None
    key = "then_ending" if lead.role == "ending" else "then"
    told = lead.role == "wait" and ranks_of(likely(job, "wait"))  # among the victims
    return extended(found, "" if told else say(key, message=brief(lead)), lead)


def _exits_before(job: Job, first: Event) -> list[Event]:
    """Of processes that were no victims. A table alone may have been pasted anywhere."""
    voices = [e for e in job.events if e.role in VOICES and e.doubt < Doubt.HANDLED]
    voices = [event for event in voices if event.entry != "abort_at_exit"]
    exits = _of_no_victims(job, voices)
    if first.role == "ending":
        exits = _long_before(job, exits, first)
    else:
        # Times may be missing. But a node that failed of another's trouble would have said so.
        spawners = (event for event in likely(job, "exit") if "local" in event.fields)
        nodes = {event.file for event in (*job.launched, *spawners)}
        quiet = nodes - {event.file for event in voices} if first.file in nodes else set()
        exits = [e for e in exits if e.before(first) or (e.file in quiet and not first.before(e))]
        exits = [e for e in exits if not 0 < first.time < e.time]  # parts pasted out of order
    return [] if all(event.fields.get("launcher") == "table" for event in exits) else exits


def _of_no_victims(job: Job, voices: list[Event]) -> list[Event]:
    """A report with no rank counts if DeepSpeed's node has no victim, or srun's never started."""
    spoke, nameless = set(ranks_of(voices)), {e.source: e for e in voices[::-1] if e.rank is None}
    quiet = {event.source for event in job.nodes} - {event.source for event in voices}
    unstarted = _is_unstarted(job)

    def counts(exit_: Event) -> bool:
        if exit_.source in nameless and nameless[exit_.source].before(exit_):
            return False
        if exit_.rank is None:
            return exit_.source in quiet or (unstarted and "task" in exit_.fields)
        return exit_.rank not in spoke

    return list(filter(counts, likely(job, "exit")))


def _long_before(job: Job, exits: list[Event], ending: Event) -> list[Event]:
    """With no time to go by, one task alone will do. A warning would have reached them all."""
    several = job.size.world > 2 or _is_unstarted(job)
    alone = several and len({(event.rank, event.fields.get("task")) for event in exits}) == 1
    latest = ending.time - _LINGERS
    return [e for e in exits if (e.since <= latest if e.since else alone and e.before(ending))]


def _is_unstarted(job: Job) -> bool:
    return not any(record.progress for record in job.records)


def _from_exits(job: Job, exits: list[Event], first: Event, index: Index) -> Finding | None:
    """Reads the job as it was then. A rank that aborts may have timed out unseen."""
    untidy = [event for event in stuck(job) if event.entry == "abort_at_exit"]
    victims = [event for event in stuck(job) if event.entry != "abort_at_exit"]
    said = [e for e in job.events if e.role in ("complaint", "cause")]
    said = [e for e in said if e.before(exits[0]) or e.before(first)]
    theirs = {event.file for event in (first, *victims)} - {event.file for event in exits}
    records = [record for record in job.records if record.name not in theirs]
    events = sorted([*said, *untidy, *exits], key=lambda event: event.line)
    then = replace(job, events=events, records=records)
    if error := causes.next_best(then.events) or last_words.logged(then):
        error.role, error.doubt = "cause", min(error.doubt, Doubt.LOGGED)
        return errors.finding(replace(job, events=[*then.events, *victims]), error, index)
    left = last_words.printed(then, index)
    if left and left.telling:
        return from_words(then, left, victims, index)
    if first.entry == "restart_cannot_connect":  # a fault of its own, which says more than a status
        return None
    if not (exits := [e for e in exits if untidy or e.fields.get("signal") != "SIGABRT"]):
        return None
    if not (likely(job, "wait") and ranks_of(exits)):  # a bare exit explains only a hang
        found = departed(then, index)
        return replace(found, summary=found.summary + what_followed(victims))
    summary = say("exited", who=title(name(ranks_of(exits))), status=status_of(exits[0]))
    summary += last_line(left.line) if left else ""
    shown = [exits[0], *([left.line] if left else []), *victims[:2]]
    entry, words = victims[0].entry, (say("exited_cause"), say("unknown_advice"))
    found = compose(summary + what_followed(victims), entry, ranks_of(exits), shown, index, *words)
    return replace(found, partial=True)
