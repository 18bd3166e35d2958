// A scheduler's record of the job, at a log's end: the twin of accounting.py in rankbyrank/diagnose/logs/,
// which gives the reasons.
window.rbrLogAccounting = (tools) => {
  "use strict";

  const { DATA, RE } = tools;
  const SHOWN = 9;
  const matching = (rows, regex) => rows.flatMap((row) => (regex.test(row.text) ? [{ ...row, ...regex.exec(row.text).groups }] : []));

  function rowsOf(numbered) {
    const head = matching(numbered, RE.sacct_head).at(-1);
    return matching(numbered.filter(({ number }) => number > head?.number), RE.sacct_row);
  }

  function fromTable(rows) {
    const [job, killed] = [rows.findLast(({ step }) => !step), rows.find(({ state }) => state === "OUT_OF_ME")];
    return killed && (!job || job.state === "FAILED") ? killed : job;
  }

  // `add` is given what the event needs, if the state is that of a failure.
  return (record, add) => {
    if (!RE.job_words.some((word) => record.tail.includes(word))) return;
    const numbered = tools.lastRows(record);
    const rows = rowsOf(numbered);
    const several = new Set(rows.map(({ job }) => job)).size > 1;
    const failed = several && rows.findLast((row) => !row.step && DATA.states[row.state.slice(0, SHOWN)]);
    if (failed) record.otherJobs = { line: failed.number, text: tools.quote(failed.text) };
    const found = fromTable(several ? [] : rows) ?? matching(numbered, RE.job_state).at(-1) ?? matching(numbered, RE.job_status).at(-1);
    if (!found) return;
    const { number, text, code, state = code === "0" ? "COMPLETED" : "FAILED", word = state } = found;
    const part = DATA.states[state.slice(0, SHOWN)];
    if (state === "COMPLETED") Object.assign(record, { finish: Math.max(record.finish, number), completed: true });
    if (!part) return;
    const progress = record.progress - numbered.filter((row) => row.number > number && RE.progress.test(row.text)).length;
    const fields = { launcher: "record", ...(code ? { code } : { status: `the state ${word}` }) };
    add({ ...part, line: number, text: tools.quote(text), message: tools.quote(text), progress, fields });
  };
};
