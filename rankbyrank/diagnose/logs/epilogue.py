"""Takes off the logs the word of finishing that a batch script prints whatever has happened."""

from collections.abc import Sequence

from rankbyrank.diagnose.logs import lines
from rankbyrank.diagnose.logs.events import Doubt, Event, Record


def drop(logs: Sequence[tuple[Record, list[Event]]]) -> None:
    """A log that has the word after a failure shows that it means nothing in the others either."""
    hollow = {_closing(record) for record, events in logs if _had_failed(record, events)} - {""}
    alike = [record for record, _ in logs if hollow and _closing(record) in hollow]
    for record in alike if len(alike) > 1 else ():  # in a shared log it may be a rank's own
        rows = record.tail.split("\n")
        rows[record.finish - record.end - 1] = ""
        record.tail = "\n".join(rows)
        record.finish = max(record.finishes(), default=0)


def _closing(record: Record) -> str:
    rows = dict(record.last_rows()) if record.finish else {}
    return lines.letters(rows.get(record.finish, ""))


def _had_failed(record: Record, events: list[Event]) -> bool:
    """Its process or its node was a victim, and took no step after that."""
    victims = (e for e in events if e.role in ("wait", "lost") and e.doubt < Doubt.HANDLED)
    ended = (e for e in victims if e.doubt <= Doubt.UNCAUGHT or e.broken)
    return any(e.line < record.finish and e.progress == record.progress for e in ended)
