"""submitit, whose caller quotes the error of the lowest task that failed."""

from log_cases.parts import BUG, CLOSED, GLOO, case, steps, traceback

FAILED = "submitit.core.utils.FailedJobError: "


def caller(error):
    wrapper = traceback(f"{FAILED}Job (task=0) failed during processing with trace:")
    return f"{wrapper}{'-' * 22}\n{traceback(error, top='process_job')}"


def folder(*errors):
    logs = (steps() + (traceback(error, n) if error else "") for n, error in enumerate(errors))
    return {"main.log": caller(errors[0])} | {f"7_{n}_log.err": log for n, log in enumerate(logs)}


case(
    "submitit: the caller quotes a victim",
    folder(CLOSED, CLOSED, BUG),
    BUG,
    [2],
    says="2 raised Index",
)
case(
    "submitit: the caller quotes the cause",
    folder(BUG, CLOSED, CLOSED),
    BUG,
    [0],
    says="0 raised Index",
)
case("submitit: a hang", folder(GLOO, GLOO, "", GLOO), GLOO, [2], "gloo_timeout")
case("submitit: the caller alone", caller(BUG), BUG, says="raised IndexError")
case("submitit: the caller alone, with a victim", caller(CLOSED), CLOSED, [], "connection_closed")
REFUSED = f"{FAILED}sbatch: error: no such reservation"
case("submitit: the job is refused", traceback(REFUSED), REFUSED, says="no such reservation")
SILENT = traceback("submitit.core.utils.UncompletedJobError: Job 7 (task: 0) with path r.pkl")
NO_RESULT = folder("", GLOO, GLOO, GLOO) | {"main.log": SILENT}
case("submitit: a task gives no result", NO_RESULT, GLOO, [0], "gloo_timeout")
