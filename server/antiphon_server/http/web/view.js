// Shows the state of the app: the status, the buttons, the level and any notice.

import { byId } from "./dom.js";

let shownProblem = null;

export function showProblem(problem) {
  shownProblem = problem;
  byId("notice").hidden = false;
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
  if (byId("notice").contains(document.activeElement)) byId("start").focus();
  shownProblem = null;
  byId("notice").hidden = true;
}

export function showEngine({ simulated, takesImages }) {
  if (byId("key-form").contains(document.activeElement)) byId("start").focus();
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
