"""Says where each rank of a hang was. Gloo's timeouts name no call, but their tracebacks do."""

from rankbyrank.diagnose.logs.events import Event
from rankbyrank.diagnose.logs.job import Job, ranks_of
from rankbyrank.diagnose.logs.rules import say
from rankbyrank.diagnose.logs.writing import name

_MOST_LISTED = 4


def site(event: Event) -> str:
    return (event.call or "a call") + (f" at {event.place}" if event.place else "")


def by_rank(job: Job) -> list[Event]:
    """Each rank's first error that shows its call or, failing that, the line that timed out."""
    victims = [e for e in job.events if e.role in ("wait", "lost") and e.rank is not None]
    first = {e.rank: e for e in reversed(victims) if e.place and e.role == "wait"}
    first |= {e.rank: e for e in reversed(victims) if e.call}
    return [first[rank] for rank in ranks_of(first.values())]


def whereabouts(job: Job) -> tuple[str, list[Event]]:
    """A sentence and its evidence, if the ranks were in several places. The rarest come first."""
    alike: dict[str, list[Event]] = {}
    for event in by_rank(job):
        alike.setdefault(site(event), []).append(event)
    if len(alike) < 2:
        return "", []
    groups = sorted(alike.values(), key=len)
    listed = [*groups[:-1][: _MOST_LISTED - 1], groups[-1]]
    places = "; ".join(f"{name(ranks_of(group))} in {site(group[0])}" for group in listed)
    more = say("more_places") if len(listed) < len(groups) else ""
    return say("places", places=places, more=more), [group[0] for group in listed]
