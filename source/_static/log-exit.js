// A rank that exited before the trouble that would pass for the cause: the twin of first_exit.py in
// rankbyrank/diagnose/logs/, which gives the reasons. `verdict` is from log-verdict.js.
window.rbrLogFirstExit = (tools, jobs, departure, verdict) => {
  "use strict";

  const [{ say }, { is, before, ranksOf, source, time }, { likely }] = [tools, jobs, departure];
  const { finding, extended, departed, fromCause, fromWords, statusOf, stuck, lastLine } = verdict;
  const { name, title, brief, whatFollowed } = window.rbrLogWords(tools, jobs);
  const [LOGGED, LINGERS] = [2, 300];

  const isUnstarted = (job) => !job.records.some(({ progress }) => progress);
  const filesOf = (events) => new Set(events.map(({ file }) => file));

  function ofNoVictims(job, voices) {
    const [spoke, unstarted] = [new Set(ranksOf(voices)), isUnstarted(job)];
    const nameless = new Map(voices.filter(({ rank }) => rank === null).reverse().map((event) => [source(event), event]));
    const [started, heard] = [job.nodes, voices].map((events) => new Set(events.map(source)));
    return likely(job, "exit").filter((exit) => {
      const node = source(exit);
      if (nameless.has(node) && before(nameless.get(node), exit)) return false;
      return exit.rank === null ? (started.has(node) && !heard.has(node)) || (unstarted && exit.fields.task) : !spoke.has(exit.rank);
    });
  }

  function longBefore(job, exits, ending) {
    const alone = (job.world > 2 || isUnstarted(job)) && new Set(exits.map(({ rank, fields }) => `${rank} ${fields.task}`)).size === 1;
    return exits.filter((e) => (e.since ? e.since <= time(ending) - LINGERS : alone && before(e, ending)));
  }

  function exitsBefore(job, first) {
    const voices = job.events.filter((e) => is("wait", "status", "lost", "symptom")(e) && e.doubt <= LOGGED && e.entry !== "abort_at_exit");
    const [nodes, heard] = [filesOf([...job.launched, ...likely(job, "exit").filter(({ fields }) => fields.local)]), filesOf(voices)];
    const isQuiet = ({ file }) => nodes.has(first.file) && nodes.has(file) && !heard.has(file);
    const precedes = (e) => (before(e, first) || (isQuiet(e) && !before(first, e))) && !(0 < time(first) && time(first) < time(e));
    const all = ofNoVictims(job, voices);
    const exits = first.role === "ending" ? longBefore(job, all, first) : all.filter(precedes);
    return exits.every(({ fields }) => fields.launcher === "table") ? [] : exits;
  }

  function fromExits(job, all, first) {
    const [untidy, victims] = [true, false].map((own) => stuck(job).filter(({ entry }) => (entry === "abort_at_exit") === own));
    const [own, theirs] = [all, [first, ...victims]].map(filesOf);
    const said = job.events.filter((e) => is("complaint", "cause")(e) && (before(e, all[0]) || before(e, first)));
    const records = job.records.filter((record) => own.has(record.name) || !theirs.has(record.name));
    const then = { ...job, events: [...said, ...untidy, ...all].sort((a, b) => a.line - b.line), records };
    const error = jobs.nextBest(then.events) ?? departure.logged(then);
    if (error) return fromCause({ ...job, events: [...then.events, ...victims] }, Object.assign(error, { role: "cause", doubt: Math.min(error.doubt, LOGGED) }), true);
    const left = departure.printed(then);
    if (left?.telling) return fromWords(then, left, victims);
    if (first.entry === "restart_cannot_connect") return null;
    const exits = all.filter(({ fields }) => untidy.length || fields.signal !== "SIGABRT");
    if (!exits.length) return null;
    if (!likely(job, "wait").length || !ranksOf(exits).length) {
      const found = departed(then);
      return { ...found, summary: found.summary + whatFollowed(victims) };
    }
    const summary = say("exited", { who: title(name(ranksOf(exits))), status: statusOf(exits[0]) }) + (left ? lastLine(left.line) : "");
    const shown = [exits[0], ...(left ? [left.line] : []), ...victims.slice(0, 2)];
    return finding(summary + whatFollowed(victims), victims[0].entry, ranksOf(exits), shown, say("exited_cause"), say("unknown_advice"));
  }

  return (job, lead) => {
    if (!is("wait", "symptom", "ending")(lead) || lead.entry === "node_failure") return null;
    const first = jobs.earliest([lead, ...likely(job, "wait"), ...likely(job, "symptom")]);
    const exits = exitsBefore(job, first);
    const found = exits.length ? fromExits(job, exits, first) : null;
    if (!found) return null;
    const told = lead.role === "wait" && ranksOf(likely(job, "wait")).length;
    return extended(found, told ? "" : say(lead.role === "ending" ? "then_ending" : "then", { message: brief(lead) }), lead);
  };
};
