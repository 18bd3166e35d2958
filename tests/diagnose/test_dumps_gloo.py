"""Real gloo jobs that hang, read by ``diagnose`` and by the tutorial's flight_read.py."""

import pickle
import re
import textwrap
from dataclasses import dataclass

import pytest
from dump_support import reader, run, verdict

from rankbyrank.exceptions import InputError

pytestmark = pytest.mark.private_api

# Each rank leaves flight_dump.py's dump, and torch's own in both of its forms.
FRAME = """
import sys
from datetime import timedelta
from torch.distributed import destroy_process_group

c10d, size = torch._C._distributed_c10d, dist.get_world_size()
real = c10d._dump_fr_trace
c10d._dump_fr_trace = lambda includeStackTraces: real(includeStackTraces=False)  # seconds faster

def wait_for(folder, ranks):
    while not all((out / folder / f"rank_{r}").exists() for r in ranks):
        time.sleep(0.02)

def stall(*others):
    "Be stuck outside torch until the ranks that do not stall have given up."
    wait_for("raw", set(range(size)) - {rank, *others})
    raise KeyboardInterrupt

def soon(*groups):
    dist.barrier()
    for group in groups or [dist.group.WORLD]:
        if isinstance(group, dist.ProcessGroup):
            group.set_timeout(timedelta(seconds=1))

def cancel_in(function):
    "A group's timeout is fixed for recv, so act as a scheduler does once all ranks are stuck."
    def cancel():
        main = threading.main_thread().ident
        while sys._current_frames()[main].f_code.co_name != function:
            time.sleep(0.02)
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGTERM)
        wait_for("repaired", range(size))
        os._exit(143)
    threading.Thread(target=cancel).start()

signal.signal(signal.SIGTERM, lambda *_: None)

def scene():
%s

try:
    with dump_on_failure(out / "repaired"):
        scene()
except BaseException:
    pass
for form, data in [("json", c10d._dump_fr_trace_json()), ("raw", c10d._dump_fr_trace(False))]:
    (out / form).mkdir(exist_ok=True)
    (out / form / f"rank_{rank}").write_bytes(data)
wait_for("raw", range(size))
"""


@dataclass(frozen=True)
class Case:
    code: str
    ranks: tuple[int, ...] | None  # None: no failure
    says: str = ""
    undecided: bool = False  # the tutorial's reader then blames nobody
    raw: bool = True  # torch's own dumps are enough to tell
    size: int = 4


CASES = {
    "healthy": Case(
        """
        from torch.distributed.device_mesh import init_device_mesh
        mesh = init_device_mesh("cpu", (2, 2))
        for step in range(3):
            dist.broadcast(x, step)
            for _ in range(rank // 2 + 1):
                dist.all_reduce(x, group=mesh.get_group(1))
            dist.all_reduce(x, group=mesh.get_group(0))
            if rank < 2:
                dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
        dist.monitored_barrier()
        dist.barrier()
        destroy_process_group()
        """,
        None,
    ),
    "healthy, wrapped": Case(
        """
        alone = [dist.new_group([r]) for r in range(size)][rank]
        dist.all_reduce(x)
        if rank > 0:
            dist.send(x, 2) if rank == 1 else dist.recv(x, 1)
        dist.all_reduce(x)
        for _ in range(2100 if rank != 1 else 0):
            dist.all_reduce(x, group=alone)
        """,
        None,
        size=3,
    ),
    "skips after the buffer wrapped": Case(
        """
        alone = [dist.new_group([r]) for r in range(size)][rank]
        everyone = dist.new_group()
        dist.barrier()
        for _ in range(2100):
            dist.all_reduce(x, group=alone)
        dist.barrier(group=everyone)
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
        stall() if rank == 2 else dist.all_reduce(x)
        """,
        (2,),
        r"Rank 2 did not join all_reduce \(collective 2 of the default group\)",
    ),
    "a chain across three groups": Case(
        """
        pairs = [dist.new_group([r, r + 1]) for r in range(3)]
        for pair in pairs[max(rank - 1, 0) : rank + 1]:
            dist.all_reduce(x, group=pair)
        soon(*pairs)
        stall() if rank == 3 else dist.all_reduce(x, group=pairs[rank])
        """,
        (3,),
        "Ranks 0, 1 and 2 only wait",
    ),
    "a pair holds up the world": Case(
        """
        pair = dist.new_group([1, 2], group_desc="tp")
        if rank in (1, 2):
            dist.barrier(group=pair)
        soon(pair, dist.group.WORLD)
        if rank == 2:
            stall()
        dist.all_reduce(x, group=pair if rank == 1 else None)
        """,
        (2,),
        "Rank 2 did not join",
    ),
    "leaves cleanly": Case(
        """
        dist.barrier()
        if rank != 1:
            dist.group.WORLD.set_timeout(timedelta(seconds=1))
            dist.all_reduce(x)
        destroy_process_group()
        """,
        (1,),
        r"Rank 1 left without an error at job.py:\d+",
    ),
    "only rank 0 calls": Case(
        """
        soon()
        dist.all_reduce(x) if rank == 0 else stall(1, 2, 3)
        """,
        (0,),
        "Only rank 0 made all_reduce",
    ),
    "raises": Case(
        """
        soon()
        if rank == 2:
            raise ValueError("no such column")
        dist.all_reduce(x)
        """,
        (2,),
        r"Rank 2 raised at job.py:\d+: ValueError: no such column",
        size=3,
    ),
    "groups in another order": Case(
        """
        first, second = dist.new_group(), dist.new_group()
        dist.barrier(group=first), dist.barrier(group=second)
        soon(first, second)
        dist.all_reduce(x, group=second if rank == 1 else first)
        """,
        (1,),
        "wait for each other",
        size=3,
    ),
    "two ranks disagree": Case(
        """
        dist.all_reduce(x.int() if rank else x)
        """,
        (0, 1),
        "cannot decide",
        undecided=True,
        size=2,
    ),
    "both receive": Case(
        """
        pair = dist.new_group([1, 2])
        dist.barrier()
        cancel_in("recv" if rank else "barrier")
        dist.recv(x, group=pair, group_src=2 - rank) if rank else dist.barrier()
        """,
        (1, 2),
        r"rank 1 in recv from rank 2 at job.py:\d+; rank 2 in recv from rank 1 .* Rank 0 only",
        undecided=True,
        raw=False,
        size=3,
    ),
    "nobody sends": Case(
        """
        dist.barrier()
        cancel_in("stall" if rank else "recv")
        def stall():
            time.sleep(600)
        stall() if rank else dist.recv(x, 1)
        """,
        (1,),
        "Rank 1 did not answer recv from rank 1",
        raw=False,
        size=2,
    ),
}


def record(runner, out, code, size):
    body = textwrap.indent(textwrap.dedent(code), "    ")
    result = run(runner, size, out, FRAME % body)
    assert not result.fault or "cancel_in" in code, result.fault.message


@pytest.mark.parametrize("name", CASES)
def test_both_readers_name_the_ranks(runner, tmp_path, name):
    case = CASES[name]
    record(runner, tmp_path, case.code, case.size)
    for form in ["repaired", "raw", "json"] if case.raw else ["repaired"]:
        finding, theirs = verdict(tmp_path / form), reader.diagnose(tmp_path / form)
        assert (finding and finding.ranks) == case.ranks, (form, finding)
        assert theirs.culprits == list(() if case.undecided else case.ranks or ()), (form, theirs)
        assert bool(theirs.findings) == (case.ranks is not None), (form, theirs)
    if case.says:
        assert re.search(case.says, verdict(tmp_path / "repaired").summary)


def test_a_hang_in_an_unrecorded_call_is_not_called_healthy(runner, tmp_path):
    code = "soon()\ndist.irecv(x, 1 - rank).wait(timedelta(seconds=1))"
    record(runner, tmp_path, code, 2)
    finding = verdict(tmp_path / "repaired")
    assert (finding.ranks, "not in a call that the dumps record" in finding.summary) == ((), True)
    assert re.search(r"raised at job.py:\d+: RuntimeError", finding.evidence[0].text)
    assert "agree" not in str(reader.diagnose(tmp_path / "repaired"))


LATE = """
import pickle
dist.all_reduce(x)
until = time.monotonic() + 0.3
def lagging(includeStackTraces):
    record = pickle.loads(real(includeStackTraces=False))
    record["entries"][-1]["retired"] &= time.monotonic() > until
    return pickle.dumps(record)
c10d._dump_fr_trace = lagging
"""


def test_a_rank_that_leaves_waits_for_gloo_to_retire_its_last_call(runner, tmp_path):
    record(runner, tmp_path, LATE, 2)
    for rank in range(2):
        dump = pickle.loads((tmp_path / f"repaired/rank_{rank}").read_bytes())
        assert [entry["retired"] for entry in dump["entries"]][-1]


def test_real_empty_dumps_tell_nothing(runner, tmp_path):
    record(runner, tmp_path, "pass", 2)
    for form in ["repaired", "raw", "json"]:
        with pytest.raises(InputError, match="hold no calls"):
            verdict(tmp_path / form)
        with pytest.raises(ValueError, match="hold no calls"):
            reader.diagnose(tmp_path / form)


# A rank's main thread makes calls, and starts a dump at a step of its own.
MID_STEP = """
def snapshot():
    dump(out / "repaired", stacks=False)
    (out / "raw").mkdir(exist_ok=True)
    raw = torch._C._distributed_c10d._dump_fr_trace(includeStackTraces=False)
    (out / "raw" / f"rank_{rank}").write_bytes(raw)

for step in range(40):
    dist.all_reduce(x)
    time.sleep(0.5 if step in (1, 2, 3) else 0)  # a pace that a busy machine still keeps
    if step == 15 + 5 * rank:
        (thread := threading.Thread(target=snapshot)).start()
        thread.join()
"""


def test_dumps_of_a_running_job_raise_no_alarm(runner, tmp_path):
    result = run(runner, 3, tmp_path, MID_STEP)
    assert not result.fault, result.fault.message
    assert verdict(tmp_path / "repaired") is None
    assert verdict(tmp_path / "raw") is None


SKIPS_ASYNC = """
alone = [dist.new_group([r]) for r in range(size)][rank]
soon()
work = dist.all_reduce(x.clone(), async_op=True) if rank != 2 else None
for _ in range(2100):
    dist.all_reduce(x, group=alone)
work.wait() if work else stall()
"""


def test_a_skipped_call_that_every_buffer_has_dropped(runner, tmp_path):
    record(runner, tmp_path, SKIPS_ASYNC, 4)
    for form in ["repaired", "raw", "json"]:
        finding = verdict(tmp_path / form)
        assert (finding.ranks, "fewer calls" in finding.summary) == ((2,), True), form


def test_a_timeout_in_the_store_is_a_wait(runner, tmp_path):
    code = "soon()\nstall() if rank == 1 else dist.new_group(timeout=timedelta(seconds=1))"
    record(runner, tmp_path, code, 3)
    assert verdict(tmp_path / "repaired").ranks == (1,)


def test_a_download_that_times_out_is_a_rank_s_own_error(runner, tmp_path):
    code = "soon()\nif rank == 1:\n    raise TimeoutError('the read timed out')\ndist.all_reduce(x)"
    record(runner, tmp_path, code, 2)
    assert verdict(tmp_path / "repaired").summary.startswith("Rank 1 raised")


RING = """
def pass_on():
    sent = dist.isend(x, (rank + 1) % size)
    dist.irecv(x.clone(), (rank - 1) % size).wait()
    sent.wait()
pass_on()
soon()
if rank == 0:
    dist.all_reduce(x)
elif rank == 2:
    wait_for("raw", [0])
    raise KeyboardInterrupt
else:
    stall(1, 2, 3)
"""


def test_a_minority_is_not_blamed_while_the_rest_may_be_in_a_transfer(runner, tmp_path):
    record(runner, tmp_path, RING, 4)
    assert verdict(tmp_path / "repaired").ranks == (2,)
    finding = verdict(tmp_path / "raw")
    assert (finding.ranks, "cannot tell" in finding.summary) == ((), True)


MESH = """
from torch.distributed.device_mesh import init_device_mesh
mesh = init_device_mesh("cpu", (2, 2))
across, along = mesh.get_group(0), mesh.get_group(1)
for group in (along, across, along, across):
    dist.all_reduce(x, group=group)
soon(across, along)
if rank == 1:
    stall()
dist.all_reduce(x, group=along)
dist.all_reduce(x, group=across)
"""


def test_a_killed_rank_s_neighbour_is_not_blamed_in_groups_that_list_nobody(runner, tmp_path):
    record(runner, tmp_path, MESH, 4)
    (tmp_path / "raw" / "rank_1").unlink()
    assert verdict(tmp_path / "raw").ranks == (1,)


LINE = """
pairs = [dist.new_group([n, n + 1]) for n in range(3)]
for pair in pairs[max(0, rank - 1) : rank + 1]:
    dist.all_reduce(x, group=pair)
soon(*pairs)
if rank == 3:
    stall()
dist.all_reduce(x, group=pairs[rank])
"""


def test_the_last_rank_s_dump_is_missing_and_nothing_gives_the_job_s_size(runner, tmp_path):
    record(runner, tmp_path, LINE, 4)
    assert verdict(tmp_path / "raw").ranks == (3,)
    assert reader.diagnose(tmp_path / "raw").culprits == [3]
    (tmp_path / "raw" / "rank_3").unlink()
    theirs = reader.diagnose(tmp_path / "raw")
    assert theirs.culprits == [] and "lead out of these dumps" in str(theirs)
    finding = verdict(tmp_path / "raw")
    assert finding.ranks == () and "more than 3 ranks" in finding.summary


def test_the_tutorial_s_reader_says_what_gloo_does_not_record(runner, tmp_path):
    record(runner, tmp_path, "soon()\ndist.irecv(x, 1 - rank).wait(timedelta(seconds=1))", 2)
    assert "no send or recv" in str(reader.diagnose(tmp_path / "raw"))


CHECKPOINT = """
import torch.distributed.checkpoint as dcp
class Full(dcp.FileSystemWriter):
    def write_data(self, *arguments):
        if rank == 1:
            raise OSError(28, "No space left on device")
        return super().write_data(*arguments)
dcp.save({"x": x}, storage_writer=Full(out / "saved"))
"""


def test_a_checkpoint_s_error_is_placed_on_the_rank_that_it_names(runner, tmp_path):
    record(runner, tmp_path, CHECKPOINT, 2)
    finding = verdict(tmp_path / "repaired")
    assert (finding.ranks, "No space left" in finding.summary) == ((1,), True)
