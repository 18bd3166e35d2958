// The likely cause of an error and the next step: the twin of advice.py in
// rankbyrank/diagnose/logs/, which gives the reasons.
window.rbrLogAdvice = (tools) => {
  "use strict";

  const { RE, entries, say } = tools;
  const [GIB, OVERHEAD] = [{ bytes: 2 ** -30, KiB: 2 ** -20, MiB: 2 ** -10, GiB: 1 }, 4];

  function memory(message) {
    const said = (RE.memory.exec(message) ?? RE.old_memory.exec(message))?.groups;
    if (!said) return "";
    const size = (name) => parseFloat(said[name]) * GIB[said[name].split(" ")[1]];
    const held = said.held ? size("held") : size("used") + size("idle");
    if (size("total") - size("free") - held > Math.max(OVERHEAD, size("total") / 3)) return say("crowded", said);
    return held - size("used") > Math.max(size("asked"), size("total") / 6) ? say("fragmented", said) : "";
  }

  return (error, entry, place) => {
    if (!entries.has(entry)) return ["", place ? say("frame", { place }) : say("unlisted")];
    const where = place ? say("surfaced", { place }) : "";
    const said = [error.message, ...error.context.map(([, text]) => text)].join("\n");
    const row = tools.row(entry, said);
    if (row) return ["", `${row}.${where}`];
    const cause = RE.no_params.test(said) ? say("no_params") : memory(error.message);
    return [cause || entries.get(entry).summary, say("follow") + where];
  };
};
