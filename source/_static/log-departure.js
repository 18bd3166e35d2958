// A rank's own last lines, as when it left with no traceback: the twin of departure.py and
// last_words.py in rankbyrank/diagnose/logs/, which give the reasons. `jobs` is from log-job.js.
window.rbrLogDeparture = (tools, jobs, blame) => {
  "use strict";

  const [{ RE, quote }, { is, before, ranksOf, ranksBesides }] = [tools, jobs];
  const [LOGGED, HANDLED, NEAR, SHARED, MOST_AFTER] = [2, 3, 12, 8, 3];
  const NOT_WORDS = ["header", "frame", "link", "rule", "raised"];

  const likely = (job, role) => job.events.filter((event) => event.role === role && event.doubt < HANDLED);
  const untidy = (event) => event.entry === "abort_at_exit";
  const victimsOf = (job) => likely(job, "lost").filter((event) => !untidy(event));
  const isAdvice = ({ text, message }) => (RE.warning.test(text) && !RE.complaint.test(message)) || RE.advises.test(text);
  const refuses = (event) => RE.refuses.test(event.message) && !isAdvice(event) && !RE.handled.test(event.text);
  const quits = (event) => refuses(event) || RE.quits.test(event.message);
  const isError = ({ text, message }) => (RE.native.test(message) || RE.shell_error.test(message)) && !RE.handled.test(text) && !RE.bystander.test(text);
  const givesReason = (e) => quits(e) || ((e.entry || RE.reason.test(e.message)) && !RE.handled.test(e.text));
  const explains = (e) => RE.grave.test(e.text) || RE.stops_early.test(e.message) || givesReason(e);

  function goneOf(job) {
    const [lost, exits] = [victimsOf(job), new Set(ranksOf(likely(job, "exit")))];
    if (lost.some((event) => event.rank === null)) return [];
    const rest = ranksBesides(job, lost);
    const exited = rest.filter((rank) => exits.has(rank));
    return exited.length || !lost.length ? exited : rest;
  }

  function onlyOneStops(job) {
    const [lost, stops] = [victimsOf(job), job.events.filter((e) => e.role === "complaint" && RE.quits.test(e.message))];
    if (lost.reduce((n, e) => n + e.copies, 0) < 2 || new Set(stops.map(({ rank }) => rank)).size !== 1) return null;
    const last = stops.at(-1);
    const bare = lost.every((e, i) => jobs.bare(e) || (!i && e.notice && e.rank === last.rank));
    return last.rank && bare && before(last, lost[0]) ? last : null;
  }

  function logged(job) {
    const [gone, lost, said] = [goneOf(job), likely(job, "lost"), job.events.filter(is("complaint"))];
    if (gone.length !== 1) return onlyOneStops(job);
    const exited = ranksOf(likely(job, "exit")).includes(gone[0]);
    const isGrave = (e) => e.rank === null && exited && RE.grave.test(e.text) && !(lost.length && before(lost[0], e));
    const raised = victimsOf(job).filter((event) => event.raised);
    return said.findLast((event) => event.rank === gone[0]) ?? withoutHeadings(said.filter(isGrave), said, raised, 1).at(-1);
  }

  function tailOf(job, record, only) {
    return tools.lastRows(record).flatMap(({ number, text: row }) => {
      const line = row.replace(RE.bar, "");
      const prefix = tools.prefix(line);
      const text = line.slice(prefix.end);
      const look = (!only || only.test(text)) && RE.words.test(text) && !RE.not_script.test(line) && tools.look(line);
      if (!look || NOT_WORDS.includes(look.kind)) return [];
      const event = {
        ...{ role: record.turns.has(number) ? "progress" : look.mark || (look.kind === "introduction" ? look.kind : "other"), file: record.name, line: number },
        ...{ text: quote(line), doubt: LOGGED, labels: { ...tools.said(RE.speaker, text), ...prefix.labels }, fields: {}, message: "", place: "", context: [] },
      };
      const entry = look.phrase && tools.roleOf(look.phrase.entry) === "cause" ? look.phrase.entry : "";
      return { ...event, rank: job.rankOf(event), message: quote(text), entry };
    });
  }

  const speaker = (event) => event.rank ?? tools.tag(event.text);
  const tails = (job, only) => job.records.flatMap((record) => tailOf(job, record, only));

  function lastLines(job, rank) {
    const own = tails(job).filter((event) => speaker(event) === rank);
    return own.length ? own.slice(-2) : tails(job, RE.stops_early).filter((event) => speaker(event) === null).slice(-1);
  }

  function exitedWell(job, waiting) {
    const exits = job.records.flatMap((record) =>
      tools.lastRows(record).flatMap(({ number: line, text }) => {
        const pid = RE.exits_well.exec(text)?.[1];
        if (!pid) return [];
        const event = { role: "exit", file: record.name, line, text: quote(text), labels: tools.prefix(text).labels, fields: { pid }, message: "", context: [] };
        return { ...event, rank: job.rankOf(event) };
      }),
    );
    const ranks = ranksOf(exits);
    const apart = ranks.length === exits.length && exits.length <= waiting.length && !ranks.some((rank) => waiting.includes(rank));
    return apart && !job.earlier.length ? exits : [];
  }

  const isOver = (text) => [RE.over, RE.finish, RE.stops_early].some((words) => words.test(text));

  const doneAlone = (job) => saysAlone(job, isOver);
  const quitsAlone = (job) => (jobs.spawned(job) || job.sized) && saysAlone(job, (text) => RE.quits.test(text));

  function saysAlone(job, says) {
    const lost = victimsOf(job);
    const victims = blame.followers(job, lost);
    if (!victims.size || likely(job, "exit").some(({ rank }) => !victims.has(rank))) return null;
    const last = new Map(tails(job).map((event) => [speaker(event), event]));
    const [rank = null, ...more] = [...last.keys()].filter((rank) => says(last.get(rank).message));
    if (rank === null || more.length || victims.has(rank)) return null;
    const unheard = [...last.keys(), ...ranksBesides(job, lost)].some((other) => ![null, rank].includes(other) && !victims.has(other));
    return unheard && !jobs.spawned(job) ? null : { ...last.get(rank), rank };
  }

  function firstUnusual(events, among, ranks) {
    const usual = new Set(among.filter((event) => !ranks.includes(speaker(event))).map(({ message }) => tools.letters(message)));
    const own = events.find(({ message }) => !usual.has(tools.letters(message)) && !tools.messageRule(message));
    return own && { ...own, rank: speaker(own) };
  }

  function mishap(job, ranks) {
    const notable = ranks.length ? tails(job, RE.mishap) : [];
    return firstUnusual([...notable].reverse(), notable, ranks);
  }

  function parting(job, ranks) {
    const said = ranks.length ? tails(job) : [];
    const last = new Map(said.map((event) => [speaker(event), event]));
    return firstUnusual([...last.values()].filter(explains), said, ranks);
  }

  function stoppedEarly(job) {
    if (!victimsOf(job).length || !jobs.spawned(job) || likely(job, "exit").length) return null;
    const said = tails(job);
    const at = said.findLastIndex(({ message }) => RE.stops_early.test(message));
    return at >= 0 && !said.slice(at + MOST_AFTER).some(is("progress")) ? said[at] : null;
  }

  function withoutHeadings(earlier, said, lost, gone) {
    const copies = said.reduce((counts, { message }) => counts.set(message, (counts.get(message) ?? 0) + 1), new Map());
    const count = lost.reduce((sum, event) => sum + event.copies, 0);
    const caught = (count === 1 && lost[0].doubt === LOGGED && lost[0].notice) || "";
    const heads = ({ message }) => (Math.max(gone, 1) < copies.get(message) && copies.get(message) <= count) || caught.includes(message);
    const rest = earlier.filter((event) => event.rank !== null || !heads(event));
    return gone === 1 ? upToStop(rest, copies) : rest;
  }

  function upToStop(said, copies) {
    const once = said.filter(({ message }) => copies.get(message) === 1);
    const last = once.at(once.at(-1)?.role === "progress" && !quits(once.at(-1)) ? -2 : -1);
    return last && quits(last) ? said.filter(({ line }) => line <= last.line) : said;
  }

  function exitMessage(said, exits) {
    const [firstStep, style] = [said.find(is("progress"))?.line, ({ message }) => tools.letters(message)];
    const labelled = (event) => Object.keys(event.labels).length && exits.some((each) => jobs.source(each) === jobs.source(event));
    const bare = (e) => e.text.slice(labelled(e) ? tools.prefix(e.text, 1).end : 0) === e.message && !RE.attributed.test(e.message);
    const once = (event) => event.role === "other" && said.filter((other) => style(other) === style(event)).length === 1;
    return said.slice(-MOST_AFTER - 1).findLast((event) => bare(event) && once(event) && (firstStep ? firstStep < event.line : event === said.at(-1) || quits(event)) && givesReason(event));
  }

  function objector(said, exit, victims) {
    const last = new Map(said.filter((e) => e.rank !== null && !victims.has(e.rank) && !before(exit, e)).map((event) => [event.rank, event]));
    const [reason, other] = [...last.values()].filter(givesReason);
    const near = reason?.file === exit.file && exit.line - reason.line <= 2 * NEAR;
    return near && !other && reason.rank ? [reason.rank] : null;
  }

  function printed(job) {
    const [victims, own, closing, quitting, ranked] = [new Set(ranksOf(likely(job, "lost"))), [], [], [], []];
    let gone = goneOf(job);
    const theirs = likely(job, "exit").filter(({ rank }) => !victims.has(rank));
    const exits = theirs.length ? theirs : likely(job, "exit");
    const signals = job.events.some(untidy) ? [] : exits.map((event) => event.fields.signal).filter(Boolean);
    if (!(exits.length || gone.length === 1) || signals.some((signal) => signal !== "SIGABRT")) return null;
    if (exits.length && gone.length !== 1 && !ranksOf(exits).length) gone = objector(tails(job), exits[0], victims) ?? gone;
    const failures = new Map(job.events.filter((e) => e.doubt < HANDLED).map((e) => [e.file, e.line]).reverse());
    const byExit = gone.length === 1 && (job.events.some(untidy) || exits.every(({ fields }) => fields.code === "1"));
    const lost = victimsOf(job).filter(({ raised }) => raised);
    const onNodes = new Map(exits.filter(({ labels }) => Object.keys(labels).length).map((e) => [jobs.source(e), e.line]).reverse());
    let passed;
    for (const record of job.records) {
      const tail = tailOf(job, record);
      own.push(...tail.filter((event) => gone.length === 1 && event.rank === gone[0]).slice(-1));
      ranked.push(...tail.filter(({ rank }) => rank !== null));
      const failure = failures.get(record.name) ?? Infinity;
      const upTo = tail.filter((e) => e.line < (onNodes.get(jobs.source(e)) ?? failure) && (e.rank === null || gone.length !== 1));
      const earlier = withoutHeadings(upTo, tail, lost.filter(({ file }) => file === record.name), gone.length);
      if (byExit) passed ??= exitMessage(earlier, exits);
      closing.push(earlier.filter((e) => !victims.has(e.rank)).slice(-2));
      quitting.push(...[...new Map(tail.filter((e) => gone.includes(e.rank)).map((e) => [e.rank, e])).values()].filter(quits));
    }
    if (!exits.length) return own.filter(quits).map((line) => ({ line, ranks: gone, telling: true }))[0];
    const above = closing.flatMap((last) => last.slice(-1)).filter((event) => failures.has(event.file));
    const error = gone.length <= 1 && above.find((e) => isError(e) && failures.get(e.file) - e.line <= NEAR);
    const fatal = error ? { line: error, ranks: gone, telling: true } : null;
    if (error && RE.shell_error.test(error.message) && !own.length && !signals.length) return { ...fatal, ranks: exits.every(({ fields }) => fields.task) ? [] : gone };
    if (signals.length) return fatal;
    const reason = own.find(explains);
    const alike = reason && ranked.filter(({ message }) => tools.letters(message) === tools.letters(reason.message));
    if (reason) return { line: reason, ranks: ranksOf(alike).length === 1 ? gone : [], telling: true };
    if (victims.size && quitting.length && String(ranksOf(quitting)) === String(gone)) return { line: quitting[0], ranks: RE.waited.test(quitting[0].message) ? [] : gone, telling: true };
    for (const last of closing.filter((lines) => lines.length)) {
      const line = last.at(-1).role === "progress" && !quits(last.at(-1)) ? last[0] : last.at(-1);
      if (quits(line)) return { line, ranks: gone.length === 1 && last.filter(quits).length === 1 ? gone : [], telling: true };
    }
    if (fatal) return fatal;
    if (passed) return { line: passed, ranks: gone, telling: true };
    const line = (own.length ? own : above).find(is("other"));
    return line && { line, ranks: gone, telling: false };
  }

  // ---- The twin of echoes.py.

  const isHearsay = ({ message }) => tools.messageRule(message)?.launcher === "peer";

  function leadsTo(event, echo) {
    if (isHearsay(echo)) return event.rank !== null && RE.reason.test(event.message);
    if (differ(event, echo) && RE.names_error.test(event.message)) return true;
    const [ours, theirs] = [event.message, echo.message].map(tools.letters);
    let shared = 0;
    while (shared < ours.length && ours[shared] === theirs[shared]) shared++;
    return shared >= SHARED && RE.alarming.test(ours.slice(0, shared));
  }

  function hasHeading(event, echo, said) {
    const found = RE.lost_text.exec(echo.text);
    if (!(found && differ(event, echo))) return false;
    const heading = tools.shapes(echo.text.slice(0, found.index));
    const alike = said.filter(({ text }) => tools.shapes(text).startsWith(heading));
    return alike.includes(event) && alike.length === new Set(alike.map(tagOf)).size;
  }

  function echoed(job) {
    const echo = victimsOf(job).find((e) => !e.raised) ?? job.events.find((e) => e.doubt < HANDLED && isHearsay(e));
    const leads = (said) => (event) => leadsTo(event, echo) || hasHeading(event, echo, said);
    const near = (said) => said.filter((e) => e.file !== echo.file || e.line < echo.line).slice(-NEAR).filter(leads(said));
    const secondary = ({ text, message }) => tools.messageRule(message) || RE.lost_words.test(message) || RE.handled.test(text);
    const found = echo && job.records.flatMap((record) => near(tailOf(job, record))).find((event) => !secondary(event));
    return found && numbered(job, found, echo);
  }

  const tagOf = ({ notice, text }) => String(tools.tag(notice || text) ?? "");

  function differ(event, echo) {
    const [ours, theirs] = [event, echo].map(tagOf);
    return ours && theirs && ours !== theirs;
  }

  function numbered(job, event, echo) {
    const [tag, exit] = [tagOf(event), job.events.find(is("exit"))];
    const supported = echo ? differ(event, echo) : tag && exit;
    if (!supported || event.rank !== null || (exit && exit.fields.local !== tag)) return event;
    event.labels = { ...event.labels, local: tag };
    return Object.assign(event, { rank: job.rankOf(event) });
  }

  return { stoppedEarly, lastLines, exitedWell, doneAlone, quitsAlone, mishap, parting, tails, speaker, echoed, numbered, logged, printed, likely, victimsOf };
};
