"""Reads a scheduler's record of the job from a log's end, as seff, sacct or PBS prints it."""

import re

from rankbyrank.diagnose.logs import lines
from rankbyrank.diagnose.logs.events import Doubt, Event, Record
from rankbyrank.diagnose.logs.rules import DATA, RE

_State = tuple[int, re.Match[str]]  # a line's number, and the state in it
_SHOWN = 9  # letters of a state that fit in sacct's column


def add_state(record: Record) -> None:
    """It says less than a log does. If steps follow, it is an older job's."""
    numbered = record.last_rows() if any(word in record.tail for word in RE.job_words) else []
    stated = _matching(numbered, RE.job_state) or _matching(numbered, RE.job_status)
    rows = _rows(numbered)
    if len({found["job"] for _, found in rows}) > 1:  # it does not say which is meant
        failed = [(n, lines.quote(found.string)) for n, found in rows if _is_failure(found)]
        record.other_jobs, rows = failed[-1] if failed else None, []
    if not (states := _from_table(rows) or stated):
        return
    number, found = states[-1]
    said = found.groupdict()
    state = said.get("state") or ("COMPLETED" if said["code"] == "0" else "FAILED")
    if state == "COMPLETED":
        record.finish, record.completed = max(record.finish, number), True
    elif part := DATA["states"].get(state[:_SHOWN]):
        steps = sum(n > number and bool(RE.progress.search(row)) for n, row in numbered)
        text, progress = lines.quote(found.string), record.progress - steps
        event = Event(part["role"], record.name, number, text, Doubt.LOGGED, progress, {})
        event.entry, event.message = part["entry"], text
        code, word = said.get("code"), said.get("word") or state
        event.fields = {"code": code} if code else {"status": f"the state {word}"}
        event.fields["launcher"] = "record"
        record.add("state", event)


def _rows(numbered: list[tuple[int, str]]) -> list[_State]:
    heads = [number for number, row in numbered if RE.sacct_head.search(row)]
    below = [(n, row) for n, row in numbered if heads and n > heads[-1]]
    return _matching(below, RE.sacct_row)


def _matching(numbered: list[tuple[int, str]], regex: re.Pattern[str]) -> list[_State]:
    return [(n, found) for n, row in numbered if (found := regex.search(row))]


def _is_failure(row: re.Match[str]) -> bool:
    return not row["step"] and row["state"][:_SHOWN] in DATA["states"]


def _from_table(rows: list[_State]) -> list[_State]:
    """Of a job's steps, only a kill counts."""
    jobs = [row for row in rows if not row[1]["step"]][-1:]
    killed = [row for row in rows if row[1]["state"] == "OUT_OF_ME"][:1]
    return killed if killed and all(found["state"] == "FAILED" for _, found in jobs) else jobs
