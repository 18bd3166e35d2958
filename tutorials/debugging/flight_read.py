"""Find the rank at fault in a folder of flight recorder dumps. This needs no torch.

    python flight_read.py FOLDER

The exit code is 0 if all ranks agree, 1 if they do not, a rank failed or a dump is
missing, and 2 if there is nothing to read. It takes the job to have stopped, so it
blames a rank that is only late. ``rankbyrank diagnose FOLDER`` does more.
"""

import functools
import json
import pickle
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

NO_CALL = "no call"


class _DataOnly(pickle.Unpickler):
    """A pickle runs code by naming a function or a class. A real dump names none."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"refused to load {module}.{name}")


def load(path: Path) -> dict[str, Any]:
    """One dump as torch wrote it, read without running code from it."""
    with path.open("rb") as file:
        is_json = file.peek(1).startswith(b"{")
        return json.load(file) if is_json else _DataOnly(file).load()


@dataclass(frozen=True, order=True)
class Group:
    name: str
    description: str
    ranks: tuple[int, ...]  # empty if the dump does not say
    backend: str = ""


@dataclass(frozen=True)
class Call:
    what: str  # the part that must be the same on all ranks
    where: str  # the innermost line outside torch


@dataclass(frozen=True)
class Record:
    """What one rank remembers."""

    calls: dict[Group, dict[int, Call]]  # by sequence number
    peers: frozenset[int]
    wrapped: bool  # the ring buffer has dropped older calls
    counts: dict[tuple[str, str], int]  # calls made, by backend and group name
    pending: set[tuple[str, str]]  # the groups among those whose last call is open
    latest: Group | None  # the group of its last collective
    transfers: dict[tuple[str, int], str]  # open sends and receives: (name, peer): line
    failure: str  # why it dumped, if that was an error or a signal
    blind: bool  # it used gloo, and left no note of the line that it was at


@dataclass(frozen=True)
class Finding:
    """A group's first collective that differs, or a send or receive left waiting."""

    group: Group
    number: int  # 0 for a send or a receive
    calls: dict[int, Call]  # by rank
    consequence: bool = False  # the absent ranks are held up in another group
    idle: tuple[int, ...] = ()  # at the end of a chain of waits, they wait for nobody
    tied: bool = False  # it is in a circle of waits that has no odd one out

    @property
    def camps(self) -> dict[str, list[int]]:
        camps = defaultdict(list)
        for rank, call in self.calls.items():
            camps[call.what].append(rank)
        return dict(camps)

    @property
    def absent(self) -> set[int]:
        return {rank for rank, call in self.calls.items() if call.what == NO_CALL}

    @property
    def present(self) -> set[int]:
        return set(self.calls) - self.absent

    @property
    def culprits(self) -> list[int]:
        """The idle ranks, or else those outside the majority, if there is one."""
        if self.idle:
            return list(self.idle)
        largest = max(self.camps.values(), key=len)
        if self.consequence or self.tied or 2 * len(largest) <= len(self.calls):
            return []
        return [rank for rank in self.calls if rank not in largest]


@dataclass(frozen=True)
class Diagnosis:
    records: dict[int, Record]
    missing: dict[int, str]  # the ranks that have no usable dump, and why
    findings: list[Finding]

    @property
    def culprits(self) -> list[int]:
        return sorted({rank for finding in self.findings for rank in finding.culprits})

    @property
    def failures(self) -> dict[int, str]:
        return {rank: r.failure for rank, r in self.records.items() if r.failure}

    def __str__(self) -> str:
        lines = [f"rank {rank}: {why}" for rank, why in sorted(self.missing.items())]
        for finding in self.findings:
            group = f"group {finding.group.name} ({finding.group.description})"
            collective = f"{group}, collective {finding.number}:"
            lines.append(collective if finding.number else "a send or a receive:")
            for what, ranks in finding.camps.items():
                places = sorted({finding.calls[rank].where for rank in ranks} - {""})
                lines.append(f"  {ranks!s:<12} {what}  {', '.join(places)}".rstrip())
            if finding.consequence:
                lines.append(
                    "  a consequence: the absent ranks are held up in another group"
                )
            elif not finding.culprits:
                lines.append("  no majority: compare these calls in your code")
            else:
                lines.append(f"  culprit: {finding.culprits}")
        if not self.findings and self.failures and not self.missing:
            lines.append("The job stopped, but not in a call that the dumps record.")
            lines += [f"  rank {rank}: {why}" for rank, why in self.failures.items()]
        elif not self.findings:
            lines.append(f"The collectives of {len(self.records)} rank(s) agree.")
            if any(on == "nccl" for r in self.records.values() for on, _ in r.pending):
                lines.append(
                    "Some are open: suspect the network, or the groups' order."
                )
            if any(r.blind for r in self.records.values()):
                lines.append("But gloo records no send or recv, which may hang too.")
        if self.missing and not self.culprits:
            lines.append(f"Start with the logs of {sorted(self.missing)}.")
        elif self.findings and all(finding.consequence for finding in self.findings):
            lines.append("The waits lead out of these dumps. Are some ranks' missing?")
        return "\n".join(lines)


def diagnose(folder: str | Path) -> Diagnosis:
    """Compare the files whose names hold a rank. ValueError if they hold no call."""
    records: dict[int, Record] = {}
    broken = {}
    for path in sorted(Path(folder).iterdir()):
        if (rank := _rank(path.name)) is None or not path.is_file():
            continue
        try:
            record = _parse(load(path))
        except Exception as error:  # a damaged pickle can raise nearly anything
            broken[rank] = f"cannot read {path.name}: {error}"
            continue
        if rank in records:
            raise ValueError(f"{folder} has two dumps of rank {rank}. Keep one job's.")
        records[rank] = record
    if not records:
        raise ValueError(
            "\n".join([f"{folder} has no readable dump.", *broken.values()])
        )
    if not any(r.calls or r.transfers or r.failure for r in records.values()):
        raise ValueError(f"The dumps in {folder} hold no calls. Is the recorder off?")
    records = dict(sorted(records.items()))
    expected = set(broken).union(*{record.peers for record in records.values()})
    missing = {rank: broken.get(rank, "no dump") for rank in expected - set(records)}

    groups = sorted({group for record in records.values() for group in record.calls})
    found = [f for group in groups if (f := _first_disagreement(group, records))]
    # A rank whose last call was with a rank that left no dump may be waiting for it.
    # One that timed out in the store, as in new_group, was waiting too.
    quiet = set(groups) - {finding.group for finding in found}
    torn = {group for group in quiet if missing.keys() & group.ranks}
    torn |= _short_of_members(records)
    waiting = set(missing) | {rank for rank, r in records.items() if r.latest in torn}
    waiting |= {rank for rank, r in records.items() if "DistStoreError" in r.failure}
    found = [*found, *_unanswered(records)] or list(_forgotten(groups, records))
    found = _follow_the_waits(found, waiting)
    return Diagnosis(records, missing, sorted(found, key=lambda f: f.consequence))


def _rank(name: str) -> int | None:
    """The number after "rank", as in rank_2_node03, or else the last: trace_2.pkl."""
    not_ranks = r"(node|host|(local|node)[_-]?rank)[_-]?\d+|\d{6,}"  # the last: a date
    name = re.sub(not_ranks, "", name.lower())
    numbers = re.findall(r"rank[_-]?(\d+)", name) or re.findall(r"\d+", name)
    other_file = name.startswith(".") or name.endswith((".log", ".out", ".txt", ".pt"))
    return int(numbers[-1]) if numbers and not other_file else None


def _parse(dump: dict[str, Any]) -> Record:
    calls: dict[Group, dict[int, Call]] = defaultdict(dict)
    peers: set[int] = set()
    counts, transfers = {}, dict[tuple[str, int], tuple[Group, str]]()
    pending, wrapped, latest, latest_time = set(), False, None, -1
    # In an NCCL job, flight_dump.py puts gloo's record inside NCCL's.
    for part in [dump, dump["gloo"]] if "gloo" in dump else [dump]:
        members = {name: _ranks(c["ranks"]) for name, c in part["pg_config"].items()}
        peers.update(*members.values())
        entries, status = part.get("entries", []), part.get("pg_status", {})
        wrapped |= entries[0]["record_id"] > 0 if entries else bool(status)
        on_nccl = part.get("comm_lib_version") or part.get("nccl_version")
        on_nccl = entries[0]["profiling_name"][:5] == "nccl:" if entries else on_nccl
        backend = "nccl" if on_nccl else "gloo"
        completed = _counts(list(members), status, "completed")
        for name, count in _counts(list(members), status, "enqueued").items():
            counts[backend, name] = count
            if count > completed[name]:
                pending.add((backend, name))
        for entry in entries:
            name, description = map(str, entry["process_group"])
            group = Group(name, description, members.get(name, ()), backend)
            title, number = entry["profiling_name"], int(entry["collective_seq_id"])
            if title.endswith(":coalesced"):  # it ends a batch, and has its state
                if entry["state"] == "completed":
                    transfers = {k: v for k, v in transfers.items() if v[0] != group}
            elif match := re.search(r"(send|recv) \d+(?:->|<-)(\d+)", title):
                if entry["state"] != "completed" and group.ranks:
                    peer = group.ranks[int(match[2])]
                    transfers[match[1], peer] = (group, _where(entry))
            else:
                calls[group].setdefault(number, _call(entry))
                if entry["time_created_ns"] >= latest_time:
                    latest, latest_time = group, entry["time_created_ns"]
    lines = {key: where for key, (_, where) in transfers.items()}
    note, failure = dump.get("note", {}), ""
    if note.get("reason") in ("error", "signal"):
        failure = f"{note['error'][:60] or 'told to stop'}  {_where(note)}"
        if note["peer"] is not None:  # gloo records no send or recv, but the note does
            lines[note["frames"][0]["name"], note["peer"]] = _where(note)
    blind = not note and any(group.backend == "gloo" for group in calls)
    history = dict(calls), frozenset(peers), wrapped, counts, pending, latest
    return Record(*history, lines, failure, blind)


@functools.cache
def _ranks(listing: str) -> tuple[int, ...]:
    return tuple(map(int, json.loads(listing)))


def _counts(names: list[str], status: dict[str, Any], state: str) -> dict[str, int]:
    """``pg_status`` outlives the ring buffer. It numbers a rank's groups as made."""
    ids = sorted(status, key=int)
    if all(name.isdecimal() for name in names):
        names = sorted(names, key=int)
    if "" in names:  # a raw gloo dump names no group, but the default one came first
        ids, names = ["0"], ["0"]
    elif len(ids) != len(names):  # some groups were never used
        ids = [str(n) for n in range(len(names))]
    return {
        name: int(status[i][f"last_{state}_collective"]) if i in status else 0
        for i, name in zip(ids, names, strict=True)
    }


def _call(entry: dict[str, Any]) -> Call:
    name = entry["profiling_name"].partition(":")[2]
    side = "output" if name == "scatter" else "input"  # only the source has an input
    dtypes, sizes = entry[f"{side}_dtypes"], entry[f"{side}_sizes"]
    if name.startswith("all_to_all"):  # ranks may send different amounts
        dtypes, sizes = dtypes[:1], [""]
    tensors = ", ".join(f"{d}{s}" for d, s in zip(dtypes, sizes, strict=False))
    return Call(f"{name}({tensors})", _where(entry))


def _where(entry: dict[str, Any]) -> str:
    for frame in entry.get("frames", []):
        if "/torch/" not in frame["filename"]:
            return f"{frame['filename'].rpartition('/')[2]}:{frame['line']}"
    return ""


def _first_disagreement(group: Group, records: dict[int, Record]) -> Finding | None:
    logs, known_from = {}, {}
    for rank, record in records.items():
        count = record.counts.get((group.backend, group.name))
        if group in record.calls:
            logs[rank] = record.calls[group]
            known_from[rank] = min(logs[rank]) if record.wrapped else 0
        elif rank in group.ranks or group.description == "default_pg":
            if count is not None:  # it has made no call here, or forgotten them all
                logs[rank], known_from[rank] = {}, count + 1
            elif not record.wrapped and group.backend == "nccl":
                logs[rank], known_from[rank] = {}, 0
    for number in sorted({number for log in logs.values() for number in log}):
        calls = {
            rank: log.get(number, Call(NO_CALL, ""))
            for rank, log in logs.items()
            if number >= known_from[rank]
        }
        if len({call.what for call in calls.values()}) > 1:
            return Finding(group, number, calls)
    return None


def _short_of_members(records: dict[int, Record]) -> set[Group]:
    """A raw gloo dump lists no members. These groups have one, unlike their kind."""
    sizes = Counter(group for record in records.values() for group in record.calls)
    larger = {group.description for group, size in sizes.items() if size > 1}
    lone = {group for group, size in sizes.items() if size == 1 and not group.ranks}
    return {group for group in lone if group.description in larger}


def _forgotten(groups: list[Group], records: dict[int, Record]) -> Iterator[Finding]:
    """An open call that the buffers have dropped, and that some ranks never made."""
    remembered = {(group.backend, group.name) for group in groups}
    pending = {key for record in records.values() for key in record.pending}
    for key in sorted(pending - remembered):
        counts = {rank: r.counts[key] for rank, r in records.items() if key in r.counts}
        last = max(counts.values())
        made = {r: "a call" if n == last else NO_CALL for r, n in counts.items()}
        if NO_CALL in made.values():
            group = Group(key[1], "dropped from the buffer", tuple(counts), key[0])
            yield Finding(group, last, {r: Call(what, "") for r, what in made.items()})


def _unanswered(records: dict[int, Record]) -> Iterator[Finding]:
    for rank, record in records.items():
        for (name, peer), where in record.transfers.items():
            answer = ("recv" if name == "send" else "send", rank)
            if peer not in records or answer not in records[peer].transfers:
                call = Call(f"{name}(rank {peer})", where)
                pair = Group("", "", (rank, peer))
                yield Finding(pair, 0, {rank: call, peer: Call(NO_CALL, "")})


def _follow_the_waits(findings: list[Finding], waiting: set[int]) -> list[Finding]:
    """Set aside the findings whose absent ranks are only held up somewhere else."""
    waiting = waiting.union(*(finding.present for finding in findings))
    awaited = set().union(*(finding.absent for finding in findings))
    marked = []
    for finding in findings:
        if finding.absent and len(finding.camps) == 2:
            idle = finding.absent - waiting
            in_a_chain = idle != finding.absent or finding.present & awaited
            if in_a_chain or not finding.number:
                finding = replace(finding, consequence=not idle, idle=(*sorted(idle),))
        marked.append(finding)
    if not all(finding.consequence for finding in marked):
        return marked
    # The waits may go round in a circle. Drop those that only lead into it.
    circle, before = marked, None
    while circle != before:
        awaited = set().union(*(finding.absent for finding in circle))
        before, circle = circle, [f for f in circle if f.present & awaited]
    tied = not all(replace(f, consequence=False).culprits for f in circle)
    return [replace(f, consequence=f not in circle, tied=tied) for f in marked]


def main(arguments: list[str]) -> int:
    try:
        if len(arguments) != 1:
            raise ValueError("usage: python flight_read.py FOLDER")
        diagnosis = diagnose(arguments[0])
    except (OSError, ValueError) as error:
        print(error, file=sys.stderr)
        return 2
    print(diagnosis)
    return 1 if diagnosis.findings or diagnosis.missing or diagnosis.failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
