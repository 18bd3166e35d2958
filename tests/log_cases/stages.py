"""What a batch script or a pod runs before the training, beside it and after it."""

from log_cases.parts import (
    AGENT,
    BUG,
    CLOSED,
    OOM,
    UNKNOWN,
    case,
    slurm,
    steps,
    torchrun,
    traceback,
)

LAUNCH = f"W{AGENT}Setting OMP_NUM_THREADS environment variable for each process to be 1\n"
RUN = "".join(f"step {n}/6 loss 1.{n}\n" for n in range(1, 7))
COMPLETED = "State: COMPLETED (exit code 0)\n"
DONE = f"{steps()}Training finished\n"

# ---- Before.
PROBE = traceback(OOM, 2) + torchrun(2)
case("a probe fails, and the training then runs", PROBE + LAUNCH + RUN)
case(
    "a probe fails, and the training stops short",
    PROBE + LAUNCH + steps(),
    OOM,
    [2],
    "cuda_out_of_memory",
)
KILL = "slurmstepd: error: Detected 1 oom_kill event in StepId=77.0.\n"
case("a helper is killed, and the job completes", f"{KILL}{RUN}best loss 1.1\n{COMPLETED}")
case("a helper is killed amid the steps", steps() + KILL + RUN + COMPLETED)
for name, log in {
    "the steps stop short": KILL + steps() + COMPLETED,
    "it came after most steps": steps(1, 9) + KILL + RUN + COMPLETED,
    "nothing says that the job completed": KILL + RUN,
}.items():
    case(f"a kill is no helper's: {name}", log, "oom_kill", [], "exit_code_9")

# ---- Beside.
MONITOR = f"{slurm(what='STEP 77.0')}srun: error: gpu1: task 1: Killed\n"
case("a monitor's step is killed at the end", RUN + MONITOR + COMPLETED)
case(
    "the training's step is killed first",
    RUN + KILL + MONITOR + COMPLETED,
    "oom_kill",
    [],
    "exit_code_9",
)

# ---- After.
for name, record in {"Slurm": COMPLETED, "PBS": "   Exit Status:        0\n"}.items():
    case(
        f"a later stage fails, and {name} says that the job completed",
        DONE + traceback(BUG) + record,
    )
case("a later stage fails", DONE + traceback(BUG), BUG)
case("a rank fails after the training", DONE + traceback(BUG, 0) + COMPLETED, BUG, [0])
case("the training fails, and the job completes", steps() + traceback(BUG) + COMPLETED, BUG)

# ---- Only a status shows the failure.
for line in (
    "   Exit Status:        1",
    "    Exit_status = 1",
    "+ exit 1",
    "  Warning  BackoffLimitExceeded  3m  job-controller  Job has reached the backoff limit",
    "fit-0   0/1     Init:Error   0   2m",
):
    case(f"only a status: {line}", f"{steps()}{line}\n", line.strip(), **UNKNOWN)
case("a status, and then an echo", f"{steps()}+ exit 1\nJob finished\n", "exit 1", **UNKNOWN)
log = (
    f"world size 2\n{steps()}[rank 1] no more batches\n{traceback(CLOSED, 0)}   Exit Status:   1\n"
)
case("the status is a victim's", log, "no more", [1], "connection_closed", says="was done")
log = "no data yet\nJob ID: 77\nCluster: a\nUser/Group: me/us\nState: FAILED (exit code 1)\n"
case("seff's rows are not the script's last line", log, "FAILED", says="is: no data yet")
case("a helper's exit, and then steps", f"+ exit 1\n{steps()}")
log = "/var/spool/pbs/7.SC: line 3: NODES: unbound variable\n   Exit Status:        1\n"
case("a shell's error and PBS's status", log, "unbound", says="just after this line")

# ---- A container starts again.
CRASH = steps() + traceback(BUG, 1) + torchrun(1)
case("the previous container failed", {"fit.previous.log": CRASH, "fit.log": DONE})
case(
    "the next container has no steps yet", {"fit.previous.log": CRASH, "fit.log": LAUNCH}, BUG, [1]
)
case("a file that only seems previous", {"preview.log": CRASH, "fit.log": steps()}, BUG, [1])
