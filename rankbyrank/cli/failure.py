"""The diagnosis with which ``rankbyrank run`` ends: the ranks' output, and what the runner saw."""

from dataclasses import replace

from rankbyrank.diagnose.finding import Finding
from rankbyrank.diagnose.logs import diagnose_logs
from rankbyrank.diagnose.logs.rules import say
from rankbyrank.diagnose.logs.writing import name, title
from rankbyrank.runner.blame import signal_name
from rankbyrank.runner.result import EXIT_LINE, Fault, Result


def diagnose(result: Result, distributed: bool) -> Finding | None:
    fault = result.fault
    assert fault
    finding = next(iter(diagnose_logs(result.logs()).findings), None)
    if finding and finding.ranks and not finding.partial:
        # Each rank's output is read apart, so an error that one caught long ago may seem its last.
        other = next(iter(diagnose_logs(result.logs(printed=False)).findings), None)
        left = (fault.rank,) if fault.kind in ("exited", "killed") else ()
        culprits = (other and other.ranks) or left
        finding = other if culprits and set(culprits).isdisjoint(finding.ranks) else finding
    if distributed and (not finding or (finding.partial and not finding.ranks)):
        finding = _watched(fault) or finding
    real = (each for each in finding.evidence if EXIT_LINE not in each.text) if finding else ()
    return finding and replace(finding, evidence=tuple(real))


def _watched(fault: Fault) -> Finding | None:
    """A hang or an exit prints no error, but the runner saw it."""
    if fault.kind == "hung":
        return _hung(fault)
    if fault.rank is None or fault.kind == "raised":
        return None
    who, ranks, code = f"Rank {fault.rank}", (fault.rank,), fault.exit_code
    if not code:
        summary = f"{who} exited with status 0 before the others were done."
        return Finding(summary, "uneven_batches", ranks, (), say("left_cause"), say("left_advice"))
    how = f"exited with code {code}" if code > 0 else f"was ended by {signal_name(-code)}"
    advice = "Start at the line that is shown above, and read that rank's last output."
    return Finding(f"{who} {how}, and raised no exception.", None, ranks, advice=advice)


def _hung(fault: Fault) -> Finding:
    summary = "The job was still running at its deadline."
    cause = "It is slow, a rank is stuck, or the ranks do not make the same collectives."
    advice = "If most ranks above are in a collective, look at those that are elsewhere."
    if fault.apart:
        summary += f" {title(name(fault.apart))} had not come to the call in which the rest waited."
        advice = (
            f"Start at the line shown above for {name(fault.apart)}. If that is a collective in a "
            "finally or an except, it holds back an exception: print that first."
        )
    page = "tutorials/debugging/flight_recorder"
    return Finding(summary, None, fault.apart, (), cause, advice, page)
