"use strict";

const UNLIKELY_LOGPROB = -2;

/** Shows one answer. Each of its `tokens` is a span of its text, with its log-probabilities. */
class Answer {
  /** `reply` is plain data, which grows here and is what a reload keeps. */
  constructor(reply) {
    Object.assign(this, { reply, selected: -1, timer: null, isPressed: false });
    this.reasoning = h("div", { class: "plain" }, reply.reasoning);
    this.thoughts = h("details", {}, h("summary", {}, "Reasoning"), this.reasoning);
    this.thoughts.hidden = !reply.reasoning;
    this.body = h("div", {
      class: "markdown",
      role: "group",
      "aria-label": "Answer. The arrow keys show each token's alternatives.",
      onpointerdown: () => this.holdStill(),
      onclick: ({ target }) => this.select(Number(target.dataset.token ?? -1)),
      onfocusout: () => document.hasFocus() && this.select(-1),
      onkeydown: (event) => {
        if (event.key !== "Escape" || this.selected < 0) return;
        event.stopPropagation(); // the next Escape stops the answer
        this.select(-1);
      },
    });
    walkWithKeys(
      this.body,
      () => reply.tokens.length,
      () => this.selected,
      (index) => {
        this.spanOf(index)?.scrollIntoView({ block: "nearest", inline: "nearest" });
        this.select(index);
      },
    );
    this.choices = h("div", {
      class: "choices",
      "aria-live": "polite",
      onmousedown: (event) => event.preventDefault(), // the answer keeps the focus
    });
    this.footer = h("footer", {}, reply.note ?? "…");
    const parts = [this.thoughts, this.body, this.choices, this.footer];
    this.element = h("article", { class: "answer" }, parts);
    this.draw();
  }

  add({ delta, logprobs }) {
    const { reply } = this;
    if (delta.reasoning_content) {
      if (!reply.reasoning) Object.assign(this.thoughts, { hidden: false, open: true });
      reply.reasoning += delta.reasoning_content;
      this.change(() => this.reasoning.append(delta.reasoning_content));
    }
    if (delta.content) {
      if (!reply.text) this.thoughts.open = false;
      reply.text += delta.content;
      reply.tokens.push({ end: reply.text.length, logprobs: logprobs?.content.at(-1) });
      this.drawSoon();
    }
  }

  showProgress({ total, cache, processed, time_ms }) {
    const left = Math.ceil(((time_ms / 1000) * (total - processed)) / (processed - cache));
    this.say(`Reading the prompt: ${processed} of ${total} tokens, about ${left} s left`);
  }

  say(...nodes) {
    this.change(() => this.footer.replaceChildren(...nodes));
  }

  /** Keeps the log at its end through a change, unless the reader is looking at something else. */
  change(apply) {
    const log = byId("log");
    const isAtEnd = log.scrollHeight - log.scrollTop < log.clientHeight + 60;
    apply();
    if (isAtEnd && !this.isPressed && !log.querySelector(".on")) log.scrollTop = log.scrollHeight;
  }

  /** A token that was replaced between the press and the release would get no click. */
  holdStill() {
    const listening = new AbortController();
    const release = () => {
      listening.abort();
      this.isPressed = false;
      this.drawSoon();
    };
    this.isPressed = true;
    for (const type of ["pointerup", "pointercancel", "contextmenu"]) {
      addEventListener(type, release, { signal: listening.signal });
    }
  }

  /** It redraws sparingly, since the browser may share its cores with the model. */
  drawSoon() {
    this.timer ??= setTimeout(() => this.draw(), 80 + this.reply.tokens.length / 10);
  }

  draw() {
    clearTimeout(this.timer);
    this.timer = null;
    if (this.isPressed) return;
    const { text, tokens } = this.reply;
    const owners = new Int32Array(text.length);
    tokens.forEach(({ end }, index) => owners.fill(index, tokens[index - 1]?.end, end));
    const spans = (excerpt) => {
      const [nodes, { offsets }] = [[], excerpt];
      for (let start = 0, end = 0; start < offsets.length; start = end) {
        const index = owners[offsets[start]];
        while (owners[offsets[end]] === index) end++;
        const span = h("span", { "data-token": index }, excerpt.text.slice(start, end));
        if (tokens[index].logprobs?.logprob < UNLIKELY_LOGPROB) span.classList.add("unsure");
        if (index === this.selected) span.classList.add("on");
        nodes.push(span);
      }
      return nodes;
    };
    this.change(() => {
      // Blocks that have not changed are kept, with what is selected or scrolled in them.
      const [old, blocks] = [[...this.body.children], markdown(text, spans)];
      blocks.forEach((block, i) => {
        if (!old[i]) this.body.append(block);
        else if (!old[i].isEqualNode(block)) old[i].replaceWith(block);
      });
      for (const block of old.slice(blocks.length)) block.remove();
    });
    this.placeChoices();
  }

  /** A token that is only markup has no span, and goes by the one before it. */
  spanOf(index) {
    const spans = [...this.body.querySelectorAll("[data-token]")];
    return spans.findLast((span) => span.dataset.token <= index) ?? spans[0];
  }

  select(index) {
    this.selected = index;
    for (const span of this.body.querySelectorAll(`.on, [data-token="${index}"]`)) {
      span.classList.toggle("on", Number(span.dataset.token) === index);
    }
    const logprobs = this.reply.tokens[index]?.logprobs;
    if (!logprobs) return this.choices.replaceChildren();
    const isChosen = (entry) => entry.token === logprobs.token;
    const top = logprobs.top_logprobs;
    const rows = (top.some(isChosen) ? top : [...top, logprobs]).map((entry) => [
      h("code", { class: isChosen(entry) ? "on" : "" }, visible(entry.token)),
      bar(Math.exp(entry.logprob)),
    ]);
    this.choices.replaceChildren(
      table([`Token ${index + 1}`, "Probability before sampling"], rows),
    );
    this.choices.dataset.side = "";
    this.placeChoices();
  }

  /** Puts the alternatives under their token, or over it if they first opened with no room below. */
  placeChoices() {
    const span = this.selected >= 0 && this.spanOf(this.selected);
    if (!span) return;
    const [token, frame, log] = [span, this.element, byId("log")].map((element) =>
      element.getBoundingClientRect(),
    );
    const { offsetWidth: width, offsetHeight: height, dataset, style } = this.choices;
    const [below, above] = [log.bottom - token.bottom, token.top - log.top];
    dataset.side ||= below < height + 6 && above > height + 6 ? "over" : "under";
    const top = dataset.side === "over" ? token.top - height - 6 : token.bottom + 6;
    style.top = `${top - frame.top}px`;
    style.left = `${Math.max(0, Math.min(token.left - frame.left, frame.width - width))}px`;
  }
}
