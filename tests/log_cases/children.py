"""Ranks that a script starts with multiprocessing, which gives each a numbered name."""

from log_cases.parts import BUG, CLOSED, case, in_call, label, steps, traceback

FAILS = traceback(BUG, top="_bootstrap")
LOSES = in_call("all_reduce", CLOSED, top="_bootstrap")
BY_NAME = {"says": "by the number in its process's name"}
NOBODY = {"says": "A process raised"}


def headings(*numbers, kind="Spawn"):
    return "".join(f"Process {kind}Process-{number}:\n" for number in numbers)


def job(culprit, *victims, kind="Spawn"):
    lost = "".join(headings(number, kind=kind) + LOSES for number in victims)
    return steps() + headings(culprit, kind=kind) + FAILS + lost


for kind in ("", "Spawn", "Fork", "ForkServer"):
    case(f"{kind}Process-2 fails", job(2, 1, 3, kind=kind), BUG, [1], **BY_NAME)
case("the first process fails", job(1, 2), BUG, [0], says="Then rank 1 lost")
case("the victims' headings come together", job(2) + headings(3, 1) + 2 * LOSES, BUG, [1])
LOGGED = "10:00:01 SpawnProcess-{} ERROR training failed\n"
NAMED = LOGGED.format(3) + traceback(BUG, top="run") + LOGGED.format(1) + LOSES
case("a logger gives the process's name", NAMED, BUG, [2], **BY_NAME)
case("and its rank, which is surer", NAMED.replace("-3 ERROR", "-3 [rank 1] ERROR"), BUG, [1])
TAGGED = "ValueError: [rank 2] bad batch"
case("the message's tag is surer too", job(2, 1).replace(BUG, TAGGED), TAGGED, [2])
SAYS_2 = "RuntimeError: [rank 2] Connection closed by peer"
UNORDERED = job(3) + headings(1) + LOSES.replace(CLOSED, SAYS_2) + headings(2) + LOSES
case("a victim's tag belies the names", UNORDERED, BUG, **NOBODY)
BY_PID = "rank 2/3 pid=4242\n" + job(2, 1).replace(BUG, "ValueError: no data in pid=4242")
case("and so does a process id", BY_PID, "no data", [2])

case("a manager has the first number", job(3, 2, 4), BUG, **NOBODY)
case("no process was in a collective", job(1), BUG, **NOBODY)
case("the numbers run past the job's size", "world size 2\n" + job(3, 1), BUG, **NOBODY)
case("the culprit's heading comes with another", headings(2, 1) + FAILS + LOSES, BUG, **NOBODY)
START, _, REST = FAILS.partition("    fit()\n")
MIXED = headings(2) + START + headings(1) + LOSES.replace(CLOSED + "\n", "") + REST + CLOSED + "\n"
case("the tracebacks of two processes are mixed", MIXED, BUG, **NOBODY)
case("each node counts its own", {"a": job(2, 1), "b": headings(1) + LOSES}, BUG, **NOBODY)
case("a loader's worker of a process", job("1:2", 1), BUG, **NOBODY)
WORKER = headings(1, kind="") + FAILS + label("[rank0]: ", LOSES) + label("[rank1]: ", LOSES)
case("a process that a rank started", WORKER, BUG, **NOBODY)
PARENT = job(1, 2) + label("[rank0]: ", LOSES)
case("the parent is rank 0", PARENT, BUG, **NOBODY)
case("the script names them from 0", job(1, 0, 2, kind=""), BUG, **NOBODY)
