"""Jobs that got over what their logs show, and some that only seem to have."""

# ruff: noqa: E501
from log_cases.parts import BUG, IB, OOM, case, label, signalled, slurm, steps, torchrun, traceback

case("nothing", "")
case(
    "requeued, and finished",
    steps()
    + slurm(" DUE TO PREEMPTION")
    + signalled(15)
    + "Resuming from step 4\n"
    + steps(5)
    + "Training finished\n",
)
case(
    "a retried download",
    "WARNING retrying in 2 s\n" + traceback("TimeoutError: timed out", top="get") + "loaded\n",
)
case("a skipped batch", steps() + f"skipping a batch: {OOM}\n" + steps(5, 1))
case("caught at the top of the script", traceback("ImportError: no apex") + steps())
case("caught on a labelled rank", traceback(OOM, 1, top="tune") + label("[rank1]: ", steps()))
case(
    "a destructor at exit",
    steps() + "Exception ignored in: <function f>\n" + traceback("OSError: closed", top="close"),
)
case(
    "an exit handler",
    steps()
    + "Exception ignored in atexit callback: <function f>\n"
    + traceback("FileNotFoundError: x", top="save"),
)
case(
    "finalizers on NFS",
    steps() + traceback("OSError: [Errno 39] Directory not empty: 'pymp-x'", top="_run_finalizers"),
)
case(
    "the compiler's warning",
    steps()
    + label(
        "[rank0]:W0304 10:00:00.0 7 torch/_dynamo/convert_frame.py:1] ",
        traceback("RuntimeError: no backend", top="compile"),
    ),
)
case(
    "a warning quotes an error",
    "/env/x.py:3: UserWarning: CUDA initialization: The NVIDIA driver on your system is too old\n",
)
case(
    "a client that retried",
    "[W304 10:00:00.1 socket.cpp:7] [c10d] The client socket has failed to connect to any network address\n"
    + steps(),
)
case(
    "NCCL warns and goes on",
    "gpu0:7:7 [0] ibvwrap.cc:1 NCCL WARN Call to ibv_open_device failed\n" + IB + steps(),
)
case(
    "errors in metrics and options",
    "ValueError_count: 0\nRelativeError: 0.02\nMeanAbsoluteError: 0.31\non_error=raise\nERROR rate 0.1\n",
)
case("exit code 0", steps() + 'Exit Code: 0\nexitcode: 0\n"OOMKilled": false\n')
case("generated text", steps() + f"sample: fix this bug\n{BUG}\n" + steps(5))
case(
    "a stack dump on request",
    steps() + 'Thread 0x7f (most recent call first):\n  File "/home/me/fit.py", line 3 in fit\n',
)
case(
    "a thread that died",
    "Exception in thread Thread-2:\n"
    + traceback("BrokenPipeError: [Errno 32] Broken pipe", top="_bootstrap_inner")
    + steps(),
)
case(
    "a monitor that was stopped",
    steps() + "run.sh: line 9:  71 Terminated              nvidia-smi -l\n",
)
case("a helper's exit code", "INFO the probe exited with exit code 1\n" + steps())
case(
    "an uncaught chain of errors below a warning",
    "WARNING the cache is cold\n"
    + traceback("OSError: no shard 7", top="read", inner="/home/me/shards.py")
    + "\nThe above exception was the direct cause of the following exception:\n\n"
    + traceback("RuntimeError: cannot load the data"),
    "OSError: no shard 7",
)
CUT_OFF = traceback("", rank=2).rsplit("\n", 3)[0] + "\n"
case("a log that ends inside a traceback", steps() + CUT_OFF, "in <module>", says="not show why")
case("a part of a traceback, and the job goes on", steps() + CUT_OFF + steps(5))
for name in ("train_loss=2.", "global_step: "):
    later = "".join(f"{name}{n}\n" for n in range(4))
    case(f"a caught error, and then {name}", traceback("KeyError: 'text'", top="fit") + later)

# ---- The line above a traceback may be another process's.
for name, above, failure in (
    ("another rank's destructor", "Exception ignored in: <function f>\n", traceback(BUG, 2)),
    ("another rank's retry", "[rank1]: retrying in 2 s\n", traceback(BUG, 2, top="fit")),
    ("a warning", "WARNING the cache is cold\n", traceback(BUG, 2, top="fit")),
):
    case(f"a rank's last error, below {name}", steps() + above + failure, BUG, [2])
NCCL_RETRY = "gpu0:7:9 [3] NCCL INFO Call to connect returned Connection refused, retrying\n"
case("an excerpt, below NCCL's own retry", NCCL_RETRY + traceback(BUG, top="fit"), BUG)
case("a rank's own retry", "[rank2]: retrying in 2 s\n" + traceback(BUG, 2, top="fit"))

# ---- Slurm appends a requeued job's output to the same file.
REQUEUED = steps() + slurm(" DUE TO JOB REQUEUE") + "srun: error: gpu0: tasks 0-3: Terminated\n"
case("requeued, with no word of resuming", REQUEUED + steps(5) + "Training finished\n")
case("requeued, and standard output pasted below", REQUEUED + steps(), "REQUEUE", [], "preempted")
case(
    "requeued, and Lightning's next run fails",
    REQUEUED
    + "Restoring states from the checkpoint path at a.ckpt\n"
    + steps(5)
    + traceback(BUG, 1)
    + torchrun(1),
    BUG,
    [1],
    findings=2,
)

# ---- A run that resumed, and has yet to finish.
BARS = "".join(f"Epoch 1: {n}/9 [00:0{n}<00:09, 1.0it/s]\n" for n in range(4))
DIED = traceback(BUG, 1) + torchrun(1) + "Resuming from last.pt\n"
case("a second run is training", steps() + DIED + steps(5))
case("standard output, pasted below the bars and errors", BARS + DIED + steps(), BUG, [1])
case("standard output, pasted below the errors", DIED + steps(), BUG, [1])

# ---- Lines of one width need not be a terminal's wrapping.
TABLE = [
    f"Epoch: [3][{n:4}/1200] Time 0.412 ( 0.430) Data 0.000 ( 0.021) Loss 3.0424e+00 (3.0624e+00)\n"
    for n in (0, 20, 100, 120, 140)
]
case("a table of steps", "".join([*TABLE[:2], traceback(BUG, top="poll"), *TABLE[2:]]))
case("a table of steps, and a kill", "".join(TABLE) + "Killed\n", "Killed", [], "exit_code_9")

# ---- Another program's traceback, which the script quotes.
QUOTED = "task 7 failed with:\n" + label("    ", traceback("AssertionError"))
case("a quoted traceback", QUOTED + "Results written to out.json\n")
case("a quoted traceback, and nothing more", QUOTED, "AssertionError")
case("a traceback that is not quoted", traceback(BUG) + "Results written to out.json\n", BUG)
case("a second run says Resume", steps() + DIED.replace("Resuming", "Resume") + steps(5))
case("a quoted crash", steps() + 'User: what is "Segmentation fault (core dumped)"?\n' + steps(5))
TRIAL = "[W 2026-03-04 10:00:00,013] Trial 1 failed with parameters: {'bs': 512}\n"
case("a trial that Optuna caught", TRIAL + traceback(OOM, top="_run_trial"))
case("and one that it did not", TRIAL + traceback(OOM), OOM, [], "cuda_out_of_memory")

# ---- Prompts and answers that speak of errors.
for text in ("Segmentation fault (core dumped)", "DUE TO TIME LIMIT", OOM, "OOMKilled"):
    for form in ("eval 3 | prompt: my log says {}", '{{"response": "{}"}}', "[Question]: {}"):
        case(f"a sample, {form.format(text)}", steps() + form.format(text) + "\n")
case("a crash in a sentence", steps() + "Why is it Bus error (core dumped) each time?\n")
for before in ("ERROR bad response: ", "prompt: hello[rank0]: "):
    case(
        f"no sample: {before}",
        steps() + before + OOM,
        OOM,
        entry="cuda_out_of_memory",
        ranks=[0] * ("rank" in before),
    )
case("a crash in quotes", steps() + 'asked about "Segmentation fault (core dumped)"\n' + steps(5))
ONE_LINE = "prompt: " + traceback(BUG).replace("\n", " ") + "\n"
case("a traceback on one line of a prompt", steps() + ONE_LINE)
case("a script's own word on a trial", steps() + "trial-3: Killed\n")

# ---- Steps as a table, the way that trainers for reinforcement learning print them.
ROWS = "".join(f"| iteration   | {n}     |\n| reward      | 9.0   |\n" for n in range(3))
case("a table of each iteration", traceback(BUG, top="collect") + ROWS)
