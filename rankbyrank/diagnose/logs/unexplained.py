"""Writes the finding for a job that failed with no error that could be its cause."""

from dataclasses import replace

from rankbyrank.diagnose.finding import Finding
from rankbyrank.diagnose.logs import blame, departure, last_words, tallies
from rankbyrank.diagnose.logs.events import Doubt, Event
from rankbyrank.diagnose.logs.job import Job, earliest, failures, ranks_of, spawn_stopped
from rankbyrank.diagnose.logs.rules import RE, Index, say
from rankbyrank.diagnose.logs.writing import brief, compose, name, title, what_followed

# Once a task has failed, srun cancels its own step, and launchers stop the rest with their workers.
_CLEARING_UP = ("job_cancelled", "terminated", "dataloader_worker_died")
_LEFT = say("left_cause"), say("left_advice")


def stuck(job: Job) -> list[Event]:
    return [e for e in job.events if e.role in ("wait", "lost") and e.doubt < Doubt.HANDLED]


def left_early(job: Job, index: Index) -> Finding | None:
    victims = stuck(job)
    if not victims or blame.outlasted(victims):
        return None
    clean = departure.exited_well(job, ranks_of(victims))
    key, ranks = "left", ranks_of(clean) or blame.left_early(job, victims)
    if not ranks and (done := departure.done_alone(job, index)):
        key, ranks = "done", ranks_of([done])
    if not ranks:
        return None
    summary = say(key, who=title(name(ranks)), others=name(ranks_of(victims), "the others"))
    shown = [*departure.last_lines(job, ranks[0], index), *clean[:2], *victims[:2]]
    shown += failures(job.events)
    return compose(summary, victims[0].entry, ranks, shown, index, *_LEFT)


def ran_short(job: Job, index: Index) -> Finding | None:
    """For when nothing else points to a rank, and only victims have failed."""
    victims = stuck(job)
    waiting, exits = ranks_of(victims), departure.likely(job, "exit")
    only_victims = waiting and all(event.rank in waiting for event in (*victims, *exits))
    if not (counts := tallies.short(job, waiting, index) if only_victims else []):
        return None
    ranks = ranks_of(counts[:1])
    summary = say("short", who=title(name(ranks)), others=name(waiting))
    return compose(summary, "uneven_batches", ranks, [*counts, *victims[:2]], index, *_LEFT)


def departed(job: Job, index: Index) -> Finding:
    left = last_words.printed(job, index)
    if not (left and left.telling) and (last := departure.quits_alone(job, index)):
        left = last_words.Departure(last, ranks_of([last]), True)
    if not (left and left.telling):
        found = _dead_worker(job, index) or ran_short(job, index) or _stopped_early(job, index)
        return found or _unknown(job, left.line if left else None, index)
    return from_words(job, left, departure.victims(job), index)


def last_line(last: Event) -> str:
    key = "unknown_above" if last.rank is None else "unknown_last"
    return say(key, who=name(ranks_of([last])), message=brief(last))


def status_of(exit_: Event) -> str:
    fields = exit_.fields
    return fields.get("signal") or fields.get("status") or f"code {fields['code']}"


def from_words(job: Job, left: last_words.Departure, victims: list[Event], index: Index) -> Finding:
    (line, ranks, _), exits = left, departure.likely(job, "exit")
    key = "last_words" if [line.rank] == ranks else "left_after"
    summary = say(key, who=title(name(ranks)), message=brief(line)) + what_followed(victims)
    shown = [line, *([e for e in exits if e.rank in ranks] or exits)[:1], *victims[:1]]
    entry = line.entry or next((event.entry for event in victims), "")
    finding = compose(summary, entry, ranks, shown, index, advice=say("last_words_advice"))
    return replace(finding, cause=finding.cause if line.entry else "")


def _stopped_early(job: Job, index: Index) -> Finding | None:
    if not (line := departure.stopped_early(job, index)):
        return None
    victims = departure.victims(job)
    # mp.spawn names each process that it stops, so if it names none there were only two.
    none_stopped = RE.new_gloo.search(victims[0].message) and not spawn_stopped(job)
    ranks = [0] if ranks_of(victims) == [1] and none_stopped else []
    summary = say("early", who=title(name(ranks)), message=brief(line)) + what_followed(victims)
    return compose(summary, victims[0].entry, ranks, [line, victims[0]], index, *_LEFT)


def _dead_worker(job: Job, index: Index) -> Finding | None:
    """Ray reports a death at once, and passes on the worker's last words later. So it is no cause.

    A report that names no process may be in the prefix of a rank that merely called the dead one.
    """
    exits = [e for e in departure.likely(job, "exit") if e.fields.get("launcher") == "ray"]
    died = next((event for event in exits if event.entry), None)
    named = [event for event in exits if {"pid", "rank"} & event.fields.keys()]
    if not died:
        return None
    ranks = ranks_of(named)
    victims = [event for event in departure.victims(job) if event.rank not in (None, *ranks)]
    summary = say("ray_lost", who=name(ranks, "a worker")) + what_followed(victims)
    return compose(summary, died.entry, ranks, [died, *named[:2], *victims[:1]], index)


def _unknown(job: Job, last: Event | None, index: Index) -> Finding:
    by_role = {
        role: [e for e in job.events if e.role == role and e.doubt < Doubt.HANDLED]
        for role in ("lost", "exit", "status", "summary")
    }
    by_role["lost"] = departure.victims(job) or by_role["lost"]
    victims = set(ranks_of(by_role["lost"]))
    by_role["exit"] = [e for e in by_role["exit"] if e.rank not in victims] or by_role["exit"]
    ranked = [event for event in by_role["exit"] if victims and event.rank is not None]
    by_role["exit"] = ranked or by_role["exit"]  # one with no rank may be a victim's
    lost, exit_ = earliest(by_role["lost"]), earliest(by_role["exit"])
    summary = say("unknown")
    quoted = [last] if last else []
    if lost and lost.entry == "connection_closed":
        summary += say("unknown_lost", who=title(name(ranks_of(by_role["lost"]))))
        # The count of one launcher will not do, since the peer may be on another node.
        left = blame.left_over(job, by_role["lost"])
        if (job.size.stated or job.size.filed) and left and not ranks_of(quoted):
            summary += say("unknown_left", who=name(left))
    if exit_ and exit_.rank not in victims:
        of = "" if exit_.rank is None else f", of rank {exit_.rank}"
        summary += say("unknown_exit", status=status_of(exit_), of=of)
        summary += say("unknown_place", place=exit_.place) if exit_.place else ""
    logged = [e for e in job.events if e.doubt == Doubt.HANDLED and not (exit_ and exit_.before(e))]
    if logged:
        summary += say("unknown_complaint")
    if last and not any((e.file, e.line) == (last.file, last.line) for e in logged[-1:]):
        summary += last_line(last)
    by_role["summary"].sort(key=lambda event: event.entry in _CLEARING_UP)
    firsts = [events[0] for events in by_role.values() if events]
    entry = next((e.entry for e in firsts if e.entry not in ("", *_CLEARING_UP)), "")
    finished = any(record.finish for record in job.records)
    untroubled = not (logged or departure.victims(job) or job.skimmed)
    if entry == "abort_at_exit" and (finished or untroubled):
        ranks = ranks_of(e for e in by_role["exit"] if e.fields.get("signal") == "SIGABRT")
        summary = say("untidy" if finished else "aborted", who=name(ranks))
        return compose(summary, entry, ranks, firsts, index)
    shown = [*logged[-1:], *quoted, *firsts]
    finding = compose(summary, entry, [], shown, index, advice=say("unknown_advice"))
    return replace(finding, cause=finding.cause if entry == "abort_at_exit" else "", partial=True)
