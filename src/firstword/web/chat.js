"use strict";

/** One answer in the chat. Each of `tokens` is a span of its text, with its log-probabilities. */
class Answer {
  constructor() {
    Object.assign(this, { text: "", tokens: [], selected: -1, drawn: 0 });
    this.reasoning = h("div", { class: "plain" });
    this.thoughts = h("details", { hidden: "" }, h("summary", {}, "Reasoning"), this.reasoning);
    this.body = h("div", {
      class: "markdown",
      role: "group",
      "aria-label": "Answer. The arrow keys show each token's alternatives.",
      onclick: ({ target }) => target.dataset.token && this.select(Number(target.dataset.token)),
      onkeydown: ({ key }) => key === "Escape" && this.select(-1),
    });
    walkWithKeys(
      this.body,
      () => this.tokens.length,
      () => this.selected,
      (i) => this.select(i),
    );
    this.choices = h("div", { class: "choices", "aria-live": "polite" });
    this.footer = h("footer", {}, "…");
    const parts = [this.thoughts, this.body, this.choices, this.footer];
    this.element = h("article", { class: "answer" }, parts);
  }

  add({ delta, logprobs }) {
    if (delta.reasoning_content) {
      this.thoughts.hidden = false;
      this.reasoning.append(delta.reasoning_content);
    }
    if (delta.content) {
      const start = this.text.length;
      this.text += delta.content;
      this.tokens.push({ start, end: this.text.length, logprobs: logprobs?.content.at(-1) });
    }
    // Redraw sparingly, since the browser may share its cores with the model.
    if (performance.now() - this.drawn > 80 + this.tokens.length / 10) this.draw();
  }

  showProgress({ total, cache, processed, time_ms }) {
    const left = Math.ceil(((time_ms / 1000) * (total - processed)) / (processed - cache));
    this.footer.replaceChildren(
      `Reading the prompt: ${processed} of ${total} tokens, about ${left} s left`,
    );
  }

  draw() {
    let index = 0;
    const spans = (start, end) => {
      const nodes = [];
      while (index > 0 && this.tokens[index - 1].end > start) index--;
      for (; start < end && this.tokens[index]?.start < end; index++) {
        const token = this.tokens[index];
        if (token.end <= start) continue;
        const classes = [token.logprobs?.logprob < -2 && "unsure", index === this.selected && "on"];
        const part = this.text.slice(Math.max(start, token.start), Math.min(end, token.end));
        nodes.push(
          h("span", { "data-token": index, class: classes.filter(Boolean).join(" ") }, part),
        );
      }
      return nodes;
    };
    this.body.replaceChildren(...markdown(this.text, spans));
    this.drawn = performance.now();
  }

  select(index) {
    this.selected = index;
    this.draw();
    const logprobs = this.tokens[index]?.logprobs;
    if (!logprobs) return this.choices.replaceChildren();
    const isChosen = (entry) => entry.token === logprobs.token;
    const top = logprobs.top_logprobs;
    const entries = top.some(isChosen) ? top : [...top, logprobs];
    const rows = entries.map((entry) => [
      h("code", { class: isChosen(entry) ? "on" : "" }, visible(entry.token)),
      bar(Math.exp(entry.logprob)),
    ]);
    this.choices.replaceChildren(
      table([`Token ${index + 1}`, "Probability before sampling"], rows),
    );
    this.choices.scrollIntoView({ block: "nearest" });
  }

  end(note, failed = false) {
    this.draw();
    this.footer.replaceChildren(note);
    if (failed) Object.assign(this.footer, { className: "error", role: "alert" });
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done;) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

class Chat {
  constructor(api) {
    Object.assign(this, { api, history: [], running: null, log: byId("log"), box: byId("prompt") });
    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.running) this.running.abort();
      else if (this.box.value.trim()) this.send();
    });
    this.box.addEventListener("keydown", (event) => {
      if (event.key === "Escape") this.running?.abort();
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!this.running) byId("composer").requestSubmit();
    });
    byId("clear").addEventListener("click", () => {
      this.running?.abort();
      this.history = [];
      this.log.replaceChildren(this.log.firstElementChild);
      this.box.focus();
    });
  }

  request(turn) {
    const { system, ...numbers } = Object.fromEntries(new FormData(byId("sampling")));
    const given = Object.entries(numbers).filter(([, value]) => value !== "");
    return {
      model: byId("models").value,
      messages: [...(system ? [{ role: "system", content: system }] : []), ...this.history, turn],
      ...Object.fromEntries(given.map(([name, value]) => [name, Number(value)])),
      stream: true,
      return_progress: true,
      stream_options: { include_usage: true },
      logprobs: true,
      top_logprobs: 5,
    };
  }

  async send() {
    const [turn, answer, history] = [
      { role: "user", content: this.box.value },
      new Answer(),
      this.history,
    ];
    const began = performance.now();
    this.log.append(h("article", { class: "question plain" }, turn.content), answer.element);
    this.log.scrollTop = this.log.scrollHeight;
    this.box.value = "";
    this.running = new AbortController();
    byId("send").textContent = "Stop";
    let first, truncated, last;
    try {
      const response = await this.api(
        "v1/chat/completions",
        this.request(turn),
        this.running.signal,
      );
      for await (last of events(response)) {
        if (last.error) throw new Error(last.error.message);
        if (last.prompt_progress) {
          answer.showProgress(last.prompt_progress);
          continue;
        }
        if (!first) answer.footer.replaceChildren("…");
        first ??= performance.now();
        truncated ||= last.choices[0]?.finish_reason === "length";
        const following = this.log.scrollHeight - this.log.scrollTop < this.log.clientHeight + 60;
        last.choices.forEach((choice) => answer.add(choice));
        if (following) this.log.scrollTop = this.log.scrollHeight;
      }
      if (!last?.usage) throw new Error("The connection was lost.");
      const { timings, usage } = last;
      const prompt = `${usage.prompt_tokens} in (${usage.prompt_tokens_details.cached_tokens} cached)`;
      const ending = truncated ? ", cut at the limit" : "";
      const sizes = `${prompt}, ${usage.completion_tokens} out${ending}`;
      answer.end(`${pace(timings.ttft_s, timings.tpot_s)} · ${sizes}`);
    } catch (error) {
      if (error.name !== "AbortError") answer.end(error.message, true);
      else if (!first) answer.end("Stopped");
      else {
        const tpot = (performance.now() - first) / 1000 / Math.max(1, answer.tokens.length - 1);
        answer.end(`${pace((first - began) / 1000, tpot)} · stopped`);
      }
      if (!answer.text) this.box.value ||= turn.content;
    }
    if (answer.text) history.push(turn, { role: "assistant", content: answer.text });
    this.running = null;
    byId("send").textContent = "Send";
  }
}

function pace(ttft, tpot) {
  return `TTFT ${duration(ttft)}${tpot ? ` · ${(1 / tpot).toFixed(1)} tokens/s` : ""}`;
}
