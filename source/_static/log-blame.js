// The rank to look at when an error has no rank of its own, or has every rank's: the twin of
// blame.py in rankbyrank/diagnose/logs/, which gives the reasons. `jobs` is from log-job.js.
window.rbrLogBlame = (tools, jobs) => {
  "use strict";

  const [{ DATA, RE }, { is, before, earliest, ranksOf, ranksBesides, source }] = [tools, jobs];
  const [UNCAUGHT, LOGGED] = [1, 2];

  function exits(job, lead, count) {
    const own = count === 1 && job.launched.some(({ file }) => file === lead.file);
    const anywhere = exitsAmong(job.events.filter((e) => !(own && e.role === "exit" && e.file !== lead.file)), lead, count);
    const isHere = (event) => source(event) === source(lead);
    const seen = anywhere.length ? anywhere : exitsAmong(job.events.filter(isHere), lead, count);
    const waited = job.events.filter(is("wait", "lost"));
    const stopped = job.events.filter(is("cause")).every(isHere) && job.launched.some((e) => e.role === "closed" && !isHere(e));
    const found = [seen, (waited.length || stopped) && !waited.some(isHere) ? wholeNode(job.launched.filter(isHere), count) : [], onlyNode(job, isHere, count)].find((each) => each.length) ?? pastLastGpu(job, lead, isHere, count);
    const victims = new Set(ranksOf(waited));
    return found.some(({ rank }) => victims.has(rank)) ? [] : found;
  }

  function finishedNode(job, barrier, victims) {
    const [ranks, waiting] = [ranksOf(job.roster.filter((each) => source(each) === source(barrier))), new Set(ranksOf(victims))];
    return victims.length && !ranks.some((rank) => waiting.has(rank)) ? ranks : [];
  }

  function killedPod(job) {
    let [pods, described] = [new Set(), ""];
    for (const { text } of job.records.flatMap(tools.lastRows)) {
      described = RE.pod_name.exec(text)?.[1] ?? described;
      const found = RE.pod_killed.exec(text);
      if (found) pods.add(found[1] ?? described);
    }
    const [pod] = pods.size === 1 ? pods : [];
    return pod ? ranksOf(job.roster.filter((each) => `${each.host} ${source(each)}`.match(RE.name_part)?.includes(pod))) : [];
  }

  function onlyNode(job, isHere, count) {
    const [here, failed] = [job.nodes.filter(isHere), new Set(job.events.filter(is("cause")).map(source))];
    if (here.length !== 1 || job.nodes.length < 2 || failed.size !== 1 || +here[0].fields.each !== count) return [];
    return Array.from({ length: count }, (_, n) => ({ ...here[0], rank: here[0].fields.number * count + n }));
  }

  const processes = (events) => new Set(events.filter((e) => e.fields.pid).map((e) => `${source(e)}\n${e.fields.pid}`));

  function pastLastGpu(job, lead, isHere, count) {
    const here = job.launched.filter(isHere);
    const [first, other] = jobs.failures(here).filter(({ rank }) => rank !== null);
    if (lead.entry !== "invalid_device" || !first || other) return [];
    const fits = first.fields.local > 0 && +first.fields.local === processes(here).size - count;
    return fits ? Array.from({ length: count }, (_, n) => ({ ...first, rank: first.rank + n })) : [];
  }

  function wholeNode(here, count) {
    const row = here.find(({ fields }) => fields.rank && fields.local);
    return row && processes(here).size === count ? Array.from({ length: count }, (_, n) => ({ ...row, rank: row.fields.rank - row.fields.local + n })) : [];
  }

  function exitsAmong(events, lead, count) {
    const victims = events.filter(is("wait", "lost"));
    const local = count === 1 && lead.labels.local;
    const unshared = local && victims.every((e) => (e.labels.local ?? local) !== local);
    const [nameless, named] = [!unshared && earliest(victims.filter((e) => e.rank === null)), new Set(ranksOf(victims))];
    const native = lead.raised && !lead.place && victims.every((e) => e.raised && e.place);
    const seen = events
      .filter((e) => e.role === "exit" && e.rank !== null && !named.has(e.rank) && (!nameless || before(e, nameless) || (native && e.fields.signal)))
      .filter((e) => !local || (e.fields.local ?? local) === local)
      .filter((e) => !((unshared || (lead.raised && lead.doubt >= LOGGED)) && e.fields.signal));
    return ranksOf(seen).length === count ? seen : [];
  }

  function firstOut(job, lead) {
    const isHere = (event) => source(event) === source(lead);
    const [victims, gone] = [job.events.filter(is("wait", "lost")), firstReport(job.events.filter(is("exit")).filter(isHere))];
    const followed = victims.every((event) => event.role === "lost" && (isHere(event) ? before(lead, event) : !before(event, lead)));
    const alone = ranksOf(gone).length === 1 && !gone.some((event) => event.fields.signal);
    const fits = lead.raised && lead.entry !== "exit_code_11" && followed && alone && !ranksOf(victims).includes(ranksOf(gone)[0]);
    return fits && victims.some(isHere) && jobs.stoppedSome(job) ? gone : [];
  }

  function firstReport(gone) {
    const [first, second] = jobs.failures(gone);
    const own = gone.filter((event) => event.line < second?.line);
    return own.some(({ fields }) => fields.launcher === "table" && fields.pid === first.fields.pid) ? own : gone;
  }

  function filteredOut(job, same) {
    const shown = job.events.filter((event) => event.labels.rank && event.raised);
    const filtered = same.every(({ labels }) => labels.local === "0");
    if (!(filtered || job.skimmed) || !same.every(({ raised, labels }) => raised && labels.rank)) return [];
    const isShown = ({ rank, fields }) => shown.some((event) => event.labels.local === fields.local || event.rank === rank);
    const first = jobs.failures(job.events).filter((event) => event.file === same[0].file && event.rank !== null);
    return ranksOf(first.slice(0, 1).filter((event) => !isShown(event) && !event.fields.signal));
  }

  function leftOver(job, victims) {
    const rest = ranksBesides(job, victims);
    return (job.sized || rest.every((rank) => job.filed.has(rank))) && victims.length && rest.length === 1 ? rest : [];
  }

  const closedBy = (job, stop) => processes(job.launched.filter((e) => e.role === "closed" && source(e) === source(stop))).size;

  function lostOneNode(job, stops) {
    const [lost, node] = [job.events.filter((e) => e.role === "lost" || DATA.sequels.includes(e.entry)), source(stops[0])];
    const alone = stops.every((e) => e.entry === "terminated" && source(e) === node && e.rank === null);
    return alone && lost.every((e) => source(e) !== node && !before(e, stops[0])) && closedBy(job, stops[0]) ? lost : [];
  }

  function lastNode(job, stop, victims) {
    const each = closedBy(job, stop);
    if (!job.stated || job.world % each) return [];
    const heard = new Set(ranksOf(victims).map((rank) => Math.floor(rank / each)));
    const rest = [...Array(job.world).keys()].filter((rank) => !heard.has(Math.floor(rank / each)));
    return rest.length === each ? rest : [];
  }

  const outlasted = (victims) => victims.every((event) => event.role === "wait" && RE.gloo.test(event.text));

  function leftEarly(job, victims) {
    const rows = job.launched.filter(({ fields }) => fields.rank && fields.local);
    const failed = jobs.failures(job.launched);
    const whole = processes([...failed, ...rows]).size === processes(rows).size;
    if (!failed.length || !rows.length || !whole || !ranksOf(failed).every((rank) => followers(job, victims).has(rank))) return [];
    const stayed = new Set(ranksOf([...victims, ...rows]));
    if (!job.launched.some(is("agent", "closed")) || processes(job.launched).size !== stayed.size) return [];
    const firsts = [...new Set(rows.map(({ fields }) => fields.rank - fields.local))];
    if (firsts.length > processes(failed).size) return [];
    const seen = Math.max(job.launched.some(is("agent")) ? 2 : 1, Math.ceil(stayed.size / firsts.length));
    let perNode = tools.most(rows.map(({ fields }) => +fields.local + 1), seen);
    while (job.stated && job.world % perNode && perNode <= 16) perNode++;
    const tags = job.launched.filter(is("agent")).length === 1 ? jobs.tagsOf(job) : new Set();
    const tagged = (count) => tags.size === count && [...tags].every((tag) => tag < count);
    if (!job.stated && String(firsts) === "0" && tagged(perNode + 1)) perNode++;
    const all = new Set(firsts.flatMap((first) => Array.from({ length: perNode }, (_, n) => first + n)));
    if (job.skimmed || [...stayed].some((rank) => !all.has(rank))) return [];
    const left = [...all].filter((rank) => !stayed.has(rank)).sort((a, b) => a - b);
    const within = tools.most(left) < job.world || (tags.size === all.size && [...tags].every((tag) => all.has(tag)));
    return left.length <= stayed.size && within ? left : [];
  }

  function followers(job, victims) {
    const named = ranksOf(victims);
    const exited = new Set(job.events.filter((e) => e.role === "exit" && e.doubt <= LOGGED && !named.includes(e.rank)).map(({ rank }) => rank));
    const nameless = victims.filter(({ rank }) => rank === null).reduce((sum, { copies }) => sum + copies, 0);
    const all = new Set([...named, ...ranksOf(job.launched)]);
    return Math.max(1, exited.size) <= nameless && nameless <= all.size - named.length ? all : new Set(named);
  }

  const compares = (same) => same.some((event) => event.table || RE.against_zero.test(event.message));

  function outOfStep(job, lead, ranks, victims) {
    if (!RE.bytes_differ.test(lead.message) || ranks.length !== 1 || !job.sized) return false;
    const neighbours = new Set([1, job.world - 1].map((step) => (ranks[0] + step) % job.world));
    const waited = ranksOf(victims).filter((rank) => rank !== ranks[0] && neighbours.has(rank));
    return waited.length === 2 && victims.every((event) => event.call === "backward");
  }

  function outvoted(job, same, ranks) {
    const [table] = same.map((event) => event.table ?? []).sort((a, b) => b.length - a.length);
    const usual = table.find((value) => 2 * table.filter((other) => other === value).length > table.length);
    if (table.length) return table.flatMap((value, rank) => (usual && value !== usual ? [rank] : []));
    if (same.some((event) => event.raised && RE.against_zero.test(event.message))) {
      if (2 * ranks.length < job.world) return ranks;
      return job.sized && ranks.length === job.world - 1 && ranks.length >= 2 ? [0] : [];
    }
    const pairs = [];
    for (const event of same) {
      const { index, other } = RE.pair.exec(event.message)?.groups ?? event.fields;
      if (other && ![null, +index].includes(event.rank)) return [];
      if (other) pairs.push([+index, +other]);
    }
    const suspects = [...new Set(pairs.map(([, other]) => other))].sort((a, b) => a - b);
    const against = (suspect) => new Set([...[0, 1].slice(0, suspect), ...pairs.map(([rank]) => rank).filter((r) => r !== suspect)]);
    return suspects.filter((suspect) => pairs.every((pair) => pair.includes(suspect)) && against(suspect).size >= 2).slice(0, 1);
  }

  function named(same) {
    const single = ({ message }) => message.split(RE.any_rank).length <= 2 && RE.on_rank.exec(message);
    const ranks = new Set(same.map(single).map((found) => (found ? +found[1] : 0)));
    return ranks.size === 1 && !ranks.has(0) ? [...ranks] : [];
  }

  // ---- The twin of survived.py.

  const survivedBefore = (job, lead) => job.survived.filter((event) => !before(lead, event));

  function byCulprit(job, lead, ranks) {
    const theirs = new Set(ranks);
    return survivedBefore(job, lead).findLast((e) => theirs.has(e.rank) || (theirs.size && e.rank === null && e.threaded && e.place));
  }

  function skipped(job, lead) {
    const waits = new Map([...job.events.filter(is("wait")).reverse(), lead].map((event) => [event.file, event]));
    const isLast = (e, wait) => wait && e.progress && e.line < wait.line && wait.progress - e.progress < 2;
    const last = job.survived.filter((e) => isLast(e, waits.get(e.file)) && RE.skipped.test(e.text));
    return ranksOf(last).length === 1 && last.every((event) => event.rank !== null) ? last.at(-1) : null;
  }

  function stalled(job, ending) {
    if (!ending.progress && job.records.some((record) => record.progress)) return undefined;
    const errors = job.events.filter((e) => e.role === "cause" && e.raised && e.doubt === LOGGED);
    return errors.find((e) => e.file === ending.file && e.line < ending.line && e.progress === ending.progress);
  }

  const deadThread = (job, lead) =>
    RE.starved.test(lead.message) && [...survivedBefore(job, lead), ...job.events.filter((e) => before(e, lead))].findLast((e) => e.threaded && e.place && e.file === lead.file);

  const stray = (job, lead) =>
    lead.labels.rank &&
    survivedBefore(job, lead).findLast((e) => e.doubt === UNCAUGHT && jobs.bare(e) && source(e) === source(lead) && e.progress === lead.progress);

  function outlived(job) {
    const likely = job.events.filter((event) => event.doubt <= LOGGED);
    const victims = new Map(likely.filter(is("wait", "lost")).reverse().map((event) => [event.rank, event]));
    const errors = likely.filter((e) => e.role === "cause" && e.raised && e.doubt === LOGGED && victims.has(e.rank) && before(e, victims.get(e.rank)));
    const caught = new Set(errors.map(({ rank }) => rank));
    if (victims.has(null) || errors.some((event) => event.delayed || event.threaded)) return [];
    if ([...victims.values()].some(is("wait"))) {
      const callOf = ({ call, place, fields }) => [call, place, fields.op, fields.seq, fields.size].join("\n");
      const usual = new Set([...victims.values()].filter(({ rank }) => !caught.has(rank)).map(callOf));
      return [...caught].every((rank) => usual.has(callOf(victims.get(rank)))) ? errors : [];
    }
    const others = likely.filter((e) => !victims.has(e.rank) && is("cause", "symptom", "exit")(e));
    const follows = (e) => e.role === "symptom" || e.call || RE.unwritten.test(e.message);
    const isOwnEnd = (e) => e.role === "exit" || e.fields.signal || (e.doubt === UNCAUGHT && e.place && !follows(e));
    return ranksOf(others).length && others.every(isOwnEnd) ? errors : [];
  }

  function besideHang(job) {
    const likely = job.events.filter((event) => event.doubt <= LOGGED);
    const victims = new Set([null, ...ranksOf(likely.filter(is("wait", "lost")))]);
    const [wait, errors] = [earliest(likely.filter(is("wait"))), likely.filter(is("cause", "symptom"))];
    if (!wait || !errors.every((event) => tools.ofLibrary(event) && victims.has(event.rank))) return [];
    return likely.filter(is("exit")).some((e) => before(e, wait) || !victims.has(e.rank)) ? [] : errors;
  }

  function recurs(job, lead) {
    const origin = ({ file, place, message }) => `${file} ${place} ${message.split(":")[0]}`;
    const caught = lead.doubt === LOGGED && lead.place && !lead.delayed;
    return caught && survivedBefore(job, lead).some((e) => e.progress < lead.progress && origin(e) === origin(lead));
  }

  const isReport = (event) => !event.raised && !RE.soft_xid.test(event.text);
  const reason = (job, lead) =>
    DATA.reasons[lead.entry] && [...survivedBefore(job, lead), ...[...job.events, ...job.survived].filter(isReport)].find((e) => DATA.reasons[lead.entry].includes(e.entry));

  return { byCulprit, skipped, stalled, deadThread, stray, outlived, besideHang, recurs, reason, exits, firstOut, filteredOut, finishedNode, killedPod, leftOver, lostOneNode, lastNode, outlasted, leftEarly, followers, compares, outOfStep, outvoted, named };
};
