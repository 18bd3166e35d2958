"""Jobs that something outside them ends."""

from log_cases.parts import (
    AGENT,
    BUG,
    CLOSED,
    LIMIT,
    OOM,
    UNKNOWN,
    case,
    signalled,
    slurm,
    steps,
    torchrun,
    traceback,
    watchdog,
)

case(
    "the time limit",
    steps() + LIMIT + signalled(15) + traceback(CLOSED, 2),
    "TIME LIMIT",
    [],
    "time_limit",
)
case(
    "a worker's death at the limit",
    steps()
    + LIMIT
    + traceback("RuntimeError: DataLoader worker (pid 9) is killed by signal: Terminated.", 1)
    + torchrun(1, -9),
    "TIME LIMIT",
    [],
    "time_limit",
)
case(
    "a skipped batch before the limit",
    "WARNING skipping\n" + traceback(OOM, top="step") + LIMIT,
    "TIME LIMIT",
    [],
    "time_limit",
)
case("the limit, said last", signalled(15) + LIMIT, "TIME LIMIT", [], "time_limit")
case(
    "scancel",
    steps() + slurm(what="STEP 77.0") + slurm() + signalled(15),
    "CANCELLED",
    [],
    "job_cancelled",
)
case(
    "an older Slurm's memory limit",
    "slurmstepd: error: Exceeded job memory limit\n" + slurm(),
    "memory limit",
    [],
    "exit_code_9",
)
case(
    "preemption",
    steps() + slurm(" DUE TO PREEMPTION") + signalled(15),
    "PREEMPTION",
    [],
    "preempted",
)
case(
    "a node fails",
    traceback(CLOSED, 1) + slurm(" DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS"),
    "NODE FAILURE",
    [],
    "node_failure",
)
case("a closed terminal", steps() + signalled(1), "Received 1 ", [], "hangup")
case("SIGTERM", steps() + signalled(15), "Received 15", [], "terminated")
case(
    "Ctrl-C",
    steps() + "^C" + traceback("KeyboardInterrupt"),
    "KeyboardInterrupt",
    [],
    "interrupted",
)
case(
    "the shell's Killed",
    steps() + "run.sh: line 4:  991 Killed                  python fit.py\n",
    "Killed",
    [],
    "exit_code_9",
)
case(
    "the host's killer takes a loader's worker",
    traceback("RuntimeError: DataLoader worker (pid 9) is killed by signal: Killed.", 2)
    + torchrun(2)
    + "slurmstepd: error: Detected 1 oom_kill event in StepId=77.0.\n",
    "oom_kill",
    [2],
    "exit_code_9",
)
case(
    "the launcher's own SIGKILL",
    traceback(CLOSED, 0)
    + f"W{AGENT}Unable to shutdown process 501 via 15, forcefully exiting via 9\n"
    + torchrun(0)
    + "  rank      : 1 (local_rank: 1)\n  exitcode  : -9 (pid: 501)\n",
    "Connection closed",
    [],
    "connection_closed",
    **UNKNOWN,
)
case("only the table", steps() + torchrun(2), "exitcode", [], "child_failed", **UNKNOWN)
case(
    "a complaint, and an exit",
    steps() + "ERROR the loss is NaN\n" + torchrun(2),
    "NaN",
    [],
    "child_failed",
    **UNKNOWN,
)
case(
    "a restart, and another failure",
    traceback(BUG, 1) + torchrun(1, table=False) + steps() + traceback(OOM, 2) + torchrun(2),
    OOM,
    [2],
    "cuda_out_of_memory",
    findings=2,
)

HOSTS = "".join(f"gpu{n // 2}.lab rank {n}/8 is up\n" for n in range(8))
DOWN = "srun: error: Node failure on {}\n" + slurm(" DUE TO NODE FAILURE")
case("the ranks of a failed node", HOSTS + DOWN.format("gpu2"), "on gpu2", [4, 5], "node_failure")
BRIEF = "".join(f"init (rank {n}, world 8) on gpu{n // 2}\n" for n in range(8))
case(
    "ranks give the world with no word of size",
    BRIEF + DOWN.format("gpu2"),
    "on gpu2",
    [4, 5],
    "node_failure",
)
case("a failed node's ranks are not shown", DOWN.format("gpu2"), "on gpu2", [], "node_failure")
case(
    "timeouts, and then a node's failure",
    HOSTS + watchdog(range(6)) + DOWN.format("gpu3"),
    "on gpu3",
    [6, 7],
    "node_failure",
    says="Node gpu3 failed",
)
for way, waiting, ranks in (
    ("two ranks are silent", [0, 1, 2, 3, 6, 7], [4, 5]),
    ("most are", [7], []),
):
    log = "world size: 8\n" + watchdog(waiting) + DOWN.format("gpu2")
    case(f"a node fails, no rank gave its host, and {way}", log, "on gpu2", ranks, "node_failure")
case("one rank alone gets SIGTERM", torchrun(2, -15), "exitcode: -15", [2], "terminated")
case("the launcher gets it too", signalled(15) + torchrun(2, -15), "signal", [], "terminated")
LOW = "The node was low on resource: memory."
for form in (f"9s  Warning  Evicted  pod/fit-1  {LOW}\n", f"Reason:  Evicted\nMessage:  {LOW}\n"):
    files = {"pod.txt": form, "fit-0.log": traceback(CLOSED, 0), "fit-1.log": signalled(15)}
    case(f"an eviction as {form[:12]}", files, LOW, [], "evicted")
case("a cache evicts", steps() + "Warning: Evicted 12 shards from the cache\n")

# ---- Schedulers other than Slurm.
LSF = {
    "TERM_RUNLIMIT: job killed after reaching LSF run time limit.": "time_limit",
    "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.": "exit_code_9",
    "TERM_OWNER: job killed by owner.": "job_cancelled",
    "TERM_FORCE_ADMIN: job killed by root or LSF administrator": "job_cancelled",
    "TERM_PREEMPT: job killed after preemption": "preempted",
}
for line, entry in LSF.items():
    case(f"{line} above the output", f"{line}\n{steps()}", line, [], entry)
    case(f"{line} after its SIGINT", steps() + signalled(2) + line, line, [], entry)
PBS = "=>> PBS: job killed: mem 201kb exceeded limit 199kb\n"
case("PBS's memory limit", steps() + PBS + signalled(15), "job killed", [], "exit_code_9")
SPOT = "Message:  Pod was terminated in response to imminent node shutdown.\n"
case("a spot node", traceback(CLOSED, 2) + SPOT, "imminent", [], "preempted")
case("a limit on CPU time", traceback(CLOSED, 0) + torchrun(1, -24), "-24", [1], "cpu_time_limit")

MONITOR = slurm(what="STEP 77.0") + "srun: error: gpu0: task 0: Terminated\n"
case("a monitor's step is cancelled", steps() + "Training finished\n" + MONITOR)
case("a step alone is cancelled", steps() + MONITOR, "STEP", [], "job_cancelled", says="a step")
STOPPED = "job.sh: line 9:  4107 Terminated              python monitor.py\n"
case("the shell stops a monitor", steps() + "Training finished\n" + STOPPED)
case("the shell's program is stopped", steps() + STOPPED, "4107", [], "terminated")
case(
    "torchrun is stopped as it saves",
    steps() + "Saving the final model\n" + signalled(15) + STOPPED,
    "15",
    [],
    "terminated",
)
case(
    "a step is cancelled in mid-run",
    "Run finished loading\n" + steps(1, 9) + MONITOR,
    "CANCELLED",
    [],
    "job_cancelled",
)
case(
    "a job is cancelled after its training",
    steps() + "Training finished\n" + MONITOR + slurm(),
    "CANCELLED",
    [],
    "job_cancelled",
)

# As worded in Slurm 26.05.
for what in ("JOB 77", "STEP 77.0"):
    failed = slurm(" DUE TO TASK FAILURE", what)
    case(f"{what}: a task failed", steps() + failed, "TASK", [], "launcher_exit", says="not show")
    case(f"{what}: a task failed, and says why", failed + traceback(BUG, 1), BUG, [1])
FAILED = "error: *** STEP 77.0 ON gpu0 FAILED (non-zero exit code or other failure mode) ***\n"
case("a step failed", steps() + FAILED, "FAILED", [], "launcher_exit", says="not show")

APART = {"job.out": steps(), "job.err": traceback(BUG, top="load") + LIMIT}
case("steps in another file", APART, "TIME LIMIT", [], "time_limit", says="ended it.$")
