"""The setup cell's choice of device, with stand-ins for the GPUs."""

import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from rankbyrank.page import catalog, shared
from rankbyrank.runner.machine import probe

RANK_PAGES = [page for page in catalog.pages(catalog.TUTORIALS) if not page.is_driver]
CONNECT = shared.sources(catalog.TUTORIALS)["connect"]
TOO_OLD = "CUDA error: no kernel image is available for execution on the device"


def setup_cell(page):
    cell = next(cell for cell in page.cells if 'if "RANK" not in' in cell.code)
    return cell, re.search(r"(?ms)^def connect.*^device = connect\(\)$", cell.code)[0]


@pytest.mark.parametrize("page", RANK_PAGES, ids=lambda page: page.name)
def test_every_rank_page_has_the_same_setup_cell_and_only_the_first_shows_it(page):
    _, model = setup_cell(RANK_PAGES[0])
    cell, code = setup_cell(page)
    assert code == model.replace("per-node 4", f"per-node {page.ranks}")
    assert bool(cell.fold) == (page.name != "basics/ranks")


def machine(usable=True, gpus=4, nccl=True, too_old=()):
    def ones(*_, device=None, **__):
        if device in too_old:
            raise RuntimeError(f"{TOO_OLD}\nand advice")
        return mock.MagicMock()

    torch = mock.MagicMock(__version__="2.13.0", ones=ones, device=lambda name, *_: name)
    for api in (torch.accelerator, torch.cuda):
        api.is_available.return_value, api.device_count.return_value = usable, gpus
    torch.cuda.get_arch_list.return_value = ["sm_75", "sm_90"]
    torch.cuda.get_device_capability = lambda index: (6, 1) if index in too_old else (8, 0)
    torch.distributed.is_nccl_available.return_value = nccl
    torch.distributed.is_backend_available = lambda name: name == "gloo" or nccl
    return torch


class Store:
    def __init__(self):
        self.values, self.changed = {}, threading.Condition()

    def set(self, key, value):
        with self.changed:
            self.values[key] = value.encode()
            self.changed.notify_all()

    def get(self, key):
        with self.changed:
            assert self.changed.wait_for(lambda: key in self.values, 60)
            return self.values[key]


def job(*nodes, per_node=4):
    """Each rank's device, backend and printed line. A node is the arguments of ``machine``."""
    store, size = Store(), len(nodes) * per_node

    def one(rank):
        node, index = divmod(rank, per_node)
        torch, say = machine(**nodes[node]), mock.Mock()
        dist = torch.distributed
        dist.rendezvous.return_value = iter([(store, rank, size)])
        fake = mock.Mock(environ={"LOCAL_RANK": str(index), "LOCAL_WORLD_SIZE": str(per_node)})
        names = {"os": fake, "torch": torch, "dist": dist, "print": say}
        names |= {"atexit": mock.Mock(), "time": mock.Mock()}
        exec(CONNECT, names)
        device, call = names["connect"](), dist.init_process_group.call_args
        torch.set_float32_matmul_precision.assert_called_once_with("highest")
        assert call.kwargs == {"device_id": None if device == "cpu" else index}
        if device != "cpu":
            torch.accelerator.set_device_index.assert_called_once_with(index)
        return device, *call.args, say.call_args.args[0]

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(one, range(size)))


@pytest.mark.parametrize(
    ("node", "why"),
    [
        pytest.param({"usable": False, "gpus": 0}, "no GPU with NCCL", id="a CUDA wheel, no GPU"),
        pytest.param({"usable": False}, "no GPU with NCCL", id="too old a driver"),
        pytest.param({"gpus": 1}, "fewer GPUs than ranks", id="one GPU"),
        pytest.param({"gpus": 1, "nccl": False}, "no GPU with NCCL", id="a Mac"),
        pytest.param({"nccl": False}, "no GPU with NCCL", id="GPUs without NCCL"),
        pytest.param({"too_old": range(4)}, TOO_OLD, id="every card is too old"),
        pytest.param({"too_old": [2]}, TOO_OLD, id="one card is too old"),
        pytest.param({}, "", id="a GPU for each rank"),
    ],
)
def test_the_page_and_the_runner_choose_alike(node, why):
    on_gpus = [(n, "nccl", f"using {n} and nccl: a GPU for each rank\n") for n in range(4)]
    assert job(node) == ([("cpu", "gloo", f"using cpu and gloo: {why}\n")] * 4 if why else on_gpus)
    torch = machine(**node)
    with mock.patch.dict(sys.modules, {"torch": torch, "torch.distributed": torch.distributed}):
        assert probe().uses_gpus(RANK_PAGES[0]) == (not why)


def test_if_one_node_lacks_a_card_all_take_the_cpu():
    assert set(job({}, {"gpus": 3})) == {
        ("cpu", "gloo", "using cpu and gloo: fewer GPUs than ranks\n")
    }


def test_ranks_that_each_seem_alone_on_one_card_take_it():
    assert {chosen[:2] for chosen in job(*[{"gpus": 1}] * 4, per_node=1)} == {(0, "nccl")}


BUSY_AT_EXIT = """
connect()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))  # holds the group
busy, leaving = threading.Event(), threading.Event()
def linger(_):  # in a thread of gloo's
    busy.set()
    leaving.wait()
    time.sleep(0.05)
    print("done in time", flush=True)
atexit.register(leaving.set)
if dist.get_rank() == 0:
    dist.all_reduce(torch.ones(1), async_op=True).get_future().then(linger)
    dist.send(torch.ones(1), dst=1)
    busy.wait()
else:
    dist.recv(torch.ones(1), src=0)
    dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
"""


@pytest.mark.repeat
def test_a_thread_of_gloo_s_gets_to_finish_as_python_exits(tmp_path):
    imports = "import atexit, os, threading, time, torch, torch.distributed as dist"
    (script := tmp_path / "job.py").write_text(f"{imports}\n{CONNECT}\n{BUSY_AT_EXIT}")
    flags = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *flags, script],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0 and "done in time" in done.stdout, done.stderr
