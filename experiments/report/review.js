"use strict";
const byId = (id) => document.getElementById(id);
const { id: audit, role, pairs } = JSON.parse(byId("data").textContent);
const VERDICTS = ["positive", "negative", "unknown"];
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

let reviewer = recall("reviewer") ?? "";
const verdictOf = (pair) => recall(`${reviewer}/${pair.pair}`);
const firstOpen = () => pairs.findIndex((pair) => !verdictOf(pair));
let at = Math.max(0, firstOpen());

function element(item) {
  if (!item.uri) return Object.assign(document.createElement("p"), { textContent: item.text || "(no content)" });
  if (item.uri.startsWith("data:audio")) return Object.assign(new Audio(item.uri), { controls: true });
  const image = Object.assign(new Image(), { src: item.uri, alt: item.id });
  image.onload = () => image.classList.toggle("small", image.naturalWidth < 100);
  return image;
}

function show() {
  for (const name of ["anchor", "match", "candidate"]) {
    const item = pairs[at][name];
    byId(name).hidden = !item;
    byId(name).querySelector("small").textContent = item?.id ?? "";
    byId(name).querySelector("div").replaceChildren(...(item ? [element(item)] : []));
  }
  for (const verdict of VERDICTS) byId(verdict).setAttribute("aria-pressed", verdictOf(pairs[at]) === verdict);
  const done = pairs.filter(verdictOf).length;
  byId("progress").value = done / pairs.length;
  byId("status").textContent =
    `Pair ${at + 1} of ${pairs.length}. ` + (done < pairs.length ? `${done} answered.` : "All answered: export them.");
  byId("sounds").hidden = !document.querySelector("audio");
}

function move(step) {
  at = Math.min(Math.max(at + step, 0), pairs.length - 1);
  show();
}

function answer(verdict) {
  keep(`${reviewer}/${pairs[at].pair}`, verdict);
  move(at + 1 < pairs.length || firstOpen() < 0 ? 1 : firstOpen() - at);
}

// A new name takes over answers that were never exported, and otherwise starts its own.
function rename() {
  const name = byId("reviewer").value.trim();
  const moves = !recall(`${reviewer}/exported`) && !pairs.some((pair) => recall(`${name}/${pair.pair}`));
  for (const pair of moves ? pairs.filter(verdictOf) : []) {
    keep(`${name}/${pair.pair}`, verdictOf(pair));
    keep(`${reviewer}/${pair.pair}`, "");
  }
  keep("reviewer", (reviewer = name));
  at = firstOpen() < 0 ? at : firstOpen();
  show();
}

function cell(text) {
  const safe = /^'*([=+@\t\r]|-(?![\d.e-]+$))/.test(text) ? `'${text}` : text;
  return `"${safe.replaceAll('"', '""')}"`;
}

function exportVerdicts() {
  if (!recall("nameless")) keep("nameless", `reviewer-${Math.random().toString(36).slice(2, 8)}`);
  const name = reviewer || recall("nameless");
  const lines = pairs
    .filter(verdictOf)
    .map((pair) => [pair.anchor.id, pair.candidate.id, verdictOf(pair), name, role, pair.pair].map(cell).join(","));
  const text = ["\ufeffanchor_id,candidate_id,verdict,reviewer,role,pair", ...lines, ""].join("\n");
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  link.download = `verdicts-${name.replace(/[^\p{L}\p{N}-]/gu, "_")}.csv`;
  link.click();
  keep(`${reviewer}/exported`, "yes");
}

const KEYS = { p: "positive", n: "negative", u: "unknown", arrowleft: "previous", arrowright: "next", e: "export" };
for (const verdict of VERDICTS) byId(verdict).onclick = () => answer(verdict);
byId("previous").onclick = () => move(-1);
byId("next").onclick = () => move(1);
byId("export").onclick = exportVerdicts;
byId("reviewer").value = reviewer;
byId("reviewer").onchange = rename;
document.onkeydown = (event) => {
  if (event.target === byId("reviewer")) return event.key === "Enter" ? event.target.blur() : undefined;
  if (event.ctrlKey || event.metaKey || event.altKey || event.repeat) return;
  byId(KEYS[event.key.toLowerCase()])?.click();
  document.querySelectorAll("audio")[Number(event.key) - 1]?.play();
};
show();
