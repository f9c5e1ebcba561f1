const report = JSON.parse(byId("report").textContent);
const { pieces, draws, head } = report;
const promptLength = report.prompt_token_ids.length;
const token = (piece, classes = "") => h("code", { class: classes }, visible(piece));
const darkScheme = matchMedia("(prefers-color-scheme: dark)");

function section(title, about, ...content) {
  const number = byId("sections").querySelectorAll("section").length + 1;
  byId("sections").append(
    h("section", {}, h("h2", {}, `${number}. ${title}`), h("p", {}, about), content),
  );
}

/** Paints now, and again when the colour scheme changes. */
function painted(canvas, paint) {
  const repaint = () => {
    canvas.getContext("2d").clearRect(0, 0, canvas.width, canvas.height);
    paint(canvas.getContext("2d"));
  };
  darkScheme.addEventListener("change", repaint);
  repaint();
  return Object.assign(canvas, { repaint });
}

function strip(values) {
  const start = values
    .slice(0, 4)
    .map((value) => value.toFixed(2))
    .join("  ");
  const largest = [...values].map(Math.abs).sort((a, b) => b - a)[Math.floor(values.length / 20)];
  const canvas = h("canvas", {
    class: "strip",
    width: values.length,
    height: 1,
    "aria-hidden": true,
  });
  painted(canvas, (pen) => {
    const [up, down] = [colour("used"), colour("shared")];
    values.forEach((value, i) => {
      pen.fillStyle = value > 0 ? up : down;
      pen.globalAlpha = Math.min(1, Math.abs(value) / (largest || 1));
      pen.fillRect(i, 0, 1, 1);
    });
  });
  return h("span", { class: "vector" }, canvas, h("small", {}, `${start} …`));
}

function summary() {
  const facts = `${report.model} · ${report.weights} weights · ${report.kv_cache} KV`;
  byId("sections").append(h("p", { class: "quiet plain" }, facts));
}

function tokens() {
  section(
    "Text becomes tokens",
    `Any chat template wraps the prompt, and the tokenizer cuts the text into ${promptLength} pieces, each with its id.`,
    h(
      "div",
      { class: "chips" },
      report.prompt_token_ids.map((id, i) => h("span", {}, token(pieces[i]), h("small", {}, id))),
    ),
  );
  const first = report.embedded_until - report.embeddings.length;
  const { steps } = report.phases.find((phase) => phase.name === "prefill");
  section(
    "Tokens become vectors",
    `Each id picks a row of ${report.embeddings[0].length} numbers: blue above zero, orange below. Prefill takes ` +
      `all ${promptLength} rows through the layers in ${steps} step${steps > 1 ? "s" : ""}, and a step reads the weights once.`,
    table(
      ["Token", "Embedding"],
      report.embeddings.map((row, i) => [token(pieces[first + i]), strip(row)]),
    ),
  );
}

function oneHead() {
  const row = (i) => [
    [h("small", {}, `${head.positions[i]} `), token(pieces[head.positions[i]])],
    strip(head.keys[i]),
    head.scores[i].toFixed(2),
    bar(head.softmax[i]),
    strip(head.values[i]),
  ];
  const ranked = [...head.scores.keys()].sort((a, b) => head.softmax[b] - head.softmax[a]);
  const rows = (indexes) =>
    table(["Token", "Key", "Score", "Softmax", "Value"], indexes.sort((a, b) => a - b).map(row));
  section(
    "One head of attention",
    [
      `In layer ${head.layer}, head ${head.head}, the token `,
      token(pieces[head.position]),
      ` compares its query with the key of every token so far: a score is their dot product times ` +
        `${head.scale.toPrecision(3)}${head.soft_cap ? `, and then bent by tanh to stay within ±${head.soft_cap}` : ""}. Softmax turns scores into weights, and the output is the weighted sum of the values.`,
    ],
    table(["Query", "Output"], [[strip(head.query), strip(head.output)]]),
    rows(ranked.slice(0, 8)),
    ranked.length > 8 &&
      h(
        "details",
        {},
        h("summary", {}, `The other ${ranked.length - 8} tokens`),
        rows(ranked.slice(8)),
      ),
  );
}

function heatMaps() {
  let heat = report.heat.find((each) => each.layer === head.layer);
  let [shown, row, cell] = [head.head, Math.min(head.position, heat.size - 1), 8];
  const weights = (index, query) => {
    heat.bytes ??= Uint8Array.from(atob(heat.data), (letter) => letter.charCodeAt(0));
    const start = (index * heat.size * (heat.size + 1) + query * (query + 1)) / 2;
    return heat.bytes.subarray(start, start + query + 1);
  };
  const paint = (pen, index, side) => {
    const [ink, mask] = [colour("used"), colour("free")];
    for (let query = 0; query < heat.size; query++) {
      const own = weights(index, query);
      for (let key = 0; key < heat.size; key++) {
        const masked = key > query || (heat.window > 0 && query - key >= heat.window);
        [pen.fillStyle, pen.globalAlpha] = masked ? [mask, 1] : [ink, own[key] / 255];
        pen.fillRect(key * side, query * side, side, side);
      }
    }
    pen.globalAlpha = 1;
  };
  const large = h("canvas", {
    id: "heat",
    width: heat.size * cell,
    height: heat.size * cell,
    role: "img",
    "aria-label": "Attention weights",
  });
  painted(large, (pen) => {
    paint(pen, shown, cell);
    pen.strokeStyle = colour("shared");
    pen.lineWidth = 2;
    pen.strokeRect(1, row * cell, (row + 1) * cell - 1, cell);
  });
  large.addEventListener("pointermove", ({ offsetY }) => {
    row = queries.value = Math.max(
      0,
      Math.min(heat.size - 1, Math.floor((offsetY / large.clientHeight) * heat.size)),
    );
    update();
  });
  const [heads, reading] = [h("div", { class: "heads" }), h("div", { id: "reading" })];
  const layers = h(
    "select",
    { onchange: () => showLayer() },
    report.heat.map((each) => h("option", {}, each.layer)),
  );
  const queries = h("input", {
    type: "range",
    max: heat.size - 1,
    value: row,
    oninput: () => ((row = Number(queries.value)), update()),
  });
  layers.value = heat.layer;

  function update() {
    large.repaint();
    [...heads.children].forEach((button, i) => button.setAttribute("aria-pressed", i === shown));
    const own = weights(shown, row);
    const top = [...own.keys()].sort((a, b) => own[b] - own[a]).slice(0, 6);
    const rows = top.map((key) => [
      [h("small", {}, `${key} `), token(pieces[key])],
      bar((own[key] / 255) ** 2),
    ]);
    reading.replaceChildren(table([[token(pieces[row], "on"), " looks at"], "Weight"], rows));
  }

  function showLayer() {
    heat = report.heat[layers.selectedIndex];
    shown = Math.min(shown, heat.heads - 1);
    const button = (_, i) => {
      const canvas = painted(h("canvas", { width: heat.size, height: heat.size }), (pen) =>
        paint(pen, i, 1),
      );
      return h(
        "button",
        { "aria-label": `Head ${i}`, onclick: () => ((shown = i), update()) },
        canvas,
        `${i}`,
      );
    };
    heads.replaceChildren(...Array.from({ length: heat.heads }, button));
    update();
  }

  showLayer();
  section(
    "Where each head looks",
    `A row for each of the first ${heat.size} tokens, and a column for each that it attends to. The grey part is the ` +
      "causal mask: no token sees a later one. Many heads rest on the first token when they have nothing to look for.",
    h("div", { class: "row" }, h("label", {}, "Layer ", layers), h("label", {}, "Token ", queries)),
    heads,
    h("div", { class: "pair" }, large, reading),
  );
}

function drawing() {
  let step = 0;
  const [blocks, details] = [h("div"), h("div", { "aria-live": "polite" })];
  const answer = h("div", {
    id: "answer",
    class: "chips",
    role: "group",
    "aria-label": "The answer's tokens",
  });
  const slider = h("input", {
    type: "range",
    max: draws.length - 1,
    value: 0,
    oninput: () => select(Number(slider.value)),
  });
  const { block_tokens: blockTokens, bytes_per_token: tokenBytes } = report.kv;

  function select(index) {
    slider.value = step = index;
    const { candidates, chosen, kept, blocks: held } = draws[step];
    [...answer.children].forEach((chip, i) => chip.classList.toggle("on", i === step));
    const state = (at) =>
      at < promptLength ? "used" : at < promptLength + step ? "shared" : "free";
    const block = (number, i) =>
      h(
        "span",
        {},
        h("small", {}, `block ${number}`),
        h(
          "span",
          {},
          Array.from({ length: blockTokens }, (_, slot) =>
            h("i", { class: state(i * blockTokens + slot) }),
          ),
        ),
      );
    blocks.replaceChildren(
      h("div", { class: "blocks" }, held.map(block)),
      h(
        "p",
        { class: "quiet" },
        `${promptLength + step} tokens take ${size((promptLength + step) * tokenBytes)}.`,
      ),
    );
    const rows = candidates.map((each) => [
      [token(each.piece, each.id === chosen ? "on" : ""), each.id === chosen && " chosen"],
      bar(each.before),
      bar(each.after),
    ]);
    details.replaceChildren(
      table(["Candidate", "From the model", `After the filters, which keep ${count(kept)}`], rows),
    );
  }

  answer.append(
    ...draws.map((_, i) =>
      h("code", { onclick: () => select(i) }, visible(pieces[promptLength + i])),
    ),
  );
  walkWithKeys(
    answer,
    () => draws.length,
    () => step,
    select,
  );
  select(0);
  const { cache, sampling } = report;
  section(
    "The KV cache fills",
    `Keys and values are kept, so each later step computes one token only: ${count(cache.tokens_computed)} in all. Without the ` +
      `cache it would be ${count(cache.tokens_without_cache)}, or ${duration(cache.seconds_saved)} more at this prefill's pace.`,
    h(
      "div",
      { class: "row" },
      h("label", {}, "Step ", slider),
      h(
        "p",
        { class: "legend" },
        h("span", { class: "used" }, "prompt"),
        h("span", { class: "shared" }, "answer"),
        h("span", { class: "free" }, "free"),
      ),
    ),
    blocks,
  );
  section(
    "Each token is drawn",
    `The model gives every token a probability. Temperature ${sampling.temperature}, top-p ${sampling.top_p}, top-k ${sampling.top_k || "off"} and ` +
      `min-p ${sampling.min_p} reshape them, and seed ${report.seed} picks one. Click a token, or use the arrow keys.`,
    h("blockquote", { class: "plain" }, report.text),
    answer,
    details,
    h("p", {}, report.why_it_stopped),
  );
}

function timeline() {
  const total = report.phases.reduce((sum, phase) => sum + phase.seconds, 0);
  let elapsed = 0;
  const rows = report.phases.map(({ name, seconds, least_seconds: least, bound }) => {
    const span = bar(seconds / total, duration(seconds));
    span.querySelector("i").style.marginLeft = `${(100 * elapsed) / total}%`;
    elapsed += seconds;
    return [name, span, bound ? `${percent(least / seconds)} of the ${bound} limit` : ""];
  });
  const operations = ({ name, seconds, operations: spent }) =>
    table(
      [`In ${name}`, "Time"],
      spent.slice(0, 9).map(([operation, own]) => [operation, bar(own / seconds, duration(own))]),
    );
  const { bandwidth_bytes_per_s: bandwidth, int8_multiply_adds_per_s: products } = report.limits;
  section(
    "Where the time went, and what would help",
    h("b", {}, report.summary),
    report.advice.map((advice) => h("p", { class: "finding" }, withFlags(advice))),
    table(["Phase", "Time", "Speed"], rows),
    h(
      "p",
      { class: "quiet" },
      `This device reads ${count(bandwidth / 1e9)} GB and does ${count(products / 1e9)} billion int8 multiply-adds a second. ` +
        "Prefill is mostly arithmetic. Decode reads all the weights for each token, so it waits for memory.",
    ),
    h("div", { class: "pair" }, report.phases.filter((phase) => phase.operations).map(operations)),
  );
}

for (const part of [summary, timeline, tokens, ...(head ? [oneHead, heatMaps] : []), drawing])
  part();
