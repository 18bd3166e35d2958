"""The engines that generate text for a job: vLLM and SGLang."""

from log_cases.parts import BUG, case, label, traceback

FAILS = traceback(BUG, top="run")
QUITS = "[2026-03-04 10:00:02] Received sigquit from a child process.\n"
KILLED = "./serve.sh: line 7:  4242 Killed                  python3 -m sglang.launch_server\n"


def sglang(tag, before=""):
    text = f"[2026-03-04 10:00:01 {tag}] Scheduler hit an exception: {FAILS}\n{QUITS}{KILLED}"
    return label(before, text)


def vllm(name):
    text = f"WorkerProc hit an exception.\n{FAILS}"
    return label(f"({name} pid=71) ERROR 03-04 10:00:01 [executor.py:62] ", text)


for tag in ("TP1", "TP1 EP1"):
    case(f"SGLang's {tag} fails", sglang(tag), BUG, [1], says=f"{BUG}.$")
    case(f"vLLM's {tag} fails", vllm("Worker_" + tag.replace(" ", "_")), BUG, [1], says=f"{BUG}.$")
for tag in ("DP1 TP1", "PP1 TP1", "TP1 PP1", "TP1 EP1 PP1"):
    case(f"SGLang's {tag} is no global rank", sglang(tag), BUG)
for name in ("Worker_DP1_TP1", "Worker_PP1_TP1"):
    case(f"vLLM's {name} is no global rank", vllm(name), BUG)
case("an engine is one actor among others", sglang("TP1", "(Rollout pid=9) "), BUG)
case("SGLang kills itself", QUITS + KILLED, "sigquit", says="does not show why")
