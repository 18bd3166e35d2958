"""Logs as they are kept: appended to, buffered, split by stream, copied and cut."""

from log_cases.parts import (
    AGENT,
    BUG,
    CLOSED,
    GLOO,
    OOM,
    case,
    label,
    real,
    steps,
    torchrun,
    traceback,
    watchdog,
)


def launch(clock):
    banner = "Setting OMP_NUM_THREADS environment variable for each process\n" + "*" * 41
    return label(f"W{AGENT}", banner).replace("10:00:09", clock)


def ended(rank, clock):
    return torchrun(rank).replace("10:00:09", clock)


def run(clock, body, error="", rank=2):
    return launch(clock) + body + (traceback(error, rank) + ended(rank, clock) if error else "")


# ---- A file that each run appends to, such as nohup.out.
FIRST, AT_ONCE = run("10:00:09", steps(), BUG, 1), run("10:00:09", "", BUG, 1)
SOON, LATER = "10:00:12", "10:07:00"
SCORES = "".join(f"eval batch {n} accuracy 0.{n}\n" for n in range(9)) + "Done.\n"
SECOND = {"quotes": OOM, "ranks": [2], "entry": "cuda_out_of_memory", "findings": 2}
case("run again by hand: another error", FIRST + run(LATER, "", OOM), **SECOND)
case("run again by hand: the same steps", FIRST + run(LATER, "batch 32\n" + steps()))
case("run again by hand: its first steps", AT_ONCE + run(LATER, steps()))
case("run again by a loop: the same steps", FIRST + run(SOON, steps()))
case("run again by a loop: another error", FIRST + run(SOON, steps(), OOM), **SECOND)
case("a script's next program fails too", FIRST + run(SOON, "", OOM), BUG, [1], findings=2)
for when in (SOON, LATER):
    case(f"a script's next program, at {when}, succeeds", FIRST + run(when, SCORES), BUG, [1])
case("another node's log, joined with cat", FIRST + run("09:58:00", steps()), BUG, [1])
case("another node's launch", label("0: ", FIRST) + label("1: ", run(LATER, steps())), BUG, [1])

# ---- A victim writes out its buffer as it ends, so its steps come after the error.
HELD = {"says": "a buffer may have held them"}
case("real: a buffered standard output", real("buffered"), "no labels", [1], **HELD)
FLUSHED = traceback(BUG, 1) + steps(1, 99)
EXITED = "srun: error: gpu0: task {}: Exited with exit code 1\n"
case("buffered steps, then a victim", FLUSHED + traceback(CLOSED, 0), BUG, [1], **HELD)
case("buffered steps, then that task's exit", FLUSHED + EXITED.format(1), BUG, [1], **HELD)
case("steps, then another task's exit", FLUSHED + EXITED.format(2), "task 2", says="not show why")
case("steps, then another error", FLUSHED + traceback(OOM, 2), OOM, [2], "cuda_out_of_memory")
case("steps, then timeouts", FLUSHED + watchdog([0, 2]), "SeqNum", [], "nccl_watchdog")
for name, log in {
    "steps, and then that rank is a victim": FLUSHED + traceback(CLOSED, 1),
    "an error that came back, and then a victim": FLUSHED + FLUSHED + traceback(CLOSED, 0),
}.items():
    case(name, log, CLOSED, [], "connection_closed", says="not show why")

# ---- Standard error in a file of its own.
CAUGHT = traceback(BUG, top="load")
APART = {"job.out": steps(), "job.err": launch(SOON) + CAUGHT}
case("a caught error apart from the steps, and torchrun saw no failure", APART)
case("and torchrun saw one", APART | {"job.err": APART["job.err"] + ended(1, LATER)}, BUG, [1])
case("and it is not torchrun's log", APART | {"job.err": CAUGHT}, BUG, says="may have caught")
case("and the job never took a step", APART | {"job.out": "loading\n"}, BUG)
case("and it was not caught", APART | {"job.err": launch(SOON) + traceback(BUG)}, BUG)
DONE = "ERROR no metrics were sent\n" + steps() + "Training finished\n"
case("a caught error apart from a finish with a complaint", {"job.out": DONE, "job.err": CAUGHT})

# ---- Every rank fails alike, and the one that prints the steps writes them out before its error.
ALIKE = "".join(traceback(OOM, rank) for rank in (1, 2, 3)) + steps(1, 99) + traceback(OOM, 0)
case("buffered steps amid errors that are alike", ALIKE, OOM, [], "cuda_out_of_memory")
NAMELESS = traceback(BUG) + steps(1, 99) + EXITED.format(1)
case("buffered steps after an error with no rank", NAMELESS, BUG, [1], **HELD)

# ---- One log in two files.
ONCE = traceback(BUG) + torchrun(1)
case("a copy that tee made", {"job.out": "Starting\n" + ONCE, "train.log": ONCE}, BUG, [1])
NODES = {"a.out": ONCE, "b.out": traceback(BUG) + ended(5, SOON)}
case("two nodes that fail alike are no copies", NODES, BUG, [1, 5])

# ---- A log whose start was cut off.
HANG = watchdog([5, 0, 1, 2, 3, 4, 7]) + torchrun(0, -6, 8)
DETECTED = "[rank4]: failure detected by watchdog at work sequence id: 70\n"
for start in (DETECTED, '[rank4]:   File "fit.py", line 3, in fit\n', "frame #3: c10d::run()\n"):
    case(f"a log that starts at {start[:20]}", start + HANG, "SeqNum", [], "nccl_watchdog")
case("a log that starts at a timeout", HANG, "SeqNum", [6], "nccl_watchdog", says="its real start")
FAR = watchdog([0, 2, 3, 13]) + torchrun(2, -6)
case("a victim on another node makes up no count", steps() + FAR, "SeqNum", [], "nccl_watchdog")

WAITED = "world size 4\n" + "{}" + steps(1, 99) + traceback(GLOO, 0) + EXITED.format(0)
for name, others, ranks in (("none", (1, 2, 3), []), ("the one that is", (1, 3), [2])):
    log = WAITED.format("".join(traceback(GLOO, rank) for rank in others))
    case(f"buffered steps amid timeouts leave {name} silent", log, GLOO, ranks, "gloo_timeout")

LOG_DIR = {"l/a/attempt_0/0/stdout.log": steps(), "l/a/attempt_0/1/stderr.log": CAUGHT}
case("a caught error in --log-dir, and torchrun saw no failure", LOG_DIR | {"out": launch(SOON)})
case("but torchrun's own output is missing", LOG_DIR, BUG, [1], says="may have caught")

# ---- A batch script goes on to a plain program, which misses the checkpoint.
MISSING = traceback("FileNotFoundError: [Errno 2] No such file or directory: 'last.pt'")
case(
    "a hang, and then the next stage",
    steps() + HANG + "\n" + MISSING,
    "SeqNum",
    [6],
    "nccl_watchdog",
)
STAGES = {
    "job.out": "world size 2\n" + traceback(CLOSED) + EXITED.format(1) + EXITED.format(0) + MISSING,
    "rank0.log": steps(),
    "rank1.log": steps() + traceback(BUG, top="main"),
}
case("a logged error, and then the next stage", STAGES, BUG, [1])
PASTED = traceback(CLOSED, 0) + torchrun(0)
case("another node's error, pasted last", PASTED + traceback(BUG, 5), BUG, [5])
case("and with no prefixes", traceback(CLOSED) + torchrun(0) + "\n" + traceback(BUG), BUG)

CRASH = steps() + "srun: error: gpu0: task 1: Segmentation fault\n"
case("a loop says that it retries", CRASH + "attempt 1 failed, retrying in 9 s\n" + steps())
LOG = CRASH + "download failed, retrying\n" + steps()
case("a rank that is left retries a download", LOG, "Segmentation", [1], "exit_code_11")

DEEPSPEED = (
    "[2026-03-04 {0},1] [INFO] [launch.py:146:main] nnodes=1, num_local_procs=4, node_rank=0\n{1}"
    "[2026-03-04 {0},9] [ERROR] [launch.py:325] ['python'] exits with return code = 1\n"
)
LOG = DEEPSPEED.format(SOON, traceback(BUG, 1)) + DEEPSPEED.format(LATER, traceback(OOM, 2))
case("DeepSpeed, run again by hand", LOG, **SECOND)

# ---- torchrun restarts the job, and only another file shows it.
REPORT = launch("10:00:00") + traceback(CLOSED, 0) + torchrun(1, -9, table=False)
GAVE_UP = launch("10:00:00") + traceback(CLOSED, 0) + torchrun(1, -9)
RESUMES = "Resuming from step 4\n"
KILLED = {"quotes": "-9", "ranks": [1], "entry": "exit_code_9"}
case("a restart, with the steps apart", {"err": REPORT, "out": steps() + RESUMES + steps(5)})
case("but torchrun gave up", {"err": GAVE_UP, "out": steps() + RESUMES + steps(5)}, **KILLED)
case("but no step follows", {"err": REPORT, "out": steps() + RESUMES}, **KILLED)
STARTS = "shards: 3it [00:01, 2.5it/s]\n" + RESUMES + steps(5)
case("but it resumed only at its start", {"err": REPORT, "out": STARTS}, **KILLED)
ATTEMPTS = {f"l/a/attempt_{n}/0/stdout.log": steps() for n in (0, 1)}
case("a restart, with --log-dir", ATTEMPTS | {"out": REPORT})
case("a restart, with --log-dir, that fails too", ATTEMPTS | {"out": GAVE_UP}, **KILLED)

SNIPPET = 'Traceback (most recent call last):\n  File "<string>", line 1, in <module>\n{}' + BUG
case("a snippet fails in a subprocess", APART | {"job.err": launch(SOON) + SNIPPET.format("")})
SPAWNED = SNIPPET.format(
    '  File "/lib/python3.12/multiprocessing/spawn.py", line 9, in spawn_main\n'
)
case("a spawned process fails", APART | {"job.err": launch(SOON) + SPAWNED}, BUG)
case("a snippet is all that ran", SNIPPET.format(""), BUG)

# ---- `python -m torch.distributed.run` gives its notice no time.
NOTICE = "*****\nSetting OMP_NUM_THREADS environment variable for each process\n*****\n"
BARE = NOTICE + steps() + traceback(BUG, 1) + ended(1, "10:00:09")
case("no time: a rerun succeeds", BARE + NOTICE + steps())
AGAIN = NOTICE + steps() + traceback(OOM, 1) + ended(1, LATER)
case("no time: a rerun fails", BARE + AGAIN, **SECOND | {"ranks": [1]})
OTHER_NODE = NOTICE + steps() + traceback(GLOO, 6) + ended(6, LATER)
case("no time: another node's log follows", BARE + OTHER_NODE, BUG, [1])

OWN = "l/a/attempt_0/1/std{}.log".format
ENDS = {OWN("out"): steps() + "Training finished\n"}
case("a rank prints an error at its top level, and finishes", ENDS | {OWN("err"): traceback(BUG)})
case("but torch printed it", ENDS | {OWN("err"): traceback(BUG, 1)}, BUG, [1])
ELSEWHERE = {"l/a/attempt_0/0/stderr.log": traceback(BUG)}
case("but it is another rank that finishes", ENDS | ELSEWHERE, BUG, [0])
case("torchrun saw no failure", launch(SOON) + traceback(BUG), BUG, says="may have caught")


# ---- Standard output and standard error in a file each, with no word of finishing.
def streams(last, error):
    return {"job.out": f"epoch 1/3 loss 2.1\nepoch 2/3 loss 1.9\n{last}\n", "job.err": error}


PRINTED, END = traceback(BUG, top="load"), "epoch 3/3 loss 1.8"
case("streams: the last epoch is there", streams(END, PRINTED))
case("streams: it is not", streams("", PRINTED), BUG)
case("streams: its last batch is not", streams("epoch 3/3 batch 5/90", PRINTED), BUG)
case("streams: an uncaught error", streams(END, traceback(BUG)), BUG)
case("streams: torch's prefix", streams(END, traceback(BUG, 1, top="save")), BUG, [1])
OTHER_RANK = {"part0.log": streams(END, "")["job.out"], "part1.log": PRINTED}
case("streams: the steps are another process's", OTHER_RANK, BUG)
case("streams: torchrun restarts", streams(END, traceback(BUG, 1) + torchrun(1, table=False)))
case("streams: torchrun gives up", streams(END, traceback(BUG, 1) + torchrun(1)), BUG, [1])
BROKEN = PRINTED + traceback(CLOSED.replace("gloo/", "gloo/transport/"), top="main")
case("streams: done, but a collective had failed", streams("done", BROKEN), BUG)
