"""A failure in one node's file and an ending in another's. A traceback has no time of its own."""

from log_cases.parts import (
    BUG,
    CLOSED,
    GLOO,
    LIMIT,
    case,
    signalled,
    slurm,
    steps,
    torchrun,
    traceback,
)


def at(minute, log):
    return log.replace("10:00:0", f"10:{minute:02}:0")


def nodes(first, second):
    return {"a.log": steps() + first, "b.log": second}


NETWORK = (
    "torch.distributed.DistBackendError: NCCL error in: x.hpp:2, unhandled system error\n"
    "Last error:\nsocketStartConnect: Connect to 172.17.0.1<48211> failed : Network is unreachable"
)
TIMEOUT = GLOO.replace("[", "[/src/gloo/transport/tcp/")
FAILURES = {
    "a bug": (BUG, [5], None),
    "no connection": (NETWORK, [], "nccl_cannot_connect"),
    "a timeout": (TIMEOUT, [], "gloo_timeout"),
}
ENDINGS = {
    "interrupted": (signalled(2), "Received 2"),
    "hangup": (signalled(1), "Received 1"),
    "time_limit": (LIMIT + signalled(15), "TIME LIMIT"),
    "job_cancelled": (slurm() + signalled(15), "CANCELLED"),
}
for entry, (ending, quoted) in ENDINGS.items():
    for name, (error, ranks, its_entry) in FAILURES.items():
        log = nodes(at(20, ending), traceback(error, 5) + torchrun(5))
        case(f"{name}, and later {entry}", log, error[:30], ranks, its_entry)
    log = nodes(ending, traceback(CLOSED, 5) + at(1, torchrun(5)))
    case(f"{entry}, and then a victim", log, quoted, [], entry, says=".$")
    log = nodes(ending, at(1, signalled(15)) + traceback(BUG, 5, top="on_term"))
    case(f"{entry}, and then a handler's error", log, quoted, [], entry)
    log = nodes(ending, traceback(BUG, 5))
    case(f"{entry}, and a bug with no time", log, BUG, [5], says="no times show which came first")
    log = nodes(ending, traceback(NETWORK, 5))
    case(f"{entry}, and the network with no time", log, quoted, [], entry, says="has an error")
    log = nodes(ending, traceback(TIMEOUT, 5))
    case(f"{entry}, and gloo's timeout with no time", log, "Timed out", [], "gloo_timeout")
    log = nodes(ending, traceback("RuntimeError: got SIGTERM", 5))
    case(f"{entry}, and an error about a signal", log, quoted, [], entry)
    log = nodes(ending, "run.sh: line 4: 71 Killed    python fit.py\n")
    case(f"{entry}, and a kill with no time", log, quoted, [], entry)

case(
    "an error that is known to be the earlier gets no caveat",
    nodes(at(20, LIMIT), traceback(BUG, 5) + torchrun(5)),
    BUG,
    [5],
    says=f"{BUG}.$",
)
case(
    "each node's own Ctrl-C comes before its error",
    nodes(signalled(2), signalled(2) + traceback(BUG, 5)),
    "Received 2",
    [],
    "interrupted",
)
case(
    "a node is stopped once another has failed",
    nodes(at(20, signalled(15)), torchrun(5)),
    "exitcode: 1",
    [],
    "child_failed",
    says="does not show why",
)

# ---- A file for each rank, and the launcher's output in another.
for first, other in (1, 2), (2, 1):
    errors = {first: BUG, other: "ValueError: no batch arrived"}
    files = {f"rank_{rank}.log": traceback(errors[rank], rank) for rank in (1, 2)}
    log = files | {"torchrun.log": torchrun(first)}
    case(f"two errors, and rank {first} exits first", log, BUG, [first], findings=2)
case(
    "the first to exit is a victim in another file",
    {"job.out": traceback(BUG) + torchrun(0), "rank_0.log": traceback(GLOO, 0)},
    BUG,
)

CUDNN = "RuntimeError: cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"
BUSY = "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable"
FIRST_TRY = steps() + traceback(CUDNN, 1) + torchrun(1, table=False)
RETRIED = FIRST_TRY + traceback(BUSY, 1) + torchrun(1, second=30)
case("torchrun's next try fails at once", RETRIED, CUDNN, [1], "cuda_library_error")
case("another rank's error is only late", FIRST_TRY + traceback(BUG, 2), BUG, [2])
