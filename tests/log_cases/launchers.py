"""What launchers and frameworks add to a log."""

# ruff: noqa: E501
import json

from log_cases.parts import (
    AGENT,
    BECAUSE,
    BUG,
    CLOSED,
    GLOO,
    OOM,
    WORLD,
    case,
    label,
    slurm,
    steps,
    torchrun,
    traceback,
)

# ---- Launchers and frameworks.
case(
    "srun --label",
    label(" 0: ", steps())
    + label("11: ", traceback(BUG))
    + "srun: error: gpu2: task 11: Exited with exit code 1\n",
    BUG,
    [11],
)
case("srun's task is a node", label("1: ", traceback(BUG) + torchrun(6)), BUG, [6])
case("--tee on the second node", label("[default1]:", traceback(BUG)) + torchrun(5), BUG, [5])
case(
    "mpirun",
    label("[1,2]<stderr>:", traceback(BUG)) + label("[1,0]<stderr>:", traceback(CLOSED)),
    BUG,
    [2],
)
case(
    "mpirun's summary",
    traceback(BUG)
    + "mpirun detected that one or more processes exited with non-zero status\n  Process name: [[51,1],3]\n  Exit code:    1\n",
    BUG,
    [3],
)
case(
    "mpirun and a kill",
    "mpirun noticed that process rank 5 with PID 0 on node gpu1 exited on signal 9 (Killed).\n",
    "signal 9",
    [5],
    "exit_code_9",
)
case(
    "DeepSpeed's last line is no rank",
    "[2026-03-04 10:00:00,1] [INFO] [launch.py:3:sigkill_handler] Killing subprocess 7\n[2026-03-04 10:00:00,2] [ERROR] "
    f"[launch.py:4:sigkill_handler] ['python', '--local_rank=7', {'--x, ' * 200}] exits with return code = -9\n",
    "return code = -9",
    [],
    "exit_code_9",
)
case(
    "pdsh",
    label("gpu-2: ", traceback(BUG, 9)) + "pdsh@gpu-1: gpu-2: ssh exited with exit code 1\n",
    BUG,
    [9],
)
case(
    "Hydra",
    "Error executing job with overrides: []\n" + traceback(BUG, top="main") + steps(5, 2),
    BUG,
)
case(
    "Accelerate and rich",
    "╭─── Traceback (most recent call last) ───╮\n│ /home/me/fit.py:9 in <module> │\n│ ❱ 9 │ raise E('CUDA out of memory') │\n"
    f"╰───╯\n{BUG}\n"
    + traceback(
        "subprocess.CalledProcessError: Command '['/env/bin/python', 'fit.py']' returned non-zero exit status 1."
    ),
    "fit.py:9",
    says=BUG,
)
case(
    "one's own subprocess",
    traceback(
        "subprocess.CalledProcessError: Command '['ffmpeg']' returned non-zero exit status 1.", 2
    ),
    "ffmpeg",
    [2],
)
case(
    "Ray",
    "\x1b[36m(RayTrainWorker pid=7, ip=10.1.1.2)\x1b[0m step 1\n"
    + traceback(
        "ray.exceptions.RayTaskError(IndexError): ray::RayTrainWorker.run() (pid=7)", top="resolve"
    )
    + f'  File "/home/me/fit.py", line 41, in fit\n    x[9]\n{BUG}\n'
    + BECAUSE
    + traceback("ray.train.base_trainer.TrainingFailedError: The Ray Train run failed."),
    BUG,
    says=BUG,
)
case(
    "a logger's prefix on every line",
    label("ERROR 03-04 10:00:00 [core.py:9] ", traceback(BUG)),
    BUG,
)
case(
    "a local rank with no table, on one of two nodes",
    WORLD + torchrun(6, -9, table=False),
    "exitcode: -9",
    [],
    "exit_code_9",
)
case(
    "a fatal Python error",
    "3: Fatal Python error: Segmentation fault\nsrun: error: gpu0: task 3: Segmentation fault (core dumped)\nsrun: Terminating StepId=7.0\n"
    + slurm(what="STEP 7.0")
    + "srun: error: gpu0: tasks 0-2: Killed\n",
    "Fatal Python",
    [3],
    "exit_code_11",
)

case(
    "a collector's level on every line",
    label("2026-03-04 INFO - ", traceback(OOM, 1)),
    OOM,
    [1],
    "cuda_out_of_memory",
)
case(
    "a tracker's summary", traceback(BUG) + "wandb: epoch 3\nwandb: loss 0.2\nwandb: step 90\n", BUG
)
case(
    "an unlisted network error comes second",
    traceback("RuntimeError: NCCL Error 6", 0) + traceback(BUG, 2),
    BUG,
    [2],
)
case(
    "the same process ids on two nodes",
    traceback(CLOSED, 0) + torchrun(0) + torchrun(5, -9),
    "-9",
    [5],
    "exit_code_9",
)
case(
    "srun's task runs torchrun",
    f"W{AGENT}Setting OMP_NUM_THREADS environment variable for each process\nsrun: error: gpu1: task 1: Out Of Memory\n",
    "Out Of",
    [],
    "exit_code_9",
)


# ---- Several files.
case(
    "a file for each node",
    {"a.log": traceback(CLOSED, 1) + torchrun(1), "b.log": traceback(BUG, 6) + torchrun(6)},
    BUG,
    [6],
)
case(
    "a file for each rank",
    {"rank_0.log": traceback(CLOSED), "rank_12.log": traceback(BUG)},
    BUG,
    [12],
)
case(
    "torchrun --log-dir",
    {"x/attempt_0/0/stderr.log": traceback(CLOSED), "x/attempt_0/1/stderr.log": traceback(BUG)},
    BUG,
    [1],
)
case(
    "a later attempt finished",
    {"x/attempt_0/1/stderr.log": traceback(BUG), "x/attempt_1/0/stdout.log": steps()},
)
case(
    "the earlier node by its time",
    {
        "a.log": traceback("EOFError: Ran out of input", 1) + torchrun(1, second=50),
        "b.log": traceback(BUG, 6) + torchrun(6),
    },
    BUG,
    [6],
    findings=2,
)
case(
    "a kill on the other node",
    {"a.log": traceback(CLOSED, 1) + torchrun(1), "b.log": torchrun(7, -9)},
    "-9",
    [7],
    "exit_code_9",
)
case(
    "output apart from errors",
    {"j.err": traceback(BUG, top="load"), "j.out": steps() + "Training complete\n"},
)

case("a name that only looks like a rank's", {"lora_rank8.log": traceback(BUG)}, BUG)
case(
    "--log-dir on two nodes",
    {"a/attempt_0/0/stderr.log": traceback(CLOSED), "b/attempt_0/1/stderr.log": traceback(BUG)},
    BUG,
)
case(
    "a kill blames no victim",
    "exits with return code = -9\n" + traceback("RuntimeError: NCCL Error 6", 0),
    "-9",
    [],
    "exit_code_9",
)
case(
    "--tee --role rank prints a local rank first", label("[rank4]:", traceback(BUG, 12)), BUG, [12]
)
case(
    "--tee --role rank, and a crash",
    "[rank1]:Fatal Python error: Segmentation fault\n" + torchrun(5, -11),
    "Fatal Python",
    [5],
    "exit_code_11",
)
RECORDED = "  traceback : " + label("  ", traceback(BUG)).lstrip()
case(
    "the error is among the table's other failures",
    torchrun(0).replace(
        "Root Cause", f"Failures:\n  rank      : 3 (local_rank: 3)\n{RECORDED}-----\nRoot Cause"
    ),
    BUG,
    [3],
)
case(
    "Composer",
    "ERROR:composer.cli.launcher:Rank 3 crashed with exit code 1.\n" + traceback(BUG),
    BUG,
    [3],
)
case(
    "Ray's memory monitor",
    "".join(f"(TorchTrainer pid=5) - (pid={70 + n}) world_rank={n}\n" for n in range(2))
    + "Memory on the node (IP: 10.1.1.2) where the task (name=run, pid=71, memory used=9GB) was running\n",
    "pid=71",
    [1],
    "exit_code_9",
)


def record(level, rank, error):
    return (
        json.dumps({"level": level, "rank": rank, "local_rank": 0, "exc_info": traceback(error)})
        + "\n"
    )


case("tracebacks in JSON records", record("ERROR", 0, CLOSED) + record("ERROR", 9, BUG), BUG, [9])
case("a sample's traceback in a JSON record", steps() + record("INFO", 9, BUG))
case(
    "Open MPI 5 wraps its report",
    "prterun noticed that process rank 1 with PID 9 on node gpu1 exited on\nsignal 9 (Killed).\n",
    "signal 9",
    [1],
    "exit_code_9",
)
case(
    "DeepSpeed's count leaves one rank",
    "dist_world_size=2\n"
    + traceback(CLOSED, 0)
    + "['python', 'fit.py'] exits with return code = -9\n",
    "= -9",
    [1],
    "exit_code_9",
)
case(
    "a pipeline's stage wraps the error",
    label(
        "[rank1]: ",
        traceback(BUG, top="forward")
        + BECAUSE
        + traceback("RuntimeError: \n  [Stage 1] failed to run forward:"),
    ),
    BUG,
    [1],
    "stage_failed",
    says=BUG,
)


# ---- MPICH, Intel MPI and HPE's mpiexec.
def terminated(rank, how):
    return (
        f"{'=' * 40}\n=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES\n"
        f"=   RANK {rank} PID {700 + rank} RUNNING AT gpu0\n=   KILLED BY SIGNAL: {how}\n{'=' * 40}\n"
    )


KILLED = terminated(0, "9 (Killed)")
CRASHED = terminated(5, "11 (Segmentation fault)")
case("Intel MPI: a crash", steps() + KILLED + CRASHED, "SIGNAL: 11", [5], "exit_code_11")
case("Intel MPI: only its clearing up", steps() + KILLED, "BAD TERMINATION", says="not show why")
TAGGED = label("[4] ", traceback(BUG)) + label("[3] ", traceback(CLOSED, 3))
case("MPICH: another rank's prefix shows what a tag is", TAGGED, BUG, [4])
SWEPT = "x3005c0: rank 2 died from signal 15\n"
case(
    "HPE: a crash",
    steps() + "x3005c1: rank 9 died from signal 11 and dumped core\n" + SWEPT,
    "signal 11",
    [9],
    "exit_code_11",
)
case("HPE: an error", traceback(BUG) + "x3005c1: rank 9 exited with code 1\n" + SWEPT, BUG, [9])
case("HPE: a clean exit", steps() + "x3005c1: rank 9 exited with code 0\n")
RAY = "ray.train.v2.api.exceptions.TrainingFailedError: Training failed due to worker errors:"
case("Ray Train's heading", traceback(RAY) + "[Rank 3]\n" + traceback(BUG, top="loop"), BUG, [3])

TAG = "[1,1]<stderr>:"
for pieces, entry in (
    (("Fatal Python error: ", "Segmentation fault", ""), "exit_code_11"),
    (("torch.", "OutOfMemoryError", ": ", "CUDA out of memory."), "cuda_out_of_memory"),
):
    log = "".join(TAG + piece for piece in pieces) + "\n"
    case(f"mpirun tags each piece of {entry}", log, pieces[1], [1], entry)

# ---- With --local-ranks-filter 0, torchrun shows one rank's output.
SHOWN = label("[rank0]:", traceback(BUG, 0))
case(
    "a filtered log, and a hidden rank is first",
    SHOWN + torchrun(2),
    BUG,
    says="rank 2 exited first",
)
case("a filtered log, and a hidden victim aborts", SHOWN + torchrun(2, -6), BUG, [0])
case("a filtered log, and its own rank is first", SHOWN + torchrun(0), BUG, [0])
case(
    "a whole log, and a victim is first",
    SHOWN + label("[rank2]:", traceback(CLOSED, 2)) + torchrun(2),
    BUG,
    [0],
)

OLD_SPAWN = traceback("Exception: ") + "\n-- Process 1 terminated with the following error:\n"
case("an old mp.spawn", OLD_SPAWN + traceback(BUG, top="_wrap"), BUG, [1])
case("an exception whose text starts below", traceback("Exception: \nno data"), "Exception")

# ---- What rankbyrank run printed.
HUNG = "Timed out after 20 s. Where each rank was:\n  rank 1: fit.py:7\nFAILED fit\n"
case("run's deadline", steps() + HUNG, "Timed out after")
LEFT = "rank 1 exited early at fit.py:8: rank 0 still needed it at fit.py:10\nFAILED fit\n"
case("run's early exit", steps() + LEFT, "exited early", says="of rank 1")

# ---- A status that passed through another launcher.
PDSH = "pdsh@gpu0: gpu1: ssh exited with exit code {}\n"
case("-9 as a byte", steps() + PDSH.format(247), "247", [], "exit_code_9")
case("-1 as a byte is no signal", steps() + PDSH.format(255), "255", says="does not show why")
FLAGS = "'--flag', " * 80
LONG = f"subprocess.CalledProcessError: Command '['python', {FLAGS}]' died with <Signals.SIGSEGV: 11>.\n"
case("a long command is quoted with its signal", LONG, "SIGSEGV", [], "exit_code_11")

NOTEBOOK = traceback("RuntimeError: An issue was found when launching the training: ")
NOTEBOOK += "\n-- Process 1 terminated with the following error:\n" + traceback(GLOO, top="_wrap")
case("Accelerate's wrapper in a notebook", NOTEBOOK, GLOO, [], "gloo_timeout")
