// Undoes what Ray does to its workers' output: the twin of ray.py in rankbyrank/diagnose/logs/, which
// gives the reasons.
window.rbrLogRay = (tools) => {
  "use strict";

  const { RE, most } = tools;
  const [MOST, MOST_KINDS] = [2 * 8192, 20];
  const listed = ({ labels, fields }) => labels.listed ?? fields.listed;
  const isFirstOnly = ({ raised, labels }) => Boolean(raised && labels.pid);
  const relayed = ({ text }) => RE.ray_controller.test(text);

  function backlog() {
    let kinds = null;
    return {
      see(look) {
        if (look.kind === "raised" || look.rule?.role === "exit") kinds = new Map();
      },
      mayHold(step) {
        if (!kinds || kinds.size >= MOST_KINDS || !RE.ray_worker.test(step)) return false;
        const kind = tools.letters(step.slice(0, 200));
        kinds = kinds.get(kind) === 2 ? null : kinds.set(kind, (kinds.get(kind) ?? 0) + 1);
        return Boolean(kinds);
      },
    };
  }

  function forEachRank(event) {
    if (event.role === "row" || !listed(event)) return [event];
    const role = event.message.startsWith("SystemExit") ? "cause" : event.role;
    return listed(event).split(",").map((rank) => ({ ...event, role, fields: { ...event.fields, rank } }));
  }

  function withDeaths(events) {
    const dead = new Set();
    return events.filter(({ role, fields }) => {
      if (role === "exit" && fields.actor) return dead.add((fields.pid = fields.actor));
      return fields.launcher !== "ray" || !dead.has(fields.pid);
    });
  }

  function unfold(all) {
    const events = all.some((event) => listed(event) && !relayed(event)) ? all.filter((event) => !relayed(event)) : all;
    for (const event of events) event.message = event.message.slice(0, RE.ray_repeated.exec(event.message)?.index);
    const unfolded = [];
    for (const event of withDeaths(events).reverse()) unfolded.push(...(unfolded.length < MOST ? forEachRank(event).reverse() : [event]));
    return unfolded.reverse();
  }

  function processes(events) {
    const counts = events.filter(({ rank }) => rank !== null).map(({ text }) => RE.ray_repeated.exec(text));
    return most(counts.filter(Boolean).map((found) => 1 + +found[1]));
  }

  function hidesVictims(events) {
    const voices = events.filter(({ role }) => ["wait", "status", "lost", "symptom"].includes(role));
    return voices.some(isFirstOnly) || (processes(voices) > 0 && !voices.some(listed));
  }

  return { backlog, unfold, processes, isFirstOnly, hidesVictims };
};
