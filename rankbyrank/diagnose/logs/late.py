"""Finds late ranks, by a barrier, a store, a desync report or the times of the timeouts."""

import re

from rankbyrank.diagnose.logs.events import Event
from rankbyrank.diagnose.logs.job import Job, first_calls, ranks_of, tags_of
from rankbyrank.diagnose.logs.rules import RE, message_rule


def reported(job: Job) -> list[int]:
    """The ranks that the others name as the ones that did not arrive."""
    waits = [event for event in job.events if event.role == "wait"]
    return _late(job, reports(job)) or _unjoined(job, waits)


def reports(job: Job) -> list[Event]:
    """The lines that name a late rank."""
    waits = [event for event in job.events if event.role == "wait"]
    return [event for event in (*_desync_reports(job), *waits) if _report(event).get("late")]


def tardy(calls: list[Event]) -> list[Event]:
    """A rank's timer starts with its call, so these few made theirs when the rest had timed out.

    Nodes' clocks may differ, so each is held against another rank of its own node.
    """
    allowed = RE.allowed.search(calls[0].message) if calls else None
    collective = not any(RE.point_to_point.search(event.fields["op"]) for event in calls)
    if not (allowed and collective and all(event.time for event in calls)):
        return []
    first = {e.source: e.time for e in sorted(calls, key=lambda event: -event.time)}
    late = [e for e in calls if e.time - first[e.source] >= max(1, int(allowed[1]) // 1000)]
    return late if 2 * len(late) < len(calls) else []


def _unjoined(job: Job, waits: list[Event]) -> list[int]:
    """The store counts the ranks that joined it, and each of those timed out or gave its rank."""
    host = next((event for event in waits if RE.joined.search(event.message)), None)
    if not host or not (found := RE.joined.search(host.message)):
        return []
    waiting, everyone = set(ranks_of(waits)), set(range(int(found[2])))
    guesses = [waiting, waiting | {each.rank for each in job.size.roster}]
    refused = set(ranks_of(event for event in job.events if event.entry == "cannot_reach_store"))
    if len(everyone - refused) == 1 < len(refused):  # the address is wrong for all alike
        return []
    guesses.append(everyone - refused)
    if host.place:  # the script's own store is rank 0's. A launcher's counts nodes.
        guesses += [{0}, set(map(_file_number, waits)) if _file_number(host) == 0 else set()]
        guesses.append(_tagged(job, found[2]))
    for joined in guesses:
        if len(joined) == int(found[1]) and joined <= everyone:
            return sorted(everyone - joined)
    return []


def _tagged(job: Job, size: str) -> set[int]:
    """The numbers in the script's own tags, as in ``worker 2/4``, if they count from 0."""
    rows = [row for record in job.records for _, row in record.last_rows()]
    tags = {tag for tag in tags_of(job) if tag < int(size)}
    tags |= {int(found[1]) for found in map(RE.one_of.search, rows) if found and found[2] == size}
    return tags if 0 in tags else set()


def _file_number(event: Event) -> int:
    found = RE.file_number.search(event.file)
    return int(found[1]) if found else -1


def _desync_reports(job: Job) -> list[Event]:
    """Such a report counts within its group, so no rank that timed out may be in another."""
    calls = first_calls(job)
    if any(int(event.fields.get("index", rank)) != rank for rank, event in calls.items()):
        return []
    return [event for event in job.events if "late" in event.fields][:1]


def _late(job: Job, events: list[Event]) -> list[int]:
    """They count within a group. That is placed by two neighbours in it, or by the job's end."""
    if not events:
        return []
    named = [(event, _report(event)) for event in events]
    first, fields = named[0]
    late = sorted({int(rank) for rank in re.findall(r"\d+", fields["late"])})
    places = {e.rank: int(f.get("index") or e.rank) for e, f in named if e.rank is not None}
    offset = 0 if first.rank is None else first.rank - places[first.rank]
    agreed = len(places) > 1 and all(rank - index == offset for rank, index in places.items())
    above = late[0] + offset > (first.rank or 0)
    forced = job.size.known and above and late[-1] + offset == job.size.world - 1
    return [rank + offset for rank in late] if agreed or forced or not offset else []


def _report(event: Event) -> dict[str, str]:
    rule = message_rule(event.message)
    found = rule and rule.regex.search(event.message)
    return found.groupdict() if found else event.fields
