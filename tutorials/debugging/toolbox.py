"""
Choose the right debugging tool
===============================

Seven ways to look at a broken job are tried on five faults, and the result is a table
of which one catches what.

=========================================== ======================================
Symptom                                     Reach for
=========================================== ======================================
The job is stuck right now                  The stacks of all ranks
It timed out last night                     :doc:`Its dumps <flight_recorder>`
It hangs or aborts, and you can run it anew ``TORCH_DISTRIBUTED_DEBUG=DETAIL``
Some rank is late at a known place          ``monitored_barrier``
One rank has a strange value                ``dist.breakpoint``
It learns worse than on one device          :doc:`A check of the script <check>`
=========================================== ======================================
"""

# sphinx_gallery_job_ranks = 3
# sphinx_gallery_companions = ["toolbox_live.py", "toolbox_trials.py", "flight_dump.py", "flight_read.py"]
# sphinx_gallery_timeout = 300
# sphinx_gallery_cpu_only = "NCCL does not define what mismatched collectives do"
# sphinx_gallery_shared = ["connect", "launch", "COLOURS"]

# %%
# A job to poke at
# ----------------
# The first three tools work on a job while it runs. In this one, rank 1 waits for data
# that is not there yet, and then gets a shorter batch than rank 0.
#
# .. literalinclude:: toolbox_live.py
#     :start-at: def next_batch
#     :end-at: dist.all_gather(

# sphinx_gallery_fold = "Starting a job and waiting for its output"
import atexit
import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
import time
from pathlib import Path

scratch = tempfile.TemporaryDirectory()
work, here = Path(scratch.name), Path(__file__).resolve().parent
log = work / "log.txt"


def launch(words: list[str], folder: Path, log: Path, env: dict) -> subprocess.Popen:
    """Start a command with this Python's tools. All that it prints goes to the log."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path(env)])
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable if word == "python" else word for word in words],
            cwd=folder,
            # torchrun would wait for a host name that does not resolve, as on a Mac.
            env=env | {"PATH": path, "PET_LOCAL_ADDR": "127.0.0.1"},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            text=True,
        )
    atexit.register(process.terminate)  # in case this page stops before the job does
    return process


def start(script: str, ranks: int, **variables: str) -> subprocess.Popen:
    options = ["--standalone", "--nproc-per-node", str(ranks)]
    settings = "".join(f"{name}={value} \\\n  " for name, value in variables.items())
    print(f"$ {settings}torchrun", *options, script, flush=True)
    words = ["python", "-m", "torch.distributed.run", *options, str(here / script)]
    env = os.environ | variables | {"CUDA_VISIBLE_DEVICES": ""}
    return launch(words, work, log, env)


def wait_for(pattern: str, file: Path = log) -> str:
    while not (found := re.search(pattern, file.read_text(), re.DOTALL)):
        assert job.poll() is None, log.read_text()
        time.sleep(0.05)
    return found[1]


def show(text: str) -> None:
    print(textwrap.fill(text, 78, subsequent_indent="    "))


# %%

job = start("toolbox_live.py", 2, TORCH_DISTRIBUTED_DEBUG="DETAIL")
pids = [int(wait_for(rf"rank {rank} is process (\d+)\.")) for rank in range(2)]
print("process ids:", pids)

# %%
# Nothing is happening: dump the stacks
# -------------------------------------
# The job is now stuck. At its start each rank registered a handler from Python's
# standard library, with a file that stays open for the rest of the job:
#
# .. literalinclude:: toolbox_live.py
#     :start-at: with open(f"stack_
#     :end-at: faulthandler.register
#     :dedent:
#
# ``kill -USR1 PID`` now makes a rank write its stack and carry on, even while it is
# blocked in a collective. Signal the ranks, and not ``torchrun``.


# sphinx_gallery_fold = "Signalling each rank until its stack stays the same"
def stack_of(rank: int) -> list[tuple[str, str, str]]:
    file = work / f"stack_{rank}.txt"
    file.write_text("")
    os.kill(pids[rank], signal.SIGUSR1)
    text = wait_for(r"(.*toolbox_live.py\", line \d+ in <module>\n)", file)
    return re.findall(r'File ".*/(.*)", line (\d+) in (.*)', text)


places = []
for rank in range(2):
    earlier, stack = None, stack_of(rank)
    while stack != earlier or not any(name == "evaluate" for _, _, name in stack):
        time.sleep(0.5)
        earlier, stack = stack, stack_of(rank)
    print(f"$ kill -USR1 {pids[rank]}; cat stack_{rank}.txt")
    print(*(f"  {file}:{line} in {name}" for file, line, name in stack), sep="\n")
    places.append([name for _, _, name in stack])

assert "all_reduce" in places[0] and "next_batch" in places[1]

# %%
# Rank 0 is in ``all_reduce``, so it is waiting for someone. The rank that is *not* in a
# collective is the one to look at, and its stack says what it is doing.
#
# Look inside one rank: a breakpoint
# ----------------------------------
# :func:`torch.distributed.breakpoint` starts ``pdb`` on one rank, and holds the others
# in a :term:`barrier` until you continue, so *every* rank must call it. Give rank 1 its
# data, and type into the debugger. ``up`` moves from torch's function to yours.

(work / "data_ready").touch()
assert job.stdin

answers = []
for prompts, command in enumerate(["up", "p rank, scores"], start=1):
    wait_for(r"(\(Pdb\) )")
    print(command, file=job.stdin, flush=True)
    answers.append(wait_for(rf"(?:.*?\(Pdb\) ){{{prompts}}}(.*?)\(Pdb\) "))
    print(f"(Pdb) {command}\n{answers[-1]}".replace(f"{here}/", ""), end="")

assert "(1, tensor([0., 1., 2.]))" in answers[-1]

# %%
# Make a mismatch speak: ``TORCH_DISTRIBUTED_DEBUG``
# --------------------------------------------------
# The next call gathers four scores from rank 0 and three from rank 1, which usually
# gives :doc:`an abort </errors/size_mismatch>`, a hang or wrong numbers. But under
# ``TORCH_DISTRIBUTED_DEBUG=DETAIL`` the ranks first compare what they are about to do.

print("(Pdb) continue")
job.communicate("continue\n")
message = re.findall(r"RuntimeError: (Detected mismatch.*)", log.read_text())
assert job.returncode != 0 and message, log.read_text()
calls = message[0].partition("Collectives differ")[0]
show(re.sub(r", TensorDeviceTypes=.*?\)\)\)", ")", calls))

assert "TensorShape=[3]" in message[0] and "TensorShape=[4]" in message[0]

# %%
# The error, shortened here, gives both calls with their shapes. ``DETAIL`` adds several
# exchanges to every collective, so turn it off again afterwards. With DDP on gloo it
# can crash torch, unless you add :doc:`one line </errors/collective_mismatch>`.
#
# Five faults, one at a time
# --------------------------
# A second job makes one update on three ranks, again and again. Each time, rank 1 does
# one thing differently: it stalls, makes another call, uses another dtype of the same
# size, reduces with another operation, or has another learning rate.
#
# .. literalinclude:: toolbox_trials.py
#     :pyobject: step

job = start("toolbox_trials.py", 3)
job.communicate()
assert job.returncode == 0, log.read_text()


def seen(tool: str, fault: str, rank: int = 0) -> dict:
    """What one rank saw in one trial."""
    return json.loads((work / f"{tool}, {fault}.{rank}.json").read_text())


# %%
# Name the late rank: ``monitored_barrier``
# -----------------------------------------
# In :func:`torch.distributed.monitored_barrier`, every rank reports to rank 0, which
# keeps a list. Compare rank 0's error with and without it, when rank 1 stalls.

for tool in ["plain", "barrier"]:
    show(f"{tool}: " + re.sub(r"^\[/.*?\] ", "", seen(tool, "stalls")["error"]))

assert "Ranks 1 failed to pass" in seen("barrier", "stalls")["error"]

# %%
# Only rank 0 has the list, so read rank 0's log. Pass a ``timeout`` and
# ``wait_all_ranks=True``, as ``step`` does above.
#
# Check that replicas have not drifted apart
# ------------------------------------------
# The worst faults raise nothing, since DDP never compares its :term:`replicas
# <replica>`. Healthy ones are equal to the last bit, so it is enough to compare hashes.
# Under DDP, call this on all ranks with ``dict(model.named_parameters())``.
#
# .. literalinclude:: toolbox_trials.py
#     :pyobject: drifted

for fault in ["none", "other lr"]:
    trial = seen("plain", fault)
    print(f"{fault:9} error: {trial['error'] or None}   drifted: {trial['drifted']}")

assert seen("plain", "none")["drifted"] == {}
assert seen("plain", "other lr")["drifted"] == {"weights": [1]}

# %%
# Which tool catches which fault
# ------------------------------
# Each fault ran plain, with ``monitored_barrier`` and with ``DETAIL``. The plain trial
# gives the ``timeout`` column, which is what you see with no tool, and also left stacks
# and recorder entries. The last column compares the update with one process.

# sphinx_gallery_fold = "Reading the trials' files"
from dataclasses import replace
from statistics import mode

from flight_read import diagnose
from toolbox_trials import FAULTS, LR, gradient_of

reference = (-LR * sum(gradient_of(rank) for rank in range(3))).tolist()
findings = {f.group.description: f for f in diagnose(work / "dumps").findings}


def naming(ranks: list) -> str:
    return "rank " + ", ".join(map(str, ranks)) if ranks else ""


def from_error(tool: str, fault: str) -> str:
    """Only the tool's own message counts, not a timeout that comes after it."""
    error = seen(tool, fault)["error"]
    late = re.findall(r"Ranks (.*?) failed to pass", error)
    return naming(late or re.findall(r"mismatch.*but Rank (\d+) is running", error))


def from_stacks(fault: str) -> str:
    stacks = [(work / f"plain, {fault}.{r}.stack").read_text() for r in range(3)]
    lines = [tuple(re.findall(r"line (\d+) in step", stack)) for stack in stacks]
    return naming([rank for rank in range(3) if lines[rank] != mode(lines)])


def verdicts(fault: str) -> dict[str, str]:
    plain, finding = seen("plain", fault), findings.get(f"plain, {fault}")
    weights = [seen("plain", fault, rank)["weights"] for rank in range(3)]
    # The trials are independent, so no finding is a consequence of another.
    blamed = replace(finding, consequence=False).culprits if finding else []
    return {
        "timeout": "fails" if plain["error"] else "",
        "barrier": from_error("barrier", fault),
        "stacks": from_stacks(fault),
        "DETAIL": from_error("detail", fault),
        "recorder": naming(blamed),
        "replicas": naming(plain["drifted"].get("weights", [])),
        "reference": "fails" if any(w and w != reference for w in weights) else "",
    }


# %%
# "rank 1" means that the tool named that rank, and "fails" that it noticed something
# and named nobody. The first row has no fault, and must be empty.

table = {fault: verdicts(fault) for fault in FAULTS}
print(" " * 12, *(f"{tool:8}" for tool in table["none"]))
for fault, row in table.items():
    print(f"{fault:12}", *(f"{verdict or '.':8}" for verdict in row.values()))

caught = {fault: {tool for tool in row if row[tool]} for fault, row in table.items()}
assert caught == {
    "none": set(),
    "stalls": {"timeout", "barrier", "stacks", "DETAIL", "recorder"},
    "other call": {"timeout", "stacks", "DETAIL", "recorder"},
    "other dtype": {"DETAIL", "recorder", "replicas", "reference"},
    "other op": {"reference"},
    "other lr": {"replicas", "reference"},
}
assert {v for row in table.values() for v in row.values()} == {"", "fails", "rank 1"}

scratch.cleanup()

# %%

# sphinx_gallery_fold = "Plotting code"
import matplotlib.pyplot as plt

COLOURS = "#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #D55E00 #F0E442 #999999".split()
FILLS = {"rank 1": COLOURS[1] + "99", "fails": "#CCCCCC", "": "#F5F5F5"}
fig, ax = plt.subplots(figsize=(7.6, 3.2))
for y, fault in enumerate(FAULTS[1:]):
    for x, verdict in enumerate(table[fault].values()):
        ax.barh(y, 0.94, 0.88, left=x - 0.47, color=FILLS[verdict])
        ax.text(x, y, verdict.replace("rank", "names\nrank"), ha="center", va="center")
ax.set_xticks(range(len(table["none"])), table["none"])
ax.set_yticks(range(len(FAULTS) - 1), FAULTS[1:])
ax.set(frame_on=False, ylim=(len(FAULTS) - 1.5, -0.5), xlim=(-0.5, 6.5))
ax.tick_params(length=0, labeltop=True, labelbottom=False)
fig.set_label(
    "Faults against tools. Stacks, DETAIL and the recorder name rank 1 in both hangs. "
    "Another learning rate shows only in the replicas and the reference, and another "
    "reduce operation only in the reference."
)
fig.savefig("toolbox.png", bbox_inches="tight")

# %%
# No column is full. A wrong reduce operation gets past every tool: the calls look
# alike, and all ranks receive the same wrong numbers. Only one process shows it.
#
# On GPUs and on several machines
# -------------------------------
# This is not run here, and comes from torch's ``distributed_c10d.py`` and
# ``ProcessGroupNCCL.hpp``. ``monitored_barrier`` exists only on gloo, so an NCCL job
# needs a second group for it. NCCL calls return before they have run, so a waiting
# rank's stack often shows a later line that needs the result, such as ``loss.item()``.
#
# Recap
# -----
# - For a hang, read the stacks, or run again with ``DETAIL``.
# - For faults that raise nothing, compare the replicas, and compare with one process.
#
# **Exercise.** You may keep only two of the seven tools. Which pairs still catch all
# five faults, and which tool is in every such pair?

# sphinx_gallery_fold = "Answer"
# The reference is the only tool that sees a wrong reduce op. It needs a job that ends,
# so its partner must catch both faults that hang.
from itertools import combinations

pairs = [
    pair
    for pair in combinations(table["none"], 2)
    if all(caught[fault] & set(pair) for fault in FAULTS if fault != "none")
]
print(*(" + ".join(pair) for pair in pairs), sep="\n")
assert set.intersection(*map(set, pairs)) == {"reference"}

# %%
# Next, :doc:`numerics` finds the rank and the batch behind a NaN.
