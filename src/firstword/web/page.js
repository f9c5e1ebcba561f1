"use strict";

const POLL_EVERY_MS = 1000;
const SILENT_AFTER_MS = 5000;

const view = new EngineView();
const chat = new Chat();
let chosenModel = recall("model"); // it is empty until the menu is used
let latestPoll = 0;
remember(byId("models"), "model");

function showModels({ model, models }) {
  const menu = byId("models");
  const labels = models.map(({ name, is_loaded }) => (is_loaded ? `${name} (loaded)` : name));
  menu.hidden = models.length < 2;
  // Replacing the options would close the menu under the user's hand.
  if (labels.join("\n") !== [...menu.options].map((option) => option.label).join("\n")) {
    menu.replaceChildren(...models.map(({ name }, i) => new Option(labels[i], name)));
  }
  if (menu.value !== model) menu.value = model;
}

function showStatus(status) {
  chat.model = status.model;
  showModels(status);
  const name = byId("models").hidden ? `${status.model} · ` : "";
  byId("model").textContent = name + status.about;
  byId("trouble").textContent = status.trouble ?? "";
  for (const [name, value] of Object.entries(status.sampling ?? {})) {
    byId("sampling").elements[name].placeholder = value;
  }
  view.show(status);
}

function setLocked(isLocked) {
  if (byId("login").hidden !== isLocked) return;
  byId("login").hidden = !isLocked;
  byId(isLocked ? "key" : "prompt").focus();
}

function showFailure(error) {
  // The key is checked first, so any other reply means that it was right. Without a reply the
  // form goes too, since the page does not poll while it is shown.
  setLocked(error.status === 401);
  if (error.status === 401) {
    byId("trouble").textContent = sessionStorage.getItem("key") ? "That key is wrong." : "";
    return view.showNote("The engine appears once the page is unlocked.");
  }
  if (error.code === "model_not_found") chosenModel = "";
  const isSilent = !(error instanceof ServerError);
  byId("trouble").textContent = isSilent ? "The server does not answer." : error.message;
  if (isSilent) view.showSilence();
  else view.showNote(error.message);
}

async function refresh() {
  const [poll, patience] = [++latestPoll, new AbortController()];
  const timer = setTimeout(() => patience.abort(), SILENT_AFTER_MS);
  const path = `ui/status${chosenModel && `?model=${encodeURIComponent(chosenModel)}`}`;
  const status = await api(path, undefined, patience.signal)
    .then((response) => response.json())
    .catch((error) => error);
  clearTimeout(timer);
  if (poll !== latestPoll) return; // the key or the model has changed meanwhile
  if (status instanceof Error) return showFailure(status);
  setLocked(false);
  showStatus(status);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  refresh();
});
byId("models").addEventListener("change", ({ target }) => {
  chat.model = chosenModel = target.value;
  refresh();
});

(async () => {
  chat.model = chosenModel;
  for (;;) {
    if (!document.hidden && byId("login").hidden) await refresh();
    await new Promise((wake) => setTimeout(wake, POLL_EVERY_MS));
  }
})();
