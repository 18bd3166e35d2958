"""What an answer says beyond its line and its rank: the summary, the likely cause, the next step."""

# ruff: noqa: E501
from log_cases.parts import (
    BUG,
    CLOSED,
    TORCH,
    case,
    slurm,
    steps,
    torchrun,
    traceback,
    watchdog,
)

# ---- The figures of an out-of-memory error.
NEW = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.19 GiB of which 1.20 GiB is free. "
    "Of the allocated memory {} is allocated by PyTorch, and {} is reserved by PyTorch but unallocated."
)
OLD = "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 40.00 GiB total capacity; {} already allocated; 8.00 MiB free; {} reserved in total by PyTorch)"
for text, used, more, meaning in (
    (NEW, "75.10 GiB", "900.00 MiB", "no room"),
    (NEW, "62.00 GiB", "1.00 GiB", "no room"),
    (NEW, "20.50 GiB", "900.00 MiB", "only 20.50 GiB of the GPU's 79.19 GiB"),
    (NEW, "55.00 GiB", "21.00 GiB", "too small for 2.00 GiB"),
    (OLD, "37.00 GiB", "38.00 GiB", "no room"),
    (OLD, "0 bytes", "0 bytes", "only 0 bytes"),
    (OLD, "25.00 GiB", "38.00 GiB", "in pieces"),
):
    log = traceback(text.format(used, more), 1)
    case(f"{used} in use, and {more}", log, "CUDA", [1], "cuda_out_of_memory", explains=meaning)

COUNTS = "RuntimeError: DDP expects same model across all ranks, but Rank 0 has 9 params, while rank 1 has inconsistent {} params."
for count, meaning in (0, "could not exchange"), (10, "different numbers"):
    log = traceback(COUNTS.format(count))
    case(f"a count of {count} parameters", log, "DDP", [], "shapes_differ", explains=meaning)
SIZES = watchdog([0, 1, 2], size=64) + watchdog([3], size=80)
case("one call of two sizes", SIZES, "80", [3], "collective_mismatch", explains="different sizes")

# ---- Where to start.
ECC = traceback("RuntimeError: CUDA error: uncorrectable ECC error encountered", 1)
case("the machine's fault", ECC, "ECC", [1], "gpu_hardware", explains="confirm it. The last line")
for path in ("/x/debugpy/_vendored/pydevd.py", "/x/transformers/src/transformers/trainer.py"):
    case(f"{path} is a library", traceback(BUG, inner=path), BUG, explains="fit.py:41")
OWN = "/home/me/deepspeed/net.py"
case("a folder with a library's name", traceback(BUG, inner=OWN), BUG, explains=OWN)
CUT = f"[rank2]: {BUG}\n" + traceback(BUG, 1) + "world size 8\n"
case("only the second copy has frames", CUT, "line 41", [1, 2], explains="fit.py:41")


def stack(heading, line):
    return f'{heading} 0x00007f1c (most recent call first):\n  File "{TORCH}/io.py", line 5 in read\n  File "/home/me/fit.py", line {line} in load\n\n'


for signal, code, more in (
    ("Segmentation fault", -11, {"ranks": [1], "entry": "exit_code_11", "explains": "fit.py:44"}),
    ("Aborted", -6, {"says": "fit.py:44"}),
):
    log = f"Fatal Python error: {signal}\n\n{stack('Thread', 7)}{stack('Current thread', 44)}"
    case(f"faulthandler's stacks: {signal}", log + torchrun(1, code), "Fatal", **more)

# ---- A message whose point comes late.
NCCL = "torch.distributed.DistBackendError: NCCL error in: a.cpp:1, internal error, NCCL version 2.18.3\nncclInternalError: Internal check failed.\nLast error:\n{}"
case(
    "NCCL's last error",
    traceback(NCCL.format("ring 1 is broken"), 1),
    "ring 1",
    [1],
    "nccl_system_error",
    says="goes on: ring 1",
)
WRAPPED = f"torch._dynamo.exc.BackendCompilerFailed: backend='inductor' raised:\n{BUG}"
case("the compiler's error", traceback(WRAPPED, 1), BUG, [1], says=f"goes on: {BUG}")
LEADS = traceback("ValueError: The config has these faults:\n  lr must be positive", 1)
case("a message that leads on", LEADS, "lr must", [1], says="goes on: lr must")
LONG = f"RuntimeError: unable to open file </{'models/' * 30}net.bin> for reading: No such file"
case("a long path", traceback(LONG, 1), "unable", [1], says="net.bin> for reading: No such file.")
GLUED = traceback("KeyError: 'text'KeyError")
case("another rank's exception starts on the line", GLUED, "text", says="KeyError: 'text'.")
PRINT = "CollectiveFingerPrint(SequenceNumber=4, OpType={}, TensorShape=[{}], " + "x=y, " * 70 + ")"
DETAIL = f"RuntimeError: Detected mismatch between collectives on ranks. Rank 1 is running collective: {PRINT.format('ALLREDUCE', 25)}, but Rank 0 is running collective: {PRINT.format('BROADCAST', 1)}"
case(
    "both sides of a mismatch",
    traceback(DETAIL, 1),
    "mismatch",
    [],
    "collective_mismatch",
    says="ALLREDUCE[25], and rank 0 BROADCAST[1]",
)

# ---- Statements that must be true of the log.
USAGE = "fit.py: error: the following arguments are required: path\n"
case("a parser's refusal is no exception", USAGE, "required", says="reported: fit.py")
REPLICA = "torch.OutOfMemoryError: Caught OutOfMemoryError in replica 0 on device 0.\nOriginal "
REPLICA = traceback(REPLICA + traceback("torch.OutOfMemoryError: CUDA out of memory."))
case(
    "an error and its wrapper",
    REPLICA,
    "CUDA",
    [],
    "cuda_out_of_memory",
    says="A process raised torch.OutOfMemoryError: CUDA",
)
PAIR = watchdog([9], group="ID 5 PG GUID 37(tp)", index=1)
case("a subgroup's timeout", PAIR, "Watchdog", [], "nccl_watchdog", says="PG ID 5 PG GUID 37(tp)")
NODE = traceback("RuntimeError: CUDA error: unknown error", 1) + slurm(" DUE TO NODE FAILURE")
case("an error, and then its node fails", NODE, "NODE", [1], "cuda_error", says="failed node")
ABORT = "terminate called without an active exception\n" + torchrun(1, -6)
for words, ranks, says in (
    ("Training finished\n", [1], "had finished, and then rank 1"),
    ('{"rank": 0, "event": "finished"}\n', [1], "had finished"),
    ("", [1], "No error is in the log, but rank 1"),
    ("ERROR the upload failed\n", [], "does not show why"),
):
    log = steps() + words + ABORT
    case(f"an abort: {says}", log, "terminate", ranks, "abort_at_exit", says=says)
VICTIM = stack("Thread", 7) + traceback(CLOSED, 0) + torchrun(1, -11)
case(
    "no stack of the thread that crashed",
    "Fatal Python error: Segmentation fault\n" + VICTIM,
    "Fatal",
    [1],
    "exit_code_11",
    explains="confirm it.$",
)

WORKER = traceback(BUG, top="_worker_loop").replace("/home/me", TORCH)
RELAYED = traceback(
    "IndexError: Caught IndexError in DataLoader worker process 0.\nOriginal " + WORKER, 1
)
case(
    "only the wrapper has a frame of the reader's", RELAYED, BUG, [1], explains="/home/me/fit.py:41"
)
