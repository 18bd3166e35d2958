"""Was the job still running? Dumps of a healthy job in mid-step differ from each other too."""

import heapq
import itertools

from rankbyrank.diagnose.dumps.job import Group, Job
from rankbyrank.diagnose.dumps.note import ERROR, SIGNAL, SNAPSHOT
from rankbyrank.diagnose.dumps.record import COMPLETED, RETIRED, Call
from rankbyrank.diagnose.dumps.waits import Waits

_FEWEST_CALLS = 10  # to know a rank's pace
_SLACK = 3
_MOMENT_NS = 2 * 10**9


def was_running(job: Job) -> bool:
    reasons = {note.reason for note in job.notes.values()}
    if ERROR in reasons:
        return False
    if len(job.notes) == len(job.records) and reasons <= {SIGNAL, SNAPSHOT}:
        # A rank that waits for one that a signal has just stopped gets to its own handler late.
        signalled = [note.time_ns for note in job.notes.values() if note.reason == SIGNAL]
        return kept_pace(job) or (bool(signalled) and kept_pace(job, min(signalled)))
    return any(_passed_a_dump(job, group) for group in job.groups)


def kept_pace(job: Job, then_ns: int = 0) -> bool:
    """Then, or at its dump, had every rank made a call about as recently as it usually does?"""
    for rank, records in job.records.items():
        times = sorted(t for record in records for log in record.logs.values() for t in log.times)
        if len(times) < _FEWEST_CALLS:
            return False
        # Not the longest gaps: those are the start-up or a checkpoint, and not a step.
        usual = heapq.nlargest(3, (b - a for a, b in itertools.pairwise(times)))[-1]
        if not -usual <= (then_ns or job.written_ns(rank)) - times[-1] <= _SLACK * usual:
            return False
    return True


def dumped_early(job: Job, waits: Waits) -> list[int]:
    """Ranks in a call of all on NCCL, whose peers have finished a later one that they lack."""
    early = []
    for wait in waits.heads():
        if wait.overtaken and (group := wait.group):
            done = max(
                (group.logs[r].finished for r in wait.finished if r in group.logs), default=0
            )
            early += [r for r in wait.calls if waits.first[r] is wait and group.reached[r] < done]
    return sorted(early)


def just_called(job: Job, waits: Waits) -> bool:
    """Was every rank's oldest open call made moments before its dump?"""
    ages = (job.written_ns(rank) - wait.calls[rank].time_ns for rank, wait in waits.first.items())
    return all(0 <= age < _MOMENT_NS for age in ages)


def may_have_timed_out(job: Job, rank: int, call: Call) -> bool:
    return not 0 <= job.written_ns(rank) - call.time_ns < call.op.timeout_ms * 1_000_000


def _passed_a_dump(job: Job, group: Group) -> bool:
    """Did a call work that needs all members, although one member's dump does not have it yet?"""
    lowest = min(group.reached.values())
    ahead = {rank: log for rank, log in group.logs.items() if log.reached > lowest}
    # Most ranks at one and the same call look more like a stop, with one dump that is too old.
    scattered = len({log.reached for log in ahead.values()}) > 1
    few = 2 * len(ahead) <= len(group.reached)
    for rank, log in ahead.items():
        later = [log.at(i) for i, number in enumerate(log.numbers) if number > lowest]
        if not (passed := [call for call in later if call.op.needs_all and not call.op.open]):
            continue
        if any(call.op.state == COMPLETED for call in passed) and (scattered or few):
            return True
        # On gloo a failure ends all of a group's calls at once, and soon the rank.
        went_on = passed[0].op.state == RETIRED and passed[0] is not later[-1]
        if went_on and (scattered or later[-1].op.open):
            return not any(may_have_timed_out(job, rank, call) for call in later)
    return False
