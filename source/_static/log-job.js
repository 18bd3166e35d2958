// Which events the job survived, and which one came first: the twin of job.py and causes.py in
// rankbyrank/diagnose/logs/, which give the reasons.
window.rbrLogJob = (tools) => {
  "use strict";

  const { DATA, RE, most } = tools;
  const [NONE, UNCAUGHT, LOGGED, HANDLED] = [0, 1, 2, 3];
  const SIGNALS = new Map(
    Object.entries(DATA.signals).flatMap(([number, signal]) => [number, ...signal.names].map((name) => [name, signal])),
  );
  const { assign, is, isBroken, source, isWorld } = window.rbrLogRanks(tools);
  const [ray, dropEpilogue] = [window.rbrLogRay(tools), window.rbrLogEpilogue(tools, is, isBroken)];
  const UNITS = [0, 31, 24, 60, 60];
  const time = (event) => RE.time.exec(event.text)?.slice(1).reduce((sum, part, i) => sum * UNITS[i] + +part, 0) ?? 0;
  const origin = ({ place, message }) => `${place}\n${message.split(":")[0]}`;
  const bare = ({ rank, labels }) => rank === null && Object.keys(labels).every((name) => ["node", "task"].includes(name));
  const attempts = window.rbrLogAttempts(tools, is, source, time, origin, isBroken);
  const { survivedAll, shared, straysOf, habitual, isProbe, ignoredOf, tidiedUp, onlySamples, finishedAnyway } = window.rbrLogCaught(tools, is, origin, source, bare, isBroken, attempts.ranToEnd);
  const [since, by] = ["since", "by"].map((bound) => (event) => event[bound] || time(event));
  const before = (a, b) => (a.file === b.file ? a.line < b.line : 0 < by(a) && by(a) < since(b));
  const earliest = (events) => events.reduce((first, event) => (!first || before(event, first) ? event : first), null);
  const ranksOf = (events) => [...new Set(events.map((e) => e.rank).filter((r) => r !== null))].sort((a, b) => a - b);

  function ranksBesides(job, events) {
    if (job.skimmed) return [];
    const taken = new Set(ranksOf(events));
    return Array.from({ length: job.world }, (_, rank) => rank).filter((rank) => !taken.has(rank));
  }

  const failures = (events) => events.filter((event) => event.fields.launcher === "torchrun");
  const stoppedSome = (job) => job.launched.some(is("closed"));

  const spawned = (job) => job.events.some(({ message }) => RE.spawn_wrapper.test(message));
  const process = (event) => `${source(event)}\n${event.fields.pid}`;

  function stoppedInTable(events) {
    const reported = new Set(failures(events).map(process));
    const rows = events.filter(({ fields }) => fields.launcher === "table" && fields.pid && fields.code);
    const last = new Map(rows.filter(({ fields }) => fields.code !== "-15").map((event) => [source(event), event.line]));
    return rows.filter((e) => e.fields.code === "-15" && e.line < last.get(source(e)) && !reported.has(process(e)));
  }

  function boundTimes(events) {
    for (const [bound, ordered] of [["since", events], ["by", [...events].reverse()]]) {
      const nearest = new Map();
      for (const event of ordered) {
        event[bound] = time(event) || (nearest.get(source(event)) ?? 0);
        nearest.set(source(event), event[bound]);
      }
    }
  }

  function readSignals(events) {
    const closed = new Set(events.filter(is("closed")).map(process));
    const failed = failures(events).filter((event) => event.fields.code !== "-15");
    const crashes = new Set(failed.map((event) => event.fields.code).filter((code) => code < 0 && code !== "-9"));
    for (const event of [...failed, ...events.filter((e) => crashes.has(e.fields.code))]) closed.delete(process(event));
    for (const event of stoppedInTable(events)) closed.add(process(event));
    for (const event of events.filter(is("exit", "signal"))) {
      const given = +(event.fields.code ?? 0);
      const code = given > 240 && given <= 250 ? given - 256 : given;
      const signal = SIGNALS.get(event.fields.signal ?? String(code < 0 ? -code : code - 128));
      if (signal) event.fields.signal = signal.names[0];
      const entry = signal?.entry || (event.role === "signal" ? "terminated" : "");
      if (event.fields.code === "0" || closed.has(process(event))) event.role = "closed";
      else if (entry) [event.role, event.entry] = [DATA.roles[entry], entry];
    }
  }

  function withoutCopies(logs) {
    const [seen, copies] = [new Set(), new Set()];
    for (const [record, events] of [...logs].sort((a, b) => b[1].length - a[1].length)) {
      if (events.every((e) => seen.has(e.text)) && events.some((e) => time(e) && e.fields.pid)) copies.add(record);
      for (const event of events) seen.add(event.text);
    }
    return logs.map(([record, events]) => [record, copies.has(record) ? [] : events]);
  }

  function withoutQuotes(logs) {
    const known = new Set(logs.flatMap(([, events]) => events.filter((e) => e.raised && e.rank !== null).map((e) => e.message)));
    return logs.map(([record, events]) => {
      const quotes = events.some(({ message }) => RE.quotes_task.test(message));
      return [record, events.filter((e) => !(quotes && e.rank === null && known.has(e.message)))];
    });
  }

  function endedWellOf(logs) {
    const stem = ({ name }) => name.replace(RE.stream, "");
    const outputs = new Map(logs.filter(([, events]) => !events.length).map(([record]) => [stem(record), record]));
    const apart = logs.filter(([record, events]) => events.length && !record.progress && outputs.has(stem(record)));
    return new Set(apart.filter(([record]) => attempts.ranToEnd(outputs.get(stem(record)))).map(([{ name }]) => name));
  }

  function lastErrors(records, passed) {
    const steps = new Map(records.map(({ name, progress }) => [name, progress]));
    return passed.filter((e) => e.role === "cause" && e.doubt === LOGGED && e.progress === steps.get(e.file));
  }

  function assemble(records) {
    const whole = withoutCopies(records.map((record) => [record, ray.unfold(record.events())]));
    const everything = whole.flatMap(([, events]) => events);
    const size = assign(records, everything);
    const logs = withoutQuotes(whole);
    boundTimes(everything);
    readSignals(everything);
    dropEpilogue(logs);
    const attempt = (record) => +(RE.file_local.exec(record.name)?.[1] ?? NaN);
    const last = most(records.filter((record) => record.progress >= 2 && attempt(record)).map(attempt));
    const rerun = records.some(({ name, progress }) => progress >= 2 && !RE.file_previous.test(name));
    const isOld = (record) => attempt(record) < last || (rerun && RE.file_previous.test(record.name));
    const again = records.some(isOld) || logs.some(([record, all]) => !all.length && attempts.picksUp(record));
    const finished = new Set(records.filter((record) => record.finish).map(({ name }) => name.replace(RE.stream, "")));
    const endedWell = endedWellOf(logs);
    const completed = records.some((record) => record.completed);
    let [events, earlier, passed, caught, chained] = [[], [], [], [], false];
    for (const [record, all] of logs) {
      const ignored = ignoredOf(record, all);
      const own = all.filter((event) => !is(...tools.FACTS)(event) && !ignored.has(event));
      if (tidiedUp(record, own, completed) || finishedAnyway(record, own, finished)) continue;
      const [start, kept] = [attempts.lastStart(record, own, all, again || endedWell.has(record.name)), new Set(attempts.unsurvived(record, own))];
      if (onlySamples(record, [...kept])) continue;
      chained ||= start.chained;
      for (const event of habitual(own, kept)) kept.delete(event);
      for (const event of own) {
        const old = event.line <= start.line || isOld(record);
        if (kept.has(event)) (old ? earlier : events).push(event);
        else if (!old) passed.push(event);
      }
    }
    const probed = isProbe(records, passed);
    events = events.filter((event) => !probed(event));
    const byAll = shared(records, everything, passed, events);
    const overtaken = byAll ? [] : attempts.overtaken(passed, events);
    events = overtaken.concat(events);
    const excused = survivedAll(records, everything, events, byAll, endedWell);
    if (excused) [events, caught] = [[], excused.length ? excused : lastErrors(records, passed)];
    const strays = new Set(straysOf(events));
    events = events.filter((event) => !strays.has(event));
    const launched = everything.filter((e) => is("closed", "agent")(e) || ["torchrun", "table"].includes(e.fields.launcher));
    const fatal = new Set(events.filter((event) => event.doubt < HANDLED));
    const survived = everything.filter((event) => is("cause", "warning")(event) && !fatal.has(event));
    const skimmed = records.some((record) => record.skimmed) || ray.hidesVictims(events);
    const mixed = earlier.length ? { launched: [], survived: [] } : null;
    return { events, earlier, chained, skimmed, launched, nodes: everything.filter(is("node")), survived, overtaken, caught, records, ...size, ...mixed };
  }

  // ---- Causes and consequences.

  function isSure({ role, entry, raised, doubt }) {
    const known = DATA.heralds.includes(entry) || (raised && entry);
    if (role === "cause") return doubt <= UNCAUGHT || (doubt === LOGGED && known);
    return role === "ending" && doubt <= LOGGED;
  }

  function nextStageOf(events, world) {
    const [exits, victims] = [events.filter((e) => e.role === "exit" && e.doubt === NONE), events.filter(is("wait", "lost"))];
    if (!victims.some((e) => e.labels.rank) && !(victims.length && world > 1 && ranksOf(exits).length >= world)) return new Set();
    const ends = new Map(exits.map((event) => [event.file, event.line]));
    const errors = events.filter((e) => e.role === "cause" && e.raised && e.place && !Object.keys(e.labels).length);
    return new Set(errors.filter((event) => ends.get(event.file) < event.line));
  }

  function afterRestart(events) {
    const [end] = failures(events);
    if (!end || end.rank === null) return [];
    const raised = events.filter((e) => e.raised && tools.prefixed(e) && source(e) === source(end));
    const failed = raised.some((e) => e.rank === end.rank && e.role === "symptom" && e.line < end.line);
    const later = raised.filter((event) => event.line > end.line);
    return failed && ranksOf(later).includes(end.rank) ? later : [];
  }

  function inHandlers(events, launched) {
    const [kill] = failures(events);
    const stop = kill && earliest(launched.filter((e) => e.role === "closed" && source(e) === source(kill)));
    const between = (event) => source(event) === source(stop) && stop.line < event.line && event.line < kill.line;
    const others = stop ? events.filter((e) => e.raised && ![null, kill.rank].includes(e.rank) && between(e)) : [];
    return others.filter((event) => kill.role === "cause" || event.entry === "dataloader_worker_died");
  }

  function seemsEarlier(trouble, ending) {
    const outlasted = trouble.role === "wait" && RE.gloo.test(trouble.text);
    return trouble.file !== ending.file && !before(ending, trouble) && (outlasted || !ending.since);
  }

  const mayFollow = ({ role, fields, message }) => role === "cause" && ((fields.signal === "SIGKILL" && !fields.launcher) || RE.signalled.test(message));

  function withoutConsequences(all, { world, launched }) {
    const lsf = all.some((e) => e.fields.launcher === "lsf");
    const events = all.map((e) => (lsf && e.entry === "interrupted" ? { ...e, role: "stop" } : e));
    const first = (...roles) => earliest(events.filter((e) => roles.includes(e.role) && e.doubt < HANDLED));
    const [ending, stop, exit, wait] = ["ending", "stop", "exit", "wait"].map((role) => first(role));
    const [trouble, gone] = [first("wait", "symptom"), first("wait", "lost")];
    const timedOut = new Map(events.filter((e) => e.role === "wait" && e.rank !== null).reverse().map((e) => [e.rank, e]));
    const sweptUp = earliest(events.filter((e) => e.fields.trait === "sweeps"));
    const own = new Map(events.filter((e) => e.doubt < HANDLED).reverse().map((e) => [`${e.role} ${e.file}`, e]));
    const outOfMemory = events.some((e) => e.entry === "exit_code_9" && !e.fields.signal);
    const late = new Set([...nextStageOf(events, world), ...inHandlers(events, launched), ...afterRestart(events)]);
    const quoted = earliest(events.filter((e) => e.raised && e.labels.local));
    const errors = events.filter((e) => e.role === "cause" && e.raised && timedOut.has(e.rank));
    const kind = (event) => event.entry || origin(event);
    const aftermath = new Set(errors.filter((e) => before(timedOut.get(e.rank), e) && (e.entry || e.place)).map(kind));

    function follows(event) {
      const after = (other) => other && before(other, event);
      const [ownWait, killed] = [timedOut.get(event.rank), event.role === "cause" && event.fields.signal];
      const ended = after(ending) || after(own.get(`ending ${event.file}`));
      const stopped = after(stop) || after(own.get(`stop ${event.file}`));
      if (event.role === "exit" && event.fields.launcher === "record") return gone;
      if (late.has(event) || (event.entry === "job_cancelled" && outOfMemory)) return true;
      if (event.entry === "exit_code_9" && !killed) return ended && ending.entry !== "job_cancelled";
      if (event.entry === "node_failure") return false;
      if (event.role === "ending") return after(trouble) || (trouble && seemsEarlier(trouble, event));
      if (ended || (event.role === "stop" && (after(exit) || after(trouble)))) return true;
      if (ending && mayFollow(event) && !before(event, ending)) return true;
      if (wait && event.message.includes("inconsistent 0 params")) return true;
      if (DATA.sequels.includes(event.entry)) return after(gone) || stopped;
      if (killed) return ((stopped || after(sweptUp)) && !event.fields.launcher) || after(ownWait) || (event.rank === null && after(wait));
      if (event.role === "cause" && aftermath.has(kind(event)) && after(wait)) return true;
      if (event.role === "cause" && event.raised) {
        if (bare(event) && after(exit) && RE.relays.test(event.message)) return true;
        if (quoted && RE.textless.test(event.message) && before(event, quoted)) return true;
        return after(ownWait) || (event.doubt !== UNCAUGHT && stopped);
      }
      return is("wait", "symptom")(event) && stopped;
    }
    return events.map((event) => (follows(event) && event.role !== "lost" ? { ...event, role: "summary" } : event));
  }

  function firstCause(sure, events) {
    const lead = earliest(sure.filter(is("cause"))) ?? earliest(sure);
    if (lead?.role !== "cause") return lead;
    const raised = sure.filter((event) => event.raised);
    if (RE.unwritten.test(lead.message)) {
      const missing = ranksOf(raised.filter((event) => origin(event) === origin(lead)));
      const others = raised.filter((e) => origin(e) !== origin(lead) && !missing.includes(e.rank));
      if (missing.length > 1 && ranksOf(others).length === 1 && others[0].rank !== null) return others[0];
    }
    if (!lead.raised) return (lead.fields.signal && raised.find((e) => e.file !== lead.file && !before(lead, e))) || lead;
    if (new Set(raised.map(source)).size === 1) return lead;
    if (raised.every((event) => event.by)) return raised.reduce((a, b) => (b.by < a.by ? b : a));
    const gone = failures(events).length === 1 ? ranksOf(failures(events)) : [];
    const firstOut = raised.find((e) => gone.includes(e.rank) && e.file !== lead.file);
    return firstOut && ![null, ...gone].includes(lead.rank) ? firstOut : lead;
  }

  function unordered(job, lead, role) {
    const others = job.events.filter((e) => e.role === role && e.doubt < HANDLED && e.entry !== "node_failure");
    return others.every((event) => event.file !== lead.file && !before(lead, event)) ? earliest(others) : null;
  }

  const tagsOf = (job) => new Set(job.records.flatMap(tools.lastRows).map(({ text }) => tools.tag(text)).filter((tag) => tag !== null));
  const spawnStopped = (job) => job.records.reduce((n, { tail }) => n + tail.split(RE.spawn_stops).length - 1, 0);

  function nextBest(events) {
    const likely = events.filter((event) => event.doubt < HANDLED);
    const [symptoms, waits, stops] = ["symptom", "wait", "stop"].map((role) => likely.filter(is(role)));
    const errors = likely.filter((e) => e.role === "cause" && (e.entry || !stops.length));
    const [causes, foreign] = [false, true].map((theirs) => errors.filter((e) => RE.bystander.test(e.text) === theirs));
    const narrow = (event) => !DATA.general.includes(event.entry);
    const workers = symptoms.filter(({ entry }) => entry === "dataloader_worker_died").slice(0, 1);
    const tiers = [
      ...[causes.filter((e) => e.entry), causes.slice(-1), workers.filter((e) => !symptoms.some((other) => before(other, e))), symptoms.filter(narrow), symptoms],
      ...[waits.filter((e) => RE.joined.test(e.message)), waits.filter(narrow), waits, stops.filter((e) => e.entry !== "terminated"), stops, foreign],
      likely.filter((e) => e.raised && RE.passes_on.test(e.message)),
    ];
    return tiers.map(earliest).find(Boolean);
  }

  return { assemble, lastStep: attempts.lastStep, isSure, withoutConsequences, firstCause, unordered, nextBest, is, before, earliest, ranksOf, ranksBesides, failures, tagsOf, stoppedSome, spawnStopped, spawned, isWorld, source, time, origin, bare };
};
