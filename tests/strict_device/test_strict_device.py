"""Every rank page on a stand-in device that refuses a misplaced tensor. This is not a GPU run.

On the CPU, a tensor that a page forgets to move goes unnoticed. See sim.cpp and sim.py.
"""

import hashlib
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from rankbyrank.harness.sabotage import Sabotage
from rankbyrank.page import catalog, shared
from rankbyrank.page.cells import parse
from rankbyrank.runner import needs

HERE = Path(__file__).parent
PAGES = [page for page in catalog.pages(catalog.TUTORIALS) if not page.is_driver]
REFUSALS = f"""
# sphinx_gallery_ranks = 2
import atexit, os, time, pytest, torch, torch.distributed as dist
{shared.sources(catalog.TUTORIALS)["connect"]}
there, here = torch.ones(2, device=connect()), torch.ones(2)
with pytest.raises(RuntimeError, match="on the same device"):
    there + here
with pytest.raises(TypeError, match="to numpy"):
    there.numpy()
with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
    dist.all_reduce(here)
dist.all_reduce(there)
assert (there * here[0]).tolist() == [2, 2]  # a lone number may stay on the CPU
dist.barrier()
dist.destroy_process_group()
"""


@pytest.fixture(scope="session")
def library(pytestconfig):
    """Built once for each torch and each version of the source."""
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the stand-in device is built with g++ on Linux")
    source, torch = HERE / "sim.cpp", Path(importlib.util.find_spec("torch").origin).parent
    digest = hashlib.sha256(source.read_bytes() + importlib.metadata.version("torch").encode())
    built = pytestconfig.rootpath / "_build/strict-device" / f"{digest.hexdigest()[:16]}.so"
    built.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(built.with_suffix(".lock")):
        if not built.exists():
            partial = built.with_suffix(".part")
            command = ["g++", "-std=c++20", "-shared", "-fPIC", source, "-o", partial]
            command += [f"-I{torch}/include", f"-L{torch}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(command, check=True)
            partial.replace(built)
    return built


@pytest.fixture
def run(runner, library):
    if runner.machine.gpus:
        pytest.skip("this machine has a GPU, which make test-gpu uses")
    prelude = f"{(HERE / 'sim.py').read_text()}\ninstall({str(library)!r})"

    def on_stand_in(page):
        ranks = min(count for count in page.supported_ranks or [2] if count > 1)
        # Each operator copies its tensors, and so is slow.
        page = page.with_ranks(ranks).with_timeout(4 * page.settings.timeout)
        result = runner.run(page.with_launch(prelude=prelude))
        assert result.fault or all("using sim:0" in result.text(rank) for rank in range(ranks))
        return result

    return on_stand_in


@pytest.mark.strict
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_keeps_its_tensors_on_its_device(page, run, pytestconfig):
    if reason := needs.reason_to_skip(page, pytestconfig.option.extras) or page.settings.cpu_only:
        pytest.skip(reason)
    fault = run(page).fault
    assert not fault, fault.message


def test_a_page_that_forgets_to_move_a_tensor_fails(run):
    forgetful = Sabotage("leave the table on the CPU", "3)).to(device)", "3))")
    fault = run(forgetful.apply(catalog.find("basics/ranks"))).fault
    assert fault and "No backend type associated with device type cpu" in fault.message


def test_it_refuses_what_a_gpu_refuses(run, tmp_path):
    fault = run(parse(REFUSALS, tmp_path / "refusals.py", "refusals")).fault
    assert not fault, fault.message
