// Binds the pointer, the keyboard and dropped files to the app.

import { Api } from "./api.js";
import { App } from "./app.js";
import { byId } from "./dom.js";
import { insecureOrigin, Problem } from "./problems.js";
import { Records } from "./records.js";
import { clearProblem, isEnabled, on, showProblem } from "./view.js";

const TEXT_FIELDS = "textarea, input:not([type=checkbox])";

const api = new Api();
const app = new App(api);
const records = new Records(api);

function hold(held) {
  if (!held || isEnabled("talk")) app.conversation?.hold(held);
}

function onPress(id, handler) {
  on(byId(id), "click", () => isEnabled(id) && handler());
}

function bindButtons() {
  // The second click of a double click, or a held key, would undo the first.
  on(byId("start"), "click", ({ detail }) => detail < 2 && (app.isLive ? app.stop() : app.start()));
  on(byId("start"), "keydown", (event) => event.repeat && event.key === "Enter" && event.preventDefault());
  onPress("interrupt", () => app.conversation.interrupt());
  onPress("mute", () => app.toggleMute());
  onPress("camera", () => app.toggleCamera());
  onPress("download", () => app.captions.download());
  on(byId("dismiss"), "click", () => clearProblem());
  on(byId("key-form"), "submit", (event) => {
    event.preventDefault();
    api.key = byId("key").value.trim();
    return Promise.all([app.retryWithKey(), records.reload()]);
  });
  on(byId("talk"), "pointerdown", (event) => {
    if (event.button !== 0) return;
    event.currentTarget.setPointerCapture(event.pointerId);
    hold(true);
  });
  on(byId("talk"), "lostpointercapture", () => hold(false));
  on(byId("talk"), "contextmenu", (event) => event.preventDefault());
  for (const type of ["click", "keydown"]) on(document, type, () => app.conversation?.player.unblock());
}

function bindKeys() {
  // Space works a control that was reached with Tab. One that was clicked only happens to have the focus.
  let tabbed = true;
  const talks = ({ key, target }) => {
    if (target === byId("talk")) return [" ", "Enter"].includes(key);
    const isTaken = target.matches(TEXT_FIELDS) || (tabbed && target.matches("button, input, select"));
    return key === " " && app.pushToTalk && !isTaken && !records.isShown;
  };
  on(document, "pointerdown", () => (tabbed = false));
  on(document, "keydown", (event) => {
    const { key, target } = event;
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
    if (key === "Tab") {
      tabbed = true;
    } else if (key === "Escape") {
      app.conversation?.interrupt();
    } else if (talks(event)) {
      event.preventDefault();
      hold(true);
    } else if (["m", "M"].includes(key) && !event.repeat && !target.matches(`${TEXT_FIELDS}, select`)) {
      return app.toggleMute();
    }
  });
  on(document, "keyup", (event) => {
    // Some browsers press a control when Space comes up, whatever happened when it went down.
    if (talks(event)) event.preventDefault();
    if ([" ", "Enter"].includes(event.key)) hold(false);
  });
  on(window, "blur", () => hold(false));
}

function bindFiles() {
  on(byId("choose-file"), "click", () => byId("file").click());
  on(byId("file"), "change", ({ target }) => {
    const [file] = target.files;
    target.value = "";
    return file && app.sendFile(file);
  });
  on(document, "dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    byId("drop-target").hidden = false;
  });
  on(document, "dragleave", ({ relatedTarget }) => {
    if (!relatedTarget) byId("drop-target").hidden = true;
  });
  on(document, "drop", (event) => {
    const { files } = event.dataTransfer;
    byId("drop-target").hidden = true;
    if (!files.length) return;
    event.preventDefault();
    if (files.length > 1) throw new Problem("Nothing was sent", "Drop one file at a time.");
    if (records.isShown) location.hash = "talk";
    return app.sendFile(files[0]);
  });
}

bindButtons();
bindKeys();
bindFiles();
on(window, "pagehide", () => app.conversation?.leave());
if (!isSecureContext && !records.isShown) showProblem(insecureOrigin());
app.probe().catch(showProblem);
records.reload().catch(showProblem);
