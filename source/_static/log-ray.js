// Undoes what Ray does to its workers' errors: the twin of ray.py in rankbyrank/diagnose/logs/, which
// gives the reasons.
window.rbrLogRay = (tools) => {
  "use strict";

  const { RE, most } = tools;
  const MOST = 2 * 8192;
  const listed = ({ labels, fields }) => labels.listed ?? fields.listed;
  const isFirstOnly = ({ raised, labels }) => Boolean(raised && labels.pid);
  const relayed = ({ text }) => RE.ray_controller.test(text);

  function forEachRank(event) {
    if (event.role === "row" || !listed(event)) return [event];
    const role = event.message.startsWith("SystemExit") ? "cause" : event.role;
    return listed(event).split(",").map((rank) => ({ ...event, role, fields: { ...event.fields, rank } }));
  }

  function unfold(all) {
    const events = all.some((event) => listed(event) && !relayed(event)) ? all.filter((event) => !relayed(event)) : all;
    for (const event of events) {
      event.message = event.message.slice(0, RE.ray_repeated.exec(event.message)?.index);
      if (event.role === "exit" && event.fields.actor) event.fields.pid = event.fields.actor;
    }
    const unfolded = [];
    for (const event of [...events].reverse()) unfolded.push(...(unfolded.length < MOST ? forEachRank(event).reverse() : [event]));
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

  return { unfold, processes, isFirstOnly, hidesVictims };
};
