"""Finds the rank to look at when an error has no rank of its own, or has every rank's."""

import itertools
import math
from collections import Counter
from dataclasses import replace

from rankbyrank.diagnose.logs.events import Doubt, Event
from rankbyrank.diagnose.logs.job import (
    Job,
    earliest,
    failures,
    ranks_besides,
    ranks_of,
    stopped_some,
    tags_of,
)
from rankbyrank.diagnose.logs.rules import DATA, RE


def exits(job: Job, lead: Event, count: int) -> list[Event]:
    """For errors with no rank: the exits that a launcher saw, if they match them in number."""
    here = [event for event in job.events if event.source == lead.source]
    own = count == 1 and any(event.file == lead.file for event in job.launched)  # a node's file
    near = [e for e in job.events if not (own and e.role == "exit" and e.file != lead.file)]
    seen = _exits(near, lead, count) or _exits(here, lead, count)
    seen = seen or _whole_node(job, lead, count) or _only_node(job, lead, count)
    seen = seen or _past_last_gpu(job, lead, count)
    victims = ranks_of(event for event in job.events if event.role in ("wait", "lost"))
    return seen if set(victims).isdisjoint(ranks_of(seen)) else []  # they may be in other files


def _whole_node(job: Job, lead: Event, count: int) -> list[Event]:
    """As many errors as the node has ranks, while other nodes waited or had to be stopped."""
    waited = {event.source for event in job.events if event.role in ("wait", "lost")}
    if all(event.source == lead.source for event in job.events if event.role == "cause"):
        waited |= {event.source for event in job.launched if event.role == "closed"} - {lead.source}
    here = [event for event in job.launched if event.source == lead.source]
    row = next((event for event in here if {"rank", "local"} <= event.fields.keys()), None)
    if not (row and waited and lead.source not in waited and len(_processes(here)) == count):
        return []
    first = int(row.fields["rank"]) - int(row.fields["local"])
    return [replace(row, rank=first + n) for n in range(count)]


def _only_node(job: Job, lead: Event, count: int) -> list[Event]:
    """As many errors as DeepSpeed started ranks there, and none on its other nodes in the log."""
    here = [event for event in job.nodes if event.source == lead.source]
    failed = {event.source for event in job.events if event.role == "cause"}
    if not (len(here) == 1 < len(job.nodes) and len(failed) == 1):
        return []
    each, number = int(here[0].fields["each"]), int(here[0].fields["number"])
    return [replace(here[0], rank=number * each + n) for n in range(each) if count == each]


def _past_last_gpu(job: Job, lead: Event, count: int) -> list[Event]:
    """A node's last ranks have no GPU. torchrun stops some of them before it sees them exit."""
    here = [event for event in job.launched if event.source == lead.source]
    first = [event for event in failures(here) if event.rank is not None]
    if lead.entry != "invalid_device" or len(first) != 1:
        return []
    fits = 0 < int(first[0].fields["local"]) == len(_processes(here)) - count
    return [replace(first[0], rank=ranks_of(first)[0] + n) for n in range(count) if fits]


def _exits(events: list[Event], lead: Event, count: int) -> list[Event]:
    victims = [event for event in events if event.role in ("wait", "lost")]
    nameless, named = earliest(e for e in victims if e.rank is None), set(ranks_of(victims))
    seen = [e for e in events if e.role == "exit" and e.rank is not None]
    if count == 1 and (local := lead.labels.get("local")):
        seen = [event for event in seen if event.fields.get("local", local) == local]
        if all(event.labels.get("local", local) != local for event in victims):
            nameless, seen = None, [event for event in seen if "signal" not in event.fields]
    # Native code aborts, and a victim that has a traceback does not.
    native = lead.raised and not lead.place and all(e.raised and e.place for e in victims)
    seen = [
        e
        for e in seen
        if e.rank not in named
        and (not nameless or e.before(nameless) or (native and "signal" in e.fields))
    ]
    if lead.raised and lead.doubt >= Doubt.LOGGED:  # an abort is another error's ending
        seen = [event for event in seen if "signal" not in event.fields]
    return seen if len(ranks_of(seen)) == count else []


def first_out(job: Job, lead: Event) -> list[Event]:
    """An error, then lost connections, and torchrun finds one process gone and stops the rest.

    A victim learns of the error only as that process ends, so it seldom gets out sooner.
    """
    victims = [event for event in job.events if event.role in ("wait", "lost")]
    gone = _first_report([e for e in job.events if e.role == "exit" and e.source == lead.source])
    here = [event for event in victims if event.source == lead.source]
    in_order = all(map(lead.before, here)) and not any(event.before(lead) for event in victims)
    followed = in_order and all(event.role == "lost" for event in victims)
    alone = len(ranks_of(gone)) == 1 and not any("signal" in event.fields for event in gone)
    exited = lead.raised and lead.entry != "exit_code_11"
    fits = exited and followed and alone and ranks_of(gone)[0] not in ranks_of(victims)
    return gone if fits and here and stopped_some(job) else []


def _first_report(gone: list[Event]) -> list[Event]:
    """Where nodes share a log: the exits in the first torchrun's table, unless another cuts in."""
    first, second, *_ = *failures(gone), None, None
    own = [event for event in gone if second and event.line < second.line]
    rows = [event for event in own if event.fields.get("launcher") == "table"]
    return own if first and first.process in {row.process for row in rows} else gone


def filtered_out(job: Job, same: list[Event]) -> list[int]:
    """The rank that torchrun saw fail first, when it shows only the output of others.

    --local-ranks-filter 0 does that, as does a paste that starts late. The hidden ranks may all
    have failed alike.
    """
    shown = [event for event in job.events if "rank" in event.labels and event.raised]
    filtered = all(event.labels.get("local") == "0" for event in same)
    if not (filtered or job.skimmed) or not all(e.raised and "rank" in e.labels for e in same):
        return []
    first = [e for e in failures(job.events) if e.file == same[0].file and e.rank is not None]
    raised = [event for event in first[:1] if "signal" not in event.fields]  # a victim aborts
    places = {event.labels.get("local") for event in shown}
    return ranks_of(
        e for e in raised if e.fields["local"] not in places and e.rank not in ranks_of(shown)
    )


def killed_pod(job: Job) -> list[int]:
    """The ranks that started in the one pod that kubectl shows as out of memory."""
    pods, described = set(), ""
    for _, row in (each for record in job.records for each in record.last_rows()):
        if found := RE.pod_name.search(row):
            described = found[1]
        elif found := RE.pod_killed.search(row):
            pods.add(found[1] or described)
    if len(pods) != 1 or not (pod := pods.pop()):
        return []
    places = ((each.rank, " ".join((each.host, *each.source))) for each in job.size.roster)
    return sorted({rank for rank, place in places if pod in RE.name_part.findall(place)})


def finished_node(job: Job, barrier: Event, victims: list[Event]) -> list[int]:
    """The ranks that started under a launcher that waited at its exit barrier, if others hung."""
    ranks = {each.rank for each in job.size.roster if each.source == barrier.source}
    return sorted(ranks) if victims and ranks.isdisjoint(ranks_of(victims)) else []


def left_over(job: Job, victims: list[Event]) -> list[int]:
    """The one rank that is no victim, in a job of known size or with a file for each rank."""
    rest = ranks_besides(job, victims)
    known = job.size.known or job.size.filed.issuperset(rest)
    return rest if known and victims and len(rest) == 1 else []


def lost_one_node(job: Job, stops: list[Event]) -> list[Event]:
    """The victims on other nodes, if one launcher alone was told to stop, and none came before."""
    lost = [event for event in job.events if event.role == "lost" or event.entry in DATA["sequels"]]
    node = stops[0].source
    alone = all(e.entry == "terminated" and e.source == node and e.rank is None for e in stops)
    after = all(event.source != node and not event.before(stops[0]) for event in lost)
    return lost if alone and after and _closed(job, stops[0]) else []


def last_node(job: Job, stop: Event, victims: list[Event]) -> list[int]:
    """The ranks that a launcher stopped, if every other node of that size has a victim."""
    each = len(_closed(job, stop))
    nodes, uneven = divmod(job.size.world, each)
    rest = set(range(nodes)) - {rank // each for rank in ranks_of(victims)}
    fits = job.size.stated and not uneven and len(rest) == 1
    return [min(rest) * each + local for local in range(each) if fits]


def _closed(job: Job, stop: Event) -> set[object]:
    return _processes([e for e in job.launched if e.role == "closed" and e.source == stop.source])


def outlasted(victims: list[Event]) -> bool:
    """gloo notices at once that a rank has gone, so a timeout is a wait for one that is alive."""
    return all(event.role == "wait" and RE.gloo.search(event.text) for event in victims)


def left_early(job: Job, victims: list[Event]) -> list[int]:
    """torchrun names each process that failed or that it stopped. The rest had exited with 0."""
    rows = [event for event in job.launched if {"rank", "local"} <= event.fields.keys()]
    failed = failures(job.launched)
    whole = _processes(failed) <= _processes(rows)  # the log has each launcher's table
    if not (failed and rows and whole) or not set(ranks_of(failed)) <= followers(job, victims):
        return []
    stayed = set(ranks_of([*victims, *rows]))
    uncut = any(event.role in ("agent", "closed") for event in job.launched)  # unlike an excerpt
    if not uncut or len(_processes(job.launched)) != len(stayed):
        return []
    several = any(event.role == "agent" for event in job.launched)  # it says nothing to just one
    firsts = {int(event.fields["rank"]) - int(event.fields["local"]) for event in rows}
    if len(firsts) > len(_processes(failed)):  # a launcher's report has lost its start
        return []
    seen = math.ceil(len(stayed) / len(firsts))
    per_node = max(1 + several, seen, *(int(event.fields["local"]) + 1 for event in rows))
    if job.size.stated:
        per_node = next(n for n in itertools.count(per_node) if job.size.world % n == 0 or n > 16)
    one_launcher = sum(event.role == "agent" for event in job.launched) == 1
    tags = tags_of(job) if one_launcher else set()
    per_node += not job.size.stated and firsts == {0} and tags == set(range(per_node + 1))
    theirs = {first + n for first in firsts for n in range(per_node)}
    left = sorted(theirs - stayed) if stayed <= theirs and not job.skimmed else []
    within = max(left, default=0) < job.size.world or tags == theirs
    return left if len(left) <= len(stayed) and within else []


def followers(job: Job, victims: list[Event]) -> set[int]:
    """The victims' ranks. Those with none are torchrun's others, if they account for its exits."""
    named = set(ranks_of(victims))
    exited = {e.rank for e in job.events if e.role == "exit" and e.doubt < Doubt.HANDLED}
    nameless = sum(event.copies for event in victims if event.rank is None)
    listed = set(ranks_of(job.launched))
    fits = max(1, len(exited - named)) <= nameless <= len(listed - named)
    return named | listed if fits else named


def _processes(events: list[Event]) -> set[object]:
    return {event.process for event in events if "pid" in event.fields}


def compares(same: list[Event]) -> bool:
    """Whether the error compares ranks, so that the one that raises it need not be at fault."""
    return any(event.table or RE.against_zero.search(event.message) for event in same)


def outvoted(job: Job, same: list[Event], ranks: list[int]) -> list[int]:
    """Of ranks that compare themselves with one another, the one that differs from the rest.

    ``ranks`` are those that raised the error.
    """
    if table := max((event.table for event in same), key=len):
        ((usual, count),) = Counter(table).most_common(1)
        return [n for n, value in enumerate(table) if value != usual and 2 * count > len(table)]
    if any(event.raised and RE.against_zero.search(event.message) for event in same):
        if 2 * len(ranks) < job.size.world:
            return ranks
        return [0] if job.size.known and len(ranks) == job.size.world - 1 >= 2 else []
    pairs = set()
    for event in same:
        found = RE.pair.search(event.message)
        fields = found.groupdict() if found else event.fields
        if "other" in fields:
            if event.rank not in (None, int(fields["index"])):  # they count within a group
                return []
            pairs.add((int(fields["index"]), int(fields["other"])))
    for suspect in sorted({other for _, other in pairs}):
        # A rank names the first that differs from it, so it agrees with those before.
        against = {*range(min(suspect, 2)), *(rank for rank, _ in pairs if rank != suspect)}
        if len(against) >= 2 and all(suspect in pair for pair in pairs):
            return [suspect]
    return []


def out_of_step(job: Job, lead: Event, ranks: list[int], victims: list[Event]) -> bool:
    """gloo passes data round a ring, so a message of the wrong size came from a neighbour.

    If both were in backward, their gradients are alike, and the rank that received it is odd.
    """
    if not (RE.bytes_differ.search(lead.message) and len(ranks) == 1 and job.size.known):
        return False
    neighbours = {(ranks[0] + step) % job.size.world for step in (1, -1)}
    waited = set(ranks_of(victims)) - set(ranks)
    return len(neighbours & waited) == 2 and all(event.call == "backward" for event in victims)


def named(same: list[Event]) -> list[int]:
    """The rank on which all the messages place the error. "On rank 0" is too often a mere rule."""
    ranks = set()
    for event in same:
        found = RE.on_rank.search(event.message)
        if not found or len(RE.any_rank.findall(event.message)) > 1:
            return []
        ranks.add(int(found[1]))
    return list(ranks - {0}) if len(ranks) == 1 else []
