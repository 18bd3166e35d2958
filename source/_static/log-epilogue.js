// Takes a batch script's word of finishing off the logs: the twin of epilogue.py in
// rankbyrank/diagnose/logs/, which gives the reasons.
window.rbrLogEpilogue = (tools, is, isBroken) => {
  "use strict";

  const [UNCAUGHT, HANDLED] = [1, 3];

  const closingOf = (record) => tools.letters((record.finish && tools.lastRows(record).find(({ number }) => number === record.finish)?.text) || "");

  function hadFailed([{ finish, progress }, events]) {
    const ended = events.filter((e) => is("wait", "lost")(e) && e.doubt < HANDLED && (e.doubt <= UNCAUGHT || isBroken(e)));
    return ended.some((event) => event.line < finish && event.progress === progress);
  }

  return (logs) => {
    const hollow = new Set(logs.filter(hadFailed).map(([record]) => closingOf(record)).filter(Boolean));
    const alike = logs.map(([record]) => record).filter((record) => hollow.size && hollow.has(closingOf(record)));
    for (const record of alike.length > 1 ? alike : []) {
      record.tail = record.tail.split("\n").with(record.finish - record.end - 1, "").join("\n");
      record.finish = tools.finishes(record).at(-1) ?? 0;
    }
  };
};
