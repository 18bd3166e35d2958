"""Hangs under srun, which by default lets the other tasks run on when one fails."""

from log_cases.parts import AGENT, CLOSED, GLOO, LIMIT, case, label, slurm, steps, traceback


def report(tasks, ending="Exited with exit code 1"):
    return f"srun: error: gpu0: task{'s' * (len(tasks) > 1)} {tasks}: {ending}\n"


def gloo(error, rank):
    return traceback(error.replace("[unbound", "[gloo/transport/unbound"), rank)


TIMED_OUT = {"quotes": "Timed out", "entry": "gloo_timeout"}
WAITED, LOST = steps() + gloo(GLOO, 0) + gloo(GLOO, 2), gloo(CLOSED, 1)
case("a rank comes back too late", WAITED + report("0,2") + LOST, ranks=[1], **TIMED_OUT)
case("a rank hears of the timeout at once", WAITED + LOST + report("0-2"), **TIMED_OUT)
case("two hear of it late", WAITED + report("0,2") + LOST + gloo(CLOSED, 3), **TIMED_OUT)

ALONE = steps() + gloo(GLOO, 0) + report("0") + slurm(what="STEP 77.0")
case("srun stops the silent task", ALONE + report("1", "Terminated"), ranks=[1], **TIMED_OUT)
MORE = report("1", "Terminated") + report("2-3", "Terminated")
case("srun stops other tasks too", ALONE + MORE, **TIMED_OUT)

TASK_EXITS = "srun: error: gpu2: task 1: Exited with exit code 1\n"
for name, (line, entry) in {
    "container does not start": ("slurmstepd: error: pyxis: failed to import docker image", None),
    "node does not answer": (
        "srun: error: Task launch for StepId=7.0 failed on node gpu2: No route",
        None,
    ),
    "image is not pulled": ("docker: Error response from daemon: no such image.", None),
    "image is missing": ("FATAL:   could not open image /img/a.sif: no such file", None),
    "mount fails": ("FATAL:   container creation failed: mount source /data doesn't exist", None),
    "driver was replaced": (
        "slurmstepd: error: pyxis:   nvidia-container-cli: initialization error: nvml error: "
        "driver/library version mismatch",
        "driver_too_old",
    ),
    "program is missing": (
        "slurmstepd: error: execve(): a: No such file or directory",
        "slurm_refuses",
    ),
    "launcher is missing": ("/bin/bash: line 1: torchrun: command not found", None),
    "torch is missing": ("/usr/bin/python: No module named torch.distributed.run", None),
}.items():
    log = f"1: {line}\n{TASK_EXITS}"
    case(f"a task's {name}", log, line[-20:], [], entry, says="A process reported")
UNIMPORTED = label(
    "1: ",
    'Traceback (most recent call last):\n  File "/env/bin/torchrun", line 5, in <module>\n'
    "    from torch.distributed.run import main\nModuleNotFoundError: No module named 'torch'",
)
case("a task's launcher raises", UNIMPORTED + TASK_EXITS, "No module", says="A process raised")
OWN_IMPORT = UNIMPORTED.replace("/env/bin/torchrun", "/work/fit.py")
case("a task's script raises the same", OWN_IMPORT + TASK_EXITS, "No module", [1])

# ---- One node's script fails before its launcher starts, and the other node waits for it.
SHELL = f"/home/me/run.sh: line 4: NODE_RANK: unbound variable\n{TASK_EXITS}"
LAUNCHER = 'Traceback (most recent call last):\n  File "/env/bin/torchrun", line 8, in <module>\n'
JOINED = LAUNCHER + (
    "torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients. "
    "1/2 clients joined.\n"
)
case("a shell's error", SHELL, "unbound", says="just after this line")
case(
    "a shell's error, then a timeout at the start",
    SHELL + JOINED,
    "unbound",
    [],
    "missing_rank",
    says="Only after",
)
case("a shell's error, then the time limit", SHELL + LIMIT, "unbound", says="stayed until")
case(
    "a task exits, then a timeout at the start", TASK_EXITS + JOINED, "task 1", says="not show why"
)
case("a timeout at the start, then a task exits", JOINED + TASK_EXITS, "joined", [], "missing_rank")
case("a shell's error that the job got over", SHELL.replace(TASK_EXITS, steps()))

# ---- Steps other than the training's.
RUN = f"W{AGENT}Setting OMP_NUM_THREADS environment variable for each process to be 1\n{steps()}"
case("a step fails before the training", f"{TASK_EXITS}{RUN}Training finished\n")
log = f"{TASK_EXITS}{steps()}Job finished\n"
case("a task fails, and buffers and an echo follow", log, "task 1", says="does not show why")
log = f"{steps()}Training finished\n{slurm(what='STEP 77.0')}Job finished\n"
case("a monitor is stopped between the script's word and an echo", log)
log = f"{steps()}Job 77 finished: State=FAILED ExitCode=1:0\n"
case("the batch script prints the job's state", log, "FAILED", says="does not show why")

# ---- The ranks of one node look for the store at another address.
REFUSED = "torch.distributed.DistNetworkError: The client socket has timed out after 600000ms"
for count, ranks in ((2, [2, 3]), (3, [])):
    store = JOINED.splitlines()[-1].replace("1/2", f"{count}/4")
    log = "".join(traceback(f"{REFUSED} while trying to connect to (a, 1).", n) for n in (2, 3))
    case(
        f"two cannot connect, and {count} join",
        log + traceback(store, 0),
        "socket",
        ranks,
        "cannot_reach_store",
    )
log = "".join(traceback(f"{REFUSED} while trying to connect to (a, 1).", n) for n in (1, 2, 3))
log += traceback(JOINED.splitlines()[-1].replace("1/2", "1/4"), 0)
case("none can connect", log, "socket", [], "cannot_reach_store")
