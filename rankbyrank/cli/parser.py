"""Every command's arguments. It imports no command, so that each starts as fast as it can."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from rankbyrank.page.settings import MAX_RANKS, Settings

_RUN_SCRIPTS = ("run", "check")  # the commands that pass what follows ``--`` on to a script


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """``command`` names a module of this package. ``args`` are the script's own arguments."""
    ours, theirs = list(argv), []
    if ours and ours[0] in _RUN_SCRIPTS and "--" in ours:
        split = ours.index("--")
        ours, theirs = ours[:split], ours[split + 1 :]
        if not any(word[:1] != "-" for word in ours[1:]):  # as in `run -- -odd-name.py`
            ours, theirs = list(argv), []
    if "--reference" in ours[:-1]:  # argparse would take a value such as --big=1 for an option
        at = ours.index("--reference")
        ours[at : at + 2] = [f"--reference={ours[at + 1]}"]
    parser = _parser()
    parsed, unknown = parser.parse_known_args(ours, argparse.Namespace(args=tuple(theirs)))
    if unknown:
        hint = ". A script's own arguments go after --" if parsed.command in _RUN_SCRIPTS else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    return parsed


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("rankbyrank", description="Distributed PyTorch on real ranks.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    commands.add_parser("list", help="list the tutorials")
    _run(commands.add_parser("run", help="run tutorials or your own script, with rank labels"))
    _check(commands.add_parser("check", help="prove your training script against one process"))
    _diagnose(commands.add_parser("diagnose", help="find a failed job's first cause, and its rank"))
    _build(commands.add_parser("build", help="run the tutorials and build the site"))
    commands.add_parser("doctor", help="check this machine with a two-rank all-reduce")
    sync = commands.add_parser("sync", help="for authors: write the shared code into the tutorials")
    sync.add_argument("folder", nargs="?", type=Path, metavar="DIR", help="default: the tutorials")
    return parser


def _run(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Whatever follows -- goes to your script: rankbyrank run train.py -- --lr 0.1"
    parser.add_argument("pages", nargs="+", metavar="NAME_OR_FILE")
    parser.add_argument(
        "--ranks", type=int, metavar="N", help=f"1 to {MAX_RANKS}; default: the file's"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help=f"0 for no deadline; default: the file's, or {Settings.timeout}",
    )
    _share_gpu(parser)


def _check(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Whatever follows -- goes to your script: rankbyrank check train.py -- --lr 0.1"
    parser.add_argument("file", metavar="FILE", help="a script that works under torchrun")
    parser.add_argument(
        "--ranks", type=int, default=2, metavar="N", help=f"2 to {MAX_RANKS}; default: 2"
    )
    parser.add_argument(
        "--steps", type=int, default=10, metavar="K", help="optimizer steps; default: 10"
    )
    parser.add_argument(
        "--reference", metavar='"ARGS"', help="the script's arguments for the run on one rank"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="for each run; 0 for no deadline; default: 300",
    )
    _share_gpu(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _path(text: str) -> Path:
    if not text:  # as from a variable that is not set. Path would take it for this folder
        raise argparse.ArgumentTypeError("it is empty")
    return Path(text)


def _diagnose(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        type=_path,
        metavar="PATH",
        help="a log (plain or gzip), - for standard input, or a folder of logs or dumps",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _build(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: _build/html")
    parser.add_argument("--all", action="store_true", help="also run the pages that need extras")
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="NAME", help="a preview with only these pages"
    )
    _share_gpu(parser)


def _share_gpu(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--share-gpu", action="store_true", help="put all ranks on one GPU, with NCCL over sockets"
    )
