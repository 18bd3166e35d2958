"""Slurm's record of a job. The tables' forms are those of sacct 22.05."""

from log_cases.parts import BUG, UNKNOWN, case, slurm, steps, traceback


def table(*rows):
    rows = [
        ("JobID", "JobName", "State", "ExitCode"),
        ("-" * 12, "-" * 10, "-" * 10, "-" * 8),
        *rows,
    ]
    return "".join(f"{a:12} {b:>10} {c:>10} {d:>8} \n" for a, b, c, d in rows)


def job(state, step, number=77):
    return (str(number), "fit", state, "0:0"), (f"{number}.0", "python", step, "0:15")


for state, step, quoted, entry in (
    ("TIMEOUT", "CANCELLED", "TIMEOUT", "time_limit"),
    ("CANCELLED+", "CANCELLED", "CANCELLED+", "job_cancelled"),
    ("NODE_FAIL", "CANCELLED", "NODE_FAIL", "node_failure"),
    ("PREEMPTED", "CANCELLED", "PREEMPTED", "preempted"),
    ("OUT_OF_ME+", "CANCELLED", "OUT_OF_ME+", "exit_code_9"),
    ("FAILED", "OUT_OF_ME+", "OUT_OF_ME+", "exit_code_9"),
):
    rows = table(*job(state, step))
    case(f"sacct: {state}, {step}", {"job.out": steps(), "sacct.txt": rows}, quoted, [], entry)
    case(f"sacct below the log: {state}, {step}", steps() + rows, quoted, [], entry)
    case(f"sacct of an older job: {state}, {step}", rows + steps())
case("sacct: no reason", table(*job("FAILED", "FAILED")), "FAILED", **UNKNOWN)
case("sacct: a monitor's step is cancelled", steps() + table(*job("COMPLETED", "CANCELLED")))
case("sacct: from within the job", steps() + table(*job("RUNNING", "FAILED")))
case("sacct: several jobs", table(*job("COMPLETED", "COMPLETED"), *job("FAILED", "FAILED", 78)))
TWO = *job("COMPLETED", "CANCELLED"), *job("COMPLETED", "COMPLETED", 78)
case("sacct: several jobs that ended well", table(*TWO))
case("a table that is not sacct's", steps() + "Test   Result\n77     FAILED\n")
case(
    "sacct --parsable2",
    "JobID|JobName|State|ExitCode\n77|fit|CANCELLED by 1000|0:0\n77.batch|batch|FAILED|15:0\n",
    "by 1000",
    [],
    "job_cancelled",
)
case(
    "sacct does not outrank a traceback",
    {"a.txt": table(*job("TIMEOUT", "FAILED")), "job.out": steps() + traceback(BUG, 1)},
    BUG,
    [1],
)
case(
    "sacct says that the job got over an error",
    {"a.txt": table(*job("COMPLETED", "COMPLETED")), "job.out": traceback(BUG, top="upload")},
)
SHOWN = "JobId=77 JobName=fit\n   JobState={} Reason=None Dependency=(null)\n"
case("scontrol: a time limit", steps() + SHOWN.format("TIMEOUT"), "TIMEOUT", [], "time_limit")
case("scontrol: a running job", steps() + SHOWN.format("RUNNING"))
STEP = steps() + slurm(what="STEP 77.0")
case("sacct excuses a cancelled step", {"a": STEP, "b": table(*job("COMPLETED", "CANCELLED"))})
case(
    "sacct confirms a cancelled step",
    {"a": STEP, "b": table(*job("CANCELLED+", "CANCELLED"))},
    "STEP",
    [],
    "job_cancelled",
    says="through the scheduler",
)
