// Where a log's last attempt starts, and which errors the job got over: the twin of attempts.py in
// rankbyrank/diagnose/logs/, which gives the reasons.
window.rbrLogAttempts = (tools, is, source, time, origin, isBroken) => {
  "use strict";

  const [NONE, UNCAUGHT, LOGGED, HANDLED, PAUSE, SAID_AGAIN, BARS] = [0, 1, 2, 3, 60, 5, 2];
  const { isStep } = tools;

  const lastStepOf = (record) => (record.stepRow ??= tools.lastRows(record).findLast((row) => isStep(record, row) && (tools.RE.out_of.test(row.text) || !tools.RE.sums_up.test(row.text)))?.text ?? "");

  function wentOn(record, line, progress, until) {
    if (until) return [until.progress - progress, false];
    const [steps, finished] = [record.progress - progress, record.finish > line];
    return [finished && steps <= BARS && tools.RE.bar_alone.test(lastStepOf(record)) ? 0 : steps, finished];
  }

  function nextFailures(events) {
    const following = [];
    for (let i = events.length - 1, failure = null; i >= 0; i--) {
      following.push(failure);
      if (events[i].doubt === NONE) failure = events[i];
    }
    return following.reverse();
  }

  function resumed(record, events) {
    const [line, progress] = record.restart;
    const until = events.find((event) => event.line > line && event.doubt === NONE);
    const [steps, finished] = wentOn(record, line, progress, until);
    const ended = events.some((event) => event.line < line && event.doubt === NONE);
    const alike = record.resumed >= line && (ended || !failsOn(events, line));
    return steps >= 2 && (finished || (until && ended) || alike) ? line : 0;
  }

  function failsOn(events, line) {
    const earlier = new Set(events.filter((event) => event.line < line).map(origin));
    const later = events.filter((event) => event.line > line && event.doubt < HANDLED);
    return later.length && later.every((event) => !is("cause", "ending")(event) || earlier.has(origin(event)));
  }

  function restarted(record, events) {
    const following = nextFailures(events);
    const wentAgain = (event, i) => {
      const until = following[i];
      const [steps, finished] = wentOn(record, event.line, event.progress, until);
      const gaveUp = until && (until.role === "summary" || until.fields.launcher === "table");
      return event.fields.launcher === "torchrun" && steps >= (finished ? 1 : 2) && !gaveUp;
    };
    const last = events.findLast((event) => event.doubt < HANDLED);
    if (last?.fields.launcher === "torchrun" && startsOver(record, last.line)) return last.line;
    return events.findLast(wentAgain)?.line ?? 0;
  }

  function startsOver(record, line) {
    const rows = tools.lastRows(record).filter(({ text }) => tools.RE.words.test(text) && !tools.RE.not_script.test(text));
    const [before, after] = [rows.filter(({ number }) => number < line), rows.filter(({ number }) => number > line)];
    return after.length >= SAID_AGAIN && before.some(({ text }) => tools.letters(text) === tools.letters(after[0].text));
  }

  function requeued(record, events) {
    if (!events.some((event) => event.entry === "preempted")) return 0;
    const last = events.findLast((event) => event.doubt === NONE) ?? events.at(-1);
    const [steps, finished] = wentOn(record, last.line, last.progress, null);
    return finished && steps >= 3 ? last.line : 0;
  }

  function untimed(launch, events, end) {
    const after = events.filter((e) => e.line > launch.line && e.doubt < HANDLED);
    const before = new Set(events.filter((e) => e.line < launch.line && e.rank !== null).map((e) => e.rank));
    return after.length && !after.some((event) => before.has(event.rank)) ? 0 : time(after.find(time) ?? end);
  }

  function prepared(record, events, everything) {
    const sure = events.filter((event) => event.doubt <= UNCAUGHT);
    const last = sure.at(-1);
    if (!last || 2 * last.progress >= record.progress) return 0;
    const launched = everything.some((e) => is("agent", "node")(e) && e.line > last.line);
    const aside = record.completed && !sure.some(({ raised }) => raised) && atTotal(record);
    return ((launched && !last.progress) || aside) && ranToEnd(record) ? last.line : 0;
  }

  function relaunched(record, events, everything) {
    const launch = everything.findLast(is("agent", "node"));
    const end = launch && events.findLast((e) => e.line < launch.line && source(e) === source(launch) && e.doubt === NONE && time(e));
    const began = end && (time(launch) || untimed(launch, events, end));
    if (!began || began < time(end)) return null;
    const [paused, sameSteps] = [began - time(end) >= PAUSE, record.resumed >= launch.line];
    const failed = events.some((event) => event.line > launch.line && event.doubt === NONE);
    return failed || sameSteps || (paused && !launch.progress) ? { line: launch.line, chained: !(paused || sameSteps) } : null;
  }

  function lastStart(record, events, everything, again) {
    const last = events.findLast((event) => event.doubt < HANDLED);
    const reported = again && last?.fields.launcher === "torchrun" ? last.line : 0;
    const line = Math.max(resumed(record, events), restarted(record, events), requeued(record, events), prepared(record, events, everything), reported);
    const launch = relaunched(record, events, everything);
    return launch?.line >= line ? launch : { line, chained: false };
  }

  const picksUp = ({ restart: [line, before], resumed, progress }) => line && line <= resumed && progress - before >= 2;

  const UNDER_WAY = 5;

  function lastStep(records) {
    if (records.some((record) => record.finish || record.completed || ranToEnd(record))) return null;
    if (records.reduce((steps, { progress }) => steps + progress, 0) < UNDER_WAY) return null;
    const ends = records.filter(({ progress }) => progress >= 2).map((record) => [record, tools.lastRows(record).findLast(({ text }) => text.trim())]);
    if (!ends.length || !ends.every(([record, row]) => row && isStep(record, row) && !tools.RE.sums_up.test(row.text))) return null;
    const [[{ name: file }, { number, text }]] = ends;
    return { file, line: number, text: tools.quote(text) };
  }

  const ranToEnd = (record) => record.progress >= 2 && Boolean(record.finish || atTotal(record));

  function atTotal(record) {
    const { not_count: notCount, out_of: outOf } = tools.RE;
    const totals = [...lastStepOf(record).replace(notCount, "").matchAll(new RegExp(outOf, "g"))];
    return totals.length > 0 && totals.every(([, count, total]) => +count === +total && total > 1);
  }

  function unsurvived(record, events) {
    const following = nextFailures(events);
    const stretch = (i) => `${events[i].rank} ${following[i]?.line}`;
    const lastRaised = new Map(events.flatMap((e, i) => (e.raised && e.doubt <= UNCAUGHT ? [[stretch(i), e]] : [])));
    const familiar = new Set();
    let routine = false;
    const failed = events.findLast((event) => (isBroken(event) && event.doubt < HANDLED) || isUncaught(event))?.line ?? 0;
    return events.filter((event, i) => {
      const [steps, finished] = wentOn(record, event.line, event.progress, following[i]);
      if (event.doubt >= LOGGED) {
        const kind = event.place ? origin(event) : "";
        const enough = following[i] ? (event.delayed ? 50 : 2) : event.raised && familiar.has(kind) ? 1 : 2;
        const survived = steps >= enough || (finished && (steps > 0 || (event.line > failed && event.role !== "exit")));
        if (survived && event.raised) familiar.add(kind);
        return !survived;
      }
      if (event.doubt === NONE) return true;
      if (!tools.prefixed(event)) {
        const survived = steps >= (finished || (routine && !following[i]) ? 1 : 3);
        routine ||= survived;
        return !survived;
      }
      const again = (lastRaised.get(stretch(i)) ?? event).progress - event.progress;
      return !(steps >= (finished ? 1 : 50) || (0 < again && again <= steps));
    });
  }

  const isUncaught = (event) => event.raised && event.doubt === UNCAUGHT && event.role !== "summary";

  function overtaken(passed, now) {
    const likely = now.filter((event) => event.doubt < HANDLED);
    const count = (key) => new Set(passed.filter(isUncaught).map(key)).size;
    if (count((e) => `${e.progress} ${e.file}`) !== count((e) => e.file)) return [];
    const alive = new Set(likely.filter((e) => e.role !== "exit" && e.rank !== null).map((e) => e.rank));
    const errors = passed.filter((event) => isUncaught(event) && !alive.has(event.rank));
    if (likely.some(is("cause", "ending"))) {
      const fatal = new Set(likely.filter((event) => isUncaught(event) && event.place).map(origin));
      return errors.filter((event) => fatal.has(origin(event)));
    }
    const crashed = new Set(likely.filter((e) => e.role === "exit" && !e.fields.signal).map((e) => e.rank));
    const fits = crashed.size && (crashed.has(null) || errors.some(({ rank }) => rank === null || crashed.has(rank)));
    return fits || likely.some((e) => is("lost", "symptom")(e) || (e.role === "wait" && isUncaught(e))) ? errors : [];
  }

  return { lastStart, picksUp, lastStep, ranToEnd, unsurvived, overtaken };
};
