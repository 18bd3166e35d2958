"""Finds the error or warning that ended no process, but explains the failure that followed."""

from rankbyrank.diagnose.logs.events import Doubt, Event
from rankbyrank.diagnose.logs.job import Job, earliest, ranks_of
from rankbyrank.diagnose.logs.rules import DATA, RE


def by_culprit(job: Job, lead: Event, ranks: list[int]) -> Event | None:
    """The last of the ranks that a hang points to. Torch gives a thread's traceback no rank."""
    theirs = {*ranks}
    errors = [
        e
        for e in _before(job, lead)
        if e.rank in theirs or (theirs and e.rank is None and e.threaded and e.place)
    ]
    return errors[-1] if errors else None


def skipped(job: Job, lead: Event) -> Event | None:
    """The error for which one rank alone left out some work, in the last step before a timeout."""
    waits = {e.file: e for e in reversed(job.events) if e.role == "wait"} | {lead.file: lead}
    last = [e for e in job.survived if e.file in waits and e.progress and e.before(waits[e.file])]
    last = [e for e in last if waits[e.file].progress - e.progress < 2]
    last = [event for event in last if RE.skipped.search(event.text)]
    alone = len(ranks_of(last)) == 1 and all(event.rank is not None for event in last)
    return last[-1] if alone else None


def stalled(job: Job, ending: Event) -> Event | None:
    """A printed exception with no step after it: the job may have hung there until it was ended."""
    if not ending.progress and any(record.progress for record in job.records):
        return None  # the steps are in another file, as standard output often is
    errors = [e for e in job.events if e.role == "cause" and e.raised and e.doubt == Doubt.LOGGED]
    errors = [e for e in errors if e.file == ending.file and e.line < ending.line]
    return next((e for e in errors if e.progress == ending.progress), None)


def dead_thread(job: Job, lead: Event) -> Event | None:
    """A rank waits in vain on a queue, after the thread that filled it has raised."""
    earlier = [*_before(job, lead), *(event for event in job.events if event.before(lead))]
    errors = [e for e in earlier if e.threaded and e.place and e.file == lead.file]
    return errors[-1] if errors and RE.starved.search(lead.message) else None


def stray(job: Job, lead: Event) -> Event | None:
    """A subprocess that has just failed may be why a rank then does."""
    errors = [e for e in _before(job, lead) if e.doubt == Doubt.UNCAUGHT and e.bare]
    errors = [e for e in errors if (e.source, e.progress) == (lead.source, lead.progress)]
    return errors[-1] if errors and "rank" in lead.labels else None


def outlived(job: Job) -> list[Event]:
    """Errors that ranks caught and went on from, only to become victims of another rank.

    They do count if they put a rank out of step. Then it waits where no other does, or a peer
    fails in a collective.
    """
    likely = [event for event in job.events if event.doubt < Doubt.HANDLED]
    victims = {e.rank: e for e in reversed(likely) if e.role in ("wait", "lost")}
    errors = [e for e in likely if e.role == "cause" and e.raised and e.doubt == Doubt.LOGGED]
    errors = [e for e in errors if e.rank in victims and e.before(victims[e.rank])]
    caught = {event.rank for event in errors}
    if None in victims or any(event.delayed or event.threaded for event in errors):
        return []
    if any(event.role == "wait" for event in victims.values()):
        usual = {_call(event) for rank, event in victims.items() if rank not in caught}
        return errors if all(_call(victims[rank]) in usual for rank in caught) else []
    others = [e for e in likely if e.rank not in victims and e.role in ("cause", "symptom", "exit")]
    return errors if ranks_of(others) and all(map(_is_own_end, others)) else []


def beside_hang(job: Job) -> list[Event]:
    """Libraries' errors before a hang, as from a monitor's thread, that nothing ties to it.

    They do count if they are a silent rank's, or if a process ended that was no victim.
    """
    likely = [event for event in job.events if event.doubt < Doubt.HANDLED]
    victims = {None, *ranks_of(event for event in likely if event.role in ("wait", "lost"))}
    wait = earliest(event for event in likely if event.role == "wait")
    errors = [event for event in likely if event.role in ("cause", "symptom")]
    if not wait or not all(event.of_library and event.rank in victims for event in errors):
        return []
    exits = [event for event in likely if event.role == "exit"]
    return [] if any(e.before(wait) or e.rank not in victims for e in exits) else errors


def _call(victim: Event) -> tuple[str, ...]:
    return victim.call, victim.place, *(victim.fields.get(key, "") for key in ("op", "seq", "size"))


def _is_own_end(event: Event) -> bool:
    """It is nothing that another rank's error would lead to."""
    if event.role == "exit" or "signal" in event.fields:
        return True
    follows = event.role == "symptom" or event.call or RE.unwritten.search(event.message)
    return event.doubt == Doubt.UNCAUGHT and bool(event.place) and not follows


def recurs(job: Job, lead: Event) -> bool:
    """The script has caught this error before and gone on, so it may have done so again."""
    earlier = (e for e in _before(job, lead) if e.file == lead.file and e.progress < lead.progress)
    caught = lead.doubt == Doubt.LOGGED and bool(lead.place) and not lead.delayed
    return caught and any(event.origin == lead.origin for event in earlier)


def reason(job: Job, lead: Event) -> Event | None:
    """Torch only warns when CUDA does not start, and only the kernel's log tells of a dead GPU."""
    if not (entries := DATA["reasons"].get(lead.entry)):
        return None
    reports = [
        e for e in (*job.events, *job.survived) if not (e.raised or RE.soft_xid.search(e.text))
    ]
    return next((e for e in [*_before(job, lead), *reports] if e.entry in entries), None)


def _before(job: Job, lead: Event) -> list[Event]:
    return [event for event in job.survived if not lead.before(event)]
