"use strict";
const byId = (id) => document.getElementById(id);
const { id: audit, role, pairs } = JSON.parse(byId("data").textContent);
const VERDICTS = ["positive", "negative", "unknown"];
const KEYS = { p: "positive", n: "negative", u: "unknown", arrowleft: "previous", arrowright: "next", e: "export" };
const TYPING = 500; // milliseconds. Letters that follow each other this soon may be one word
const memory = new Map();

// Each answer has a key of its own, so that two tabs never undo each other's work.
function recall(key) {
  try {
    return localStorage.getItem(`hardneg/${audit}/${role}/${key}`) ?? memory.get(key);
  } catch {
    return memory.get(key);
  }
}

function keep(key, value) {
  try {
    localStorage.setItem(`hardneg/${audit}/${role}/${key}`, value);
  } catch {
    memory.set(key, value);
    byId("unsaved").hidden = false;
  }
}

let reviewer = recall("reviewer") ?? ""; // in lower case wherever it is a key
const keyOf = (pair, name = reviewer) => `${name.toLowerCase()}/${pair.pair}`;
const verdictOf = (pair) => recall(keyOf(pair));
const timeOf = (pair) => recall(`${keyOf(pair)}/time`) ?? "";

// The first pair without an answer from `start` on, going round. If there is none, the place after the last.
function nextOpen(start) {
  const later = pairs.findIndex((pair, place) => place >= start && !verdictOf(pair));
  const open = later < 0 ? pairs.findIndex((pair) => !verdictOf(pair)) : later;
  return open < 0 ? pairs.length : open;
}

let at = nextOpen(0);
let recent = []; // the shortcuts of the last moments, with what they replaced
let typedAt = -Infinity; // when a letter of a word last missed the name's field

function element(item) {
  if (!item.uri) return Object.assign(document.createElement("p"), { textContent: item.text || "(no content)" });
  if (item.uri.startsWith("data:audio")) return Object.assign(new Audio(item.uri), { controls: true });
  const image = Object.assign(new Image(), { src: item.uri, alt: item.id });
  image.onload = () => image.classList.toggle("small", image.naturalWidth < 100);
  return image;
}

function show() {
  const pair = pairs[at];
  for (const name of ["anchor", "match", "candidate"]) {
    const item = pair?.[name];
    byId(name).hidden = !item;
    byId(name).querySelector("small").textContent = item?.id ?? "";
    byId(name).querySelector("div").replaceChildren(...(item ? [element(item)] : []));
  }
  for (const verdict of VERDICTS) {
    byId(verdict).disabled = !pair;
    byId(verdict).setAttribute("aria-pressed", Boolean(pair) && verdictOf(pair) === verdict);
  }
  const done = pairs.filter(verdictOf).length;
  const place = pair ? `Pair ${at + 1} of ${pairs.length}. ` : "";
  byId("progress").value = done / pairs.length;
  byId("status").textContent = place + (done < pairs.length ? `${done} answered.` : "All answered: export them.");
  byId("sounds").hidden = !document.querySelector("audio");
}

function move(step) {
  at = Math.min(Math.max(at + step, 0), pairs.length - 1);
  show();
}

function record(key, verdict, time) {
  keep(key, verdict);
  keep(`${key}/time`, time);
}

function answer(verdict) {
  record(keyOf(pairs[at]), verdict, new Date().toISOString());
  at = nextOpen(at + 1);
  show();
}

// Answers that were given without a name go to the first name. Every later name starts its own.
function rename() {
  const name = byId("reviewer").value.trim();
  const adopts = name && !reviewer && !pairs.some((pair) => recall(keyOf(pair, name)));
  if (adopts) {
    for (const pair of pairs.filter(verdictOf)) {
      record(keyOf(pair, name), verdictOf(pair), timeOf(pair));
      record(keyOf(pair), "", "");
    }
    keep(`${name.toLowerCase()}/alias`, recall("nameless") ?? "");
    keep("nameless", "");
  }
  const before = pairs.map(verdictOf).join();
  reviewer = name;
  keep("reviewer", name);
  if (!adopts && pairs.map(verdictOf).join() !== before) at = nextOpen(0);
  show();
}

function cell(text) {
  const safe = /^'*([=+@\t\r]|-(?![\d.e-]+$))/.test(text) ? `'${text}` : text;
  return `"${safe.replaceAll('"', '""')}"`;
}

function exportVerdicts() {
  if (!reviewer && !recall("nameless")) keep("nameless", `reviewer-${Math.random().toString(36).slice(2, 8)}`);
  const name = reviewer || recall("nameless");
  const alias = recall(`${reviewer.toLowerCase()}/alias`) ?? "";
  const header = "\ufeffanchor_id,candidate_id,verdict,reviewer,role,pair,anchor_hash,candidate_hash,answered_at,alias";
  const lines = pairs.filter(verdictOf).map((pair) => {
    const ids = [pair.anchor.id, pair.candidate.id];
    return [...ids, verdictOf(pair), name, role, pair.pair, ...pair.hashes, timeOf(pair), alias].map(cell).join(",");
  });
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([[header, ...lines, ""].join("\n")], { type: "text/csv" }));
  link.download = `verdicts-${name.replace(/[^\p{L}\p{N}-]/gu, "_")}.csv`;
  link.click();
}

// A letter that is no shortcut means that a word is being typed, whose first letters may have looked like verdicts.
function undoWord(now) {
  for (const shortcut of recent.toReversed()) {
    if (now - shortcut.time > TYPING) break;
    if (shortcut.before) record(...shortcut.before);
    at = shortcut.at;
    now = shortcut.time;
  }
  recent = [];
  show();
  byId("status").textContent += " That typing was ignored. To give your name, click its field first.";
}

function onKey(event) {
  if (event.target === byId("reviewer")) return event.key === "Enter" ? event.target.blur() : undefined;
  if (event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
  const action = KEYS[event.key.toLowerCase()];
  const isLetter = /^\p{L}$/u.test(event.key);
  if (isLetter && (!action || event.timeStamp - typedAt < TYPING)) {
    typedAt = event.timeStamp;
    return undoWord(event.timeStamp);
  }
  if (isLetter) {
    const pair = pairs[at];
    const before = pair && action !== "export" && [keyOf(pair), verdictOf(pair) ?? "", timeOf(pair)];
    recent = [...recent.slice(-2), { time: event.timeStamp, at, before }];
  }
  byId(action)?.click();
  document.querySelectorAll("audio")[Number(event.key) - 1]?.play();
}

// A button lets go of the focus after a click, or Space and Enter would press it again.
function onClick(id, action) {
  let pressedAt;
  byId(id).onmousedown = () => (pressedAt = at); // leaving the name's field may bring up another pair
  byId(id).onclick = (event) => {
    const byMouse = event.detail > 0;
    if (byMouse) event.currentTarget.blur();
    const isSlip = byMouse && VERDICTS.includes(id) && (event.detail > 1 || pressedAt !== at);
    if (!isSlip) action();
  };
}

for (const verdict of VERDICTS) onClick(verdict, () => answer(verdict));
onClick("previous", () => move(-1));
onClick("next", () => move(1));
onClick("export", exportVerdicts);
byId("reviewer").value = reviewer;
byId("reviewer").onblur = () => {
  recent = [];
  typedAt = -Infinity;
  if (byId("reviewer").value.trim() !== reviewer) rename();
};
document.onkeydown = onKey;
show();
