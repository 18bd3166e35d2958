"""Logs and their answers, for the command and for the box alike.

Those in diagnose/real_logs/ were captured. The others are composed from the programs' message
formats, with invented jobs. All answers are model-labelled.
"""

from log_cases import (
    accounting,
    compared,
    departures,
    endings,
    exceptions,
    excerpts,
    explained,
    handlers,
    hangs,
    healthy,
    joined,
    kept,
    launchers,
    lightning,
    mixed,
    native,
    nodes,
    ordered,
    pastes,
    printed,
    ranks,
    srun,
    survived,
    tags,
    watched,
)
from log_cases.parts import CASES

__all__ = [
    "CASES",
    "accounting",
    "compared",
    "departures",
    "endings",
    "exceptions",
    "excerpts",
    "explained",
    "handlers",
    "hangs",
    "healthy",
    "joined",
    "kept",
    "launchers",
    "lightning",
    "mixed",
    "native",
    "nodes",
    "ordered",
    "pastes",
    "printed",
    "ranks",
    "srun",
    "survived",
    "tags",
    "watched",
]
