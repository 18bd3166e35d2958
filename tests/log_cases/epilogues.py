"""A batch script says "done" whatever happened."""

from log_cases.parts import BUG, CLOSED, case, in_call, steps, traceback, watchdog

FIRST, CAUGHT = traceback(BUG, 1), traceback(BUG, top="report")
BAR = "Epoch 2:  35%|###   | 7/20 [00:01<00:02, 5.1it/s]\n"
ECHO = "Job finished at Mon Mar 4\n"
case("an error, a closing bar and an echo", steps() + FIRST + BAR + ECHO, BUG, [1])
BARS = "".join(BAR.replace("7/", f"{n}/") for n in (7, 14, 20))
case("an error, a run of bars and an echo", steps() + FIRST + BARS + ECHO)
log = CAUGHT + in_call("backward", CLOSED, top="main") + ECHO
case("a caught error, its victim and an echo", log, BUG)
FILES = "".join(f"-rw-r--r-- 1 me 1.5G ckpt_{n}00.pt\n" for n in range(1, 7))
case("a caught error, its victim and a list of files", log.replace(ECHO, FILES), BUG)

# ---- It does so in each rank's file.
for kind, victim in {
    "gloo": lambda rank: in_call("backward", CLOSED, rank),
    "NCCL": lambda rank: watchdog([rank]),
}.items():
    others = {f"rank{n}.log": steps() + victim(n) + ECHO for n in (0, 1)}
    log = others | {"rank2.log": steps() + CAUGHT + ECHO}
    case(f"each file has an echo, with victims of {kind}", log, BUG, [2])
others = {f"rank{n}.log": steps() + in_call("backward", CLOSED, n) + ECHO for n in (0, 1)}
log = others | {"rank2.log": f"{steps()}Training finished\n{ECHO}"}
case("a rank's own word of finishing, above the echo", log, "Training", [2], "connection_closed")
log = others | {"rank2.log": steps() + ECHO}
case("an echo is no rank's word", log, CLOSED, [], "connection_closed", says="does not show why")
case("each file has a caught error and an echo", {f"rank{n}.log": CAUGHT + ECHO for n in range(3)})

# ---- What explains an error is not excused either.
XID = "NVRM: Xid (PCI:0000:3b:00): 79, pid=0, GPU has fallen off the bus.\n"
log = traceback("RuntimeError: CUDA error: unknown error", 3) + XID + ECHO
case("an error, the kernel's line and an echo", log, "Xid", [3], "gpu_hardware")
case("an error on one line, and an echo", f"{steps()}[rank3]: {BUG}\n{ECHO}")
case("an error on one line, and an echo in another file", {"err": f"{BUG}\n", "out": ECHO})
