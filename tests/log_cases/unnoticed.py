"""A rank is gone, and its peers on other nodes time out, hang or hear of it from the network."""

from log_cases.parts import (
    AGENT,
    BUG,
    CLOSED,
    GLOO,
    IB,
    LIMIT,
    UNKNOWN,
    WORLD,
    but,
    case,
    in_call,
    label,
    signalled,
    steps,
    torchrun,
    traceback,
    watchdog,
)


def later(text):
    return text.replace("10:00:", "10:10:")


WAITS = later(watchdog(range(4)) + torchrun(0, -6).replace("50", "60"))
TASKS = later(watchdog(but(5))) + "srun: error: gpu0: tasks 0-3: Aborted (core dumped)\n"
ENDS = {  # its last words, its status and what must be quoted
    "a logged error": ("10:00:00 ERROR [rank 5] a bad checksum\n", 2, "checksum"),
    "a grave line with no rank": ("10:00:00 CRITICAL a bad checksum\n", 2, "checksum"),
    "the text of sys.exit": ("cannot read the index\n", 1, "the index"),
    "a reason": ("[rank 5] Not enough disk space\n", 1, "disk space"),
    "native code's error": ("Error: cannot map the file\n", -6, "cannot map"),
}
for name, (words, code, quoted) in ENDS.items():
    end = words + torchrun(5, code, second=2)
    status = f"Exited with exit code {code}" if code > 0 else "Aborted"
    for layout, log in {
        "a file for each node": {"0.log": WORLD + WAITS, "1.log": end},
        "one file": WORLD + end + WAITS,
        "srun": f"{WORLD}{words}srun: error: gpu1: task 5: {status}\n{TASKS}",
    }.items():
        entry = None if "checksum" in words else "nccl_watchdog"
        case(f"{name}, then timeouts: {layout}", log, quoted, [5], entry, says="timed out waiting")

HANG = {"entry": "nccl_watchdog"}
log = {"0.log": WORLD + WAITS, "1.log": torchrun(5, 3, second=2)}
case("a bare exit, then timeouts", log, "exitcode: 3", [5], **HANG, says="exited with code 3")
log = {"0.log": WORLD + WAITS, "1.log": torchrun(5, -6, second=2)}
case("a bare abort may be an unseen timeout", log, "Watchdog", **HANG)
log = WORLD + later(torchrun(5, 1, second=30)) + WAITS
case("a later exit, pasted above the timeouts", log, "Watchdog", **HANG)
log = {"0.log": f"{WORLD}Refusing to go on\n{WAITS}", "1.log": torchrun(5, 3, second=2)}
case("the waiting node's last line is not the reason", log, "exitcode: 3", [5], **HANG)
waits = in_call("all_reduce", GLOO.replace("[", "[gloo/transport/tcp/"), *range(4))
log = WORLD + torchrun(5, 3, second=2) + waits
case("an exit, and gloo's timeouts in the next try", log, "exitcode: 3", [5], "gloo_timeout")

for count, ranks in ((4, [4, 5, 6, 7]), (3, [])):
    log = {"0.log": WORLD + WAITS, "1.log": traceback(BUG) * count + torchrun(5, second=2)}
    case(f"{count} errors on a node of four ranks, of which three are stopped", log, BUG, ranks)

log = {
    "0.log": f"W{AGENT}Sending process 600 closing signal SIGTERM\n",
    "1.log": traceback(BUG) * 4 + torchrun(5, second=2),
}
case("four errors on one node, and the other is stopped", log, BUG, [4, 5, 6, 7])
SPAWN = "torch.multiprocessing.spawn.ProcessExitedException: process {} terminated with {}"
PLACES = "".join(f"RANK={4 + n} LOCAL_RANK={n}\n" for n in range(4))
log = {
    "0.log": WORLD + later(watchdog(range(4))) + traceback(SPAWN.format(0, "signal SIGABRT")),
    "1.log": PLACES + traceback(SPAWN.format(3, "exit code 6")),
}
case("mp.spawn's report has no time", log, "code 6", [7], **HANG)
BARRIER = f"{PLACES}E{AGENT}Error waiting on exit barrier. Elapsed: 300.1 seconds\n"
for name, other, ranks in (("hang", WAITS, [4, 5, 6, 7]), ("say nothing", "", [])):
    log = label("0: ", WORLD) + label("1: ", BARRIER) + label("0: ", other)
    case(f"a node's ranks finish, and the others {name}", log, "barrier", ranks, "exit_barrier")
VICTIMS = in_call("backward", CLOSED, 0, 1)
log = f"{WORLD}[rank 5] the GPU is too hot, leaving\n{torchrun(5, 75)}{VICTIMS}"
case("a rank says that it leaves, and fails", log, "too hot", [5], "connection_closed")
for line, ranks in (("a bad shard", [4, 5]), ("waited 300 s for the others", [])):
    ends = "".join(f"[rank {n}] {line}, exiting\n{torchrun(n, 2)}" for n in (4, 5))
    case(f"two ranks give up: {line}", WORLD + ends + VICTIMS, line, ranks, "connection_closed")
log = label("1: ", torchrun(5, 2)) + label("0: ", f"the loss is NaN, stopping\n{torchrun(0, 2)}")
case("one node's reason follows another's table", log, "is NaN", says="just after this line")
log = {
    "0.log": f"{WORLD}{VICTIMS}run.sh: line 4: 40 Aborted (core dumped) python fit.py\n",
    "1.log": torchrun(5, 7),
}
case("an exit with no rank may be a victim's", log, CLOSED, [], "connection_closed", says="code 7")
EVENT = "41s  Normal  Preempted  pod/fit-1  Preempted by pod 5c1f on node gpu1\n"
log = {"events.txt": EVENT, "1.log": WORLD + signalled(15)}
case("a pod's event says that it was preempted", log, "by pod", [], "preempted")

# ---- The other node has trouble of another kind.
STORE = (
    f"W{AGENT}Sending process 600 closing signal SIGTERM\n"
    'Traceback (most recent call last):\n  File "/env/bin/torchrun", line 8, in <module>\n'
    "    sys.exit(main())\ntorch.distributed.elastic.rendezvous.api.RendezvousConnectionError: "
    "The connection to the C10d store has failed.\n"
)
TROUBLES = {
    "a lost rendezvous": (STORE, "Only after that came"),
    "a failed transfer": (f"starting\n{IB}{WAITS}", "Only after that came"),
    "the time limit": (later(LIMIT), "stayed until"),
}
for kind, (trouble, says) in TROUBLES.items():
    for name, (words, code, quoted) in ENDS.items():
        end = WORLD + words + torchrun(5, code, second=2)
        entry = "nccl_watchdog" if WAITS in trouble and "checksum" not in words else None
        for layout, log in {
            "two files": {"0.log": trouble, "1.log": end},
            "one": end + trouble,
        }.items():
            case(f"{name}, then {kind}: {layout}", log, quoted, [5], entry, says=says)
log = WORLD + traceback(BUG, top="main") + torchrun(5) + later(LIMIT)
case("a caught error, an exit and then the time limit", log, BUG, [5], says="stayed until")
log = f"{WORLD}[rank 5] got SIGUSR1, exiting\n{torchrun(5, second=2)}{LIMIT}"
case("an exit at the scheduler's warning", log, "TIME LIMIT", [], "time_limit")
log = {"0.log": f"{WORLD}{STORE}", "1.log": WORLD + IB + torchrun(5, second=2)}
case("an exit after its own node's network error", log, "NET/IB", [], "infiniband")
STOPPED = f"{WORLD}{signalled(15)}{STORE.splitlines(True)[0]}".replace(":09", ":02")
for kind, other in {"its store": STORE, "its ranks": in_call("backward", CLOSED, 4, 5)}.items():
    log = {"0.log": STOPPED, "1.log": other}
    case(f"a node is stopped, with {kind}", log, "death signal", [], "terminated", says="one node")
log = {"0.log": STORE, "1.log": WORLD + torchrun(5, 3, second=2)}
case("a bare exit, then a lost rendezvous", log, "exitcode: 3", **UNKNOWN)
WORKER = WORLD + traceback("RuntimeError: DataLoader worker (pid(s) 77) exited unexpectedly", 5)
for kind, other in {"a lost rendezvous": STORE, "a failed transfer": IB}.items():
    log = {"0.log": other, "1.log": WORKER + torchrun(5, second=2)}
    case(f"a loader's worker dies, then {kind}", log, "(pid(s) 77)", [5], "dataloader_worker_died")
log = {"0.log": STORE, "1.log": WORLD + torchrun(5, -6, second=2)}
case(
    "another node's exit gives an error no rank",
    log,
    "C10d",
    [],
    "cannot_reach_store",
    says="A pro",
)
MESH = traceback("RuntimeError: Gloo connectFullMesh failed with Connection refused")
log = steps() + torchrun(1, table=False) + MESH
case("a bare exit, and a restart that fails", log, "FullMesh", [], "restart_cannot_connect")
log = f"{steps()}cannot read the index\n{torchrun(1, table=False)}{MESH}"
case("last words, and a restart that fails", log, "the index", [1], says="Only after")
UNTIDY = "cannot read the index\nterminate called without an active exception\n"
log = {"0.log": STORE, "1.log": WORLD + UNTIDY + torchrun(5, -6, second=2)}
case("sys.exit ends in an abort, and the rendezvous is lost", log, "the index", [5])
log = label("1: ", f"{steps()}cannot read the index\n{torchrun(5)}")
case("the text of sys.exit under a node's label", log, "the index", [5])

SYSTEM = (
    "torch.distributed.DistBackendError: NCCL error: unhandled system error, NCCL version 2.21.5"
)
log = f"{WORLD}Loss is nan, stopping training\n{torchrun(5)}{in_call('barrier', SYSTEM, 0, 1)}"
case("a known line does not take its victims' ranks", log, "is nan", [5], "not_finite")
LEAVES = f"{WORLD}[rank 5] Not enough disk space\n"
LEAVES += "srun: error: gpu1: task {}: Exited with exit code 1\n"
case("one task exits, then the time limit", LEAVES.format(5) + LIMIT, "disk space", [5])
log = LEAVES.replace("task ", "tasks ").format("4-7") + LIMIT
case("several tasks exit, then the time limit", log, "TIME LIMIT", [], "time_limit")

# ---- No launcher reports it.
for line in ("CRITICAL a bad checksum", "no more batches"):
    log = {f"rank{n}.log": steps() + (f"{line}\n" if n == 5 else watchdog([n])) for n in range(8)}
    case(f"a silent rank's last line: {line}", log, line, [5], **HANG, says="may be why")

for call, ranks in (("backward", [1]), ("barrier", [])):
    log = {"rank0.log": steps() + in_call(call, GLOO, 0), "rank1.log": ""}
    case(
        f"of two files one is empty, and one waits in {call}",
        log,
        "Timed out",
        ranks,
        "gloo_timeout",
    )

# ---- Something signals one of srun's tasks.
STOP = f"{WORLD}srun: error: gpu1: task 5: Terminated\n"
for kind, victims in {"gloo": in_call("backward", CLOSED, *but(5)), "NCCL": TASKS}.items():
    case(f"one task is stopped, under {kind}", STOP + victims, "task 5", [5], "terminated")
case("one task is stopped, and the log ends", STOP, "task 5", [], "terminated")

# ---- Only the first line of NCCL's word of a lost peer has a rank.
LOSES = (
    "[rank0]:[E304 10:00:09.1 ProcessGroupNCCL.cpp:1] [PG ID 0 PG GUID 0(default_pg) Rank 0] "
    "Process group watchdog thread terminated with exception: NCCL error: remote process exited "
    "or there was a network error, NCCL version 2.21.5\n"
    "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting "
    "prematurely.\nLast error:\nsocketProgress: Connection closed by remote peer gpu1<5218>\n"
)
log = f"[rank 5] ERROR the gradient is infinite\n{torchrun(5, 3)}{LOSES}"
case("a logged error, an exit and NCCL's victim", log, "infinite", [5])
log = {f"rank{n}.log": LOSES.replace("k0]", f"k{n}]").replace("k 0]", f"k {n}]") for n in (0, 1)}
case("NCCL's victims, each in its file", log, "remote process", [], "connection_closed", **UNKNOWN)
log = f"{WORLD}[rank 5] Not enough disk space\n{torchrun(5, second=2)}{LOSES}{torchrun(0, -6)}"
case("last words, and NCCL's victim aborts", log, "disk space", [5], "connection_closed")
