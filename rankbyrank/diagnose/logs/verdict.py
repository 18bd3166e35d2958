"""Chooses the kind of finding for each attempt, and writes those for an ending or a wait."""

from dataclasses import replace

from rankbyrank.diagnose.finding import Evidence, Finding
from rankbyrank.diagnose.logs import (
    attempts,
    blame,
    causes,
    departure,
    echoes,
    errors,
    first_exit,
    hangs,
    last_words,
    survived,
    timers,
)
from rankbyrank.diagnose.logs.events import Doubt, Event
from rankbyrank.diagnose.logs.job import (
    Job,
    earliest,
    failures,
    ranks_of,
    spawn_stopped,
    stopped_some,
)
from rankbyrank.diagnose.logs.rules import RE, Index, say
from rankbyrank.diagnose.logs.unexplained import departed, left_early, ran_short
from rankbyrank.diagnose.logs.writing import (
    brief,
    compose,
    distinct,
    extended,
    name,
    title,
    what_followed,
)

_MOST_FINDINGS = 3


def findings(job: Job, index: Index) -> tuple[Finding, ...]:
    if not job.events:
        return ()
    found = _attempt(job, index)
    if first := _earlier(job, index):
        found = [first, _as("later", found[0])] if job.chained else [*found, _as("earlier", first)]
    return tuple(found)


def warnings(job: Job, index: Index) -> tuple[Finding, ...]:
    """Never a cause, but a reader may have come to ask about one."""
    found: dict[str, Finding] = {}
    if first := _earlier(job, index):
        found["an attempt"] = _as("earlier", first)
    if job.caught:
        found["an error"] = _as("caught", _first_of(job, job.caught, index))
    if not found and (step := attempts.last_step(job.records)):
        found["a stop"] = Finding(say("stops"), evidence=(step,), advice=say("stops_advice"))
    for record in job.records:
        if record.other_jobs:
            row = Evidence(record.name, *record.other_jobs)
            found["a table"] = Finding(say("other_jobs"), evidence=(row,))
        for entry, (line, text) in record.warnings.items():
            evidence, listed = (Evidence(record.name, line, text),), index.entries[entry]
            found.setdefault(entry, Finding(listed["summary"], entry, (), evidence))
    return tuple(found.values())


def _earlier(job: Job, index: Index) -> Finding | None:
    failed = any(event.doubt <= Doubt.UNCAUGHT for event in job.earlier)
    return _first_of(job, job.earlier, index) if failed else None


def _first_of(job: Job, events: list[Event], index: Index) -> Finding:
    """Without the logs' last lines, which are the last attempt's."""
    return _attempt(replace(job, events=events, records=()), index)[0]


def _as(key: str, finding: Finding) -> Finding:
    return replace(finding, summary=say(key, summary=finding.summary))


def _attempt(job: Job, index: Index) -> list[Finding]:
    job = replace(job, events=causes.without_consequences(job))
    if found := _despite_caught(job, index):
        return found
    sure = [event for event in job.events if causes.is_sure(event)]
    if not (lead := causes.first_cause(sure, job.events) or causes.next_best(job.events)):
        if not (lead := last_words.logged(job)) and (lead := echoes.find(job, index)):
            job = replace(job, events=[lead, *job.events])
        if not lead:
            if hang := hangs.overheard(job) or timers.ran_out(job):
                return [replace(hangs.finding(hang, index), partial=True)]
            return [left_early(job, index) or departed(job, index)]
        lead.role, lead.doubt = "cause", Doubt.LOGGED
    if gone := first_exit.finding(job, lead, index):
        return [gone]
    if lead.role == "wait":
        if lead.bare:
            echoes.numbered(job, lead)
        return [left_early(job, index) or _from_wait(job, lead, index)]
    if lead.role in ("ending", "stop"):
        same = [lead, *(event for event in job.events if event.entry == lead.entry)]
        return [_from_ending(job, same, index)]
    if lead.entry == "infiniband" and (port := _from_omen(job, lead, index)):
        return [port]
    if lead.bare and (lost := departure.victims(job)):
        echoes.numbered(job, lead, lost[0])
    found = [errors.finding(job, lead, index)]
    # Another error on other ranks is a finding of its own.
    taken, blamed = {errors.topic(lead)}, set(found[0].ranks)
    for event in sure:
        apart = blamed and event.rank is not None and event.rank not in blamed
        if (
            apart
            and event.raised
            and errors.topic(event) not in taken
            and len(found) < _MOST_FINDINGS
        ):
            found.append(errors.finding(job, event, index, first=False))
            taken.add(errors.topic(event))
            blamed.update(found[-1].ranks)
    return found


def _despite_caught(job: Job, index: Index) -> list[Finding]:
    """The findings without the errors that the job got over. The last is still quoted."""
    incidental = survived.beside_hang(job)
    if not (caught := incidental or survived.outlived(job)):
        return []
    last, aside = caught[-1], set(map(id, caught))
    rest = [event for event in job.events if id(event) not in aside]
    first, *others = _attempt(replace(job, events=rest), index)
    if not (incidental or first.ranks) and any(event.role == "wait" for event in rest):
        return []
    key = "incidental" if incidental else "outlived"
    more = say(key, who=name(ranks_of([last])), message=brief(last))
    return [extended(first, more, last), *others]


def _from_ending(job: Job, same: list[Event], index: Index) -> Finding:
    summary, ranks, cause = say(same[0].entry), list[int](), ""
    if host := next((event.fields["host"] for event in same if "host" in event.fields), ""):
        ranks = sorted({each.rank for each in job.size.roster if each.host == host})
        summary = say("failed_node", host=host) + (say("on_node", who=name(ranks)) if ranks else "")
    elif lost := blame.lost_one_node(job, same):
        ranks = blame.last_node(job, same[0], lost)
        summary = say("node_stopped") + (say("on_node", who=name(ranks)) if ranks else "")
        summary += what_followed(lost)
    elif same[0].entry == "terminated" and len({e.rank for e in same}) == 1:
        ranks = ranks_of(same) if _stopped_alone(job, same) else []
        summary = say("one_stopped", who=name(ranks)) if ranks else summary
    elif all(event.fields.get("launcher") == "step" for event in same):
        summary, cause = say("step_cancelled"), say("step_cause")
    shown = distinct(same)
    waits = (event for event in job.events if event.role == "wait")
    if same[0].entry == "node_failure" and not ranks and (wait := earliest(waits)):
        hang = hangs.compare(job, wait)
        if hang.cause == "stuck_cause":
            summary, ranks, shown = f"{summary} {hang.summary}", hang.ranks, [*shown, wait]
    if error := survived.stalled(job, same[0]):
        summary += say("stalled", who=name(ranks_of([error])), message=brief(error))
        shown = [error, *shown]
    if same[0].entry != "node_failure" and (error := causes.unordered(job, same[0], "symptom")):
        summary += say("error_too", message=brief(error))
        shown = [*shown, error]
    return replace(compose(summary, same[0].entry, ranks, shown, index, cause), partial=True)


def _stopped_alone(job: Job, stops: list[Event]) -> bool:
    """A launcher had to stop the other ranks, or they lived to lose this one or to time out."""
    timed_out = (event for event in job.events if "op" in event.fields)
    others = set(ranks_of([*departure.victims(job), *timed_out])) - {stops[0].rank}
    reported = failures(stops) or RE.tasks.search(stops[0].text)
    return bool(stopped_some(job) or spawn_stopped(job) or (others and reported))


def _from_omen(job: Job, lead: Event, index: Index) -> Finding | None:
    """Either end of a link may complain of it. Only the faulty end reports a port error."""
    omens = [event for event in job.events if event.role == "omen" and not lead.before(event)]
    if not (first := earliest(omens)):
        return None
    ranks = ranks_of(omens)
    summary = say("reported", who=title(name(ranks)), message=brief(first))
    summary += say("omen_wait" if lead.role == "wait" else "omen_transfer")
    return compose(summary, first.entry, ranks, [first, lead], index)


def _from_wait(job: Job, lead: Event, index: Index) -> Finding:
    hang = hangs.compare(job, lead)
    if hang.cause == "wait_cause" and (port := _from_omen(job, lead, index)):
        return port
    key, error = "survived", survived.by_culprit(job, lead, hang.ranks)
    if not hang.ranks and (error := survived.skipped(job, lead)):
        key, hang = "skipper", replace(hang, ranks=ranks_of([error]), cause="odd_cause")
    if not hang.ranks and (short := ran_short(job, index)):
        return replace(short, partial=True)
    if not error:
        error = departure.mishap(job, hang.ranks, index)
        key, error = "mishap", error or departure.parting(job, hang.ranks, index)
    if error:
        more = say(key, who=name(ranks_of([error])))
        hang = replace(hang, summary=hang.summary + more, events=[error, *hang.events])
    return replace(hangs.finding(hang, index), partial=True)
