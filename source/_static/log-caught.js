// Other signs than steps that a job got over the errors that it printed: the twin of caught.py in
// rankbyrank/diagnose/logs/, which gives the reasons.
window.rbrLogCaught = (tools, is, origin, source, bare, isBroken, ranToEnd) => {
  "use strict";

  const [{ RE }, loops] = [tools, window.rbrLogLoops(tools)];
  const [SAID, NEAR, LONGEST_PART, WHOLE_RUN] = [3, 12, 60, 5];
  const [NONE, UNCAUGHT, LOGGED, HANDLED] = [0, 1, 2, 3];

  const readsLikeLog = (row) => [0, 1, 2].some((most) => RE.logged.test(row.slice(tools.prefix(row, most).end).slice(0, 100)));

  const endsARank = (event) => tools.prefixed(event) || event.delayed || isBroken(event);

  const launchedIn = (everything) => new Set(everything.filter(is("agent")).map((event) => event.file));

  function unreported(others, everything, errors) {
    const launched = launchedIn(everything);
    const watched = (file) => launched.has(file) || (launched.size && RE.file_local.test(file));
    const printed = (e) => e.role === "cause" && !e.delayed && !e.progress && watched(e.file);
    return errors.every(printed) && others.some((record) => record.progress >= 2);
  }

  const saidAfter = (record, line) => loops.untroubled(record).filter(({ number, text }) => number > line && RE.words.test(text));

  function goesOn(record, errors) {
    if (errors.some(endsARank)) return false;
    if (record.progress && errors.every(tools.ofLibrary)) {
      const aside = errors.every((event) => event.threaded) && ranToEnd(record);
      if (aside || logsOn(record, errors.at(-1))) return true;
    }
    const said = saidAfter(record, tools.most(errors.map((event) => event.line))).map(({ text }) => text);
    if (errors.every((event) => RE.bystander.test(event.text)) && said.length >= SAID) return true;
    if (!errors.some((event) => event.role === "cause" || (event.role === "symptom" && !event.raised))) return false;
    const closed = said.length && (RE.over.test(said.at(-1)) || RE.results.test(said.at(-1)));
    if (record.progress && closed && errors.every(is("cause"))) return true;
    const optional = errors.every((event) => RE.routine.test(event.message) && !event.place);
    const work = said.filter((text) => RE.work.test(text));
    return (optional && said.some((text) => RE.begins.test(text))) || loops.countsUp(work) || loops.reachesTotal(work);
  }

  function wereExtras({ finish }, errors, notices) {
    const count = (key) => new Set(errors.map(key)).size;
    if (count(origin) === 1 && count((event) => event.progress) > 1 && errors[0].place) return true;
    const said = notices.filter(({ line }) => finish < line && line < errors[0].line);
    const optional = ({ message }) => RE.optional.test(message);
    return (said.some(optional) || errors.every(optional)) && 0 < finish && finish < errors.at(-1).line;
  }

  function shared(records, everything, passed, events) {
    const errors = events.filter((event) => event.doubt < HANDLED);
    const survived = new Set(passed.filter((event) => event.place).map(origin));
    if (errors.some((e) => tools.prefixed(e) || e.role !== "cause" || !survived.has(origin(e)))) return false;
    const launched = launchedIn(everything);
    const watched = errors.every((e) => launched.has(e.file) && !e.delayed && !e.threaded && e.doubt === LOGGED);
    return inAll(records, errors, (record, own) => logsOn(record, own.at(-1), watched));
  }

  function logsOn(record, error, watched = false) {
    const rows = saidAfter(record, error.line).map(({ row }) => row).filter(readsLikeLog);
    const quits = rows.some((row) => RE.winds_up.test(row) || RE.quits.test(row));
    return rows.length ? !record.progress || (error.doubt === LOGGED && !quits) : watched;
  }

  function worksOn(record, errors) {
    const [first, last] = [errors.reduce((a, b) => (b.line < a.line ? b : a)), errors.reduce((a, b) => (b.line > a.line ? b : a))];
    const work = saidAfter(record, first.line)
      .filter(({ text }) => !RE.winds_up.test(text) && !RE.quits.test(text))
      .filter(({ number, row }) => readsLikeLog(row) || !errors.some(({ line }) => line <= number && number <= line + NEAR))
      .map(({ number }) => number);
    const twins = errors.filter((event) => event !== last && origin(event) === origin(last)).map(({ line }) => line);
    const alike = twins.length ? !work.some((number) => twins.some((line) => line < number) && number < last.line) : last.copies > 1;
    return work.length >= 2 && work.at(-1) > last.line && !alike;
  }

  const own = (record, errors) => errors.filter((event) => event.file === record.name);
  const inAll = (records, errors, holds) => records.every((record) => !own(record, errors).length || holds(record, own(record, errors)));

  function gotOver(records, everything, errors) {
    const others = records.filter((record) => !own(record, errors).length);
    return unreported(others, everything, errors) || inAll(records, errors, goesOn);
  }

  function wasWatched(records, everything, errors) {
    const launches = new Map(everything.filter(is("agent")).map((event) => [event.file, event.line]));
    const finishes = new Map(records.map(({ name, finish }) => [name, finish]));
    const outlived = ({ fields, line, file }) => fields.own && line < finishes.get(file);
    const ended = (e) => (e.doubt === NONE || (e.doubt === UNCAUGHT && e.entry)) && !outlived(e);
    const printed = (e) => e.role === "cause" && !tools.prefixed(e) && !ended(e) && !e.delayed && !e.threaded && launches.get(e.file) < e.line;
    const grave = everything.some((event) => event.role === "complaint" && RE.grave.test(event.text));
    const notices = everything.filter(is("complaint"));
    const goneOn = (record, errors) => worksOn(record, errors) || wereExtras(record, errors, own(record, notices));
    return errors.every(printed) && !grave && inAll(records, errors, goneOn);
  }

  function wereAfterwards(records, errors) {
    const areLater = (record, own) => record.progress && own.every(({ progress }) => progress === record.progress) && own[0].line > tools.finishes(record)[0];
    const printed = (e) => e.role === "cause" && e.raised && bare(e) && e.doubt !== NONE;
    return records.some(({ completed }) => completed) && errors.every(printed) && inAll(records, errors, areLater);
  }

  function peerFinished(records, everything, errors) {
    const launched = launchedIn(everything);
    const printed = (e) => e.role === "cause" && e.doubt !== NONE && !endsARank(e) && !RE.fatal.test(e.notice ?? "");
    const ours = (e) => e.rank !== null || launched.has(e.file) || RE.handled.test(e.notice ?? "");
    const troubled = new Set(errors.map(({ file }) => file.replace(RE.stream, "")));
    const stepping = records.filter((record) => record.progress);
    const apart = !stepping.some(({ name }) => troubled.has(name.replace(RE.stream, "")));
    return errors.every((e) => printed(e) && ours(e) && e.rank !== 0) && apart && stepping.some(ranToEnd);
  }

  function survivedAll(records, everything, events, byAll, endedWell) {
    const errors = events.filter((event) => event.doubt < HANDLED);
    if (errors.every((event) => event.doubt === LOGGED)) {
      const troubled = new Set(errors.map((event) => event.file));
      const finished = records.some((record) => record.finish && !troubled.has(record.name));
      const done = !errors.length || (finished && !errors.some(isBroken));
      const outrun = errors.every((e) => endedWell.has(e.file) && !endsARank(e));
      if (done || outrun || gotOver(records, everything, errors)) return errors.filter(is("cause"));
    }
    const wentOn = byAll || wasWatched(records, everything, errors) || wereData(records, errors) || wereAfterwards(records, errors);
    return wentOn || peerFinished(records, everything, errors) ? errors : null;
  }

  // ---- The twin of excuses.py.

  function straysOf(events) {
    const errors = events.filter((e) => e.role === "cause" && e.raised && e.place && e.doubt <= LOGGED);
    const first = events.find((event) => event.fields.launcher === "torchrun");
    const fatal = first && errors.find((event) => event.rank === first.rank && tools.prefixed(event));
    if (!fatal || RE.relays.test(fatal.message)) return [];
    const unclaimed = errors.filter((e) => bare(e) && !e.threaded && e.doubt === UNCAUGHT);
    return unclaimed.filter((e) => source(e) === source(fatal) && e.line < fatal.line);
  }

  function habitual(events, kept) {
    const [passed, unsurvived] = [events.filter((event) => !kept.has(event)), [...kept]];
    if (!unsurvived.some((e) => e.doubt === NONE || isBroken(e)) || passed.some(isBroken)) return [];
    const weighty = (e) => e.entry || tools.prefixed(e) || e.threaded || e.delayed || RE.fatal.test(e.notice ?? "");
    const incidental = (e) => e.role === "cause" && e.raised && !weighty(e);
    const site = ({ doubt, place }) => `${doubt} ${RE.temporary.test(place) ? "tmp" : place}`;
    const kinds = new Map();
    for (const e of passed.filter(incidental)) kinds.set(site(e), (kinds.get(site(e)) ?? new Set()).add(e.message.split(":")[0]));
    return unsurvived.filter((e) => incidental(e) && kinds.get(site(e))?.size > 1);
  }

  function isProbe(records, passed) {
    const quiet = new Set(records.filter(({ progress }) => !progress).map(({ name }) => name));
    const wording = ({ place, message }) => `${place}\n${tools.letters(message)}`;
    const early = new Set(passed.filter((e) => !e.progress && !quiet.has(e.file)).map(wording));
    return (e) => e.role === "cause" && e.doubt === LOGGED && quiet.has(e.file) && !tools.prefixed(e) && !e.delayed && early.has(wording(e));
  }

  function tidiedUp(record, events, completed) {
    const cancel = completed && events.find((e) => e.doubt < LOGGED && e.fields.launcher === "step");
    const after = events.filter((e) => e.doubt < LOGGED && !(cancel && cancel.line < e.line && e.fields.signal === "SIGKILL"));
    const cancelled = after.some((e) => e.fields.launcher === "step") || (after.length && after.every((e) => e.fields.launcher === "shell"));
    const isAbove = (number) => number < after[0].line && after[0].line <= number + 5;
    return cancelled && after.every((e) => is("stop", "summary")(e) && !e.raised) && (completed || tools.finishes(record).some(isAbove));
  }

  function wereData(records, errors) {
    const formal = ({ text, message }) => tools.strip(text.slice(tools.prefix(text).end)).startsWith(message.slice(0, 12)) || RE.reporter.test(text);
    const isReport = (e) => e.doubt === NONE && (formal(e) || ["rank", "local", "task", "pid", "code"].some((name) => e.fields[name]));
    const finished = (record, event) => record.finish > event.line && record.progress - event.progress >= WHOLE_RUN;
    return inAll(records, errors, (record, own) => own.every((e) => !tools.prefixed(e) && finished(record, e) && !isReport(e)));
  }

  function ignoredOf(record, events) {
    const errors = events.filter((e) => [UNCAUGHT, LOGGED].includes(e.doubt) && !tools.prefixed(e) && (e.raised || !e.message));
    let last = [];
    for (const row of errors.length && RE.ignored.test(record.tail) ? tools.lastRows(record) : []) {
      if (RE.ignored.test(row.text) || (last.length && !tools.isStep(record, row))) last.push(row);
      else last = [];
    }
    const count = (regex) => last.map(({ text }) => text).join("\n").match(new RegExp(regex, "g"))?.length ?? 0;
    const raised = last.filter(({ text }) => RE.exception.test(text.slice(tools.prefix(text).end))).length;
    const matched = last.length && count(RE.ignored) + count(RE.link) >= Math.max(raised, count(RE.header));
    return new Set(errors.filter(({ line }) => matched && line > last[0].number));
  }

  function onlySamples(record, events) {
    const errors = events.filter((event) => event.doubt < HANDLED);
    if (!errors.length || errors.some((event) => tools.prefixed(event) || event.fields.pid)) return false;
    const [parts, wentOn] = [[], record.progress - errors.at(-1).progress >= 2];
    let start = 0;
    for (const row of tools.lastRows(record)) {
      const part = RE.sample_part.test(row.text.slice(tools.prefix(row.text).end));
      if (!part && !tools.isStep(record, row)) continue;
      if (start && row.number - start <= LONGEST_PART && (part || wentOn)) parts.push([start, row.number]);
      start = part ? row.number : 0;
    }
    const filled = parts.filter(([from, to]) => errors.some(({ line }) => from <= line && line < to));
    const several = record.progress || record.finish || parts.length > 1;
    return several && filled.length === errors.length;
  }

  function finishedAnyway({ name, finish }, events, finished) {
    const own = RE.file_local.test(name) && finished.has(name.replace(RE.stream, ""));
    return own && !finish && events.every((e) => e.raised && e.doubt !== NONE && !tools.prefixed(e));
  }

  return { survivedAll, shared, straysOf, habitual, isProbe, ignoredOf, tidiedUp, onlySamples, finishedAnyway };
};
