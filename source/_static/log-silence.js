// The ranks that reported no timeout: the twin of silence.py in rankbyrank/diagnose/logs/, which
// gives the reasons. `hangs` is from log-hangs.js.
window.rbrLogSilence = (tools, jobs, blame, hangs) => {
  "use strict";

  const [{ RE, say }, { is, before, ranksOf }, { groupBy, isBusy }] = [tools, jobs, hangs];
  const { name } = window.rbrLogWords(tools, jobs);
  const HANDLED = 3;

  function absentOf(job, watched) {
    const plain = (event) => !Object.keys(event.fields).length;
    const spoke = job.events.filter(
      (event) =>
        (is("lost", "symptom")(event) && !(watched && event.message.includes("/gloo/"))) ||
        (event.role === "wait" && (!plain(event) || event.raised || !watched)) ||
        (event.role === "status" && isBusy(event)),
    );
    if (spoke.some((event) => event.rank === null && event.role === "wait" && plain(event))) return [];
    return jobs.ranksBesides(job, spoke);
  }

  const hasEnded = (job) => job.events.some(is("exit", "summary", "stop", "ending"));

  function ifIncomplete(job, lead, silent) {
    const perFile = groupBy(job.events.filter((e) => e.role === "wait" && e.rank !== null), (e) => e.file).map((each) => ranksOf(each).length);
    const heard = new Set(job.events.map(({ file }) => file.replace(RE.stream, "")));
    const quiet = job.records.some((record) => !heard.has(record.name.replace(RE.stream, "")));
    const aFilesWorth = perFile.length > 1 && silent.length >= tools.most(perFile);
    if (aFilesWorth && !quiet && !silent.some((rank) => job.filed.has(rank))) return say("no_file", { who: name(silent) });
    if (job.filed.size) return "";
    return lead.line === 1 ? say("maybe_cut") : hasEnded(job) ? "" : say("unended");
  }

  function outlived(job, waits, ranks) {
    if (waits.some((event) => event.rank === null)) return false;
    if (jobs.stoppedSome(job)) return String(ranksOf(jobs.failures(job.launched))) === String(ranks);
    const exits = job.events.filter((e) => e.role === "exit" && e.fields.launcher !== "shell");
    const swept = job.events.some((event) => RE.stops_rest.test(event.text));
    return swept && exits.every((event) => event.rank !== null) && String(ranksOf(exits)) === String(ranks);
  }

  function gapOf(job, group, absent) {
    const ranks = new Map(group.filter((e) => e.fields.index).map((e) => [+e.fields.index, e.rank]));
    if (!hasEnded(job) || ranks.size < 3) return [];
    const [low, high] = [Math.min(...ranks.keys()), tools.most([...ranks.keys()])];
    if (high !== ranks.size) return [];
    const missing = (high * (high + 1)) / 2 - [...ranks.keys()].reduce((a, b) => a + b);
    const step = Math.floor((ranks.get(high) - ranks.get(low)) / (high - low));
    const first = ranks.get(low) - low * step;
    if ((first === 0 && step === 1) || [...ranks].some(([i, rank]) => rank !== first + i * step)) return [];
    return absent.filter((rank) => rank === first + missing * step);
  }

  function sweptUp(job, absent) {
    const stops = job.events.filter(({ fields }) => ["SIGTERM", "SIGKILL"].includes(fields.signal));
    const bySrun = stops.every((event) => event.rank !== null && RE.tasks.test(event.text));
    return bySrun && absent.length === 1 && String(ranksOf(stops)) === String(absent) ? absent : [];
  }

  function partnerOf(job, waits) {
    const waiting = ranksOf(waits);
    if (!jobs.spawned(job) || job.world > 2 || waiting.length !== 1) return [];
    const { call = "" } = waits[0];
    if (call !== "backward" && (!waiting[0] || RE.point_to_point.test(call))) return [];
    return jobs.spawnStopped(job) === 1 && blame.outlasted(waits) ? [1 - waiting[0]] : [];
  }

  function cameBack(job, waits) {
    const [lost, gone] = [job.events.filter(is("lost")), jobs.earliest(job.events.filter(is("exit")))];
    if (!blame.outlasted(waits) || ranksOf(lost).length !== 1) return [];
    const posting = lost.every(({ call }) => ["isend", "irecv"].includes(call));
    const inOrder = gone && waits.every((e) => before(e, gone)) && lost.every((e) => before(gone, e));
    return (inOrder || posting) && String(jobs.ranksBesides(job, waits)) === String(ranksOf(lost)) ? lost : [];
  }

  function isCascade(job) {
    const waits = job.events.filter(is("wait"));
    const calls = new Set(waits.map(({ call = "" }) => call));
    const lost = job.events.filter(({ role, call }) => role === "lost" && call && !calls.has(call));
    return !calls.has("") && ranksOf(lost).length > ranksOf(waits).length;
  }

  function areQuietNodes(job, absent, waiting) {
    const heard = new Set(job.events.filter((e) => e.doubt < HANDLED && !is("stop", "summary")(e)).map(jobs.source));
    return [job.launched.filter(is("agent")), job.nodes, job.roster].some((starts) => {
      const started = [...new Set(starts.map(jobs.source))];
      const loud = started.filter((source) => heard.has(source)).length;
      const quiet = started.length - loud;
      return 0 < quiet && quiet <= loud && loud < waiting.length && absent.length * loud === waiting.length * quiet;
    });
  }

  function areQuietHosts(job, absent, waiting) {
    const homes = new Map(job.roster.filter(({ host }) => host).map((each) => [each.rank, each]));
    if (![...absent, ...waiting].every((rank) => homes.has(rank) && job.filed.has(rank))) return false;
    const quiet = new Set(absent.map((rank) => homes.get(rank).host));
    const oneStream = job.events.every((e) => e.role !== "wait" || e.rank === null || homes.get(e.rank).file === e.file);
    return oneStream && !waiting.some((rank) => quiet.has(homes.get(rank).host)) && quiet.size < absent.length && absent.length <= waiting.length;
  }

  function areUnlistedNodes(job, absent, waiting) {
    const exits = job.events.filter((e) => e.role === "exit" && waiting.includes(e.rank) && RE.tasks.test(e.text));
    const hosts = [...new Map(exits.map((e) => [e.rank, RE.tasks.exec(e.text)[1]])).values()];
    const [each, other] = new Set([...new Set(hosts)].map((host) => hosts.filter((name) => name === host).length));
    const started = new Set(job.roster.map(({ rank }) => rank));
    if (other || hosts.length !== waiting.length || absent.length > hosts.length || !absent.every((rank) => started.has(rank))) return false;
    const adjoining = absent.at(-1) - absent[0] + 1 === absent.length;
    return each > 1 && adjoining && absent[0] % each === 0 && absent.length % each === 0;
  }

  function isTelling(job, absent, waiting) {
    const ended = hasEnded(job);
    if (!waiting.length || !absent.length || isCascade(job)) return false;
    if (absent.length > Math.max(1, job.world >> 2)) return ended && [areQuietNodes, areUnlistedNodes, areQuietHosts].some((are) => are(job, absent, waiting));
    const ordinary = job.events.filter(is("wait")).every(({ call }) => call === "backward");
    if ((waiting.length >= 2 || ordinary) && absent.every((rank) => job.filed.has(rank))) return true;
    const stepped = job.events.some((event) => event.progress);
    const passedOver = waiting.length >= 3 && absent[0] < waiting.at(-1);
    if (job.sized) return ended || (absent.length === 1 && (passedOver || (stepped && waiting.length >= 2)));
    const files = new Set(job.events.filter(is("wait")).map((event) => event.file)).size;
    return waiting.length >= 3 && (ended + stepped + (String(absent) === "0") >= 2 || files === waiting.length);
  }

  return { absentOf, ifIncomplete, outlived, gapOf, sweptUp, partnerOf, cameBack, isTelling };
};
