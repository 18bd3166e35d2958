"""A rank's own errors, whose messages look like a victim's or like no error."""

from log_cases.parts import (
    BUG,
    CLOSED,
    HANDLING,
    TORCH,
    UNKNOWN,
    case,
    in_call,
    label,
    steps,
    torchrun,
    traceback,
)

LIBRARY, END = f"{TORCH}/../store/client.py", in_call("all_reduce", CLOSED, 0, 1) + torchrun(2)
for error in (
    "tracker.errors.ApiFailure: ConnectionResetError(104, 'Connection reset by peer')",
    "db.errors.AutoReconnect: db:27017: [Errno 104] Connection reset by peer",
    "OSError: When reading key 'a' in bucket 'b': Connection reset by peer",
    "EOFError",
    "AssertionError: 12.5",
    "ValueError: 0.25 is not a whole number of epochs",
    "subprocess.CalledProcessError: Command '['python', 'a.py']' returned non-zero exit status 1.",
    "RuntimeError: Some worker failed to decode frame 7",
):
    log = steps() + traceback(error, 2, inner=LIBRARY) + END
    case(f"its own error: {error}", log, error, [2], says=f"Rank 2 raised {error[:20]}")

LOST = {"entry": "connection_closed"} | UNKNOWN
WRAPPED = f"fit.errors.StepFailed: step 7: {CLOSED}"
case("a script's exception quotes gloo's", traceback(WRAPPED, 2) + END, "closed by peer", **LOST)
PIPES = "/env/lib/python3.12/multiprocessing/connection.py"
PIPE = traceback("EOFError", 2, inner=PIPES)
case("the end of a pipe between processes", PIPE, "EOFError", **UNKNOWN)
case("a metric that is named like an exception", steps() + "ValueError: 0.25\n")

EMPTY = traceback("EOFError", 2, inner=f"{TORCH}/_weights_only_unpickler.py")
EMPTY = EMPTY.replace("return f(x)", "raise EOFError")
case("an empty checkpoint", EMPTY + END, "EOFError", [2], "half_written")
CHILD = "subprocess.CalledProcessError: Command 'ffmpeg' died with <Signals.SIGKILL: 9>."
case("a rank's child is killed", traceback(CHILD, 2) + END, CHILD, [2], "exit_code_9", says=CHILD)


def fetching(error, rank):
    loader = f'  File "{TORCH}/utils/data/dataloader.py", line 5, in _try_get_data\n  File "/env'
    sharer = PIPES.replace("connection", "resource_sharer")
    return label(f"[rank{rank}]: ", traceback(error, inner=sharer).replace('  File "/env', loader))


RESET = "ConnectionResetError: [Errno 104] Connection reset by peer"
for error in RESET, "EOFError", "FileNotFoundError: [Errno 2] No such file or directory":
    log = fetching(error, 2) + END
    case(f"a loader's worker is gone: {error}", log, error, [2], "dataloader_worker_died")
BUS = "RuntimeError: DataLoader worker (pid 9) is killed by signal: Bus error."
CHAIN = fetching(RESET, 2) + label("[rank2]: ", HANDLING) + traceback(BUS, 2) + END
case("a loader's worker is gone, and then it says why", CHAIN, BUS, [2], "dataloader_shared_memory")
SWEPT = torchrun(2, 3).replace("E0304", fetching(RESET, 0) + "E0304")
case(
    "a loader's worker is stopped with its rank",
    SWEPT,
    "exitcode",
    entry="child_failed",
    **UNKNOWN,
)

ENGINE = label("(Worker_TP0 pid=71) ERROR 03-04 10:00:01 [executor.py:62] ", f"    ~~~^^^\n{BUG}")
case("vLLM's logger is before each line", ENGINE, BUG, [0], says=f"raised {BUG}")
TRUNCATED = (
    "gpu0:7:9 [3] net_socket.cc:1 NCCL WARN NET/Socket : peer 10.1.1.2<4> message truncated : "
)
case(
    "NCCL gets too long a message",
    f"{TRUNCATED}receiving 8 bytes instead of 4\n",
    TRUNCATED,
    entry="nccl_system_error",
)

OPERAND = (
    "_pickle.UnpicklingError: Weights only load failed. In PyTorch 2.6, we changed the default.\n"
    "Please file an issue: WeightsUnpickler error: \n\nUnsupported operand 60"
)
NO_CLASS = {"entry": "weights_only", "explains": "No class was refused"}
case("a web page is loaded as a checkpoint", traceback(OPERAND, 2), "operand 60", [2], **NO_CLASS)

# ---- The script's own words, which read like torch's for a timeout or a lost peer.
OWN = traceback("RuntimeError: {}", 2, inner="/home/me/env.py")
for words in ("Socket Timeout from the simulator", "Connection reset by the simulator"):
    log = OWN.format(words).replace("return f(x)", f'raise RuntimeError(f"{words}")')
    case(f"the script raises {words}", log + in_call("all_reduce", CLOSED, 0, 1), words, [2])
PASSED_ON = OWN.format(CLOSED.partition(" ")[2])
PASSED_ON = PASSED_ON.replace("return f(x)", 'raise RuntimeError(f"{error}") from None')
case("the script passes on torch's words", PASSED_ON, "closed", [], "connection_closed", **UNKNOWN)
