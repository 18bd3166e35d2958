"""Tells causes from consequences, and picks the one that came first."""

from dataclasses import replace

from rankbyrank.diagnose.logs.events import Doubt, Event
from rankbyrank.diagnose.logs.job import Job, earliest, failures, ranks_of
from rankbyrank.diagnose.logs.rules import DATA, RE


def is_sure(event: Event) -> bool:
    if event.role == "cause":
        known = event.entry in DATA["heralds"] or (event.raised and bool(event.entry))
        return event.doubt <= Doubt.UNCAUGHT or (event.doubt == Doubt.LOGGED and known)
    return event.role == "ending" and event.doubt <= Doubt.LOGGED


def without_consequences(job: Job) -> list[Event]:
    """Drops the events that would pass for causes, had something else not come first."""
    events = job.events
    if any(event.fields.get("launcher") == "lsf" for event in events):
        events = [replace(e, role="stop") if e.entry == "interrupted" else e for e in events]

    def first(*roles: str) -> Event | None:
        return earliest(e for e in events if e.role in roles and e.doubt < Doubt.HANDLED)

    ending, stop, exit_ = first("ending"), first("stop"), first("exit")
    wait, trouble, gone = first("wait"), first("wait", "symptom"), first("wait", "lost")
    timed_out = {e.rank: e for e in reversed(events) if e.role == "wait" and e.rank is not None}
    own = {(e.role, e.file): e for e in reversed(events) if e.doubt < Doubt.HANDLED}
    out_of_memory = any(e.entry == "exit_code_9" and "signal" not in e.fields for e in events)
    swept_up = earliest(e for e in events if e.fields.get("trait") == "sweeps")
    cancelled = ending is not None and ending.entry == "job_cancelled"
    late = _next_stage(events, job.size.world) | _in_handlers(job) | _after_restart(events)
    quoted = earliest(e for e in events if e.raised and "local" in e.labels)
    errors = [e for e in events if e.role == "cause" and e.raised and e.rank in timed_out]
    errors = [e for e in errors if e.rank is not None and timed_out[e.rank].before(e)]
    # What a rank raises once it has timed out, another may raise with its timeout unseen.
    aftermath = {event.entry or event.origin for event in errors if event.entry or event.place}

    def follows(event: Event) -> bool:
        def after(other: Event | None) -> bool:
            return other is not None and other.before(event)

        own_wait = timed_out.get(-1 if event.rank is None else event.rank)
        killed = event.role == "cause" and "signal" in event.fields
        ended = after(ending) or after(own.get(("ending", event.file)))
        stopped = after(stop) or after(own.get(("stop", event.file)))
        if event.role == "exit" and event.fields.get("launcher") == "record":  # may be a victim's
            return gone is not None
        if id(event) in late or (event.entry == "job_cancelled" and out_of_memory):
            return True
        if event.entry == "exit_code_9" and not killed:
            return ended and not cancelled
        if event.entry == "node_failure":  # the scheduler takes minutes to notice
            return False
        if event.role == "ending":  # a hang that ran into the time limit is still a hang
            return after(trouble) or bool(trouble and _seems_earlier(trouble, event))
        if ended or (event.role == "stop" and (after(exit_) or after(trouble))):
            return True
        if ending and _may_follow(event) and not event.before(ending):
            return True
        if wait and "inconsistent 0 params" in event.message:  # the count never arrived
            return True
        if event.entry in DATA["sequels"]:
            return after(gone) or stopped
        if killed:
            # torchrun does not outlive a kill of the whole step, so one that it reports is news.
            swept = (stopped or after(swept_up)) and not event.fields.get("launcher")
            return swept or after(own_wait) or (event.rank is None and after(wait))
        if event.role == "cause" and (event.entry or event.origin) in aftermath and after(wait):
            return True
        if event.role == "cause" and event.raised:
            if event.bare and after(exit_) and RE.relays.search(event.message):
                return True
            if quoted and RE.textless.search(event.message) and event.before(quoted):
                return True
            return after(own_wait) or (event.doubt != Doubt.UNCAUGHT and stopped)
        return event.role in ("wait", "symptom") and stopped

    # They stay, as summaries, for what they say about how far the job got.
    return [replace(e, role="summary") if follows(e) and e.role != "lost" else e for e in events]


def _seems_earlier(trouble: Event, ending: Event) -> bool:
    """In another file, with no times to go by. Had a peer been ended, gloo would not time out."""
    outlasted = trouble.role == "wait" and RE.gloo.search(trouble.text)
    apart = trouble.file != ending.file and not ending.before(trouble)
    return apart and bool(outlasted or not ending.since)


def _may_follow(event: Event) -> bool:
    """An ending leads to such errors, so they count only if they are known to be the earlier."""
    swept = event.fields.get("signal") == "SIGKILL" and not event.fields.get("launcher")
    return event.role == "cause" and (swept or bool(RE.signalled.search(event.message)))


def _next_stage(events: list[Event], world: int) -> set[int]:
    """The ids of errors that come when the ranks are gone: a batch script ran its next program.

    Another node's error may also come last. But torch would prefix it, as it did the victims'.
    """
    exits = [event for event in events if event.role == "exit" and event.doubt == Doubt.NONE]
    victims = [event for event in events if event.role in ("wait", "lost")]
    prefixed = any(event.labels.get("rank") for event in victims)
    if not (prefixed or (victims and len(ranks_of(exits)) >= world > 1)):
        return set()
    ends = {event.file: event for event in exits}
    errors = [e for e in events if e.role == "cause" and e.raised and e.place and not e.labels]
    return {id(e) for e in errors if e.file in ends and ends[e.file].before(e)}


def _after_restart(events: list[Event]) -> set[int]:
    """The ids of errors in torchrun's next tries, if the first ended in only a general message.

    It shows that it tried again when a rank whose end it has reported raises once more.
    """
    if not (end := next(iter(failures(events)), None)) or end.rank is None:
        return set()
    raised = [e for e in events if e.raised and e.prefixed and e.source == end.source]
    failed = any(e.rank == end.rank and e.role == "symptom" and e.line < end.line for e in raised)
    later = [event for event in raised if event.line > end.line]
    return {id(event) for event in later} if failed and end.rank in ranks_of(later) else set()


def _in_handlers(job: Job) -> set[int]:
    """The ids of errors that come as torchrun stops the ranks, since one of them was killed.

    However that one ended, the signal also reaches the workers of the others' loaders.
    """
    if not (kill := next(iter(failures(job.events)), None)):
        return set()
    stop = earliest(e for e in job.launched if e.role == "closed" and e.source == kill.source)
    others = [e for e in job.events if e.raised and e.rank not in (None, kill.rank)]
    others = [e for e in others if kill.role == "cause" or e.entry == "dataloader_worker_died"]
    return {
        id(e) for e in others if stop and e.source == stop.source and stop.line < e.line < kill.line
    }


def first_cause(sure: list[Event], events: list[Event]) -> Event | None:
    """Errors that came after an ending are gone, so one that is left comes before any ending.

    Among files, the times decide or, with none, the rank that torchrun saw fail first.
    """
    lead = earliest(event for event in sure if event.role == "cause") or earliest(sure)
    if not (lead and lead.role == "cause"):
        return lead
    raised = [event for event in sure if event.raised]
    if RE.unwritten.search(lead.message):  # ranks that miss a file, and its writer
        missing = ranks_of(event for event in raised if event.origin == lead.origin)
        others = [e for e in raised if e.origin != lead.origin and e.rank not in missing]
        if len(missing) > len(ranks_of(others)) == 1 and others[0].rank is not None:
            return others[0]
    if not lead.raised:  # a launcher may report a kill before another node's traceback arrives
        elsewhere = [e for e in raised if e.file != lead.file and not lead.before(e)]
        return elsewhere[0] if elsewhere and "signal" in lead.fields else lead
    if len({event.source for event in raised}) == 1:
        return lead
    if all(event.by for event in raised):
        return min(raised, key=lambda event: event.by)
    gone = ranks_of(exits) if len(exits := failures(events)) == 1 else []
    first_out = [e for e in raised if e.rank in gone and e.file != lead.file]
    return first_out[0] if first_out and lead.rank not in (None, *gone) else lead


def unordered(job: Job, lead: Event, role: str) -> Event | None:
    """An event in another file that may have come before the lead, for all that the logs show."""
    others = [e for e in job.events if e.role == role and e.doubt < Doubt.HANDLED]
    others = [event for event in others if event.entry != "node_failure"]  # noticed minutes late
    apart = all(event.file != lead.file and not lead.before(event) for event in others)
    return earliest(others) if apart else None


def next_best(events: list[Event]) -> Event | None:
    likely = [event for event in events if event.doubt < Doubt.HANDLED]
    stopped = any(event.role == "stop" for event in likely)
    causes = [e for e in likely if e.role == "cause" and (e.entry or not stopped)]
    foreign = [e for e in causes if RE.bystander.search(e.text)]
    causes = [e for e in causes if not RE.bystander.search(e.text)]
    symptoms = [e for e in likely if e.role == "symptom"]
    waits = [e for e in likely if e.role == "wait"]
    workers = [e for e in symptoms if e.entry == "dataloader_worker_died"]
    tiers = (
        [e for e in causes if e.entry],
        causes[::-1][:1],  # of the errors that were only logged, the last
        [e for e in workers[:1] if not any(other.before(e) for other in symptoms)],
        [e for e in symptoms if e.entry not in DATA["general"]],
        symptoms,
        [e for e in waits if RE.joined.search(e.message)],  # the other ranks know less
        [e for e in waits if e.entry not in DATA["general"]],
        waits,
        [e for e in likely if e.role == "stop" and e.entry != "terminated"],
        [e for e in likely if e.role == "stop"],
        foreign,
        [e for e in likely if e.raised and RE.passes_on.search(e.message)],
    )
    return next(filter(None, map(earliest, tiers)), None)
