// Writes the findings: the twin of verdict.py, errors.py, unexplained.py and writing.py in
// rankbyrank/diagnose/logs/, which give the reasons.
//
// rbrLogDiagnoser(entries, rules) returns a function from [[name, text], ...] to {findings, warnings}.
window.rbrLogDiagnoser = (entryList, DATA) => {
  "use strict";

  const tools = window.rbrLogLines(entryList, DATA);
  const [read, jobs] = [window.rbrLogReader(tools), window.rbrLogJob(tools)];
  const [{ RE, entries, say, shapes }, { is, before, earliest, ranksOf }] = [tools, jobs];
  const blame = window.rbrLogBlame(tools, jobs);
  const departure = window.rbrLogDeparture(tools, jobs, blame);
  const [explain, ray] = [window.rbrLogAdvice(tools), window.rbrLogRay(tools)];
  const { name, title, brief, whatFollowed } = window.rbrLogWords(tools, jobs);
  const { groupBy, oddOneOut, reportedLate, partnerOf, overheard, ranOut, compare } = window.rbrLogHangs(tools, jobs, blame);
  const tallies = window.rbrLogTallies(tools, jobs, departure, groupBy);
  const [NONE, UNCAUGHT, LOGGED, HANDLED, MAX_EVIDENCE, MOST_FINDINGS, MOST_PASTES] = [0, 1, 2, 3, 10, 3, 8];

  const gist = (event, length) => shapes(event.message).slice(0, length).replaceAll("0", "");
  const topic = (event) => event.entry || ` ${gist(event, 40)}`;

  function finding(summary, entry, ranks, events, cause = "", advice = "") {
    const quoted = new Map();
    events.forEach((event, position) => {
      const context = !position || event.role === "cause" ? event.context : [];
      for (const [line, text] of [[event.line, event.text], ...context].sort((a, b) => a[0] - b[0] || (a[1] < b[1] ? -1 : 1))) {
        quoted.set(`${line} ${event.file}`, { file: event.file, line, text });
      }
    });
    const listed = entries.get(entry);
    return {
      ...{ summary, entry: listed ? entry : null, ranks, evidence: [...quoted.values()].slice(0, MAX_EVIDENCE) },
      ...{ cause: cause || (listed?.summary ?? ""), advice: advice || say(listed ? "follow" : "unlisted") },
    };
  }

  function extended(found, more, { file, line, text }) {
    const evidence = found.evidence.slice(0, MAX_EVIDENCE - 1);
    if (!evidence.some((each) => each.file === file && each.line === line)) evidence.push({ file, line, text });
    return { ...found, summary: found.summary + more, evidence };
  }

  function fromHang({ summary, entry, ranks, events, cause, advice }) {
    const key = advice || (ranks.length ? "look_advice" : cause && "wait_advice");
    return finding(summary, entry, ranks, events, cause && say(cause), key && say(key, { culprit: name(ranks) }));
  }

  const distinct = (events) => groupBy(events, (event) => gist(event, 60)).slice(0, 4).map(([event]) => event);

  const akin = (event, lead) => lead.place && jobs.origin(event) === jobs.origin(lead) && event.entry === lead.entry;

  const wraps = (event) => event.raised && tools.messageRule(event.message)?.role === "summary";

  function ifLocal(job, same, ranks) {
    const who = same.map(({ labels, fields }) => ({ ...labels, ...fields }));
    const [local, ...others] = new Set(who.map((each) => each.local));
    if (who.every((each) => each.child && !each.local && !each.said)) return ranks.length ? say("by_child") : "";
    if (!local || others.length || who.some((each) => each.rank)) return "";
    if (ranks.length) return job.placed || local !== String(ranks[0]) ? "" : say("one_node");
    return ranksOf(same).length ? "" : say("local", { local });
  }

  function withoutTries(same, likely) {
    const fatal = likely.some(is("wait", "lost")) && same.find((e) => e.raised && e.doubt === UNCAUGHT && e.place);
    return fatal ? same.filter((e) => e.doubt !== LOGGED || e.rank !== null || !before(e, fatal)) : same;
  }

  function fromCause(job, lead, first) {
    const likely = job.events.filter((event) => event.doubt < HANDLED);
    let same = likely.filter((event) => event.role === lead.role && (topic(event) === topic(lead) || akin(event, lead)));
    const unwrapped = same.filter((event) => event.rank !== null || !wraps(event));
    if (unwrapped.length) same = unwrapped;
    same = withoutTries(same, likely);
    if (same.some((event) => event.labels.owner)) same = same.filter((event) => event.labels.owner || event.place);
    const exit = same.some((event) => event.labels.rank) && earliest(jobs.failures(likely));
    if (exit) same = same.filter((e) => e.rank !== null || e === lead || !before(exit, e));
    const killed = ["exit_code_9", "exit_code_11"].includes(lead.entry);
    const odd = oddOneOut([...new Map(same.filter((e) => e.fields.op).map((e) => [e.rank, e])).values()]);
    if (odd) return fromHang(odd);
    if (lead.threaded && !ranksOf(same).length) same = same.concat(likely.filter((e) => RE.thread_gone.test(e.message)));
    if (!lead.raised && (!ranksOf(same).length || same.some((e) => e.rank === null && e.labels.pid))) {
      const end = earliest(likely.filter((e) => e.role === "exit" && before(lead, e)));
      const later = likely.filter((e) => e.raised && is("cause", "symptom")(e) && !(end && before(end, e)) && (!killed || e.entry === "dataloader_worker_died"));
      same = same.concat(later.filter((e) => topic(e) === topic(later[0]) && topic(e) !== topic(lead)));
    }
    let ranks = ranksOf(same);
    const mine = new Set(ranks);
    const victims = likely.filter((e) => first && is("wait", "lost")(e) && e.rank !== null && !mine.has(e.rank));
    const errors = same.filter((e) => e.raised && e.rank === null && !e.fields.index);
    const ways = groupBy(errors, (e) => (e.doubt === NONE ? "aborted" : e.doubt === LOGGED && e.place && !e.tangled ? "logged" : "raised"));
    const stops = same.filter((e) => !e.raised && e.rank === null && RE.quits.test(e.text)).reduce((n, e) => n + e.copies, 0);
    const counted = stops > 1 ? stops : tools.most(ways.map((way) => way.reduce((n, e) => n + e.copies, 0)), ray.processes(same));
    const hasCompany = lead.tangled && jobs.bare(lead) && lead.doubt === UNCAUGHT && !likely.some(is("wait", "lost", "symptom"));
    const unranked = Math.max(counted, hasCompany ? 2 : 0);
    const exits = ranks.length || (killed && !unranked) ? [] : blame.exits(job, lead, Math.max(1, unranked));
    if (!ranks.length) ranks = ranksOf(exits);
    if (!ranks.length && unranked <= 1) {
      const partner = lead.threaded ? partnerOf(job, victims.filter(is("wait"))) : [];
      const missed = [blame.leftOver(job, victims), reportedLate(job), partner].find((each) => each.length);
      if (missed?.length === 1) ranks = missed;
    }
    const guessed = !ranks.length && unranked === 1 ? blame.firstOut(job, lead) : [];
    if (guessed.length) ranks = ranksOf(guessed);
    const most = ranks.length >= job.world || (!victims.length && 2 * ranks.length > job.world);
    const several = unranked > Math.max(1, ranks.length);
    let spoken = same.find((event) => event.raised && event.entry === lead.entry) ?? lead;
    let wording = lead.fields.signal ? "killed" : lead.fields.other_op ? "mismatched" : spoken.raised && !spoken.fields.trait ? "raised" : "reported";
    if (same.some((event) => event.entry === "exit_code_9" && !event.fields.signal && !(event.raised && RE.child_killed.test(event.message)))) wording = "exit_code_9";
    const who = title(several ? "several processes" : name(ranks));
    const { op, size = "", other_op: theirs, other_size: theirSize = "" } = lead.fields;
    let summary = say(wording, { ...lead.fields, op: op + size, other_op: theirs + theirSize, who, message: brief(spoken) });
    if (lead.delayed) summary += say("unsent");
    summary += whatFollowed(victims);
    const outOfStep = blame.outOfStep(job, lead, ranks, victims);
    if (outOfStep) summary += say("out_of_step", { who: name(ranks) });
    const singledOut = outOfStep || (ranks.length && String(ranks) === String(reportedLate(job)));
    const blameless = (DATA.blameless.includes(lead.entry) || blame.compares(same)) && !singledOut;
    const hidden = blame.filteredOut(job, same);
    if (hidden.length) summary += say("filtered", { who: name(hidden) });
    const relayed = same.every((event) => event.relayed && !event.place);
    if (relayed) summary += say("relayed");
    const alike = several || (ranks.length > 1 && most) || (jobs.spawned(job) && lead.entry === "rank_not_set");
    if (alike || blameless || hidden.length || relayed || !ranks.length) {
      ranks = blameless ? blame.outvoted(job, same, ranks) : blame.named(same);
      if (ranks.length) summary += say(blameless ? "outvoted" : "named", { who: name(ranks) });
    }
    if (lead.entry === "exit_code_9" && !ranks.length) {
      ranks = blame.killedPod(job);
      if (ranks.length) summary += say("in_pod", { who: name(ranks) });
    }
    if (lead.entry === "exit_barrier" && !ranks.length) {
      ranks = blame.finishedNode(job, lead, victims);
      if (ranks.length) summary += say("finished_node", { who: name(ranks) });
    }
    const gone = [...exits, ...guessed];
    summary += guessed.length && ranks.length ? say("first_out") : ifLocal(job, gone.length ? gone : same, ranks);
    const mayBeAny = lead.raised && (lead.doubt === LOGGED || lead.threaded) && jobs.bare(lead) && victims.some(tools.prefixed);
    if (ranks.length && !mine.size && !guessed.length && mayBeAny) summary += say("unowned");
    if (lead.labels.local && same.length === 1 && jobs.spawned(job)) summary += say("spawned");
    if (ranksOf(same).length === 1 && same.every(ray.isFirstOnly)) summary += say("first_task");
    const onlyPrinted = likely.every((e) => e.doubt >= LOGGED && e.role === "cause");
    const unseen = job.launched.length && job.launched.every(is("agent")) && jobs.bare(lead);
    const others = likely.filter(is("wait", "lost"));
    if ((onlyPrinted || unseen) && lead.place && !lead.delayed && !job.caught.length && !others.length) summary += say("maybe_caught");
    if (others.length && blame.recurs(job, lead)) summary += say("recurs");
    if (lead.tangled && lead.place && others.some((event) => event.tangled)) summary += say("tangled");
    if (job.overtaken.includes(lead)) summary += say("overtaken");
    const shown = [...distinct([lead, spoken, ...same]), ...gone.slice(0, 1), ...victims.slice(0, 1)];
    const stalled = lead.fields.signal && blame.stalled(job, lead);
    const beside = {
      stalled: !same.includes(stalled) && stalled,
      dead_thread: blame.deadThread(job, lead),
      stray: first && blame.stray(job, lead),
      warned: blame.reason(job, lead),
      node_too: likely.find((event) => event.entry === "node_failure"),
      ended_too: first && jobs.unordered(job, lead, "ending"),
      odd_size: tallies.oddSize(job, lead),
    };
    if (beside.odd_size) ranks = ranksOf([beside.odd_size]);
    else if (!ranks.length && (beside.less_data = tallies.lessData(job, lead))) ranks = ranksOf([beside.less_data]);
    for (const [key, event] of Object.entries(beside).filter(([, event]) => event)) {
      summary += say(key, { who: name(ranksOf([event])), message: brief(event) });
      shown.splice(key === "dead_thread" ? 0 : shown.length, 0, event);
    }
    spoken = beside.dead_thread || spoken;
    const wrappers = likely.filter((e) => e.role === "summary" && mine.has(e.rank) && wraps(e));
    const [{ entry }, placed] = [beside.warned ?? lead, [spoken, ...same, ...wrappers].find((event) => event.place) ?? spoken];
    const [cause, advice] = explain(spoken, entry, placed.place);
    return { ...finding(summary, entry, ranks, [...shown, placed]), cause, advice };
  }

  function fromOmen(job, lead) {
    const omens = job.events.filter((event) => event.role === "omen" && !before(lead, event));
    const [first, ranks] = [earliest(omens), ranksOf(omens)];
    if (!first) return null;
    const summary = say("reported", { who: title(name(ranks)), message: brief(first) });
    return finding(summary + say(lead.role === "wait" ? "omen_wait" : "omen_transfer"), first.entry, ranks, [first, lead]);
  }

  function fromWait(job, lead) {
    const hang = compare(job, lead);
    const port = hang.cause === "wait_cause" && fromOmen(job, lead);
    if (port) return port;
    const blamed = hang.ranks.length;
    const known = blamed ? blame.byCulprit(job, lead, hang.ranks) : blame.skipped(job, lead);
    const error = known ?? departure.mishap(job, hang.ranks) ?? departure.parting(job, hang.ranks);
    if (!error) return (!blamed && ranShort(job)) || fromHang(hang);
    const more = say(!known ? "mishap" : blamed ? "survived" : "skipper", { who: name(ranksOf([error])) });
    const skipper = blamed ? null : { ranks: [error.rank], cause: "odd_cause" };
    return fromHang({ ...hang, ...skipper, summary: hang.summary + more, events: [error, ...hang.events] });
  }

  function fromEnding(job, same) {
    const host = same.find(({ fields }) => fields.host)?.fields.host;
    const lost = blame.lostOneNode(job, same);
    let [summary, ranks, cause] = [say(same[0].entry), [], ""];
    if (host) {
      ranks = ranksOf(job.roster.filter((each) => each.host === host));
      summary = say("failed_node", { host }) + (ranks.length ? say("on_node", { who: name(ranks) }) : "");
    } else if (lost.length) {
      ranks = blame.lastNode(job, same[0], lost);
      summary = say("node_stopped") + (ranks.length ? say("on_node", { who: name(ranks) }) : "") + whatFollowed(lost);
    } else if (same[0].entry === "terminated" && same.every(({ rank }) => rank === same[0].rank)) {
      const outlived = ranksOf([...departure.victimsOf(job), ...job.events.filter(({ fields }) => fields.op)]).some((rank) => rank !== same[0].rank);
      const reported = jobs.failures(same).length || RE.tasks.test(same[0].text);
      if (jobs.stoppedSome(job) || jobs.spawnStopped(job) || (outlived && reported)) ranks = ranksOf(same);
      if (ranks.length) summary = say("one_stopped", { who: name(ranks) });
    } else if (same.every(({ fields }) => fields.launcher === "step")) [summary, cause] = [say("step_cancelled"), say("step_cause")];
    const shown = distinct(same);
    const wait = same[0].entry === "node_failure" && !ranks.length && jobs.earliest(job.events.filter(is("wait")));
    const hang = wait && compare(job, wait);
    if (hang && hang.cause === "stuck_cause") {
      [summary, ranks] = [`${summary} ${hang.summary}`, hang.ranks];
      shown.push(wait);
    }
    const error = blame.stalled(job, same[0]);
    if (error) summary += say("stalled", { who: name(ranksOf([error])), message: brief(error) });
    const other = same[0].entry !== "node_failure" && jobs.unordered(job, same[0], "symptom");
    if (other) summary += say("error_too", { message: brief(other) });
    return finding(summary, same[0].entry, ranks, [error, ...shown, other].filter(Boolean), cause);
  }

  const LEFT = [say("left_cause"), say("left_advice")];
  const stuck = (job) => job.events.filter((e) => is("wait", "lost")(e) && e.doubt < HANDLED);

  function leftEarly(job) {
    const victims = stuck(job);
    if (!victims.length || blame.outlasted(victims)) return null;
    const clean = departure.exitedWell(job, ranksOf(victims));
    const exited = clean.length ? ranksOf(clean) : blame.leftEarly(job, victims);
    const ranks = exited.length ? exited : ranksOf([departure.doneAlone(job)].filter(Boolean));
    if (!ranks.length) return null;
    const summary = say(exited.length ? "left" : "done", { who: title(name(ranks)), others: name(ranksOf(victims), "the others") });
    const shown = [...departure.lastLines(job, ranks[0]), ...clean.slice(0, 2), ...victims.slice(0, 2), ...jobs.failures(job.events)];
    return finding(summary, victims[0].entry, ranks, shown, ...LEFT);
  }

  function ranShort(job) {
    const victims = stuck(job);
    const waiting = ranksOf(victims);
    const onlyVictims = waiting.length && [...victims, ...departure.likely(job, "exit")].every(({ rank }) => waiting.includes(rank));
    const counts = onlyVictims ? tallies.short(job, waiting) : [];
    if (!counts.length) return null;
    const summary = say("short", { who: title(name([counts[0].rank])), others: name(waiting) });
    return finding(summary, "uneven_batches", [counts[0].rank], [...counts, ...victims.slice(0, 2)], ...LEFT);
  }

  function departed(job) {
    const printed = departure.printed(job);
    const last = !printed?.telling && departure.quitsAlone(job);
    const left = last ? { line: last, ranks: [last.rank], telling: true } : printed;
    if (!left?.telling) return deadWorker(job) ?? ranShort(job) ?? stoppedEarly(job) ?? unknown(job, left?.line);
    return fromWords(job, left, departure.victimsOf(job));
  }

  const statusOf = ({ fields }) => fields.signal ?? fields.status ?? `code ${fields.code}`;

  const lastLine = (last) => say(last.rank === null ? "unknown_above" : "unknown_last", { who: name([last.rank]), message: brief(last) });

  function fromWords(job, { line, ranks }, victims) {
    const exits = departure.likely(job, "exit");
    const summary = say(String(ranks) === String(line.rank) ? "last_words" : "left_after", { who: title(name(ranks)), message: brief(line) });
    const shown = [line].concat(exits.find((event) => ranks.includes(event.rank)) ?? exits.slice(0, 1), victims.slice(0, 1));
    const found = finding(summary + whatFollowed(victims), line.entry || victims[0]?.entry, ranks, shown, "", say("last_words_advice"));
    return line.entry ? found : { ...found, cause: "" };
  }

  function stoppedEarly(job) {
    const [line, victims] = [departure.stoppedEarly(job), departure.victimsOf(job)];
    const noneStopped = line && RE.new_gloo.test(victims[0].message) && !jobs.spawnStopped(job);
    const ranks = String(ranksOf(victims)) === "1" && noneStopped ? [0] : [];
    return line && finding(say("early", { who: title(name(ranks)), message: brief(line) }) + whatFollowed(victims), victims[0].entry, ranks, [line, victims[0]], ...LEFT);
  }

  function deadWorker(job) {
    const exits = departure.likely(job, "exit").filter(({ fields }) => fields.launcher === "ray");
    const [died, named] = [exits.find(({ entry }) => entry), exits.filter(({ fields }) => fields.pid || fields.rank)];
    if (!died) return null;
    const ranks = ranksOf(named);
    const victims = departure.victimsOf(job).filter(({ rank }) => ![null, ...ranks].includes(rank));
    const summary = say("ray_lost", { who: name(ranks, "a worker") }) + whatFollowed(victims);
    return finding(summary, died.entry, ranks, [died, ...named.slice(0, 2), ...victims.slice(0, 1)]);
  }

  function unknown(job, last) {
    const { events } = job;
    const byRole = ["lost", "exit", "status", "summary"].map((role) => events.filter((e) => e.role === role && e.doubt < HANDLED));
    if (departure.victimsOf(job).length) byRole[0] = departure.victimsOf(job);
    const victims = new Set(ranksOf(byRole[0]));
    if (byRole[1].some((e) => !victims.has(e.rank))) byRole[1] = byRole[1].filter((e) => !victims.has(e.rank));
    if (victims.size && ranksOf(byRole[1]).length) byRole[1] = byRole[1].filter(({ rank }) => rank !== null);
    const [lost, exit] = byRole.slice(0, 2).map(earliest);
    let summary = say("unknown");
    if (lost?.entry === "connection_closed") {
      summary += say("unknown_lost", { who: title(name(ranksOf(byRole[0]))) });
      const left = blame.leftOver(job, byRole[0]);
      if ((job.stated || job.filed.size) && left.length && (!last || last.rank === null)) summary += say("unknown_left", { who: name(left) });
    }
    if (exit && !victims.has(exit.rank)) {
      const of = exit.rank === null ? "" : `, of rank ${exit.rank}`;
      summary += say("unknown_exit", { status: statusOf(exit), of });
      if (exit.place) summary += say("unknown_place", exit);
    }
    const logged = events.filter((e) => e.doubt === HANDLED && !(exit && before(exit, e))).slice(-1);
    if (logged.length) summary += say("unknown_complaint");
    if (last && !logged.some((event) => event.file === last.file && event.line === last.line)) {
      summary += lastLine(last);
    }
    const clearsUp = ({ entry }) => ["job_cancelled", "terminated", "dataloader_worker_died"].includes(entry);
    byRole[3].sort((a, b) => clearsUp(a) - clearsUp(b));
    const firsts = byRole.flatMap((found) => found.slice(0, 1));
    const entry = firsts.find((event) => event.entry && !clearsUp(event))?.entry ?? "";
    const finished = job.records.some((record) => record.finish);
    if (entry === "abort_at_exit" && (finished || !(logged.length || departure.victimsOf(job).length || job.skimmed))) {
      const ranks = ranksOf(byRole[1].filter(({ fields }) => fields.signal === "SIGABRT"));
      return finding(say(finished ? "untidy" : "aborted", { who: name(ranks) }), entry, ranks, firsts);
    }
    const found = finding(summary, entry, [], [...logged, ...(last ? [last] : []), ...firsts], "", say("unknown_advice"));
    return entry === "abort_at_exit" ? found : { ...found, cause: "" };
  }

  const firstExit = window.rbrLogFirstExit(tools, jobs, departure, { finding, extended, departed, fromCause, fromWords, statusOf, stuck, lastLine });

  function attempt(whole, all) {
    const job = { ...whole, events: jobs.withoutConsequences(all, whole) };
    const elsewhere = despiteCaught(job);
    if (elsewhere) return elsewhere;
    const sure = job.events.filter(jobs.isSure);
    let lead = jobs.firstCause(sure, job.events) ?? jobs.nextBest(job.events);
    if (!lead) {
      if (!(lead = departure.logged(job)) && (lead = departure.echoed(job))) job.events.unshift(lead);
      if (!lead) {
        const hang = overheard(job) ?? ranOut(job);
        return [hang ? fromHang(hang) : (leftEarly(job) ?? departed(job))];
      }
      Object.assign(lead, { role: "cause", doubt: LOGGED });
    }
    const gone = firstExit(job, lead);
    if (gone) return [gone];
    if (lead.role === "wait" && jobs.bare(lead)) departure.numbered(job, lead);
    if (lead.role === "wait") return [leftEarly(job) ?? fromWait(job, lead)];
    if (is("ending", "stop")(lead)) return [fromEnding(job, [lead, ...job.events.filter((e) => e.entry === lead.entry)])];
    const port = lead.entry === "infiniband" && fromOmen(job, lead);
    if (port) return [port];
    const [lost] = departure.victimsOf(job);
    if (lost && jobs.bare(lead)) departure.numbered(job, lead, lost);
    const found = [fromCause(job, lead, true)];
    const [taken, blamed] = [new Set([topic(lead)]), new Set(found[0].ranks)];
    for (const event of sure) {
      const apart = blamed.size && event.rank !== null && !blamed.has(event.rank);
      if (!apart || !event.raised || taken.has(topic(event)) || found.length >= MOST_FINDINGS) continue;
      found.push(fromCause(job, event, false));
      taken.add(topic(event));
      for (const rank of found.at(-1).ranks) blamed.add(rank);
    }
    return found;
  }

  function despiteCaught(job) {
    const incidental = blame.besideHang(job);
    const caught = incidental.length ? incidental : blame.outlived(job);
    if (!caught.length) return null;
    const [last, aside] = [caught.at(-1), new Set(caught)];
    const rest = job.events.filter((event) => !aside.has(event));
    const [first, ...others] = attempt(job, rest);
    if (!incidental.length && !first.ranks.length && rest.some(is("wait"))) return null;
    const more = say(incidental.length ? "incidental" : "outlived", { who: name(ranksOf([last])), message: brief(last) });
    return [extended(first, more, last), ...others];
  }

  function diagnose(records) {
    const job = jobs.assemble(records);
    const as = (key, found) => ({ ...found, summary: say(key, found) });
    const firstOf = (events) => attempt({ ...job, records: [] }, events)[0];
    const first = job.earlier.some((event) => event.doubt <= UNCAUGHT) && firstOf(job.earlier);
    if (job.events.length) {
      const found = attempt(job, job.events);
      return { findings: !first ? found : job.chained ? [first, as("later", found[0])] : [...found, as("earlier", first)], warnings: [] };
    }
    const warnings = new Map();
    if (first) warnings.set("an attempt", as("earlier", first));
    if (job.caught.length) warnings.set("an error", as("caught", firstOf(job.caught)));
    const warning = (summary, entry, line) => ({ summary, entry, ranks: [], evidence: [line], cause: "", advice: "" });
    const step = !warnings.size && jobs.lastStep(records);
    if (step) warnings.set("a stop", { ...warning(say("stops"), null, step), advice: say("stops_advice") });
    for (const { name: file, warnings: seen, otherJobs } of records) {
      if (otherJobs) warnings.set("a table", warning(say("other_jobs"), null, { file, ...otherJobs }));
      for (const [entry, [line, text]] of seen) {
        if (!warnings.has(entry)) warnings.set(entry, warning(entries.get(entry).summary, entry, { file, line, text }));
      }
    }
    return { findings: [], warnings: [...warnings.values()] };
  }

  return (logs) => {
    const parts = logs.flatMap(([file, whole]) => tools.parts(file, whole).map(([name, text, before]) => ({ file, name, text, before })));
    const answer = diagnose(parts.map(({ name, text }, i) => read(name, text, logs.length <= MOST_PASTES && i < MOST_PASTES, i < MOST_PASTES)));
    const places = new Map(parts.map((part) => [part.name, part]));
    for (const evidence of [...answer.findings, ...answer.warnings].flatMap((found) => found.evidence)) {
      const { file, before } = places.get(evidence.file);
      Object.assign(evidence, { file, line: evidence.line + before });
    }
    return answer;
  };
};
