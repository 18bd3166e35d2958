"""Finds the ranks that reported no timeout in a hang, and weighs what their silence proves."""

from collections import Counter

from rankbyrank.diagnose.logs import blame, counts
from rankbyrank.diagnose.logs.events import Doubt, Event
from rankbyrank.diagnose.logs.job import (
    Job,
    earliest,
    failures,
    ranks_besides,
    ranks_of,
    spawn_stopped,
    spawned,
    stopped_some,
)
from rankbyrank.diagnose.logs.rules import RE, say
from rankbyrank.diagnose.logs.writing import name


def unheard(job: Job, watched: bool) -> list[int]:
    """A rank that lost its connection was waiting too, as was one with a collective under way.

    But one that was in a call of gloo's had not joined the collective that NCCL's watchdog timed.
    """
    spoke = [
        event
        for event in job.events
        if (event.role in ("lost", "symptom") and not (watched and "/gloo/" in event.message))
        or (event.role == "wait" and (event.fields or event.raised or not watched))
        or (event.role == "status" and counts.is_busy(event))
    ]
    if any(event.rank is None and event.role == "wait" and not event.fields for event in spoke):
        return []
    return ranks_besides(job, spoke)


def _ended(job: Job) -> bool:
    return any(event.role in ("exit", "summary", "stop", "ending") for event in job.events)


def if_incomplete(job: Job, lead: Event, silent: list[int]) -> str:
    """What to add when a rank may only seem silent."""
    waited = {(e.file, e.rank) for e in job.events if e.role == "wait" and e.rank is not None}
    per_file = Counter(file for file, _ in waited)
    heard = {RE.stream.sub("", event.file) for event in job.events}
    quiet = any(RE.stream.sub("", record.name) not in heard for record in job.records)
    a_file_s_worth = len(per_file) > 1 and len(silent) >= max(per_file.values())
    if a_file_s_worth and not quiet and job.size.filed.isdisjoint(silent):
        return say("no_file", who=name(silent))
    if job.size.filed:
        return ""
    return say("maybe_cut") if lead.line == 1 else "" if _ended(job) else say("unended")


def outlived(job: Job, waits: list[Event], ranks: list[int]) -> bool:
    """A launcher saw just these ranks fail, and then stopped others that had reported nothing."""
    if any(event.rank is None for event in waits):
        return False
    if stopped_some(job):
        return ranks_of(failures(job.launched)) == ranks
    exits = [e for e in job.events if e.role == "exit" and e.fields.get("launcher") != "shell"]
    swept = any(RE.stops_rest.search(event.text) for event in job.events)
    return swept and {event.rank for event in exits} == set(ranks)


def gap(job: Job, group: list[Event], absent: list[int]) -> list[int]:
    """In a subgroup whose ranks are evenly spaced, the one member between them that is silent."""
    ranks = {int(e.fields["index"]): e.rank or 0 for e in group if "index" in e.fields}
    if not _ended(job) or len(ranks) < 3 or max(ranks) != len(ranks):
        return []
    missing = set(range(len(ranks))) - ranks.keys()
    low, high = min(ranks), max(ranks)
    step = (ranks[high] - ranks[low]) // (high - low)
    first = ranks[low] - low * step
    if (first, step) == (0, 1) or any(rank != first + i * step for i, rank in ranks.items()):
        return []
    return [rank for rank in absent if rank == first + min(missing) * step]


def swept_up(job: Job, absent: list[int]) -> list[int]:
    """The one silent rank, if it is the only task that srun had to stop."""
    stops = [e for e in job.events if e.fields.get("signal") in ("SIGTERM", "SIGKILL")]
    by_srun = all(event.rank is not None and RE.tasks.search(event.text) for event in stops)
    return absent if by_srun and len(absent) == 1 and ranks_of(stops) == absent else []


def partner(job: Job, waits: list[Event]) -> list[int]:
    """mp.spawn shows one process's timeout, and names those that it stops. Here that is one.

    The one that timed out may itself be in the odd call, unless that is an ordinary step's.
    Rank 1 seldom is, since it is rank 0 that has work of its own.
    """
    if not (spawned(job) and job.size.world <= 2 and len(waiting := ranks_of(waits)) == 1):
        return []
    call = waits[0].call
    if call != "backward" and (waiting == [0] or RE.point_to_point.search(call)):
        return []
    return [1 - waiting[0]] if spawn_stopped(job) == 1 and blame.outlasted(waits) else []


def came_back(job: Job, waits: list[Event]) -> list[Event]:
    """A rank that waited in gloo too would hear of a timeout at once, before any process exits.

    Nor would it hear of it as it posts a message, but in its wait for that.
    """
    lost = [event for event in job.events if event.role == "lost"]
    gone = earliest(event for event in job.events if event.role == "exit")
    if not blame.outlasted(waits) or len(ranks_of(lost)) != 1:
        return []
    in_order = gone and all(e.before(gone) for e in waits) and all(gone.before(e) for e in lost)
    posting = all(event.call in ("isend", "irecv") for event in lost)
    return lost if (in_order or posting) and ranks_besides(job, waits) == ranks_of(lost) else []


def _is_cascade(job: Job) -> bool:
    """More ranks than timed out then lost their connection, in another call.

    They may have been waiting for those that timed out. Then a silent rank was doing so too, and
    the launcher stopped it before the closed connections had come round to it.
    """
    waits = [event for event in job.events if event.role == "wait"]
    calls = {event.call for event in waits}
    lost = [e for e in job.events if e.role == "lost" and e.call and e.call not in calls]
    return "" not in calls and len(ranks_of(lost)) > len(ranks_of(waits))


def _are_quiet_nodes(job: Job, absent: list[int], waiting: list[int]) -> bool:
    """Their own logs are here: each starts as the others do, and at most is then stopped.

    A log of one rank is no node's, and a launcher may have stopped that rank before it could.
    """
    likely = [event for event in job.events if event.doubt < Doubt.HANDLED]
    heard = {event.source for event in likely if event.role not in ("stop", "summary")}
    launches = {event.source for event in job.launched if event.role == "agent"}
    for started in (
        launches,
        {event.source for event in job.nodes},
        {each.source for each in job.size.roster},
    ):
        quiet, loud = len(started - heard), len(started & heard)
        if 0 < quiet <= loud < len(waiting) and len(absent) * loud == len(waiting) * quiet:
            return True
    return False


def _are_quiet_hosts(job: Job, absent: list[int], waiting: list[int]) -> bool:
    """Each rank has a file, which names its host, and the quiet ones fill hosts of their own."""
    homes = {each.rank: each for each in job.size.roster if each.host}
    waits = [event for event in job.events if event.role == "wait" and event.rank is not None]
    if not (homes.keys() & job.size.filed).issuperset([*absent, *waiting]):
        return False
    quiet, loud = ({homes[rank].host for rank in ranks} for ranks in (absent, waiting))
    one_stream = all(homes[event.rank or 0].file == event.file for event in waits)
    return one_stream and quiet.isdisjoint(loud) and len(quiet) < len(absent) <= len(waiting)


def _are_unlisted_nodes(job: Job, absent: list[int], waiting: list[int]) -> bool:
    """srun lists the tasks that timed out, and they fill whole nodes. The rest did start."""
    timed_out = set(waiting)
    exits = [e for e in job.events if e.role == "exit" and e.rank in timed_out]
    placed = {e.rank: found[1] for e in exits if (found := RE.tasks.search(e.text))}
    sizes = set(Counter(placed.values()).values())
    started = {each.rank for each in job.size.roster}.issuperset(absent)
    if not (started and len(sizes) == 1 and len(absent) <= len(placed) == len(waiting)):
        return False
    each = min(sizes)
    adjoining = absent[-1] - absent[0] + 1 == len(absent)
    return each > 1 and adjoining and absent[0] % each == len(absent) % each == 0


def is_telling(job: Job, absent: list[int], waiting: list[int]) -> bool:
    """Silence counts only if nearly all ranks spoke, and the log was not cut short."""
    ended = _ended(job)
    if not (waiting and absent) or _is_cascade(job):
        return False
    if len(absent) > max(1, job.size.world // 4):
        nodes = _are_quiet_nodes(job, absent, waiting) or _are_unlisted_nodes(job, absent, waiting)
        return ended and (nodes or _are_quiet_hosts(job, absent, waiting))
    ordinary = all(event.call == "backward" for event in job.events if event.role == "wait")
    if (len(waiting) >= 2 or ordinary) and set(absent) <= job.size.filed:
        return True
    stepped = any(event.progress for event in job.events)
    if job.size.known:  # a log that is cut at its end tends to lose the last ranks
        passed_over = len(waiting) >= 3 and absent[0] < waiting[-1]
        return ended or (len(absent) == 1 and (passed_over or (stepped and len(waiting) >= 2)))
    # An excerpt may leave out any rank, but rank 0 is far the likeliest to be busy elsewhere.
    signs = ended + stepped + (absent == [0])
    files = len({event.file for event in job.events if event.role == "wait"})
    return len(waiting) >= 3 and (signs >= 2 or files == len(waiting))
