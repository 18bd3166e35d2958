"""The one way in which ``diagnose``, ``check`` and ``run`` print a finding."""

import os
import re
import textwrap
from dataclasses import asdict
from typing import Any

from rankbyrank.diagnose.finding import MAX_EVIDENCE, Evidence, Finding
from rankbyrank.page.catalog import CONTENT

_WIDTH = 100
_MOST_QUOTED = 300  # characters of one line; the JSON has more
# What a terminal would obey: control codes, and the marks that reorder or break a line.
_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line of someone else's text, with its control codes spelt out."""
    return _CONTROL.sub(lambda code: ascii(code[0])[1:-1], text)


def render(finding: Finding) -> str:
    """What happened, the evidence, the likely cause, one next step and a link."""
    parts = [_paragraph("", finding.summary), _quotes(finding.evidence[:MAX_EVIDENCE])]
    notes = [_paragraph("Likely cause: ", finding.cause), _paragraph("Next: ", finding.advice)]
    notes += [f"Read: {page} ({_address(page)})" for page in _pages(finding)]
    return "\n\n".join(filter(None, [*parts, "\n".join(filter(None, notes))]))


def as_json(finding: Finding) -> dict[str, Any]:
    return {key: value for key, value in asdict(finding).items() if key != "partial"} | {
        "ranks": list(finding.ranks),
        "evidence": [asdict(each) for each in finding.evidence[:MAX_EVIDENCE]],
        "links": [_address(page) for page in _pages(finding)],
    }


def _paragraph(label: str, text: str) -> str:
    indent = "  " if label else ""
    wrapper = textwrap.TextWrapper(
        _WIDTH, label, indent, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(wrapper.fill(printable(line)) for line in text.split("\n") if line)


def _quotes(evidence: tuple[Evidence, ...]) -> str:
    lines, file = [], None
    width = max((len(str(each.line)) for each in evidence), default=0)
    for each in evidence:
        if each.file != file:
            file = each.file
            lines.append(f"  {printable(file)}")
        text = each.text
        if len(text) > _MOST_QUOTED:  # its start says who spoke, and its end often says what
            text = f"{text[: _MOST_QUOTED - 100]} ... {text[-95:]}"
        lines.append(f"    {each.line or '':>{width}} | {printable(text)}")
    return "\n".join(lines)


def _pages(finding: Finding) -> list[str]:
    entry = f"errors/{finding.entry}" if finding.entry else ""
    return [page for page in dict.fromkeys([entry, finding.page]) if page]


def _address(page: str) -> str:
    """On the published site, else in a site built here, else the source that the package holds."""
    if site := os.environ.get("RANKBYRANK_SITE_URL"):
        return f"{site.rstrip('/')}/{page}.html"
    files = [f"_build/html/{page}.html", f"{page}.py", f"source/{page}.md"]
    return str(next((CONTENT / f for f in files if (CONTENT / f).is_file()), f"{page}.html"))
