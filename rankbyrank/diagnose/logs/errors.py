"""Writes the finding for an error or a kill, with its ranks, and folds its victims under it."""

from dataclasses import replace

from rankbyrank.diagnose.finding import Finding
from rankbyrank.diagnose.logs import (
    advice,
    blame,
    causes,
    hangs,
    late,
    ray,
    silence,
    survived,
    tallies,
)
from rankbyrank.diagnose.logs.events import Doubt, Event
from rankbyrank.diagnose.logs.job import Job, earliest, failures, ranks_of, spawned
from rankbyrank.diagnose.logs.lines import shapes
from rankbyrank.diagnose.logs.rules import DATA, RE, Index, message_rule, say
from rankbyrank.diagnose.logs.writing import brief, compose, distinct, name, title, what_followed

_KILLS = ("exit_code_9", "exit_code_11")


def topic(event: Event) -> object:
    return event.entry or shapes(event.message[:40]).replace(b"0", b"")


def _akin(event: Event, lead: Event) -> bool:
    """One line raised the same kind of exception, though about each rank's own data."""
    return bool(lead.place) and (event.origin, event.entry) == (lead.origin, lead.entry)


def _wraps(event: Event) -> bool:
    """It only passes on an error whose own traceback follows, though it may have its name."""
    rule = message_rule(event.message)
    return event.raised and bool(rule and rule.role == "summary")


def _like(lead: Event, likely: list[Event]) -> list[Event]:
    """The events that tell of the same error or, if it has no rank, of what it led to."""
    subject, killed = topic(lead), lead.entry in _KILLS
    same = [e for e in likely if e.role == lead.role and (topic(e) == subject or _akin(e, lead))]
    same = [event for event in same if event.rank is not None or not _wraps(event)] or same
    same = _without_tries(same, likely)
    if any("owner" in event.labels for event in same):  # the rest are ends of other ranks' copies
        same = [event for event in same if "owner" in event.labels or event.place]
    prefixed = any("rank" in event.labels for event in same)
    if prefixed and (exit_ := earliest(failures(likely))):  # the launcher may meet it too
        same = [e for e in same if e.rank is not None or e is lead or not exit_.before(e)]
    if lead.threaded and not ranks_of(same):  # a rank notices that its thread is gone
        same += [e for e in likely if RE.thread_gone.search(e.message)]
    pids = {event.labels.get("pid") for event in same if event.rank is None} - {None}
    if not lead.raised and (not ranks_of(same) or pids):  # the log may place only some processes
        later = [e for e in likely if e.raised and e.role in ("cause", "symptom")]
        end = earliest(e for e in likely if e.role == "exit" and lead.before(e))
        later = [e for e in later if not (end and end.before(e))]  # those are its victims
        later = [e for e in later if not killed or e.entry == "dataloader_worker_died"]
        same += [e for e in later if topic(e) == topic(later[0]) != subject]
    return same


def _without_tries(same: list[Event], likely: list[Event]) -> list[Event]:
    """Without what was only logged before the uncaught error, if it has no rank.

    A victim had the time to report, so another process would have had the time to raise it too.
    """
    fatal = next((e for e in same if e.raised and e.doubt == Doubt.UNCAUGHT and e.place), None)
    if not fatal or not any(event.role in ("wait", "lost") for event in likely):
        return same
    return [e for e in same if e.doubt != Doubt.LOGGED or e.rank is not None or not e.before(fatal)]


def _count_unranked(same: list[Event]) -> int:
    """One process may log an error, raise it again, and print it from C++ as it then aborts.

    A logger writes its traceback whole, so one that is mixed with another is no such copy.
    """
    errors = [e for e in same if e.raised and e.rank is None and "index" not in e.fields]
    aborts = sum(event.copies for event in errors if event.doubt == Doubt.NONE)
    logged = sum(e.copies for e in errors if e.doubt == Doubt.LOGGED and e.place and not e.tangled)
    said = [event for event in same if not event.raised and event.rank is None]
    stops = sum(event.copies for event in said if RE.quits.search(event.text))
    if stops > 1:  # it says only once that it stops
        return stops
    raised = sum(event.copies for event in errors) - aborts - logged
    return max(aborts, logged, raised, ray.processes(same))


def _has_company(lead: Event, likely: list[Event]) -> bool:
    """Its traceback is mixed with another, too garbled to count, and the log has no victim."""
    mixed = lead.tangled and lead.bare and lead.doubt == Doubt.UNCAUGHT
    return mixed and not any(event.role in ("wait", "lost", "symptom") for event in likely)


def _infer(
    job: Job, lead: Event, victims: list[Event], unranked: int
) -> tuple[list[int], list[Event], bool]:
    """For an error that has no rank: its ranks, the exits that show them, and if it is a guess."""
    exits = [] if lead.entry in _KILLS and not unranked else blame.exits(job, lead, unranked or 1)
    ranks = ranks_of(exits)
    if not ranks and unranked <= 1:
        ranks = blame.left_over(job, victims) or late.reported(job)
        if not ranks and lead.threaded:
            ranks = silence.partner(job, [event for event in victims if event.role == "wait"])
        ranks = ranks if len(ranks) == 1 else []
    guessed = blame.first_out(job, lead) if not ranks and unranked == 1 else []
    return ranks or ranks_of(guessed), exits or guessed, bool(guessed)


def finding(job: Job, lead: Event, index: Index, first: bool = True) -> Finding:
    likely = [event for event in job.events if event.doubt < Doubt.HANDLED]
    same = _like(lead, likely)
    if odd := hangs.odd_one_out(list({e.rank: e for e in same if "op" in e.fields}.values())):
        return hangs.finding(odd, index)
    mine = set(ranks_of(same))
    victims = [event for event in likely if event.role in ("wait", "lost")]
    victims = [e for e in victims if e.rank is not None and e.rank not in mine and first]
    unranked = max(_count_unranked(same), 2 * _has_company(lead, likely))
    ranks, exits, guessed = (
        (sorted(mine), [], False) if mine else _infer(job, lead, victims, unranked)
    )
    most = len(ranks) >= job.size.world or (not victims and 2 * len(ranks) > job.size.world)
    alike = (len(ranks) > 1 and most) or unranked > max(1, len(ranks))
    alike |= spawned(job) and lead.entry == "rank_not_set"  # they have one environment
    who = title("several processes" if unranked > max(1, len(ranks)) else name(ranks))
    spoken = next((event for event in same if event.raised and event.entry == lead.entry), lead)
    summary = _what_happened(lead, spoken, same, who) + what_followed(victims)
    singled_out = bool(ranks) and ranks == late.reported(job)
    if blame.out_of_step(job, lead, ranks, victims):
        summary, singled_out = summary + say("out_of_step", who=name(ranks)), True
    blameless = (lead.entry in DATA["blameless"] or blame.compares(same)) and not singled_out
    if hidden := blame.filtered_out(job, same):
        summary += say("filtered", who=name(hidden))
    if relayed := all(event.relayed and not event.place for event in same):
        summary += say("relayed")
    if alike or blameless or hidden or relayed or not ranks:
        ranks = blame.outvoted(job, same, ranks) if blameless else blame.named(same)
        summary += say("outvoted" if blameless else "named", who=name(ranks)) if ranks else ""
    if lead.entry == "exit_code_9" and not ranks and (ranks := blame.killed_pod(job)):
        summary += say("in_pod", who=name(ranks))
    if (
        lead.entry == "exit_barrier"
        and not ranks
        and (ranks := blame.finished_node(job, lead, victims))
    ):
        summary += say("finished_node", who=name(ranks))
    summary += say("first_out") if guessed and ranks else _if_local(job, exits or same, ranks)
    summary += (
        say("unowned") if ranks and not (mine or guessed) and _may_be_any(lead, victims) else ""
    )
    summary += _caveats(job, lead, same, likely)
    shown = [*distinct([lead, spoken, *same]), *exits[:1], *victims[:1]]
    beside = _beside(job, lead, same, likely, first)
    if sized := tallies.odd_size(job, lead, index):
        ranks, beside["odd_size"] = ranks_of([sized]), sized
    elif not ranks and (fewer := tallies.less_data(job, lead, index)):
        ranks, beside["less_data"] = ranks_of([fewer]), fewer
    for key, event in beside.items():
        summary += say(key, who=name(ranks_of([event])), message=brief(event))
        shown.insert(0 if key == "dead_thread" else len(shown), event)
    spoken, entry = beside.get("dead_thread", spoken), beside.get("warned", lead).entry
    wrappers = (e for e in likely if e.role == "summary" and e.rank in mine and _wraps(e))
    placed = next((event for event in (spoken, *same, *wrappers) if event.place), spoken)
    cause, step = advice.explain(spoken, entry, placed.place, index)
    found = compose(summary, entry, ranks, [*shown, placed], index)
    return replace(found, cause=cause, advice=step)


def _may_be_any(lead: Event, victims: list[Event]) -> bool:
    """Torch prefixes the victims' tracebacks, so one that it left bare did not end its process."""
    printed = lead.raised and (lead.doubt == Doubt.LOGGED or lead.threaded)
    return printed and lead.bare and any(event.prefixed for event in victims)


def _caveats(job: Job, lead: Event, same: list[Event], likely: list[Event]) -> str:
    only_printed = all(event.doubt >= Doubt.LOGGED and event.role == "cause" for event in likely)
    unseen = {event.role for event in job.launched} == {"agent"} and lead.bare
    doubted = (only_printed or unseen) and lead.place and not (lead.delayed or job.caught)
    others = [event for event in likely if event.role in ("wait", "lost")]
    holds = {
        "spawned": spawned(job) and "local" in lead.labels and len(same) == 1,
        "first_task": len(ranks_of(same)) == 1 and all(map(ray.is_first_only, same)),
        "maybe_caught": doubted and not others,
        "recurs": others and survived.recurs(job, lead),
        "tangled": lead.tangled and lead.place and any(e.tangled for e in others),
        "overtaken": any(event is lead for event in job.overtaken),
    }
    return "".join(say(key) for key, held in holds.items() if held)


def _beside(
    job: Job, lead: Event, same: list[Event], likely: list[Event], first: bool
) -> dict[str, Event]:
    """Other events that bear on the error, by the key of the sentence that tells of each."""
    stalled = survived.stalled(job, lead) if "signal" in lead.fields else None
    found = {
        "stalled": None if stalled in same else stalled,
        "dead_thread": survived.dead_thread(job, lead),
        "stray": survived.stray(job, lead) if first else None,
        "warned": survived.reason(job, lead),
        "node_too": next((event for event in likely if event.entry == "node_failure"), None),
        "ended_too": causes.unordered(job, lead, "ending") if first else None,
    }
    return {key: event for key, event in found.items() if event}


def _what_happened(lead: Event, spoken: Event, same: list[Event], who: str) -> str:
    kills = [e for e in same if e.entry == "exit_code_9" and "signal" not in e.fields]
    if not all(event.raised and RE.child_killed.search(event.message) for event in kills):
        return say("exit_code_9", who=who)
    if "signal" in lead.fields:
        return say("killed", who=who, signal=lead.fields["signal"])
    if "other_op" in (fields := lead.fields):
        calls = {
            key + "op": fields[key + "op"] + fields.get(key + "size", "") for key in ("", "other_")
        }
        return say("mismatched", **fields | calls, who=who)
    raised = spoken.raised and not spoken.fields.get("trait")
    summary = say("raised" if raised else "reported", who=who, message=brief(spoken))
    return summary + (say("unsent") if lead.delayed else "")


def _if_local(job: Job, same: list[Event], ranks: list[int]) -> str:
    """What to add when the log gives an error's rank only as counted on its node."""
    who = [event.labels | event.fields for event in same]
    local = {each.get("local") for each in who}
    if local == {None} and all("child" in each and "said" not in each for each in who):
        return say("by_child") if ranks else ""
    if len(local) != 1 or None in local or any("rank" in each for each in who):
        return ""
    if ranks:
        return "" if job.size.placed or local != {str(ranks[0])} else say("one_node")
    return "" if ranks_of(same) else say("local", local=local.pop())
