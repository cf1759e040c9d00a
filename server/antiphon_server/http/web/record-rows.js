// All that happened in a recorded call, as rows in the order of time.

import { element } from "./dom.js";
import { inSeconds, spelledOut } from "./format.js";
import { on } from "./view.js";

const SPEAKERS = { user: "Caller", assistant: "Assistant", system: "System" };
const REMARKS = { failed: "failed", in_progress: "unfinished", incomplete: "reached its length limit" };
const WAIT_PARTS = ["silence", "transcript", "model", "voice", "other"];
// The bars share one scale, which is never so fine that a quick turn looks slow.
const SHORTEST_SCALE_MS = 1500;

/** Each row has `atMs`, a `kind` and `children`. */
export function rowsOf(call, loadModelInput) {
  const scaleMs = Math.max(SHORTEST_SCALE_MS, call.slowest_wait_ms ?? 0);
  // Rows of the same time keep this order.
  const rows = [
    ...call.overlaps.map(overlapRow),
    ...call.waits.map((wait) => waitRow(wait, scaleMs)),
    ...call.messages.map((message) => messageRow(message, !call.withheld && loadModelInput)),
    ...call.tools.map(toolRow),
    ...call.masked.map(({ start_ms }) => remark(start_ms, "note", "Masked", "A card number was silenced.")),
    ...call.notes.map(noteRow),
    ...call.errors.map(({ at_ms, code, message }) => remark(at_ms, "error", spelledOut(code), message)),
  ].sort((first, second) => first.atMs - second.atMs);
  const settings = !call.withheld && { atMs: 0, kind: "note", children: [disclosure("Settings", () => call.settings)] };
  const { ended } = call;
  const ending = ended && remark(ended.at_ms, "note", "Ended", `${spelledOut(ended.cause)}. ${ended.reason}`);
  return [settings, ...rows, ending].filter(Boolean);
}

function remark(atMs, kind, title, text) {
  return { atMs, kind, children: [element("b", {}, title), " ", element("bdi", {}, text)] };
}

function overlapRow({ start_ms, interrupted, reason }) {
  return interrupted ? remark(start_ms, "interruption", "Interrupted", reason) : remark(start_ms, "note", "Did not interrupt", reason);
}

function noteRow({ type, at_ms, ...fields }) {
  const text = Object.entries(fields).map(([name, value]) => `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`);
  return remark(at_ms, "note", spelledOut(type), text.join(" · "));
}

function messageRow(message, loadModelInput) {
  const { role, kind, status, response_id: responseId } = message;
  const remarks = [kind === "text" && "text", message.recited && "fixed words", REMARKS[status]].filter(Boolean);
  const heading = element("small", {}, element("b", {}, SPEAKERS[role] ?? role), remarks.join(" · "));
  const prompt = responseId && loadModelInput && !message.recited ? [disclosure("Model input", () => loadModelInput(responseId))] : [];
  return { atMs: message.start_ms, kind: `message ${role}`, children: [heading, ...prompt, wordsOf(message)] };
}

function wordsOf({ words, text }) {
  const paragraph = element("p", { dir: "auto" }, words.length ? "" : text);
  const unheard = element("s", { title: "Never heard" });
  for (const { text, heard, start_ms: startMs, end_ms: endMs } of words) {
    const word = text.trimStart();
    const parent = heard ? paragraph : unheard;
    // The line through the unheard words starts at the first of them, after its space.
    (parent.hasChildNodes() ? parent : paragraph).append(text.slice(0, text.length - word.length));
    parent.append(element("span", { className: "word", tabIndex: -1, startMs, endMs }, word));
  }
  if (unheard.hasChildNodes()) paragraph.append(unheard);
  return paragraph;
}

function waitRow(wait, scaleMs) {
  const parts = WAIT_PARTS.map((name) => [name, wait[`${name}_ms`]]).filter(([, ms]) => ms > 0);
  const segments = parts.map(([name, ms]) => {
    const segment = element("i", { className: name });
    segment.style.width = `${(100 * ms) / scaleMs}%`;
    return segment;
  });
  const legend = parts.map(([name, ms]) => element("span", { className: name }, `${name} ${ms} ms `));
  const children = [
    element("b", {}, `Waited ${inSeconds(wait.total_ms)}`),
    element("span", { className: "bar" }, ...segments),
    element("small", {}, ...legend),
  ];
  return { atMs: wait.start_ms, kind: "wait", children };
}

function toolRow({ name, server, arguments: given, output, error, start_ms, end_ms }) {
  const remarks = [server && `on ${server}`, end_ms === null ? "never answered" : inSeconds(end_ms - start_ms)];
  const children = [
    element("small", {}, element("b", {}, "Tool"), remarks.filter(Boolean).join(" · ")),
    element("pre", {}, element("b", {}, name), ` ${given}`),
    output !== null && element("pre", {}, `→ ${output}`),
    error && element("pre", { className: "failure" }, error.message ?? error),
  ];
  return { atMs: start_ms, kind: "tool", children: children.filter(Boolean) };
}

/** Shows as JSON what `load` gives, which is asked for only when it is opened. */
function disclosure(title, load) {
  const content = element("pre");
  const details = element("details", {}, element("summary", {}, title), content);
  on(details, "toggle", async () => {
    if (details.open && !content.textContent) content.textContent = JSON.stringify(await load(), null, 2);
  });
  return details;
}
