"""The likely cause of an error and the next step, from all that its message says."""

from rankbyrank.diagnose.logs.events import Event
from rankbyrank.diagnose.logs.rules import RE, Index, say

_GIB = {"bytes": 2**-30, "KiB": 2**-20, "MiB": 2**-10, "GiB": 1}
_OVERHEAD = 4  # GiB that CUDA and NCCL may well take outside torch's allocator


def explain(error: Event, entry: str, place: str, index: Index) -> tuple[str, str]:
    """An error that the index knows may be the machine's, so the reader's line comes second."""
    if entry not in index.entries:
        return "", say("frame", place=place) if place else say("unlisted")
    where = say("surfaced", place=place) if place else ""
    said = "\n".join([error.message, *(text for _, text in error.context)])
    if row := index.row(entry, said):  # the entry's summary is about its main message
        return "", f"{row}.{where}"
    cause = say("no_params") if RE.no_params.search(said) else _memory(error.message)
    return cause or index.entries[entry]["summary"], say("follow") + where


def _memory(message: str) -> str:
    """What fills the GPU, if the figures of torch's allocator show that it is not the tensors."""
    if not (found := RE.memory.search(message) or RE.old_memory.search(message)):
        return ""
    said = found.groupdict()
    size = {name: float(text.split()[0]) * _GIB[text.split()[1]] for name, text in said.items()}
    held = size["held"] if "held" in size else size["used"] + size["idle"]
    if size["total"] - size["free"] - held > max(_OVERHEAD, size["total"] / 3):
        return say("crowded", **said)
    if held - size["used"] > max(size["asked"], size["total"] / 6):
        return say("fragmented", **said)
    return ""
