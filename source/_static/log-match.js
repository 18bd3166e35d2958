// What one line of a log is: the twin of phrases.py, and of rules.py, lines.py, margins.py, parts.py
// and wrapping.py in rankbyrank/diagnose/logs/, which give the reasons. It knows nothing of the page.
window.rbrLogLines = (entryList, DATA) => {
  "use strict";

  const [GAP, MOST_QUOTED, MOST_PREFIXES, WIDEST_TERMINAL, MOST_REPEATS, MOST_PARTS] = [200, 400, 8, 250, 8, 20_000];
  const LOGGED = 2;
  const compile = (regex, flags) => new RegExp(regex.replaceAll("(?P<", "(?<"), flags);
  const rule = ({ regex, words = "", ...rest }, id) => ({
    ...{ entry: "", launcher: "", trait: "", doubt: 0, ...rest, id },
    ...{ regex: compile(regex), words: words.split(" ") },
  });
  const PREFIXES = DATA.prefixes.map((regex) => compile(regex, "y"));
  const [LINES, MESSAGES] = [DATA.lines.map(rule), DATA.messages.map(rule)];
  const RE = Object.fromEntries(
    Object.entries(DATA.patterns).map(([name, value]) => [
      name,
      Array.isArray(value) ? value : compile(value, ["colour", "pid", "escapes", "part", "retagged", "not_count", "clutter", "long_word", "measure", "name_part", "counted"].includes(name) ? "g" : ""),
    ]),
  );
  const messageRule = (message) => MESSAGES.find(({ regex }) => regex.test(message));
  const agreeing = (words) => ({ ...DATA.agree[RE.several.test(words?.who) ? "several" : "one"], ...words });
  const say = (key, words) => DATA.say[key].replace(/\{(\w+)\}/g, (_, name) => agreeing(words)[name]);
  const shapes = (text) => text.replace(/[1-9]/g, "0").replace(/[^\x00-\x7f]/gu, "?");
  const letters = (line) => line.replace(/[^A-Za-z]+/g, "");
  const lastRows = ({ tail, end }) =>
    tail.split("\n").map((row, i, rows) => ({ number: end - rows.length + 1 + i, text: (row.split("\r").findLast(Boolean) ?? "").slice(0, 1000) }));
  const finishes = (record) => lastRows(record).filter(({ text }) => RE.finish.test(text)).map(({ number }) => number);
  const strip = (text, unwanted = " \t") => {
    let [from, to] = [0, text.length];
    while (from < to && unwanted.includes(text[from])) from++;
    while (from < to && unwanted.includes(text[to - 1])) to--;
    return text.slice(from, to);
  };
  const most = (numbers, least = 0) => numbers.reduce((a, b) => Math.max(a, b), least);
  const lastPid = (text) => [...text.matchAll(RE.pid)].at(-1)?.[1] ?? "";

  // ---- Phrases.

  const capitals = (digits) => digits.replace(/\d/g, (digit) => "ABCDEFGHIJ"[digit]);
  const squeeze = (text) =>
    text
      .replace(/[\x00-\x20\xa0\u200b\u2502]+/g, "")
      .toLowerCase()
      .replace(/(?<=-)\d+/g, (digits) => `${capitals(digits)}N`)
      .replace(/\d+/g, "N");

  function places(part, text) {
    const found = [];
    for (let at = -1; (at = text.indexOf(part, at + 1)) >= 0; ) found.push(at);
    return found;
  }

  function locate(parts, squeezed) {
    if (!parts.length || !parts.every((part) => squeezed.includes(part))) return null;
    let spans = places(parts[0], squeezed).map((at) => [at, at + parts[0].length]);
    for (const part of parts.slice(1)) {
      const longer = [];
      let i = 0;
      for (const at of places(part, squeezed)) {
        while (i + 1 < spans.length && spans[i + 1][1] <= at) i++;
        if (at >= spans[i][1] && at - spans[i][1] <= GAP) longer.push([spans[i][0], at + part.length]);
      }
      if (!(spans = longer).length) return null;
    }
    return spans[0];
  }

  const piecesOf = (text) => text.split(/\.\.\.|(?<=-)\s+(?=\d)/).map(squeeze).filter(Boolean);

  function phrase(entry, text) {
    const last = text.split("...").findLast((part) => /[A-Za-z]/.test(part)) ?? "";
    const words = last.toLowerCase().match(/[a-z]+/g) ?? [];
    if (words.length > 1 && /[A-Za-z]$/.test(last)) words.pop();
    if (words.length > 1 && last.startsWith("Error:")) words.shift();
    words.sort((a, b) => b.length - a.length);
    const order = [entry.priority, +DATA.general.includes(entry.name), -text.length, entry.name];
    return { entry: entry.name, pieces: piecesOf(text), words, order, exact: /-\d/.test(text) };
  }

  function compare(a, b) {
    const i = a.order.findIndex((value, at) => value !== b.order[at]);
    return i < 0 ? 0 : a.order[i] < b.order[i] ? -1 : 1;
  }

  const entries = new Map(entryList.map((entry) => [entry.name, entry]));
  const phrases = entryList
    .flatMap((entry) => entry.patterns.map((text) => phrase(entry, text)))
    .filter(({ words }) => words.length)
    .sort(compare);
  const lowest = (found) => found.reduce((a, b) => (a && compare(a, b) <= 0 ? a : b), null);
  const callOf = (frames) => (RE.outer_call.exec(frames) ?? RE.call.exec(frames))?.[1] ?? "";
  const roleOf = (entry) =>
    DATA.roles[entry] ?? ["cause", "symptom", "lost", "harmless"][entries.get(entry).priority];

  function best(candidates, text) {
    const squeezed = candidates.length ? squeeze(text) : "";
    return lowest(candidates.filter(({ pieces }) => locate(pieces, squeezed)));
  }

  function row(entry, text) {
    const squeezed = squeeze(text);
    return entries.get(entry)?.rows?.find(([messages]) => messages.some((message) => locate(piecesOf(message), squeezed)))?.[1] ?? "";
  }

  // A function from a line's words to the items all of whose words it has, in their order.
  function gate(items) {
    const byWord = new Map();
    items.forEach(({ words: [word] }, place) => byWord.set(word, [...(byWord.get(word) ?? []), place]));
    return (words) => {
      const found = [];
      for (const word of words) {
        for (const place of byWord.get(word) ?? []) {
          if (items[place].words.every((each) => words.has(each))) found.push(place);
        }
      }
      return found.sort((a, b) => a - b).map((place) => items[place]);
    };
  }

  // ---- Lines.

  const [rulesWithin, phrasesWithin] = [gate(LINES), gate(phrases)];
  const marked = (mark, kind = "") => ({ kind, mark, candidates: [] });
  const frame = (line) => (RE.frame.exec(line) ?? RE.boxed_frame.exec(line))?.groups;

  function prefix(line, limit = MOST_PREFIXES) {
    const labels = {};
    let [end, count] = [0, 0];
    while (count < limit) {
      let found = null;
      for (const regex of PREFIXES) {
        regex.lastIndex = end;
        if ((found = regex.exec(line))) break;
      }
      if (found) {
        for (const name in found.groups) labels[name] ??= found.groups[name];
        end += found[0].length;
        count++;
      } else if (!labels.rank && (found = RE.rank.exec(line.slice(end)))) end += found.index;
      else break;
    }
    return { end, labels, count };
  }

  function said(regex, text) {
    const found = regex.exec(text.slice(0, 300));
    return found && !RE.not_own.test(text.slice(0, 300)) ? { said: found[1] } : null;
  }

  function find({ regex, whole }, line) {
    const found = regex.exec(line);
    if (found || !whole) return found;
    const { end } = prefix(line);
    return line.slice(0, end).trimEnd().endsWith(":") ? null : regex.exec(line.slice(end));
  }

  const TAGS = [RE.tagged, ...DATA.tags.map((form) => compile(form))];

  function tag(line) {
    const within = (text) => TAGS.map((form) => form.exec(text.slice(0, 100))).find(Boolean);
    const found = within(line.slice(prefix(line).end)) ?? within(line) ?? within(line.slice(prefix(line, 1).end));
    return found ? +found[1] : null;
  }

  function isSample(line) {
    const found = RE.sample.exec(line.slice(0, 120));
    return found && !RE.trouble.test(line.slice(0, found.index)) && !RE.rank.test(line.slice(found.index + found[0].length));
  }

  function isMention(body, rule, phrase) {
    const found = RE.mention.exec(body.slice(0, 120));
    if (!found || RE.trouble.test(body.slice(0, found.index)) || RE.rank.test(body)) return false;
    const rest = body.slice(found.index + found[0].length);
    if (RE.stated.test(rest)) return false;
    return rule ? !["world", "row"].includes(rule.role) && rule.regex.test(rest) : phrase && best([phrase], rest);
  }

  function countsNone(body, rule, phrase) {
    if (!phrase || RE.stated.test(body) || (rule && rule.role !== "cause")) return false;
    const start = body.slice(0, 400);
    return best([phrase], start) && !best([phrase], start.replace(RE.counted, (item, count) => (+count ? item : "")));
  }

  function look(line) {
    const words = new Set(line.replace(/[^A-Za-z]+/g, " ").toLowerCase().split(" "));
    const says = (name) => RE[`${name}_words`].some((word) => words.has(word)) && RE[name].test(line);
    let mark = ["restart", "finish", "progress"].find(says) ?? "";
    if (mark && RE.tracker.test(line)) mark = "";
    if (words.has("traceback") && RE.header.test(line)) return marked("", "header");
    if ((line.includes('File "') || line.includes("│")) && frame(line)) return marked("", "frame");
    if (words.has("above") && RE.link.test(line)) return marked("", "link");
    let rule = rulesWithin(words).find((rule) => find(rule, line));
    const possible = phrasesWithin(words);
    const phrase = best(possible, line);
    const candidates = possible.filter(({ pieces, exact }) => pieces.length > 1 || exact);
    const introduces = !mark && words.has("rank") && RE.introduces.test(line);
    if (!(rule || phrase || candidates.length || RE.alarm.test(line) || introduces)) return marked(mark);
    if (isSample(line)) return marked(mark);
    const body = line.slice(prefix(line).end);
    if (isMention(body, rule, phrase) || countsNone(body, rule, phrase)) return marked(mark);
    if (rule?.quotable && RE.exception.test(body)) rule = undefined;
    const head = line.slice(RE.rank.exec(line)?.index ?? 0);
    const warning = RE.warning.test(head.slice(0, 200).split(/Error|Exception/)[0]);
    let kind = rule ? "rule" : RE.complaint.test(body.slice(0, 200)) ? "complaint" : "";
    if (!rule || rule.role === "world") kind = RE.exception.test(body) ? "raised" : phrase ? "phrase" : kind;
    if (!kind) return { kind: introduces ? "introduction" : "", mark, candidates, warning };
    const [meant, handled] = [messageRule(body), RE.handled.test(line)];
    const step = kind === "complaint" && mark === "progress" && RE.loud_step.test(line);
    return { kind, mark: step ? mark : "", rule, phrase, candidates, meant, warning, handled };
  }

  function quote(text, word = "") {
    const line = strip(text);
    if (line.length <= MOST_QUOTED) return line;
    const characters = [...line]; // counted as Python counts them
    if (characters.length <= MOST_QUOTED) return line;
    const part = (from, to) => characters.slice(from, to).join("");
    const at = [...line.slice(0, Math.max(0, line.toLowerCase().indexOf(word)))].length;
    if (at < MOST_QUOTED - 100) return `${part(0, MOST_QUOTED)}…`;
    return `${part(0, 80)} … ${part(at - 120, at + 180)}${at + 180 < characters.length ? "…" : ""}`;
  }

  // ---- Pastes: their margins, and lines that a terminal wrapped.

  function unnumbered(lines) {
    const rows = lines.filter((line) => strip(line, " \t\r-"));
    const numbers = rows.map((row) => +RE.line_number.exec(row)?.[1]);
    const rising = numbers.every((number, i) => !i || numbers[i - 1] < number);
    if (rows.length < 2 || !rising || rows.every((row) => RE.number_label.test(row))) return lines;
    return lines.map((line) => line.replace(RE.line_number, ""));
  }

  function stripMargin(text) {
    const lines = unnumbered(text.split("\n"));
    const margins = lines.filter((line) => strip(line, " \t\r>#|")).map((line) => RE.margin.exec(line)[0]).sort();
    const [first = "", last] = [margins[0], margins.at(-1)];
    let width = 0;
    while (width < first.length && first[width] === last[width]) width++;
    return lines.map((line) => line.slice(width)).join("\n");
  }

  function unwrap(text) {
    const lines = text.replaceAll("\r\n", "\n").split("\n");
    if (lines.some((line) => line.length > 2 * WIDEST_TERMINAL)) return text;
    const counts = lines.filter(Boolean).map((line) => prefix(line).count);
    const shared = counts.reduce((a, b) => Math.min(a, b), MOST_PREFIXES);
    const bodies = lines.map((line) => line.slice(prefix(line, shared).end));
    const lengths = bodies.map((body) => [...body].length);
    const width = most(lengths);
    const full = new Set(bodies.filter((_, i) => lengths[i] === width).map(letters));
    const ruled = bodies.some((body, i) => lengths[i] >= width - 1 && RE.ruler.test(body));
    if (width < 20 || width > WIDEST_TERMINAL || full.size < 3 || ruled) return text;
    for (let first = 0, i = 1; i < lines.length; i++) {
      if (lengths[i - 1] === width && !RE.line_end.test(bodies[i - 1]) && !RE.line_start.test(bodies[i])) {
        lines[first] += bodies[i];
        lines[i] = "";
      } else first = i;
    }
    return lines.join("\n");
  }

  function* brokenPhrases(text) {
    const lines = text.split("\n");
    const bodies = lines.map((line) => strip(line.slice(prefix(line).end), " \t\r"));
    if (bodies.some((body) => body.length > WIDEST_TERMINAL)) return;
    yield* across(bodies, lines);
    if (lines.some((line) => RE.number_label.test(line))) yield* across(lines.map((line) => strip(line, " \t\r")), lines);
  }

  function* across(bodies, lines) {
    let carried = "";
    const parts = bodies.map((body, n) => {
      const whole = carried + body;
      let end = whole.length;
      if (/^\d/.test(bodies[n + 1] ?? "")) {
        while (end && whole[end - 1] >= "0" && whole[end - 1] <= "9") end--;
        if (whole[end - 1] === "-") end--;
      }
      carried = whole.slice(end);
      return squeeze(whole.slice(0, end));
    });
    const numbers = parts.flatMap((part, n) => Array(part.length).fill(n + 1));
    const squeezed = parts.join("");
    for (const phrase of phrases) {
      for (let at = 0, n = 0, span; n < MOST_REPEATS && (span = locate(phrase.pieces, squeezed.slice(at))); n++) {
        const [first, last] = [numbers[at + span[0]], numbers[at + span[1] - 1]];
        at += span[1];
        if (first < last && !RE.warning.test(lines[first - 1])) yield [phrase, first, last];
      }
    }
  }

  // ---- A file that holds several logs, as [name, text, the lines before it].

  function parts(file, text) {
    const [starts, titles] = [[[0, file]], new Set()];
    let [current, pods] = ["", 0];
    for (const { index, groups } of `\n${text}`.matchAll(RE.part)) {
      if (groups.grepped && index && !titles.size) continue;
      if (groups.pod) pods++;
      const title = groups.file ?? groups.pod ?? groups.grepped;
      if (title === current) continue;
      if (titles.has(title) || starts.length > MOST_PARTS) return [[file, text, 0]];
      if (current || !groups.pod) starts.push([index, `${file}/${title}`]);
      titles.add((current = title));
    }
    if (pods > 1 && pods === titles.size) return [[file, text, 0]];
    let before = 0;
    return starts.flatMap(([start, name], i) => {
      const part = [name, text.slice(start, starts[i + 1]?.[0]), before];
      if (starts[i + 1]) before += part[1].split("\n").length - 1;
      return part[1] || !starts[i + 1] ? [part] : [];
    });
  }

  const prefixed = ({ labels, text }) => Boolean(labels.owner ? RE.rank.test(text) : labels.rank);
  const ofLibrary = (e) => e.role === "cause" && e.traced && e.doubt === LOGGED && !(e.place || e.entry || e.delayed || prefixed(e));

  const isStep = (record, { number, text }) => record.turns.has(number) || RE.progress.test(text);
  const FACTS = ["row", "closed", "agent", "node", "warning"];

  return {
    ...{ DATA, RE, FACTS, entries, phrases, roleOf, row, best, lowest, compare, messageRule, say, most, lastPid, callOf },
    ...{ shapes, letters, finishes, lastRows, isStep, strip, frame, prefix, look, find, said, tag, prefixed, ofLibrary, quote, stripMargin, unwrap, brokenPhrases, parts },
  };
};
