"""Undoes what Ray does to its workers' output: it folds repeats, and lists their errors again."""

from collections import Counter
from dataclasses import replace

from rankbyrank.diagnose.logs.events import MOST_KEPT, VOICES, Event
from rankbyrank.diagnose.logs.lines import Look, letters
from rankbyrank.diagnose.logs.rules import RE

_MOST = 2 * MOST_KEPT
_MOST_KINDS = 20  # of steps


class Backlog:
    """Ray holds back the latest line of each kind, and prints it after an error or as it exits.

    Ray Train sends a print to both streams. So after an error, it takes a worker's third step of
    one kind to show that the job went on.
    """

    def __init__(self) -> None:
        self._kinds: Counter[str] | None = None

    def see(self, look: Look) -> None:
        if look.kind == "raised" or (look.rule and look.rule.role == "exit"):
            self._kinds = Counter()

    def may_hold(self, step: str) -> bool:
        if self._kinds is None or len(self._kinds) >= _MOST_KINDS or not RE.ray_worker.search(step):
            return False
        self._kinds[kind := letters(step[:200])] += 1
        if self._kinds[kind] > 2:
            self._kinds = None
        return self._kinds is not None


def unfold(events: list[Event]) -> list[Event]:
    """Gives each rank in a heading such as ``[Rank 0,3 Error Snippet]`` its own event.

    Ray Train's controller prints that report, and so does the script if the job gives up. Only
    the script's is whole, since Ray holds back an actor's lines that another has printed.
    """
    if any(_listed(event) and not RE.ray_controller.search(event.text) for event in events):
        events = [event for event in events if not RE.ray_controller.search(event.text)]
    for event in events:
        if found := RE.ray_repeated.search(event.message):
            event.message = event.message[: found.start()]
    unfolded: list[Event] = []
    # Past the bound, those of early attempts get no rank.
    for event in reversed(_with_deaths(events)):
        unfolded += _for_each_rank(event)[::-1] if len(unfolded) < _MOST else [event]
    return unfolded[::-1]


def processes(events: list[Event]) -> int:
    """How many printed one line. Ray shows it from the first, and then counts the rest."""
    counts = (RE.ray_repeated.search(event.text) for event in events if event.rank is not None)
    return max((1 + int(found[1]) for found in counts if found), default=0)


def is_first_only(event: Event) -> bool:
    """It is in a ``RayTaskError``, which ``ray.get`` raises for the first task that fails."""
    return event.raised and "pid" in event.labels


def hides_victims(events: list[Event]) -> bool:
    voices = [event for event in events if event.role in VOICES]
    return any(map(is_first_only, voices)) or (
        processes(voices) > 0 and not any(map(_listed, voices))
    )


def _with_deaths(events: list[Event]) -> list[Event]:
    """Gives a dead actor its process id. Its node may report it again, long after a retry."""
    dead, kept = set[str](), []
    for event in events:
        if event.role == "exit" and "actor" in event.fields:
            event.fields["pid"] = event.fields["actor"]
            dead.add(event.fields["pid"])
        elif event.fields.get("launcher") == "ray" and event.fields.get("pid") in dead:
            continue
        kept.append(event)
    return kept


def _listed(event: Event) -> str:
    return event.labels.get("listed") or event.fields.get("listed", "")


def _for_each_rank(event: Event) -> list[Event]:
    if event.role == "row" or not (listed := _listed(event)):
        return [event]
    role = "cause" if event.message.startswith("SystemExit") else event.role
    return [
        replace(event, role=role, fields=event.fields | {"rank": rank})
        for rank in listed.split(",")
    ]
