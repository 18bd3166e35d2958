"""Says where each rank of a hang was, by NCCL's timeouts and stacks and by gloo's tracebacks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rankbyrank.diagnose.logs.events import Event, grouped
from rankbyrank.diagnose.logs.job import Job, first_calls, ranks_of
from rankbyrank.diagnose.logs.rules import RE, say
from rankbyrank.diagnose.logs.writing import name

_MOST_LISTED = 4


@dataclass(frozen=True)
class Hang:
    summary: str
    entry: str
    ranks: list[int]
    events: list[Event]
    cause: str = ""  # a key of the wording; without one the entry's summary serves
    advice: str = ""  # another, where the log shows what the rank did last


def collective(event: Event) -> str:
    """What must be alike on all the ranks of a group."""
    fields = event.fields
    number = f" number {fields['seq']}" if "seq" in fields else ""
    sized = "size" in fields and not RE.uneven.search(fields["op"])
    return f"{fields['op']}{number}" + (f" (size {fields['size']})" if sized else "")


def site(event: Event) -> str:
    code = (event.call or "a call") + (f" at {event.place}" if event.place else "")
    if "op" not in event.fields:
        return code
    return collective(event) + (f" from {code}" if event.place else "")


def by_rank(job: Job) -> list[Event]:
    """Each rank's timeout in NCCL, or else its first error that shows its call or its line."""
    victims = [e for e in job.events if e.role in ("wait", "lost") and e.rank is not None]
    first = {e.rank: e for e in reversed(victims) if e.place and e.role == "wait"}
    first |= {e.rank: e for e in reversed(victims) if e.call}
    first |= {e.rank: e for e in first_calls(job).values()}
    return [first[rank] for rank in ranks_of(first.values())]


def traced(job: Job) -> list[Event]:
    return [e for e in by_rank(job) if e.place or (e.call and "op" not in e.fields)]


def rarest_first(events: Iterable[Event], key: Callable[[Event], str]) -> list[list[Event]]:
    return sorted(grouped(events, key).values(), key=len)


def worth_listing(groups: list[list[Event]]) -> list[list[Event]]:
    """The rarest few, and then the commonest."""
    *rest, most = groups
    return [*rest[: _MOST_LISTED - 1], most]


def whereabouts(job: Job) -> tuple[str, list[Event]]:
    """A sentence and its evidence, if the ranks were in several places."""
    if len(groups := rarest_first(traced(job), site)) < 2:
        return "", []
    listed = worth_listing(groups)
    places = "; ".join(f"{name(ranks_of(group))} in {site(group[0])}" for group in listed)
    more = say("more_places") if len(listed) < len(groups) else ""
    return say("places", places=places, more=more), [group[0] for group in listed]
