"""``rankbyrank run``: tutorials or a reader's own script, with labelled output."""

import argparse
import os
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from rankbyrank.cli import failure, scripts
from rankbyrank.cli.terminal import Printer
from rankbyrank.diagnose import report
from rankbyrank.exceptions import InputError
from rankbyrank.page import catalog
from rankbyrank.page.cells import Page
from rankbyrank.page.settings import Settings
from rankbyrank.runner.result import SHARED_GPU_NOTE, Fault, Result, describe
from rankbyrank.runner.runner import Runner
from rankbyrank.runner.trial import Trial


def command(args: argparse.Namespace) -> int:
    pages = [_configure(page, args) for page in scripts.load_scripts(args.pages, args.args)]
    figures = Path.cwd() / "figures"
    if figures.resolve().is_relative_to(catalog.TUTORIALS):
        figures = Path(tempfile.gettempdir()) / f"rankbyrank-figures-{os.getuid()}"
    failed = False
    with Runner(warm=not all(page.in_place for page in pages)) as runner:
        if args.share_gpu:
            runner.machine.require_gpu_to_share()
        for page in pages:
            how = "in one process" if page.is_driver else f"on {page.ranks} rank(s)"
            print(f"Running {page.name} {how}", flush=True)
            with closing(Printer(page, figures)) as printer:
                result = Trial(page).run(runner, progress=printer).result
            if result.stamp.shared_gpu:
                print(f"\nHere {SHARED_GPU_NOTE}")
            if result.leftovers:
                print(f"\nEnded what the script left running: {', '.join(result.leftovers)}")
            if result.fault:
                failed = True
                print(f"\n{_explain(page, result, args)}\nFAILED {page.name}", file=sys.stderr)
            else:
                print(f"\nPASSED {page.name}: {describe(result.stamp, page.is_driver)}", flush=True)
    return int(failed)


def _configure(page: Page, args: argparse.Namespace) -> Page:
    if args.ranks is not None:
        if page.is_driver and (page.companions or not page.in_place):
            raise InputError(f"{page.name} is a driver page: it starts its own jobs. Omit --ranks.")
        page = page.with_ranks(args.ranks)
    return scripts.with_deadline(page, args.timeout).sharing_gpu(args.share_gpu)


def _explain(page: Page, result: Result, args: argparse.Namespace) -> str:
    """What the runner saw, then what ``rankbyrank diagnose`` makes of the ranks' output."""
    assert result.fault
    parts = [result.fault.message.rstrip()]
    parts += [f"Also, {other.headline}" for other in result.fault.others]
    if finding := failure.diagnose(result, page.ranks > 1 and not page.is_driver):
        parts += ["", "Diagnosis", "---------", report.render(finding), ""]
    return "\n".join([*parts, *_hints(page, result.fault, args)])


def _hints(page: Page, fault: Fault, args: argparse.Namespace) -> list[str]:
    if fault.kind == "hung" and args.timeout is None:
        whose = "default" if page.settings.timeout == Settings.timeout else "file's own"
        return [
            f"That was the {whose} deadline, so the job may only be slow. "
            "Give it more with --timeout SECONDS, or no deadline with --timeout 0."
        ]
    if page.is_driver and page.in_place and "RANK" in fault.summary:
        return ["It ran as one plain process. For ranks, add --ranks N."]
    return []
