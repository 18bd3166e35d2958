"""Hangs under srun, which by default lets the other tasks run on when one fails."""

from log_cases.parts import CLOSED, GLOO, case, slurm, steps, traceback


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
