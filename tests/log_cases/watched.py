"""Tracebacks that ended no rank, told by what torchrun and torch print when one does end."""

# ruff: noqa: E501
from log_cases.parts import AGENT, BUG, CLOSED, OOM, case, label, steps, torchrun, traceback

START = f"W{AGENT}Setting OMP_NUM_THREADS environment variable for each process to be 1\n"
START += f"W{AGENT}{'*' * 41}\n"
CHILD = traceback("NameError: name 'y' is not defined").replace("fit.py", "task.py")
CAUGHT = traceback(BUG, top="read")


def log(*texts):
    return "".join(f"2026-03-04 10:00:05 INFO {text}\n" for text in texts)


WORK = log("wrote shard a", "wrote shard b")
for name, error in {"a subprocess": CHILD, "a handler": CAUGHT, "no frames": f"{OOM}\n"}.items():
    case(f"torchrun sees no failure: {name}", START + error + WORK)
case("torchrun sees no failure: twice", START + CAUGHT + WORK + CAUGHT + log("wrote the index"))
case("torchrun sees no failure: tags", START + CHILD + "[eval] 4 passed\n[eval] 5 passed\n")
case("torchrun sees no failure: plain lines", START + CHILD + "scored another answer\n" * 15)
for name, text in {
    "no torchrun": CAUGHT + WORK,
    "the log stops there": START + WORK + CAUGHT,
    "the message goes on": START + traceback(f"{BUG}\nCheck the list.\nSee the manual.\nOr ask."),
    "it winds up": START + CAUGHT + log("cleaning up", "shutting down", "closed the writer"),
    "it only waits": START + CAUGHT + log("heartbeat a", "heartbeat b", "heartbeat c"),
    "all ranks fail alike": START + CAUGHT + CAUGHT + WORK,
    "it is called fatal": START + "FATAL: training cannot go on\n" + CAUGHT + WORK,
    "a thread died": START + "Exception in thread feed:\n" + CAUGHT + WORK,
}.items():
    case(f"torchrun's silence proves nothing: {name}", text, BUG)
case("torchrun does see it", START + CAUGHT + WORK + torchrun(2), BUG, [2])
case("torch prefixed it", START + traceback(BUG, 1) + WORK, BUG, [1])
case("the others lost it", START + CAUGHT + WORK + traceback(CLOSED, top="main"), BUG)

# ---- An error that the script has caught before.
case("caught again, a step from the end", CAUGHT + steps() + CAUGHT + steps(5, 1))
case("caught again, and no step", CAUGHT + steps() + CAUGHT, BUG)

# ---- A subprocess's traceback, and then a rank's own.
OWN = traceback(BUG, 0) + torchrun(0)
case("a subprocess, and then a bug", CHILD + OWN, BUG, [0], says="had printed NameError")
case("a subprocess, and then rich's frames", CHILD + OWN.replace("<module>", "main", 1), BUG, [0])
RELAYED = "subprocess.CalledProcessError: Command 'task' returned non-zero exit status 1."
case(
    "the rank checks its subprocess", CHILD + traceback(RELAYED, 0) + torchrun(0), "NameError", [0]
)

# ---- A batch script says that the job finished, whatever happened.
DONE = "Job finished at Wed Mar  4 10:00:09 UTC 2026\n"
SPAWNED = traceback(BUG, top="work").replace(
    ":\n", ':\n  File "<string>", line 1, in <module>\n', 1
)
case("a spawned rank, and a last word", label("[rank3]: ", SPAWNED) + DONE, BUG, [3])
VICTIM = traceback(CLOSED, top="main")
case("a lost peer, and a last word", steps() + VICTIM + DONE, "peer", [], "connection_closed")
case("a lost peer, and the job goes on", VICTIM + steps(5, 1) + DONE)

SPAWN = "torch.multiprocessing.spawn.ProcessRaisedException: \n\n"
SPAWN += "-- Process 1 terminated with the following error:\n"
case("mp.spawn shows one", traceback(SPAWN) + traceback(BUG, top="_wrap"), BUG, [1], says="alike")

LOGURU = "2026-03-04 10:00:05.100 | INFO     | fit:run:13 - it {} | nll 2.5\n"
case("loguru's lines are no table", CAUGHT + "".join(map(LOGURU.format, range(50, 56))))


# ---- A loop in the script's own words that gets to its total.
def rounds(word, last=12):
    return "".join(
        f"w{n}| {word} {k}/12 reward=0.5\n" for k in range(3, last + 1, 3) for n in (0, 1)
    )


RETRIED = "[E socket.cpp:9] [c10d] The client socket has timed out after 9s while trying to connect to (a, 1).\n"
for name, error in ("a thread", "Exception in thread mon:\n" + CAUGHT), ("the store", RETRIED):
    case(f"a loop reaches its total: {name}", error + rounds("update"))
    case(f"a worker says that it is done: {name}", error + "w0| done\n")
case("a loop stops short", CAUGHT + rounds("update", 9), BUG)
for word in ("saving shard", "closing reader", "retry"):
    case(f"a count that follows errors too: {word}", CAUGHT + rounds(word), BUG)
SNIPPET = 'Traceback (most recent call last):\n  File "<string>", line 1, in <module>\n{}\n'
BETWEEN = SNIPPET.format(BUG) + steps(1, 2) + SNIPPET.format("MemoryError")
case("snippets fail between iterations", START + BETWEEN + steps(3, 1))
case(
    "a snippet fails, and no step follows", START + BETWEEN, "MemoryError", [], "cpu_out_of_memory"
)

# ---- What a finished job can do without.
DONE = START + steps() + "Training finished\n"
MISSING = "ModuleNotFoundError: No module named 'seaborn'"
case("after the end: a plot", DONE + "ERROR Could not plot the loss\n" + traceback(BUG))
case("after the end: an import", DONE + "ERROR No report\n" + traceback(MISSING))
case("after the end: a save", DONE + "ERROR Could not save\n" + traceback(BUG), BUG)
case("after the end: an import, and no notice", DONE + traceback(MISSING))
case(
    "after the end: an import that torchrun reports",
    DONE + traceback(MISSING) + torchrun(1),
    MISSING,
    [1],
)
case("a subprocess fails after each step", START + "".join(steps(n, 1) + CHILD for n in (1, 2, 3)))
case("before the end: a plot", START + "ERROR Could not plot\n" + traceback(BUG), BUG)

# ---- Only rank 0 logs its steps.
FELL_BACK = "ERROR no luck\n" + traceback(BUG) + log("loaded the older one")
case("each rank's file has the error", {"rank0.txt": FELL_BACK + steps(), "rank1.txt": FELL_BACK})
case(
    "one rank's file ends with the error",
    {"a.txt": FELL_BACK + steps(), "b.txt": "ERROR no luck\n" + traceback(BUG)},
    BUG,
)
case(
    "a restart with two steps left",
    START + traceback(BUG, 1) + torchrun(1, table=False) + steps(5, 2),
)

# ---- The last rank leaves, and only the script's tags show that it existed.
LOST = traceback(CLOSED, 0) + traceback(CLOSED, 1) + torchrun(0, per_node=2)
TAGS = "".join(f"[GPU{n}] ready\n" for n in range(3))
LEFT = {"quotes": "closed", "entry": "connection_closed"}
case(
    "the last rank has left", START + TAGS + "[GPU2] enough\n" + LOST, "enough", [2], LEFT["entry"]
)
case("the last rank may be another node's", START + START + TAGS + LOST, **LEFT)
case("it wrote its final weights", "Exception in thread mon:\n" + CAUGHT + log("wrote final.pt"))

# ---- With @record, the first failure that torchrun reports may be a victim that it stopped.
SWEPT = torchrun(0, -15, per_node=3).replace("process 501", "process 500")
case("a stopped victim is reported first", traceback(CLOSED, 0) + SWEPT, **LEFT)
GAVE_UP = "ERROR [r1] bad features, aborting\n" + traceback(CLOSED, 0) + traceback(CLOSED, 2)
case(
    "a stopped victim is reported first, and a rank gave up",
    GAVE_UP + SWEPT,
    "aborting",
    [1],
    LEFT["entry"],
)


def loguru(level, message):
    marked = traceback(BUG).replace(
        '  File "/home/me/fit.py", line 41', '> File "/home/me/fit.py", line 41'
    )
    return f"2026-03-04 10:00:05.100 | {level:8} | fit:run:44 - {message}\n{marked}"


case("loguru marks the frame that caught it", steps() + loguru("ERROR", "No report, skipping"))
case("loguru's caught error is the job's last word", steps() + loguru("ERROR", "Stopped"), BUG)
case("loguru's caught error is critical", loguru("CRITICAL", "No data, skipping the run"), BUG)
RAISED_AGAIN = loguru("ERROR", "An error has been caught") + traceback(BUG) + torchrun(1)
case("loguru logs an error, and it is raised again", RAISED_AGAIN, BUG, [1])
