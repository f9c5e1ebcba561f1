"use strict";

async function api(path, body, signal) {
  const key = sessionStorage.getItem("key");
  // A header is bytes, and the server compares them with the key's UTF-8.
  const bytes = key && String.fromCharCode(...new TextEncoder().encode(key));
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: {
      "Content-Type": "application/json",
      ...(key && { Authorization: `Bearer ${bytes}` }),
    },
    body: body && JSON.stringify(body),
    signal,
  });
  if (response.ok) return response;
  if (response.status === 401 && byId("login").hidden) {
    byId("login").hidden = false;
    byId("key").focus();
  }
  const reply = await response.json().catch(() => null);
  throw new Error(reply?.error?.message ?? `The server answered with status ${response.status}.`);
}

const view = new EngineView();
new Chat(api);

function showModels({ model, models }) {
  const menu = byId("models");
  const labels = models.map(({ name, is_loaded }) => (is_loaded ? `${name} (loaded)` : name));
  menu.hidden = models.length < 2;
  // Replacing the options would close the menu under the user's hand.
  if (labels.join("\n") === [...menu.options].map((option) => option.label).join("\n")) return;
  menu.replaceChildren(...models.map(({ name }, i) => new Option(labels[i], name)));
  menu.value = model;
}

async function refresh() {
  const asked = byId("models").value;
  try {
    const query = asked && `?model=${encodeURIComponent(asked)}`;
    const status = await (await api(`ui/status${query}`)).json();
    if (asked !== byId("models").value) return;
    if (!byId("login").hidden) byId("prompt").focus();
    byId("login").hidden = true;
    showModels(status);
    const name = byId("models").hidden ? `${status.model} · ` : "";
    byId("model").textContent = name + status.about;
    byId("trouble").textContent = status.trouble ?? "";
    for (const [name, value] of Object.entries(status.sampling ?? {})) {
      byId("sampling").elements[name].placeholder = value;
    }
    view.show(status);
  } catch (error) {
    const locked = sessionStorage.getItem("key") ? "That key is wrong." : "";
    const reason = error instanceof TypeError ? "The server does not answer." : error.message;
    byId("trouble").textContent = byId("login").hidden ? reason : locked;
  }
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  refresh();
});
byId("models").addEventListener("change", refresh);
byId("sampling").addEventListener("submit", (event) => event.preventDefault());

(async () => {
  for (;;) {
    if (!document.hidden && byId("login").hidden) await refresh();
    await new Promise((wake) => setTimeout(wake, 1000));
  }
})();
