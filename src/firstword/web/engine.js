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

function blockMap({ cells, blocks_a_cell: step, shown, blocks }) {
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
  Object.assign(canvas, { role: "img", ariaLabel: `KV blocks: ${totals.join(", ")}` });
  const scale = `A square is ${16 * step} tokens`;
  const rest = shown < blocks ? `; ${count(16 * (blocks - shown))} more are free.` : ".";
  return [canvas, h("small", {}, scale + rest)];
}

class EngineView {
  constructor() {
    this.before = null;
    this.speeds = [];
  }

  show(status) {
    const isLoaded = "steps" in status;
    if (!isLoaded || status.model !== this.before?.model) {
      Object.assign(this, { before: null, speeds: [] });
    }
    if (!isLoaded) {
      for (const id of ["figures", "maps", "charts"]) byId(id).replaceChildren();
      const note = h("p", { class: "quiet" }, "The model loads with its first request.");
      return byId("findings").replaceChildren(note);
    }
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
    byId("maps").replaceChildren(...status.maps.flatMap(blockMap));
    byId("charts").replaceChildren(
      chart("Tokens a second, all users", this.speeds, count),
      chart(
        "TTFT of each answer",
        status.answers.map(([ttft]) => ttft),
        duration,
      ),
      chart(
        "TPOT of each answer",
        status.answers.map(([, tpot]) => tpot),
        duration,
      ),
    );
    this.showFindings(status.findings);
    this.before = status;
  }

  showFindings(findings) {
    if (JSON.stringify(findings) === JSON.stringify(this.before?.findings)) return;
    const withFlags = (text) =>
      text
        .split(/(--[a-z-]+(?: (?:q\d|turbo\d))?)/)
        .map((part, i) => (i % 2 ? h("code", {}, part) : part));
    const cards = findings.map(({ kind, title, cause, remedy }) =>
      h(
        "div",
        { class: kind === "well" ? "finding well" : "finding" },
        h("b", {}, title),
        h("p", {}, cause),
        remedy && h("p", {}, withFlags(remedy)),
      ),
    );
    const none = h("p", { class: "quiet" }, "A diagnosis appears after the first answers.");
    byId("findings").replaceChildren(...(cards.length ? cards : [none]));
  }
}
