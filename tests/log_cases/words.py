"""The many ways in which scripts word the lines that bear on an answer."""

from log_cases.parts import (
    BUG,
    CLOSED,
    OOM,
    UNKNOWN,
    case,
    in_call,
    label,
    steps,
    torchrun,
    traceback,
)

STEPS = "".join(label(f"[rank {rank}] ", steps(n, 1)) for n in (1, 2) for rank in range(3))
VICTIMS = in_call("backward", CLOSED, 0, 1)
EXIT = VICTIMS + torchrun(2, per_node=3)
CAUGHT = traceback(BUG, top="report")
LOST = {"ranks": [2], "entry": "connection_closed"}

# ---- A rank leaves with status 0.
for line in (
    "Finished Training",
    "Total training time 0:14:09",
    "no more batches",
    "Dataloader exhausted",
    "loss has plateaued; ending the run",
):
    log = f"world size 3\n{STEPS}[rank 2] {line}\n{VICTIMS}"
    case(f"leaves with: {line}", log, line, **LOST, says="was done")

# ---- A rank exits with 1, and no traceback.
for line in (
    "Checksum mismatch for train.bin",
    "no checkpoint found at best.pt",
    "Not enough disk space",
    "Found 0 images",
    "the gradient is not finite",
):
    case(f"exits with: {line}", f"{STEPS}[rank 2] {line}\n{EXIT}", line, **LOST)
    case(f"exits at the start with: {line}", f"{line}\n{EXIT}", line, **LOST)
log = f"the data is not staged, run stage.sh first\nloading the data\n{EXIT}"
case("exits at the start, above another rank's line", log, "not staged", **LOST)
case("exits with a bare ERROR", f"{steps()}ERROR: no GPU\n{EXIT}", "no GPU", **LOST)
for name, text in {
    "no reason": "Found 900 images\n",
    "each rank's": "tensorrt is not installed\n" * 3,
    "not the last line": "tensorrt is not installed\nbuilding the model\n",
}.items():
    case(f"at the start: {name}", text + EXIT, CLOSED, [], "connection_closed", **UNKNOWN)

# ---- A handler prints each rank's error on one line.
for form in ("Caught {}, exiting", "Giving up: {}", "!!! {}"):
    errors = {2: "list index out of range", 0: CLOSED[14:], 1: CLOSED[14:]}
    log = STEPS + "".join(f"[rank {rank}] {form.format(e)}\n" for rank, e in errors.items())
    case(f"a handler's form: {form}", log, "list index", [2])
log = f"{STEPS}[rank 2] loading a shard\n[rank 0] {CLOSED[14:]}\n"
case("a handler with no heading", log, "by peer", [], "connection_closed", **UNKNOWN)
for line in ("Something went wrong", "main() raised:", "Full traceback:"):
    case(f"above a traceback: {line}", f"{STEPS}[rank 2] {line}\n{CAUGHT}", BUG, [2])

# ---- The last error was caught.
for line in ("write error (non-fatal)", "No fused kernel, using the default", "Handled exception"):
    case(f"got over: {line}", f"{steps()}{line}\n{CAUGHT}")
for line in ("Unhandled exception", "This error is not recoverable", "Unrecoverable error"):
    case(f"not got over: {line}", f"{steps()}{line}\n{CAUGHT}", BUG)
for line in ("Test accuracy: 0.93", "Total training time 0:14:09"):
    case(f"a caught error, and then: {line}", f"{steps()}{CAUGHT}{line}\n")
    case(f"an uncaught error, and then: {line}", f"{steps()}{traceback(BUG)}{line}\n", BUG)
log = f"{steps()}{CAUGHT}{traceback(CLOSED, top='main')}Total training time 0:14:09\n"
case("a caught error and its victim, and then the time", log, BUG)

# ---- How much data a rank has.
for form in ("len(loader) = {}", "Steps per epoch: {}", "{} mini-batches", "batches={}, drop=0"):
    counts = "".join(f"[rank {r}] {form.format(n)}\n" for r, n in enumerate((30, 30, 28)))
    case(f"runs short: {form}", counts + VICTIMS, "28", [2], "uneven_batches")

# ---- A model's text.
CRASH = "Segmentation fault (core dumped)"
for form in ("Input:\n{}\nOutput: a bug\n", "<|user|>\n{}\n<|assistant|>\nno\n"):
    case(f"a sample: {form}", steps() + form.format(traceback(BUG)))
for form in ("sample generation: '{}'", 'decoded="{}"', "model output: '{}'"):
    case(f"in quotes: {form}", steps() + form.format(f"If you see {OOM}") + "\n")
log = f"{steps()}failed at sample 7: '{OOM}'\n"
case("in quotes, after a word of trouble", log, "out of memory", [], "cuda_out_of_memory")
case("an answer, and then steps", f"{steps()}Response: it said\n{CRASH}\n{steps(5, 2)}")
case("an answer, a crash and a bar", f"Response: no\n{traceback(BUG)}1/9 [2.0it/s]\n", BUG)
case("a paste under a heading", f"Output:\n{traceback(BUG)}Expected output: none\n", BUG)
log = f"{steps()}Response: no\n{traceback(BUG)}{traceback(CLOSED)}Prompt: why?\n"
case("an error and its victim between samples", log, BUG)

# ---- A resumed job's buffers come with each rank's traceback, and each starts with that word.
BUFFER = "Resuming from step 100\n" + steps(100)
FIRST = traceback(BUG, 1)
case("each rank had resumed", BUFFER + FIRST + BUFFER + traceback(CLOSED, 0), BUG, [1])
case("rank 0 had resumed", FIRST + BUFFER + traceback(CLOSED, 0) + torchrun(1), BUG, [1])
log = BUFFER + FIRST + BUFFER + traceback(BUG, 0) + torchrun(1, per_node=2)
case("each rank had resumed, and fails alike", log, BUG, says="Ranks 0 and 1")
log = BUFFER + FIRST + BUFFER + traceback("KeyError: 7", 0)
case("it resumes again, and fails otherwise", log, "KeyError", [0], findings=2)

# ---- A logger's last word has no rank.
log = f"{steps()}10:00:08 | ERROR | training aborted: no space\n{torchrun(0, 2)}"
case("training aborted, and one exit", log, "no space", [0])

# ---- A script's handler catches a signal.
SIGNAL = steps() + "Caught signal 10 (SIGUSR1): saving\n"
case("it catches SIGUSR1, and goes on", SIGNAL + steps(5))
case("it catches SIGUSR1, and stops", SIGNAL, "SIGUSR1", [], "terminated")

# ---- A health check's report. The same line with another count follows one with none.
CHECK = "Xid errors: 2, oom_kill events: {}\n"
for line in (CHECK.format(0), "OOMKilled pods: 0\n", "CUDA out of memory: none\n"):
    case(f"all clear: {line}", steps() + line)
case("not clear", CHECK.format(0) + CHECK.format(3), "events: 3", [], "exit_code_9")

# ---- rich's logger leaves out a time that repeats, and ends each line with its place.
RICH = " " * 20 + "INFO     {:30} fit.py:33\n"
case("rich: a loop", CAUGHT + "".join(RICH.format(f"it {n}: ppl 6.1") for n in range(6)))
case("rich: it is done", CAUGHT + RICH.format("done"))
case("rich: another line", CAUGHT + RICH.format("closing files"), BUG)
