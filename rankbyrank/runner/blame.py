"""Finds the rank at fault among the ranks of a failed run, and says what it did."""

import re
import signal
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from rankbyrank.runner.job import Ending, Report
from rankbyrank.runner.output import shorten
from rankbyrank.runner.result import Fault, label
from rankbyrank.runner.watch import Watch

_COLLECTIVE = re.compile(r"all_|barrier|broadcast|reduce|gather|scatter|monitored_barrier")


def is_follow_on(ending: Ending | None) -> bool:
    """Whether a rank only failed because a peer went away."""
    return ending is not None and ending.follows_a_peer


def signal_name(number: int) -> str:
    return {member.value: member.name for member in signal.Signals}.get(number, f"signal {number}")


def blame_own(watches: Sequence[Watch], report: Report) -> Fault | None:
    """A reader's script passes if every process exits with 0, as under torchrun.

    Its ranks outlive the first failure, so what they do once the agent signals them is no cause.
    """
    if report.signal:
        return Fault("killed", f"The launcher received {signal_name(report.signal)}.")
    if not report.exit_codes:
        return blame(watches, (), report) if report.error else None
    (first, code), codes = report.exit_codes[0], dict(report.exit_codes)
    endings = [(watch, watch.ending) for watch in watches if watch.ending]
    raised = [(w, ending) for w, ending in endings if ending.exception and not is_follow_on(ending)]
    # A backend aborts a rank whose peer has failed. No other silent death follows from one.
    if (
        watches[first].started
        and not watches[first].failed
        and not (raised and code == -signal.SIGABRT)
    ):
        return _died(watches[first], code)
    signalled = (-signal.SIGTERM, -signal.SIGKILL)
    vanished = [w for w in watches if w.vanished() and codes.get(w.rank) not in signalled]
    fault = blame(watches, vanished, report)
    others = [_reported(w, e) for w, e in raised if fault and w.rank != fault.rank]
    return fault and replace(fault, others=tuple(others))


def blame(watches: Sequence[Watch], vanished: Sequence[Watch], report: Report) -> Fault | None:
    """``vanished`` are the ranks that were gone before the supervisor stopped the run."""
    endings = sorted(((w.ending, w) for w in watches if w.ending), key=lambda pair: pair[0].time)
    failures = [(ending, watch) for ending, watch in endings if watch.failed]
    codes = dict(report.exit_codes)
    for ending, watch in failures:
        if not is_follow_on(ending):
            return _reported(watch, ending)
        if watch.job.own and not any(e.exception and not is_follow_on(e) for e, _ in failures):
            break  # the later exits answer the agent's signal
    if vanished:
        # After one death, torch's agent ends the other ranks with SIGTERM.
        first = min(vanished, key=lambda w: (w.rank not in codes, codes.get(w.rank) == -15))
        return _died(first, codes.get(first.rank, 0))
    if failures:
        ending, victim = failures[0]
        if early := next((w for e, w in endings if w.finished and e.time < ending.time), None):
            return _left_early(
                early, f"{_who(victim)} still needed it at {_at(victim, ending.line)}"
            )
        return _reported(victim, ending)
    if report.error or not all(watch.started for watch in watches):
        said = report.error or "".join(watch.stream.cells[0].text() for watch in watches)
        return Fault("not-started", f"The ranks did not start.\n{said}", detail=said)
    if codes:  # the page ended well, and then the interpreter did not
        rank = min(codes, key=lambda rank: codes[rank] == -15)
        return _died(watches[rank], codes[rank])
    exits = [(ending.line, watch.rank) for ending, watch in endings if ending.line]
    if len({ending.line for ending, _ in endings}) > 1:
        return _left_early(watches[min(exits)[1]], "other ranks went on")
    return None


def hung(watches: Sequence[Watch], seconds: float) -> Fault:
    places: dict[str, list[int]] = {}
    calls: dict[int, str] = {}
    for watch in watches:
        if watch.ending:
            place = watch.ending.summary.strip() if watch.failed else "had reached the end"
        elif watch.vanished():
            place = "had exited"
        else:
            line, call = watch.position()
            place = _at(watch, line) + (f", in {call}" if call else "") + _quote(watch, line)
            calls |= {watch.rank: place} if _COLLECTIVE.match(call) else {}
        places.setdefault(place, []).append(watch.rank)
    driver = watches[0].job.driver
    rows = [f"  {'the driver' if driver else label(rs)}: {place}" for place, rs in places.items()]
    head = f"Timed out after {seconds:g} s. Where each rank was:"
    return Fault("hung", shorten("\n".join([head, *rows])), apart=_apart(calls, len(watches)))


def _apart(calls: dict[int, str], count: int) -> tuple[int, ...]:
    """The ranks outside a collective that holds most ranks, or half if no others are in one."""
    ((place, held),) = Counter(calls.values()).most_common(1) or [("", 0)]
    clear = 2 * held > count or (2 * held == count and held == len(calls))
    return tuple(rank for rank in range(count) if clear and calls.get(rank) != place)


def _who(watch: Watch) -> str:
    return "the driver" if watch.job.driver else f"rank {watch.rank}"


def _at(watch: Watch, line: int | None) -> str:
    return f"{watch.job.path}:{line or 1}"


def _quote(watch: Watch, line: int | None) -> str:
    return "\n    " + watch.job.source.split("\n")[line - 1].strip() if line else ""


def _reported(watch: Watch, ending: Ending) -> Fault:
    where = _at(watch, ending.line)
    if ending.kind == "exited":
        message = f"{_who(watch)} exited early at {where}: {ending.summary}"
        return Fault(
            "exited",
            shorten(message),
            watch.rank,
            ending.line,
            detail=ending.summary,
            summary=ending.summary,
            exit_code=ending.exit_code,
        )
    first = ending.summary.strip().partition("\n")[0][:300]
    detail = shorten(ending.traceback)
    message = f"{_who(watch)} failed at {where}: {shorten(first)}\n\n{detail}"
    return Fault(
        "raised",
        message,
        watch.rank,
        ending.line,
        ending.exception,
        detail,
        shorten(ending.summary),
    )


def _died(watch: Watch, code: int) -> Fault:
    line, _ = watch.position()
    if code < 0:
        how = f"was killed by {signal_name(-code)} (exit code {code})"
    elif watch.finished:
        how = f"exited with code {code}, after its last statement"
    else:
        how = f"exited early with code {code}"
    message = f"{_who(watch)} {how} at {_at(watch, line)}{_quote(watch, line)}"
    if code == -signal.SIGKILL:
        message += "\nUnless someone sent that signal, the system ran out of memory."
    last = "\n".join(watch.stream.cells[-1].text().strip().split("\n")[-8:])
    message += f"\nIts last output:\n{last}" if last else ""
    return Fault(
        "killed" if code < 0 else "exited", message, watch.rank, line, detail=last, exit_code=code
    )


def _left_early(watch: Watch, meanwhile: str) -> Fault:
    line = (watch.ending and watch.ending.line) or watch.position()[0]
    message = f"{_who(watch)} exited early at {_at(watch, line)}: {meanwhile}"
    return Fault("exited", message, watch.rank, line)
