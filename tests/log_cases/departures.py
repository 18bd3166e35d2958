"""A rank that prints a line and exits, with no traceback."""

from log_cases.parts import CLOSED, OOM, UNKNOWN, case, label, steps, torchrun, traceback

NAN = "the loss is nan, stopping\n"
EXITED = "srun: error: gpu0: task 1: Exited with exit code 1\n"
LOST = label("0: ", traceback(CLOSED, 0))
SILENT = {"entry": "connection_closed", "says": "The job failed, and the log does not show why"}

for line in ("could not open shard 7", "step 9 loss nan", "no batches left, exiting"):
    log = f"1: {line}\n" + label("0: ", steps(1, 99)) + LOST + EXITED
    case(
        f"last words before buffered steps: {line}",
        log,
        line,
        [1],
        "connection_closed",
        says="Its last line is",
    )
KNOWN = {
    "job.out": f"Training failed on rank 1: [alloc.cpp:7] {OOM}\n" + steps(),
    "job.err": LOST + EXITED,
}
case("last words that the index knows", KNOWN, OOM, [1], "cuda_out_of_memory")
PLAIN = steps() + "1: the cache is old\n" + LOST + EXITED
case("a last line that gives no reason", PLAIN, "cache is old", **SILENT)
for name, lines in {
    "a later line": "1: could not open shard 7\n1: step 9 loss 2.0\n",
    "an error that it skips": "1: could not open shard 7, skipping\n",
    "a later line at INFO": "1: could not open shard 7\n1: INFO saved the model\n",
    "a metric": "1: top-1 error: 0.2\n",
    "another rank's line": "2: " + NAN,
}.items():
    case(f"no last words: {name}", lines + LOST + EXITED, CLOSED, **SILENT)

QUIT = {"says": "just after this line"}
case("a line with no rank says that it stops", steps() + NAN + torchrun(2), "nan", [2], **QUIT)
case("and one more step slips in", NAN + steps(1, 1) + torchrun(2), "nan", [2], **QUIT)
case("and every rank says so", steps() + NAN * 4 + torchrun(2), "nan", [], **QUIT)
for name, log in {
    "steps follow it": NAN + steps() + torchrun(2),
    "it is early stopping": "Early stopping is on\n" + torchrun(2),
    "the rank was aborted": NAN + torchrun(2, -6),
}.items():
    case(f"no reason to stop: {name}", log, "exitcode", [], "child_failed", **UNKNOWN)
UNTIDY = "terminate called without an active exception\n" + torchrun(2, -6)
case("it says that it stops, and aborts as it exits", NAN + UNTIDY, "nan", [2], **QUIT)
SPAWN = (
    "W0304 10:00:09.1 7 torch/multiprocessing/spawn.py:165] Terminating process 9 via SIGTERM\n"
    + traceback("ProcessExitedException: process 1 terminated with exit code 1")
)
case("a launcher's words are not the script's", steps() + SPAWN, "exit code 1", **UNKNOWN)
case("and do not hide them", steps() + NAN + SPAWN, "nan", [1], **QUIT)
MESSAGE = "the quota is used up, cannot cache the features"
OPEN_BAR = " 40%|████      | 8/20 [00:03<00:04, 2.61it/s]"
for name, lines in {
    "by itself": f"{MESSAGE}\n",
    "after a bar": f"\r{OPEN_BAR}{MESSAGE}\n",
    "before buffered lines": f"{MESSAGE}\nprocess 1 is ready\n" + steps(5, 2),
}.items():
    case(f"sys.exit's message, {name}", steps() + lines + SPAWN, MESSAGE, [1], **QUIT)
for name, log in {
    "steps follow it": steps() + f"{MESSAGE}\n" + steps(5) + SPAWN,
    "it is from the start-up": f"{MESSAGE}\n" + steps(1, 2) + SPAWN,
    "it recurs": 2 * (steps() + f"{MESSAGE}\n") + SPAWN,
    "it is a logger's": steps() + f"10:00:08 {MESSAGE}\n" + SPAWN,
    "it is another program's": steps() + f"rclone: {MESSAGE}\n" + SPAWN,
    "the code is not 1": steps() + f"{MESSAGE}\n" + SPAWN.replace("code 1", "code 3"),
}.items():
    case(f"not sys.exit's message: {name}", log, "exit code", **UNKNOWN)
REFUSED = "the folder runs/7 exists\n" + torchrun(0)
case(
    "any other line is only quoted", REFUSED, "exists", [], "child_failed", says="line before that"
)
NO_RANK = "[launch.py:325:sigkill_handler] ['python'] exits with return code = 1\n"
case("an exit with no rank", "ready\n[rank 3] in use\n" + NO_RANK, "in use", says="line of rank 3")
ALL = "".join(f"{n}: {NAN}" for n in range(2)) + EXITED + EXITED.replace("task 1", "task 0")
case("every rank says that it stops, and exits", ALL, "nan", **QUIT)

for line in (
    "runs/7 holds a checkpoint; pass --force to replace it",
    "the index is older than the data, rebuild it first",
    "expected 64 shards in /data, found 12",
    "refusing to train on an empty split",
):
    case(f"a refusal: {line}", steps() + f"{line}\n" + torchrun(2), line, [2], **QUIT)
for line in (
    "WARNING the cache is cold, run warm.sh for a quicker start",
    "Tip: for faster kernels, set --compile",
    "expected 64 shards, found 12, continuing",
):
    case(
        f"no refusal: {line}", f"{line}\n" + torchrun(2), "exitcode", [], "child_failed", **UNKNOWN
    )

AIRFLOW = label("[2026-03-04, 10:00:09 UTC] {subprocess.py:93} INFO - ", NAN + torchrun(2))
WRAPPER = traceback("AirflowException: Bash command failed, with a non-zero exit code 1.")
case(
    "what started the launcher fails too", AIRFLOW + "Task failed\n\n" + WRAPPER, "nan", [2], **QUIT
)
case("a rank's own command fails", WRAPPER + torchrun(2), "Bash command", [2])

# ---- One rank logs that it stops, and the victims' tracebacks have no prefix.
STOPS = "ERROR [rank {}] bad shard, exiting\n"
RECORD = '{"level": "error", "rank": 1, "msg": "bad shard, stopping"}\n'
UNTAGGED = traceback(CLOSED)
for name, line in (("a line", STOPS.format(1)), ("a record", RECORD)):
    for gap in ("", "step 5 loss 1.0\n"):
        log = steps() + line + gap + 2 * UNTAGGED
        case(f"{name} says that it stops {gap}", log, "bad shard", [1])
for name, log in (
    ("each victim's handler", STOPS.format(1) + UNTAGGED + STOPS.format(2) + UNTAGGED),
    ("the one victim's handler", STOPS.format(1) + UNTAGGED),
    ("only rank 0 logs", STOPS.format(0) + 2 * UNTAGGED),
    ("after the first victim", UNTAGGED + STOPS.format(1) + UNTAGGED),
):
    case(f"it stops, but {name}", log, "closed by peer", [], "connection_closed", **UNKNOWN)

case(
    "a summary leaves out the bar that a line ran into",
    label("1: ", OPEN_BAR + "ERROR no batches left, exiting") + LOST + EXITED,
    "no batches left",
    [1],
    says="reported: ERROR no batches left",
)

UNKNOWN = {"quotes": "closed", "entry": "connection_closed", "says": "does not show why"}
CAUGHT = traceback(CLOSED, top="main")
for heading in ("Error executing job with overrides: []\n", "Error in training, aborting\n"):
    for name, log in {
        "one victim": heading + CAUGHT,
        "two in turn": 2 * (heading + CAUGHT),
        "two at once": 2 * heading + 2 * CAUGHT,
    }.items():
        case(f"{heading[:15]} heads {name}", steps() + log + torchrun(0), **UNKNOWN)
RAISED_AGAIN = 3 * "Error in training\n" + "".join(traceback(CLOSED, rank) for rank in (0, 2, 3))
case("each victim says so, and raises again", steps() + RAISED_AGAIN + torchrun(0), **UNKNOWN)
ITS_OWN = steps() + "Error: no shard, exiting\n" + 2 * CAUGHT + torchrun(0)
case("one line above two victims is no heading", ITS_OWN, "no shard", [], "connection_closed")
GRAVE = RAISED_AGAIN.replace("Error in training", "CRITICAL:root:shutting down")
case("each victim logs it as critical", steps() + GRAVE + torchrun(1, code=3), **UNKNOWN)
CUT_OFF = steps() + "loss is nan, stopping\n" + steps(5, 1)
CUT_OFF += 2 * "Error in training, aborting\n" + torchrun(1)
case("the victims are stopped just after their headings", CUT_OFF, "loss is nan", [1])
MUTE = steps() + "[rank 0] training failed, exiting\n[rank 2] training failed, exiting\n"
case("the first to exit says what another does", MUTE + torchrun(0), "training failed", [], None)
UNTIDY = "terminate called without an active exception\n" + traceback(CLOSED, 2)
case(
    "an abort at exit, and a victim", UNTIDY, "closed", [], "connection_closed", says="Rank 2 lost"
)
