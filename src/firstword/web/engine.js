"use strict";

const BLOCK_STATES = { u: "used", s: "shared", c: "cached", f: "free" };

function chart(title, values, format) {
  const [width, height, top] = [300, 56, Math.max(...values, 1e-9)];
  const points = values.map((value, i) => [
    values.length > 1 ? 3 + ((width - 6) * i) / (values.length - 1) : width - 3,
    height - 2 - ((height - 6) * value) / top,
  ]);
  const now = values.length ? format(values.at(-1)) : "none yet";
  const drawing = h(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${title}: ${now}` },
    h("line", { x1: 0, x2: width, y1: height - 1, y2: height - 1 }),
    points.length > 0 && [
      h("path", { d: `M${points.join("L")}` }),
      h("circle", { cx: points.at(-1)[0], cy: points.at(-1)[1], r: 2.5 }),
    ],
  );
  const peak = top > 1e-9 && h("small", {}, `peak ${format(top)}`);
  return h("figure", {}, h("figcaption", {}, title, peak, h("b", {}, now)), drawing);
}

function blockMap({ cells, blocks_a_cell: step, shown, blocks }, owner) {
  const columns = 48;
  const canvas = h("canvas", {
    width: 12 * columns,
    height: 12 * Math.ceil(cells.length / columns),
  });
  const pen = canvas.getContext("2d");
  const totals = Object.entries(BLOCK_STATES).map(([letter, name]) => {
    pen.fillStyle = colour(name);
    let total = 0;
    for (let i = cells.indexOf(letter); i >= 0; i = cells.indexOf(letter, i + 1), total++) {
      pen.fillRect(12 * (i % columns), 12 * Math.floor(i / columns), 10, 10);
    }
    return `${total * step} ${name}`;
  });
  Object.assign(canvas, { role: "img", ariaLabel: `${owner}KV blocks: ${totals.join(", ")}` });
  const scale = `${owner}A square is ${16 * step} tokens`;
  const rest = shown < blocks ? `; ${count(16 * (blocks - shown))} more are free.` : ".";
  return [canvas, h("small", {}, scale + rest)];
}

class EngineView {
  constructor() {
    this.before = null;
    this.speeds = [];
  }

  show(status) {
    if (!("steps" in status)) {
      const state = status.about === "loading" ? "is loading" : "loads with its first request";
      return this.showNote(`The model ${state}.`);
    }
    if (status.model !== this.before?.model) Object.assign(this, { before: null, speeds: [] });
    byId("readings").hidden = false;
    const since = (name) => (this.before ? status[name] - this.before[name] : 0);
    const share = (part, whole) => (status[whole] ? percent(status[part] / status[whole]) : "–");
    if (since("now") > 0) this.speeds.push(Math.max(0, since("generated_tokens")) / since("now"));
    this.speeds = this.speeds.slice(-120);
    const figures = {
      Waiting: count(status.waiting),
      Running: count(status.running),
      "Rows a step":
        since("steps") > 0 ? (since("computed_tokens") / since("steps")).toFixed(1) : "–",
      "KV in use": size(status.kv_used_bytes),
      "Prefix hits": share("cached_tokens", "prompt_tokens"),
      "Drafts accepted": share("accepted_tokens", "drafted_tokens"),
    };
    byId("figures").replaceChildren(
      ...Object.entries(figures).map(([name, value]) =>
        h("div", {}, h("dt", {}, name), h("dd", {}, value)),
      ),
    );
    const { maps, prefill_replicas: prefilling } = status;
    const owner = (i) => `Replica ${i + 1}${i < maps.length - prefilling ? "" : ", for prompts"}. `;
    byId("maps").replaceChildren(
      ...maps.flatMap((map, i) => blockMap(map, maps.length > 1 ? owner(i) : "")),
    );
    byId("charts").replaceChildren(
      chart("Tokens a second, all users", this.speeds, count),
      chart(
        "TTFT of each answer",
        status.answers.map(([ttft]) => ttft),
        duration,
      ),
      chart(
        "TPOT of each answer",
        status.answers.map(([, tpot]) => tpot).filter((tpot) => tpot !== null),
        duration,
      ),
    );
    const stalled = { title: "Not running", cause: status.trouble };
    this.showFindings(status.trouble ? [stalled] : status.findings);
    this.before = status;
  }

  /** Takes the place of the figures, which would be out of date. */
  showNote(note, findings = []) {
    Object.assign(this, { before: null, speeds: [] });
    byId("readings").hidden = true;
    this.showFindings(findings, note);
  }

  showSilence() {
    const cause = "The server has stopped, is frozen, or cannot be reached.";
    const remedy = "Look at its log. This page goes on by itself once the server answers.";
    this.showNote("", [{ title: "No answer from the server", cause, remedy }]);
  }

  showFindings(findings, note = "A diagnosis appears after the first answers.") {
    // Drawing the same again would undo the reader's selection of a flag.
    const shown = JSON.stringify([findings, note]);
    if (shown === this.shown) return;
    this.shown = shown;
    const cards = findings.map(({ kind, title, cause, remedy }) =>
      h(
        "div",
        { class: kind === "well" ? "finding well" : "finding" },
        h("b", {}, title),
        h("p", {}, cause),
        remedy && h("p", {}, withFlags(remedy)),
      ),
    );
    const none = h("p", { class: "quiet" }, note);
    byId("findings").replaceChildren(...(cards.length ? cards : [none]));
  }
}
