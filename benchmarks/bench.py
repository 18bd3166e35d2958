"""``make bench``: the figures of source/contributing/speed.md, from a copy of the checkout."""

import argparse
import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from rankbyrank.page import catalog
from rankbyrank.page.cells import parse
from rankbyrank.runner.runner import Runner, environment
from rankbyrank.site import render

CLI = [sys.executable, "-m", "rankbyrank"]


@dataclass(frozen=True)
class Measure:
    seconds: float
    peak_gb: float
    output: str

    @property
    def executed(self) -> int:
        return sum(map(int, re.findall(r"unchanged, (\d+) to run", self.output)))


def memory(root: psutil.Process) -> int:
    """Proportional set size, which counts a page that forks share only once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def measure(command: Sequence[str | Path], cwd: Path, sample_memory: bool = False) -> Measure:
    with tempfile.TemporaryFile("w+") as log:
        start, peak = time.monotonic(), 0
        variables = {**environment(), "PYTHONPATH": str(cwd)}
        process = subprocess.Popen(command, cwd=cwd, env=variables, stdout=log, stderr=log)
        while process.poll() is None:
            if sample_memory:
                peak = max(peak, memory(psutil.Process(process.pid)))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
        seconds = time.monotonic() - start
        log.seek(0)
        if process.returncode:
            raise SystemExit(f"{command} failed:\n{log.read()[-3000:]}")
        return Measure(seconds, peak / 1e9, log.read())


def report(name: str, value: str) -> None:
    print(f"| {name} | {value} |", flush=True)


def against_torchrun(copy: Path) -> None:
    pages = [
        p for p in catalog.pages(copy / "tutorials") if not p.is_driver and not p.settings.needs
    ]
    ours = measure([*CLI, "run", *(page.name for page in pages)], copy)
    inside = sum(map(float, re.findall(r"^PASSED .* ([\d.]+) s$", ours.output, re.MULTILINE)))
    theirs = sum(
        measure(["torchrun", "--standalone", f"--nproc-per-node={p.ranks}", p.path], copy).seconds
        for p in pages
    )
    ratio = theirs / ours.seconds
    value = f"{ratio:.1f} times: {ours.seconds:.0f} s ({inside:.0f} s in the pages' own code)"
    name = f"{len(pages)} rank pages, runner against torchrun"
    report(name, f"{value} against {theirs:.0f} s")


def builds(copy: Path) -> None:
    cold = measure([*CLI, "build"], copy, sample_memory=True)
    report("Cold build", f"{cold.seconds:.0f} s")
    report("Its peak memory", f"{cold.peak_gb:.1f} GB")
    page = copy / "tutorials/data_parallel/ddp.py"
    for name, addition in (
        ("no change", ""),
        ("editing a page's prose", "#\n# One more sentence.\n"),
        ("editing a page's code", "\nprint('one more line')\n"),
    ):
        if addition:
            page.write_text(page.read_text() + addition)
        build = measure([*CLI, "build"], copy)
        report(f"Rebuild after {name}", f"{build.seconds:.1f} s, {build.executed} executed")


def scaling(copy: Path) -> None:
    sources: dict[str, Callable[[int], str]] = {
        "cells (200 to 2,000)": lambda n: "# %%\n# Prose.\n\nprint('a line')\n" * 200 * n,
        "output (20 to 200 MB)": lambda n: f"for _ in range({5000 * n}): print('x' * 999)\n",
    }
    head = '"""\nPage\n====\n"""\n# sphinx_gallery_ranks = 4\n'
    with Runner() as runner:

        def cost(body: str) -> tuple[float, int]:
            tracemalloc.start()
            start = time.monotonic()
            page = parse(head + body, copy / "page.py", "page")
            result = runner.run(page)
            assert result.fault is None, result.fault
            render.files(page, result, "", render.Links("", ""))
            seconds, peak = time.monotonic() - start, tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            return seconds, peak

        cost("pass")  # starts the fork server
        for name, source in sources.items():
            small, large = cost(source(1)), cost(source(10))
            slower, larger = large[0] / small[0], large[1] / small[1]
            value = f"{slower:.1f} times the time, {larger:.1f} times the memory"
            report(f"Ten times the {name}", value)


def copy_checkout(copy: Path) -> None:
    """All that git does not ignore, so a build there lacks nothing and starts cold."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=catalog.CONTENT, text=True).split("\0"):
        if (catalog.CONTENT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(catalog.CONTENT / name, copy / name)


def main() -> None:
    parts = {part.__name__: part for part in (against_torchrun, builds, scaling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    print(f"{os.cpu_count()} cores\n| Measure | Result |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        copy_checkout(copy)
        for name in [only] if only else parts:
            parts[name](copy)


if __name__ == "__main__":
    main()
