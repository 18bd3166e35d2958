"""The parts that all findings on logs share: names, messages, quotes and the entry's words."""

import re
from collections.abc import Sequence
from dataclasses import replace

from rankbyrank.diagnose.finding import MAX_EVIDENCE, Evidence, Finding
from rankbyrank.diagnose.logs.events import Event
from rankbyrank.diagnose.logs.job import ranks_of
from rankbyrank.diagnose.logs.lines import shapes
from rankbyrank.diagnose.logs.rules import RE, Index, say


def compose(
    summary: str,
    entry: str,
    ranks: Sequence[int],
    events: Sequence[Event],
    index: Index,
    cause: str = "",
    advice: str = "",
) -> Finding:
    quoted = {}
    for position, event in enumerate(events):
        context = event.context if position == 0 or event.role == "cause" else ()
        for line, text in sorted([(event.line, event.text), *context]):
            quoted[event.file, line] = Evidence(event.file, line, text)
    listed = index.entries.get(entry)
    return Finding(
        summary,
        entry if listed else None,
        tuple(ranks),
        tuple(quoted.values())[:MAX_EVIDENCE],
        cause or (listed["summary"] if listed else ""),
        advice or say("follow" if listed else "unlisted"),
    )


def extended(finding: Finding, more: str, event: Event) -> Finding:
    """With one more sentence, and its line quoted even if that pushes another out."""
    quoted = (*finding.evidence[: MAX_EVIDENCE - 1], Evidence(event.file, event.line, event.text))
    return replace(finding, summary=finding.summary + more, evidence=tuple(dict.fromkeys(quoted)))


def distinct(events: Sequence[Event]) -> list[Event]:
    """The first few that do not say the same in other numbers."""
    kept: dict[bytes, Event] = {}
    for event in events:
        kept.setdefault(shapes(event.message[:60]).replace(b"0", b""), event)
    return list(kept.values())[:4]


def what_followed(victims: list[Event]) -> str:
    by_role = {role: ranks_of(e for e in victims if e.role == role) for role in ("wait", "lost")}
    return "".join(say(f"victims_{role}", others=name(r)) for role, r in by_role.items() if r)


def name(ranks: Sequence[int], nobody: str = "a process") -> str:
    if len(ranks) <= 1:
        return f"rank {ranks[0]}" if ranks else nobody
    if len(ranks) > 8:
        return f"{len(ranks)} ranks"
    return f"ranks {', '.join(map(str, ranks[:-1]))} and {ranks[-1]}"


def title(text: str) -> str:
    return text[:1].upper() + text[1:]


def brief(event: Event) -> str:
    more = say("detail", message=_shorten(event.detail)) if event.detail else ""
    return _shorten(event.message) + more


def _shorten(message: str) -> str:
    """Up to the end of the sentence that passes 40 characters, or of a word."""
    record = RE.record_error.search(message)
    text = RE.clutter.sub("", RE.bar.sub("", record[1] if record else message))
    if len(text) > 200:  # what follows a long path often matters more than its middle
        text = RE.long_word.sub(r"\1…\2", text)
    if found := re.match(r".{40,200}?\.(?= (?![KMGTPE]iB))", text):
        return found[0]
    if len(text) > 200:
        return text[:200].rsplit(" ", 1)[0] + "…"
    return text if text.endswith(("!", "?")) else text.rstrip(".: ") + "."
