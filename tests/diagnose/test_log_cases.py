"""The diagnosis of logs. tests/browser/test_log_box.py holds the box to the same answers."""

import pytest
from log_cases import CASES
from log_cases.parts import BUG, CLOSED, TORCH, but, label, steps, torchrun, traceback
from log_cases.ray import snippet
from log_cases.stacks import timeouts

from rankbyrank.diagnose.logs import diagnose_logs, ray
from rankbyrank.diagnose.logs.events import Record
from rankbyrank.diagnose.logs.reader import read
from rankbyrank.diagnose.logs.rules import installed


def diagnose(files):
    return diagnose_logs((name, [text]) for name, text in files.items())


@pytest.mark.parametrize("name", CASES)
def test_the_answer(name):
    case = CASES[name]
    findings = diagnose(case.files).findings
    if case.quotes is None:
        assert findings == ()
        return
    first = findings[0]
    assert (first.entry, first.ranks, len(findings)) == (case.entry, case.ranks, case.findings), (
        first
    )
    assert any(case.quotes in evidence.text for evidence in first.evidence), first
    assert case.says in f"{first.summary}$"
    assert case.explains in f"{first.cause} {first.advice}$"


@pytest.mark.parametrize("name", [name for name in CASES if len(CASES[name].files) > 1])
def test_the_order_of_the_files_does_not_matter(name):
    case = CASES[name]
    findings = diagnose(dict(reversed(case.files.items()))).findings
    expected = [] if case.quotes is None else [(case.entry, case.ranks)]
    assert [(finding.entry, finding.ranks) for finding in findings[:1]] == expected


@pytest.mark.parametrize(
    ("files", "line"),
    [
        ({"out": steps(1, 4)}, None),
        ({"out": steps(1, 5)}, 5),
        ({"out": "".join(f"round {n}: acc 0.{n}\n" for n in range(7))}, 7),
        ({"out": "".join(f"{steps(n, 1)}saved {n}.pt in 0.5 s\n" for n in range(7))}, None),
        ({"out": steps(1, 5).replace("\n", "\r\n") + "\r\n"}, 5),
        ({"out": steps(1, 5), "err": "a notice\n"}, 5),
        ({"out": steps() + "epoch 1/3 loss 2.0\nepoch 2/3 loss 1.0\n"}, 6),
        ({"out": steps() + "epoch 2/3 loss 2.0\nepoch 3/3 loss 1.0\n"}, None),
        ({"out": steps(1, 5) + "final loss 0.93\n"}, None),
        ({"out": steps(1, 5) + "accuracy 0.93\n"}, None),
        ({"0.out": steps(1, 5) + "Training finished\n", "1.out": steps(1, 5)}, None),
        ({"err": steps(1, 5), "out": "Training finished\n"}, None),
        ({"0.out": steps(1, 5) + "accuracy 0.93\n", "1.out": steps(1, 5)}, None),
    ],
)
def test_a_log_that_ends_at_a_step_gets_a_warning(files, line):
    answer = diagnose(files)
    warned = [(w.evidence[0].line, "ends at a step" in w.summary) for w in answer.warnings]
    assert (answer.findings, warned) == ((), [(line, True)] if line else [])


@pytest.mark.parametrize(
    ("name", "quoted"),
    [
        ("torchrun reports nothing of a familiar error", BUG),
        ("a library's handler: the script logs on", "NVMLError"),
        ("a library's thread after the last step", "NVMLError"),
        ("a caught error, and then: Test accuracy: 0.93", BUG),
        ("an error on one line, and an echo", BUG),
        ("a probe fails, and the training then runs", "out of memory"),
        ("a helper is killed, and the job completes", "oom_kill"),
        ("a later stage fails, and PBS says that the job completed", BUG),
        ("the previous container failed", BUG),
        ("an error on one line, and an echo in another file", BUG),
        ("the quiet rank probes, and rank 0 gets to its end", "does not fit"),
    ],
)
def test_an_error_that_is_excused_is_quoted_in_a_warning(name, quoted):
    (warning,) = diagnose(CASES[name].files).warnings
    assert any(quoted in evidence.text for evidence in warning.evidence)


def test_one_node_s_log_leaves_no_rank_since_the_peer_may_be_on_another():
    log = "".join(traceback(CLOSED, rank) for rank in (0, 1, 3)) + torchrun(1)
    assert "rank 2" not in diagnose({"out": log}).findings[0].summary


@pytest.mark.parametrize("where", ["rank      : ", "local_rank: ", "pid: ", "exitcode: "])
@pytest.mark.parametrize("digits", [12, 5000])
def test_a_garbled_number_is_no_rank(where, digits):
    log = traceback(CLOSED, 1) + torchrun(1).replace(where, where + "9" * digits)
    (finding,) = diagnose({"out": log}).findings
    assert (finding.entry, finding.ranks) == ("connection_closed", ())


@pytest.mark.parametrize("shown", [torchrun(3), "world size 4\n", "--nnodes 1\n"])
def test_a_log_that_shows_its_one_node_gets_no_warning_of_local_ranks(shown):
    (finding,) = diagnose({"out": label("[default3]:", traceback(BUG)) + shown}).findings
    assert finding.ranks == (3,) and "local" not in finding.summary


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize("way", ["kubectl", "tail"])
def test_a_part_s_evidence_has_its_line_in_the_file_wherever_the_chunks_end(way, size):
    rows = CASES[f"joined by {way}: the victim is first"].files["job.out"].splitlines(True)
    chunks = ["".join(rows[at : at + size]) for at in range(0, len(rows), size)]
    (finding,) = diagnose_logs([("job.out", chunks)]).findings
    assert finding.ranks == (1,) and len(finding.evidence) == 3
    for quoted in finding.evidence:
        assert (quoted.file, quoted.text) == ("job.out", rows[quoted.line - 1].strip())


@pytest.mark.parametrize(
    ("log", "doubted"),
    [
        (traceback(BUG, top="fit"), True),
        (traceback(BUG), False),
        (traceback(BUG, top="fit") + torchrun(1), False),
        (traceback(BUG, top="fit") + traceback(CLOSED, top="fit"), False),
    ],
)
def test_it_says_when_the_script_may_have_caught_the_error(log, doubted):
    (finding,) = diagnose({"out": log}).findings
    assert BUG in finding.summary and ("may have caught" in finding.summary) == doubted


def test_an_ending_does_not_quote_an_error_that_a_step_followed():
    (finding,) = diagnose(CASES["not stalled"].files).findings
    assert BUG not in finding.summary and len(finding.evidence) == 1


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("real: a restart that worked", "before the job restarted: Rank 1 raised ValueError"),
        ("run again by hand: the same steps", f"before the job restarted: Rank 1 raised {BUG}"),
        ("a caught error apart from the steps, and torchrun saw no failure", f"raised {BUG}"),
        ("a caught error, and a loop goes on", f"raised {BUG}"),
        ("a shell tool's error, and the job starts", "Disk quota exceeded"),
        ("each rank's file has the error", f"raised {BUG}"),
        ("sacct: several jobs", "sacct -j JOB"),
    ],
)
def test_an_error_that_is_no_failure_is_still_shown(name, says):
    (warning,) = diagnose(CASES[name].files).warnings
    assert says in warning.summary


def test_a_table_of_jobs_that_ended_well_gets_no_warning():
    assert not diagnose(CASES["sacct: several jobs that ended well"].files).warnings


def test_a_related_message_gets_its_own_row_and_not_the_entry_s_summary():
    (finding,) = diagnose(CASES["a message from an entry's table"].files).findings
    assert finding.cause == ""
    assert finding.advice.startswith('Pass "cuda" or device.type, not "cuda:0". The last line')


@pytest.mark.parametrize("name", ["every rank's", "a victim's"])
def test_a_line_that_is_not_the_culprit_s_alone_is_not_quoted(name):
    (finding,) = diagnose(CASES[f"a mishap: {name}"].files).findings
    assert not any("bad batch" in evidence.text for evidence in finding.evidence)


COLLECTED = {
    "a time": lambda log: label("2026-03-04T10:00:00.123456789Z ", log),
    "a container's name": lambda log: label("trainer-1  | ", log),
    "no-break spaces": lambda log: log.replace("  ", "\xa0\xa0"),
}


@pytest.mark.parametrize("way", COLLECTED)
@pytest.mark.parametrize(
    "name", [name for name in CASES if CASES[name].module in ("tags", "watched", "ray")]
)
def test_a_script_s_own_lines_count_after_a_prefix_too(name, way):
    def answer(files):
        return [(finding.entry, finding.ranks) for finding in diagnose(files).findings]

    files = CASES[name].files
    assert answer({file: COLLECTED[way](log) for file, log in files.items()}) == answer(files)


def test_ray_s_lists_of_ranks_give_a_bounded_number_of_events():
    lists = (",".join(map(str, range(first, 3000))) for first in range(100))
    log = "".join(snippet(ranks, CLOSED) for ranks in lists) + snippet(3000, BUG)
    (record,) = read([("job.out", [log])], installed(), pasted=False)
    assert len(ray.unfold(record.events())) < 20_000
    assert diagnose({"job.out": log}).findings[0].ranks == (3000,)


def test_a_log_s_end_is_not_read_again_for_each_error(monkeypatch):
    readings, last_rows = [], Record.last_rows
    monkeypatch.setattr(Record, "last_rows", lambda self: readings.append(1) or last_rows(self))
    log = steps() + "".join(f"[rank{rank}]: {BUG}\n" for rank in range(500)) + "Job finished\n"
    assert diagnose({"job.out": log}).warnings and len(readings) < 20


def test_deep_stacks_do_not_crowd_out_a_large_hang_s_timeouts():
    frames = [f"f from {TORCH}/nn/f.py:{n}" for n in range(60)]
    chunks = [timeouts([rank], "all_reduce", 41, *frames) for rank in but(5, world=3072)]
    (finding,) = diagnose_logs([("out", ["world size 3072\n", *chunks, torchrun(0, -6)])]).findings
    assert finding.ranks == (5,)
