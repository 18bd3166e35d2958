"""What the cases are made of."""

# ruff: noqa: E501
import inspect
from dataclasses import dataclass
from pathlib import Path

REAL = Path(__file__).parents[1] / "diagnose" / "real_logs"
TORCH = "/env/lib/python3.12/site-packages/torch"
AGENT = "0304 10:00:09.000000 40 torch/distributed/elastic/multiprocessing/api.py:900] "


@dataclass(frozen=True)
class Case:
    files: dict[str, str]
    quotes: str | None  # part of a line that the first finding must quote; None for a healthy job
    ranks: tuple[int, ...] = ()
    entry: str | None = None
    says: str = ""  # part of its summary, which ends in "$"
    explains: str = ""  # part of its cause and its advice, likewise
    findings: int = 1
    module: str = ""  # of this package


CASES: dict[str, Case] = {}


def case(name, log, quotes=None, ranks=(), entry=None, **more):
    assert name not in CASES
    files = log if isinstance(log, dict) else {"job.out": log}
    module = Path(inspect.currentframe().f_back.f_code.co_filename).stem
    CASES[name] = Case(files, quotes, tuple(ranks), entry, module=module, **more)


def label(prefix, text):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


def steps(first=1, count=4):
    return "".join(f"step {n} loss {9 / (n + 2):.3f}\n" for n in range(first, first + count))


def lightning_child(local, code):
    return (
        f"[rank: {local}] Child process with PID 9 terminated with code {code}."
        " Forcefully terminating\nKilled\n"
    )


def traceback(error, rank=None, top="<module>", inner=""):
    text = (
        "Traceback (most recent call last):\n"
        f'  File "/home/me/fit.py", line 90, in {top}\n    fit()\n'
        '  File "/home/me/fit.py", line 41, in fit\n    out = net(x)\n          ^^^^^^\n'
        f'  File "{inner or TORCH + "/nn/modules/module.py"}", line 7, in _call\n    return f(x)\n'
        f"{error}\n"
    )
    return text if rank is None else label(f"[rank{rank}]: ", text)


def in_call(call, error, *ranks, top="<module>"):
    module = "autograd/__init__" if call == "backward" else "distributed/distributed_c10d"
    text = "".join(traceback(error, rank, top, f"{TORCH}/{module}.py") for rank in ranks or [None])
    return text.replace("in _call", f"in {call}")


def torchrun(rank, code=1, per_node=4, table=True, second=9):
    local = rank % per_node
    stopped = (n for n in range(per_node) if n != local)
    text = "".join(f"W{AGENT}Sending process {500 + n} closing signal SIGTERM\n" for n in stopped)
    text += (
        f"E{AGENT}failed (exitcode: {code}) local_rank: {local} (pid: {500 + local}) of binary: "
    )
    text += "/env/bin/python\n"
    if table:
        text += (
            'Traceback (most recent call last):\n  File "/env/bin/torchrun", line 8, in <module>\n'
            "    sys.exit(main())\ntorch.distributed.elastic.multiprocessing.errors."
            f"ChildFailedError: \n{'=' * 40}\nfit.py FAILED\nRoot Cause (first observed failure):\n"
            f"[0]:\n  time      : 2026-03-04_10:00:09\n  host      : gpu{rank // per_node}\n"
            f"  rank      : {rank} (local_rank: {local})\n"
            f"  exitcode  : {code} (pid: {500 + local})\n  error_file: <N/A>\n{'=' * 40}\n"
        )
    return text.replace(":09", f":{second:02}")


def status(rank, enqueued, completed, group="ID 0 PG GUID 0(default_pg)", index=None):
    return (
        f"[rank{rank}]:[E304 10:00:01.5 ProcessGroupNCCL.cpp:2] [PG {group} Rank "
        f"{rank if index is None else index}] Received a dump signal due to a collective timeout. "
        f"Last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}.\n"
    )


def watchdog(ranks, seq=70, op="ALLREDUCE", size=64, **group):
    return "".join(
        f"[rank{rank}]:[E304 10:00:01.0 ProcessGroupNCCL.cpp:1] [Rank {group.get('index', rank)}] "
        f"Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, OpType={op}, NumelIn="
        f"{size}, NumelOut={size}, Timeout(ms)=600000) ran for 600009 milliseconds before timing "
        f"out.\n{status(rank, seq, seq - 1, **group)}"
        for rank in ranks
    )


def signalled(number):
    return f"W{AGENT}Received {number} death signal, shutting down workers\n" + traceback(
        f"torch.distributed.elastic.multiprocessing.api.SignalException: Process 40 got signal: "
        f"{number}"
    )


def slurm(reason="", what="JOB 77"):
    return f"slurmstepd: error: *** {what} ON gpu0 CANCELLED AT 2026-03-04T10:00:08{reason} ***\n"


BUG = "IndexError: list index out of range"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has"
CLOSED = "RuntimeError: [/src/gloo/tcp/pair.cc:534] Connection closed by peer [10.1.1.2]:4000"
GLOO = (
    "RuntimeError: [unbound_buffer.cc:81] Timed out waiting 60000ms for recv operation to complete"
)
IB = "gpu0:7:9 [3] net_ib.cc:1 NCCL WARN NET/IB: Got completion from peer 10.1.1.2<4> with status=12 opcode=0\n"
HANDLING = "\nDuring handling of the above exception, another exception occurred:\n\n"
BECAUSE = "\nThe above exception was the direct cause of the following exception:\n\n"
LIMIT = slurm(" DUE TO TIME LIMIT")
WORLD = "world size 8\n" + steps()
UNKNOWN = {"says": "does not show why"}


def but(*missing, world=8):
    return [rank for rank in range(world) if rank not in missing]


def real(name):
    return (REAL / f"{name}.log").read_text("utf-8")


def stamped(log):
    return [f"2026-03-04T10:00:{n:02}Z {line}\n" for n, line in enumerate(log.splitlines())]


def crowd(middle=""):
    """A hang in which more ranks speak than one file's record keeps."""
    return watchdog(range(4500)) + middle + watchdog(range(4500, 10_000)) + torchrun(0, -6)
