"""Lightning, whose own launcher counts ranks within a node."""

from log_cases.parts import BUG, case, lightning_child, slurm, steps


def start(ranks, world):
    line = "Initializing distributed: GLOBAL_RANK: {}, MEMBER: {}/{}\n"
    return "".join(line.format(rank, rank + 1, world) for rank in ranks) + steps()


CRASH = {"quotes": "code -11", "entry": "exit_code_11"}
CHILD = lightning_child(1, -11)
case("Lightning's child", steps() + lightning_child(3, -11), ranks=[3], **CRASH)
case("Lightning's child, with no start", CHILD, ranks=[1], says="only a local rank", **CRASH)
case("Lightning's child on the first node", start(range(4), 16) + CHILD, ranks=[1], **CRASH)
case("Lightning's child on the second node", start(range(4, 8), 8) + CHILD, ranks=[5], **CRASH)
case("Lightning's start is cut", start(range(1, 4), 4) + CHILD, ranks=[1], **CRASH)
case("Lightning's node is not known", start([11], 16) + CHILD, says="local rank 1", **CRASH)
NODES = {"a.log": start(range(2), 4), "b.log": start(range(2, 4), 4) + CHILD}
case("Lightning's nodes have a file each", NODES, ranks=[3], **CRASH)

case("Lightning kills itself", f"[rank1]: {BUG}\n" + lightning_child(1, 1), BUG, [1])
case("an abort is no logged error's ending", f"{BUG}\n" + lightning_child(1, -6), BUG)

FULL = start(range(8), 8) + "srun: error: gpu1: task 5: Out Of Memory\n" + slurm(what="STEP 77.0")
STOPPED = "[rank: 0] Received SIGTERM: 15\n"
case("a rank's own SIGTERM shows no launcher", FULL + STOPPED, "Out Of", [5], "exit_code_9")
