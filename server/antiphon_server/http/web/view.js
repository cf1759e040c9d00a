// Shows the state of the app: the status, the buttons, the level and any notice.

import { byId } from "./dom.js";
import { Problem } from "./problems.js";

// These report no fault.
const NEWS = ["call_ended", "recording_off"];

let shownProblem = null;

/** Whatever a handler throws is shown to the user. */
export function on(target, type, handler) {
  target.addEventListener(type, async (event) => {
    try {
      await handler(event);
    } catch (error) {
      showProblem(error);
      if (!(error instanceof Problem || isAbandoned(error))) throw error;
    }
  });
}

// A request whose answer is no longer wanted.
function isAbandoned(error) {
  return error.name === "AbortError";
}

export function showProblem(problem) {
  if (isAbandoned(problem)) return;
  shownProblem = problem;
  byId("notice").hidden = false;
  byId("notice").classList.toggle("quiet", NEWS.includes(problem.code));
  setText(byId("notice-title"), problem.message);
  setText(byId("notice-advice"), problem.advice ?? "Reload the page and try again.");
  if (problem.code === "key_needed") {
    byId("key-form").hidden = false;
    byId("key").focus();
    byId("key").select();
  }
}

/** With a code, clears only a problem that has it. */
export function clearProblem(code) {
  if (code !== undefined && code !== shownProblem?.code) return;
  if (byId("notice").contains(document.activeElement)) focusView();
  shownProblem = null;
  byId("notice").hidden = true;
}

export function showEngine({ simulated, takesImages }) {
  if (byId("key-form").contains(document.activeElement)) focusView();
  byId("key-form").hidden = true;
  byId("simulated").hidden = !simulated;
  byId("camera").hidden = !takesImages;
}

export function showLevel(level) {
  const percent = Math.round(100 * level);
  byId("level").style.setProperty("--level", `${percent}%`);
  byId("level").setAttribute("aria-valuenow", percent);
}

export function render(state) {
  const { conversation, starting, muted, pushToTalk, cameraOn, hasCaptions } = state;
  const live = Boolean(conversation) && !conversation.ending;
  const [text, tone] = statusOf(state);
  setText(byId("status"), text);
  byId("status").dataset.state = tone;
  setText(byId("start"), conversation || starting ? "Stop" : "Start");
  byId("start").className = conversation || starting ? "danger" : "primary";
  enable("start", !conversation?.ending);
  enable("interrupt", live && conversation.replying);
  enable("mute", live);
  enable("camera", live);
  byId("mute").setAttribute("aria-pressed", live && muted);
  byId("camera").setAttribute("aria-pressed", cameraOn);
  if (document.activeElement === byId("talk") && !(live && pushToTalk)) byId("start").focus();
  byId("talk").hidden = !(live && pushToTalk);
  enable("talk", !muted);
  byId("talk").setAttribute("aria-pressed", live && conversation.held);
  enable("download", hasCaptions);
}

export function isEnabled(id) {
  return byId(id).getAttribute("aria-disabled") !== "true";
}

// For when the control that has the focus is about to go.
function focusView() {
  const isShown = (node) => node.offsetParent;
  ["start", "search", "record-title"].map(byId).find(isShown)?.focus();
}

// Not by `disabled`, which would take the focus away.
function enable(id, enabled) {
  byId(id).setAttribute("aria-disabled", !enabled);
}

function statusOf({ conversation, starting, muted, pushToTalk }) {
  if (starting || conversation?.linkState === "connecting") return ["Connecting", "waiting"];
  if (!conversation) return ["Not connected", "idle"];
  if (conversation.ending) return ["Finishing", "waiting"];
  if (conversation.linkState === "resuming") return ["Reconnecting", "waiting"];
  if (conversation.fileProgress !== null) return [`Sending ${10 * Math.floor(10 * conversation.fileProgress)}%`, "live"];
  if (conversation.transcribingFile) return ["Transcribing", "live"];
  if (conversation.replying) return conversation.player.blocked ? ["Click to hear", "waiting"] : ["Replying", "live"];
  if (muted) return ["Muted", "live"];
  return [pushToTalk && !conversation.held ? "Ready" : "Listening", "live"];
}

// A live region announces every write, changed or not.
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}
