// Compares the ranks that timed out: the twin of hangs.py, counts.py, late.py and timers.py in
// rankbyrank/diagnose/logs/, which give the reasons. `jobs` is from log-job.js.
window.rbrLogHangs = (tools, jobs, blame) => {
  "use strict";

  const [{ RE, say }, { is, before, ranksOf, isWorld }] = [tools, jobs];
  const { name, title, brief, whatFollowed } = window.rbrLogWords(tools, jobs);
  const { collective, site, traced, rarestFirst, worthListing, whereabouts, fitted } = window.rbrLogSites(tools, jobs, { groupBy, callsOf });
  const least = (numbers) => numbers.reduce((a, b) => Math.min(a, b));
  const hang = (summary, entry, ranks, events, cause, advice) => ({ summary, entry, ranks, events, cause, advice });

  function groupBy(events, key) {
    const groups = new Map();
    for (const event of events) (groups.get(key(event)) ?? groups.set(key(event), []).get(key(event))).push(event);
    return [...groups.values()];
  }

  function oddOneOut(calls) {
    if (calls.some((event) => RE.point_to_point.test(event.fields.op))) return null;
    const alike = groupBy(calls, collective).sort((a, b) => b.length - a.length);
    if (alike.length < 2) return null;
    let [most, odd] = [alike[0], alike.slice(1).flat()];
    const samePlace = odd.every((event) => event.fields.seq === most[0].fields.seq);
    if (odd.length >= most.length && !samePlace) {
      const seq = (event) => +(event.fields.seq ?? 0);
      const lowest = least(calls.map(seq));
      [odd, most] = [calls.filter((e) => seq(e) === lowest), calls.filter((e) => seq(e) !== lowest)];
    }
    const [entry, words] = [samePlace ? "collective_mismatch" : "nccl_watchdog", { odd: site(odd[0]), call: site(most[0]) }];
    const cause = samePlace && calls.every((event) => event.fields.op === calls[0].fields.op) ? "size_cause" : "odd_cause";
    if (odd.length > most.length || (odd.length === most.length && (samePlace || odd.length > 1))) {
      return hang(say("split", words), entry, [], [odd[0], most[0]], cause);
    }
    const summary = say("other_call", { who: title(name(ranksOf(odd))), others: name(ranksOf(most)), ...words });
    return hang(summary, entry, ranksOf(odd), [...odd.slice(0, 3), ...most.slice(0, 2)], cause);
  }

  function groupsOf(calls, statuses) {
    const named = new Map();
    for (const status of statuses) {
      const call = calls.get(status.rank);
      if (call && !before(status, call) && !named.has(status.rank)) named.set(status.rank, status.fields.group);
    }
    return groupBy([...calls.values()], ({ rank, fields }) => {
      const group = named.get(rank) ?? "";
      return group.includes("GUID") && !isWorld(group) ? group : `from ${rank - (fields.index ?? rank)}`;
    });
  }

  function callsOf(job) {
    const calls = new Map();
    for (const e of job.events.filter(is("wait"))) if (e.fields.op && e.rank !== null && !calls.has(e.rank)) calls.set(e.rank, e);
    return calls;
  }

  function desyncReports(job) {
    if ([...callsOf(job)].some(([rank, { fields }]) => +(fields.index ?? rank) !== rank)) return [];
    return job.events.filter((event) => event.fields.late).slice(0, 1);
  }

  function reportedLate(job) {
    const late = lateOf(job, lateReports(job));
    return late.length ? late : unjoined(job, job.events.filter(is("wait")));
  }

  function report({ message, fields }) {
    const found = tools.messageRule(message)?.regex.exec(message);
    return found ? (found.groups ?? {}) : fields;
  }

  const lateReports = (job) => [...desyncReports(job), ...job.events.filter(is("wait"))].filter((event) => report(event).late);

  function tardy(calls) {
    const allowed = calls.length && RE.allowed.exec(calls[0].message);
    if (!allowed || !calls.every(jobs.time) || calls.some(({ fields }) => RE.point_to_point.test(fields.op))) return [];
    const first = new Map(groupBy(calls, jobs.source).map((node) => [jobs.source(node[0]), least(node.map(jobs.time))]));
    const late = calls.filter((event) => jobs.time(event) - first.get(jobs.source(event)) >= Math.max(1, Math.floor(allowed[1] / 1000)));
    return 2 * late.length < calls.length ? late : [];
  }

  function tagged(job, size) {
    const rows = job.records.flatMap(tools.lastRows).map(({ text }) => text);
    const sized = rows.map((row) => RE.one_of.exec(row)).filter((found) => found?.[2] === size);
    const tags = [...[...jobs.tagsOf(job)].filter((tag) => tag < +size), ...sized.map((found) => +found[1])];
    return tags.includes(0) ? tags.map((rank) => ({ rank })) : [];
  }

  function unjoined(job, waits) {
    const host = waits.find((event) => RE.joined.test(event.message));
    if (!host) return [];
    const [found, byFile] = [RE.joined.exec(host.message), ({ file }) => ({ rank: +(RE.file_number.exec(file)?.[1] ?? -1) })];
    const fits = (ranks) => ranks.length === +found[1] && ranks[0] >= 0 && ranks.at(-1) < +found[2];
    const own = host.place ? [[{ rank: 0 }], byFile(host).rank ? [] : waits.map(byFile), tagged(job, found[2])] : [];
    const connected = jobs.ranksBesides({ world: +found[2] }, job.events.filter(({ entry }) => entry === "cannot_reach_store")).map((rank) => ({ rank }));
    if (connected.length === 1 && found[2] > 2) return [];
    const joined = [waits, waits.concat(job.roster), connected, ...own].find((each) => fits(ranksOf(each)));
    return joined ? jobs.ranksBesides({ world: +found[2] }, joined) : [];
  }

  function lateOf(job, events) {
    const reports = events.map((event) => ({ ...report(event), rank: event.rank }));
    if (!reports.length) return [];
    const [{ rank }] = reports;
    const late = [...new Set(reports[0].late.match(/\d+/g).map(Number))].sort((a, b) => a - b);
    const places = new Map(reports.filter((each) => each.rank !== null).map((each) => [each.rank, +(each.index ?? each.rank)]));
    const offset = rank === null ? 0 : rank - places.get(rank);
    const agreed = places.size > 1 && [...places].every(([each, index]) => each - index === offset);
    const forced = job.sized && late[0] + offset > rank && late.at(-1) + offset === job.world - 1;
    return agreed || forced || !offset ? late.map((each) => each + offset) : [];
  }

  function elsewhere(job) {
    const calls = traced(job).filter((event) => !event.fields.op);
    const named = calls.filter((event) => event.call);
    if (!named.length || calls.length < job.world || named.some((event) => RE.point_to_point.test(event.call))) return null;
    const within = [...new Set(named.map(({ call }) => call))].filter((call) => RE.in_step.test(call)).sort();
    const outside = named.some(({ call }) => !within.includes(call));
    const kind = ({ call }) => (outside && within.includes(call) ? within.join(" or ") : call);
    const [most] = groupBy(named, kind).sort((a, b) => b.length - a.length);
    const lines = new Set(most.map((event) => event.place));
    const odd = calls.filter((event) => kind(event) !== kind(most[0]) && (event.call || !lines.has(event.place)));
    if (!odd.length && calls.every(({ place }) => place)) return atAnotherLine(calls);
    const gathersAlone = String(calls.map(({ rank }) => rank)) === "0,1" && calls[0].call?.includes("gather") && RE.in_step.test(calls[1].call);
    if (gathersAlone) return inOtherCall([calls[0]], [calls[1]], calls[0].call, calls[1].call);
    if (odd.length >= most.length && (calls.length === 2 || calls.every(is("wait")))) {
      const [places, shown] = whereabouts(job);
      return hang(say("scattered") + places, "gloo_timeout", [], shown, "odd_cause");
    }
    if (!odd.length || odd.length >= most.length || mayBeLate(most) || mayBeLate(odd)) return null;
    return inOtherCall(odd, most, odd[0].call || site(odd[0]), kind(most[0]));
  }

  const mayBeLate = (calls) => new Set(calls.filter(({ call = "" }) => RE.rooted.test(call)).map(({ role }) => role)).size > 1;

  function atAnotherLine(calls) {
    const groups = rarestFirst(calls, ({ place }) => place);
    const [odd, most] = [groups.slice(0, -1).flat(), groups.at(-1)];
    const noneLate = odd.every(is("wait")) && !mayBeLate(calls);
    return noneLate && odd.length && odd.length < most.length ? inOtherCall(odd, most, site(odd[0]), site(most[0])) : null;
  }

  function inOtherCall(odd, most, theirs, usual) {
    const words = { who: title(name(ranksOf(odd))), others: name(ranksOf(most)), odd: theirs, call: usual };
    return hang(say("other_call", words), "gloo_timeout", ranksOf(odd), [...odd.slice(0, 3), ...most.slice(0, 2)], "odd_cause");
  }

  function behindOf(statuses, main, waiting) {
    const [members, waiters] = [new Set(ranksOf(main)), new Set(waiting)];
    const counts = statuses.filter((event) => isWorld(event.fields.group));
    const reached = counts.filter((event) => members.has(event.rank)).map((event) => +event.fields.enqueued);
    if (!reached.length) return [];
    const subgroup = statuses.some((event) => members.has(event.rank) && !isWorld(event.fields.group));
    const goal = subgroup ? least(reached) : +(main[0].fields.seq ?? 0);
    const behind = counts.filter((event) => !waiters.has(event.rank) && +event.fields.enqueued < goal);
    return subgroup && ranksOf(behind).length > members.size ? [] : behind;
  }

  const isBusy = ({ fields }) => fields.enqueued !== fields.completed;
  const silence = window.rbrLogSilence(tools, jobs, blame, { groupBy, isBusy });
  const enqueued = ({ fields }) => +fields.enqueued;
  const lag = (idle, busy) => tools.most(idle.map(enqueued), -Infinity) < least(busy.map(enqueued));

  function divide(statuses) {
    const counts = [...new Map(statuses.filter((e) => isWorld(e.fields.group) && e.rank !== null).map((e) => [e.rank, e])).values()];
    return [counts.filter(isBusy), counts.filter((event) => !isBusy(event))];
  }

  function aheadOf(job, statuses, calls) {
    const [busy, idle] = divide(statuses);
    if (busy.length !== 1 || idle.length < 2 || 2 * (1 + idle.length) <= job.world) return null;
    return lag(idle, busy) && calls.get(busy[0].rank);
  }

  function overheard(job) {
    const statuses = job.events.filter(is("status"));
    const told = statuses.filter((event) => RE.told.test(event.message));
    const trouble = jobs.earliest(job.events.filter(is("exit", "lost")));
    if (!told.length || (trouble && before(trouble, told[0]))) return null;
    const [busy, idle] = divide(statuses);
    if (idle.length && idle.length < busy.length && lag(idle, busy)) {
      const summary = say("idle", { who: title(name(ranksOf(idle))), others: name(ranksOf(busy)) });
      return hang(summary, told[0].entry, ranksOf(idle), [...idle.slice(0, 2), ...busy.slice(0, 2)], "stuck_cause");
    }
    const heard = new Set(ranksOf(statuses));
    const senders = told.map((event) => RE.told_by.exec(event.message)).filter(Boolean).map((found) => ({ rank: +found[1] }));
    const unheard = ranksOf(senders).filter((rank) => !heard.has(rank));
    const more = unheard.length ? say("told_by", { who: name(unheard) }) : "";
    return hang(say("told", { who: title(name(ranksOf(told))) }) + more, told[0].entry, [], told.slice(0, 2), "wait_cause");
  }

  function ranOut(job) {
    const timers = job.events.filter(({ fields }) => fields.launcher === "timer");
    const groups = rarestFirst(new Map(timers.map((e) => [e.rank, e])).values(), (e) => e.place);
    if (!groups.length) return null;
    const [rest, most] = [groups.slice(0, -1), groups.at(-1)];
    const whole = ranksOf(timers).length >= job.world && groups.every(([{ place }]) => place);
    const ranks = whole && rest.flat().length < most.length ? ranksOf(rest.flat()) : [];
    const listed = worthListing(groups).filter(([{ place }]) => place);
    const places = listed.map((group) => `${name(ranksOf(group))} at ${group[0].place}`).join("; ");
    return hang(say("timer") + (places && say("timer_places", { places })), "", ranks, groups.map(([event]) => event), "timer_cause", "timer_advice");
  }

  function compare(job, lead) {
    const [waits, statuses, calls] = [job.events.filter(is("wait")), job.events.filter(is("status")), callsOf(job)];
    const groups = groupsOf(calls, statuses);
    const main = groups.reduce((a, b) => (b.length > a.length ? b : a), []);
    const odd = oddOneOut(main);
    if (odd?.entry === "collective_mismatch") return odd;
    const [waiting, shown] = [ranksOf(waits), [...(main.length ? main : waits).slice(0, 2), lead]];
    const call = site(main[0] ?? lead);
    const sites = calls.size ? [...calls.values()].map(collective) : waits.filter((event) => lead.place && event.place).map(site);
    const more = new Set(sites).size > 1 ? say("more_calls") : "";
    let [culprits, key, proof] = [reportedLate(job), "late", lateReports(job).slice(0, 1)];
    const ahead = aheadOf(job, statuses, calls);
    const alone = ahead && String(waiting) === String(ahead.rank);
    if (!culprits.length && main.length && !alone) {
      proof = behindOf(statuses, main, waiting);
      [culprits, key] = [ranksOf(proof), "behind"];
    }
    const [quiet, done] = [silence.absentOf(job, main.length), blame.outlasted(waits) ? blame.leftEarly(job, waits) : []];
    const absent = quiet.every((rank) => done.includes(rank)) ? quiet : quiet.filter((rank) => !done.includes(rank));
    if (!culprits.length) [culprits, key] = [silence.partnerOf(job, waits), "partner"];
    if (!culprits.length && silence.isTelling(job, absent, waiting)) [culprits, key] = [absent, "silent"];
    if (!culprits.length) [culprits, key] = [silence.gapOf(job, main, absent), "silent"];
    if (!culprits.length) culprits = silence.sweptUp(job, absent);
    if (!culprits.length && !absent.length) {
      proof = silence.cameBack(job, waits);
      [culprits, key] = [ranksOf(proof), "came_back"];
    }
    if (!culprits.length && !odd) {
      proof = tardy(main);
      [culprits, key] = [ranksOf(proof), "tardy"];
    }
    const stuck = waits.filter((event) => RE.stuck_watchdog.test(event.message));
    const hung = ranksOf(stuck);
    if (!culprits.length && hung.length === 1 && !calls.has(hung[0])) {
      if (main.length) [culprits, key, proof] = [hung, "stuck", stuck];
      else if (String(hung) === String(waiting) && silence.outlived(job, waits, hung)) [culprits, key, proof] = [hung, "stuck_alone", stuck];
    }
    if (culprits.length) {
      const others = name(waiting.filter((rank) => !culprits.includes(rank)), "the others");
      let summary = say(key, { who: title(name(culprits)), others, call, more });
      if (key === "silent") summary += silence.ifIncomplete(job, lead, culprits);
      return hang(summary, lead.entry, culprits, [...proof.slice(0, 2), ...shown], RE.joined.test(lead.message) ? "unjoined_cause" : "stuck_cause");
    }
    const allSpoke = !absent.length && !job.skimmed;
    if (ahead && (alone || allSpoke)) {
      const summary = say("ahead", { who: title(name([ahead.rank])), call: site(ahead) });
      return hang(summary, lead.entry, [ahead.rank], [ahead, ...shown], "odd_cause");
    }
    const differs = odd ?? elsewhere(job);
    if (differs) return differs;
    const apart = groups.filter((group) => group !== main).flat();
    if (apart.length && allSpoke && 3 * apart.length <= main.length) {
      const words = { who: title(name(ranksOf(apart))), others: name(ranksOf(main)), call, odd: site(apart[0]) };
      return hang(say("other_group", words), lead.entry, ranksOf(apart), [...apart.slice(0, 3), ...shown], "odd_cause");
    }
    const silent = new Set(absent);
    const timedOut = waiting.filter((rank) => !silent.has(rank));
    const [who, isFirst] = [title(name(timedOut.length ? timedOut : waiting)), (event) => event.fields.seq === "1"];
    if (waits.some(isFirst) && [...calls.values()].every(isFirst)) {
      return hang(say("first", { who }), "first_collective_timeout", [], shown, "");
    }
    const wording = main.length || lead.fields.seq ? "waited" : lead.raised ? "raised" : "reported";
    let summary = say(wording, { who, call, more, message: brief(lead) });
    const [places, placed] = whereabouts(job);
    summary += places || whatFollowed(job.events.filter(({ role, rank }) => role === "lost" && !waiting.includes(rank)));
    const group = statuses.find((e) => main.length && e.rank === main[0].rank && !before(e, main[0]))?.fields.group;
    if (absent.length && group && !isWorld(group)) summary += say("in_group", { group });
    else if (jobs.spawned(job)) summary += say("spawned");
    else if (absent.length && waiting.length) summary += say("absent", { absent: name(absent) });
    return hang(summary, lead.entry, [], [...shown, ...placed], ["nccl_watchdog", "gloo_timeout"].includes(lead.entry) ? "wait_cause" : "");
  }

  return { groupBy, oddOneOut, reportedLate, partnerOf: silence.partnerOf, overheard, ranOut, compare: (job, lead) => fitted(job, lead, compare(job, lead)) };
};
