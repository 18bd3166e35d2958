"""DeepSpeed's launcher, which names the processes that end well, and not the one that fails."""

from log_cases.parts import BUG, CLOSED, case, in_call, label, steps, traceback, watchdog

LAUNCH = "[2026-03-04 10:00:00,000] [INFO] [launch.py:9:main] "
FAILED = label(LAUNCH, "['python', 'fit.py', '--local_rank=3'] exits with return code = 1")


def start(node=0):
    spawn = "process {} spawned with command: ['python', 'fit.py', '--local_rank={}']\n"
    text = (
        f"nnodes={node + 1}, num_local_procs=4, node_rank={node}\ndist_world_size={4 * node + 4}\n"
    )
    return label(LAUNCH, text + "".join(spawn.format(500 + n, n) for n in range(4))) + steps()


def exits(*places):
    return "".join(f"{LAUNCH}Process {500 + n} exits successfully.\n" for n in places)


def closed(*ranks):
    return in_call("all_reduce", CLOSED, *ranks) + FAILED


LEFT = {"quotes": "exits succ", "says": "had already exited"}
LOST = {"entry": "connection_closed"}
case("DeepSpeed: all end well", start() + exits(0, 1, 2, 3))
case("DeepSpeed: a rank leaves", start() + exits(2) + closed(1, 3), ranks=[2], **LEFT, **LOST)
SECOND = label("gpu1: ", start(1) + exits(2) + closed(5, 7))
case("DeepSpeed: a rank of the second node leaves", SECOND, ranks=[6], **LEFT, **LOST)
TIMED_OUT = start() + exits(0) + watchdog([1, 2]) + FAILED
case("DeepSpeed: the rest time out", TIMED_OUT, ranks=[0], entry="nccl_watchdog", **LEFT)
case("DeepSpeed: most end well", start() + exits(0, 1, 2) + closed(3), CLOSED, **LOST)
EARLIER = start().replace("process 50", "process 40") + exits(0, 1, 2, 3).replace("s 50", "s 40")
case("DeepSpeed: an earlier run ended well", EARLIER + start() + closed(1, 3), CLOSED, **LOST)


def nodes(*errors):
    started = "".join(label(f"gpu{n}: ", start(n).removesuffix(steps())) for n in (0, 1))
    return started + "".join(label(f"gpu{n}: ", traceback(BUG)) * k for n, k in enumerate(errors))


case("DeepSpeed: one node's ranks all fail", nodes(0, 4), BUG, [4, 5, 6, 7])
case("DeepSpeed: some of a node's ranks fail", nodes(0, 3), BUG, says="Several processes")
case("DeepSpeed: two ranks of each node fail", nodes(2, 2), BUG, says="Several processes")
case("DeepSpeed: the only node fails", start() + traceback(BUG) * 4, BUG, says="Several processes")

# ---- Its report of a failure has no rank, but the script's last words may.
GIVES_UP = "[rank {}] Not enough disk space\n"
case("DeepSpeed: one rank gives a reason", start() + GIVES_UP.format(2) + FAILED, "disk", [2])
for who in ([0], [1, 2]):
    log = start() + "".join(map(GIVES_UP.format, who)) + FAILED
    case(f"DeepSpeed: the reason of {who} may be every rank's", log, "disk", says="not show why")
WAITS = watchdog(range(4)).replace("10:00", "10:10")
for words, quoted, ranks in ((GIVES_UP.format(5), "disk", [5]), ("", "return code", [])):
    log = label("gpu1: ", start(1) + words + FAILED) + label("gpu0: ", WAITS)
    entry = "nccl_watchdog" if ranks else None
    case(
        f"DeepSpeed: a node fails, and one waits: {quoted}", log, quoted, ranks, entry, says="Then"
    )
