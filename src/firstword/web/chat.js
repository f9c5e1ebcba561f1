"use strict";

const SAVE_EVERY_MS = 2000;

/** Sends messages, keeps the exchanges, and finds a way past an answer that fails. */
class Chat {
  exchanges = [];
  running = null; // it aborts the answer that is on its way
  model = ""; // the name of the model that the page shows
  composer = new Composer();
  log = byId("log");

  constructor() {
    for (const field of byId("sampling").elements) remember(field, field.name);
    this.ready = this.restore();
    byId("sampling").addEventListener("submit", (event) => event.preventDefault());
    // The second click of a double click would find that Send has become Stop.
    byId("send").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.running) this.running.abort();
      else this.send();
    });
    this.composer.box.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      this.send();
    });
    document.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !event.isComposing) this.running?.abort();
    });
    byId("clear").addEventListener("click", () => this.clear());
    // What lies at the log's end stays in sight when the composer takes more of the page.
    let height = this.log.clientHeight;
    new ResizeObserver(() => {
      this.log.scrollTop += Math.max(0, height - this.log.clientHeight);
      height = this.log.clientHeight;
    }).observe(this.log);
  }

  async restore() {
    for (const data of (await shelf.get("chat")) ?? []) this.append(data);
    const last = this.exchanges.at(-1);
    if (last && !last.data.reply.note) {
      const text = "This answer had not ended when the page was last open.";
      this.offer(last, last.data.reply.problem ?? text, { "Try again": null });
    }
    this.log.scrollTop = this.log.scrollHeight;
  }

  save() {
    const data = this.exchanges.map((exchange) => exchange.data);
    shelf.set("chat", data);
    this.savedAt = performance.now();
  }

  append(data) {
    const exchange = new Exchange(data);
    this.exchanges.push(exchange);
    this.log.append(exchange.element);
    return exchange;
  }

  clear() {
    this.running?.abort();
    for (const exchange of this.exchanges.splice(0)) exchange.element.remove();
    this.save();
    this.composer.box.focus();
  }

  /** The exchanges before the last that the model is told of. */
  get history() {
    return this.exchanges.slice(0, -1).filter(({ data }) => data.reply.text && !data.isForgotten);
  }

  async send() {
    await Promise.all([this.ready, this.composer.ready]);
    if (this.running || this.composer.isEmpty) return;
    const last = this.exchanges.at(-1);
    if (last && !last.data.reply.note) {
      // The new message takes the place of a failed one, unless that had some of its answer.
      if (last.data.reply.text) last.conclude("Unfinished");
      else this.exchanges.pop().element.remove();
    }
    const { message } = this.composer;
    this.composer.message = {};
    this.ask({ ...message, withoutImagesFor: [] });
  }

  /** Asks the last question again, in place of its failed answer. */
  retry() {
    const { data, element } = this.exchanges.pop();
    element.remove();
    if (this.composer.box.value === data.text) {
      const images = this.composer.images.filter((image) => !data.images.includes(image));
      this.composer.message = { images };
    }
    this.composer.box.focus();
    this.ask(data);
  }

  async request(exchange) {
    // The seed stays text, which the server accepts, since a number here has only 53 bits.
    const { system, seed, ...numbers } = Object.fromEntries(new FormData(byId("sampling")));
    const given = Object.entries(numbers).filter(([, value]) => value !== "");
    const messages = system ? [{ role: "system", content: system }] : [];
    for (const earlier of this.history) {
      const content = earlier.data.reply.text;
      messages.push(await earlier.question(this.model), { role: "assistant", content });
    }
    return {
      model: this.model,
      messages: [...messages, await exchange.question(this.model)],
      ...Object.fromEntries(given.map(([name, value]) => [name, Number(value)])),
      seed: seed.trim() || undefined,
      stream: true,
      return_progress: true,
      stream_options: { include_usage: true },
      logprobs: true,
      top_logprobs: 5,
    };
  }

  async ask(message) {
    const exchange = this.append({ ...message, reply: { text: "", reasoning: "", tokens: [] } });
    const { answer } = exchange;
    const { signal } = (this.running = new AbortController());
    const [began, arrivals] = [performance.now(), []];
    this.log.scrollTop = this.log.scrollHeight;
    byId("send").textContent = "Stop";
    this.save();
    try {
      let last, isCut;
      const response = await api("v1/chat/completions", await this.request(exchange), signal);
      for await (last of chunksOf(response)) {
        const [choice] = last.choices;
        if (last.prompt_progress) answer.showProgress(last.prompt_progress);
        else if (choice) {
          if (!arrivals.length) answer.say("…");
          if (choice.logprobs) arrivals.push(performance.now());
          isCut ||= choice.finish_reason === "length";
          answer.add(choice);
        }
        if (performance.now() - this.savedAt > SAVE_EVERY_MS) this.save();
      }
      exchange.conclude(summaryOf(last, isCut));
    } catch (error) {
      if (signal.aborted) exchange.conclude(summaryOfStopped(began, arrivals));
      else this.explain(exchange, error);
      const isShown = this.exchanges.includes(exchange);
      if (isShown && !answer.reply.text && this.composer.isEmpty) {
        // Images that the server has refused would fail the next message too.
        const images = mayBlameImages(error) ? [] : message.images;
        this.composer.message = { text: message.text, images };
      }
    }
    this.running = null;
    byId("send").textContent = "Send";
    this.save();
  }

  /** Says what happened, and offers the buttons that get past it. */
  explain(exchange, error) {
    const { history, model } = this;
    const pictured = [...history, exchange].filter((each) => each.imagesFor(model).length);
    const isTooLong = error.code === "context_length_exceeded" || error.status === 413;
    let [text, actions] = [error.message, { "Try again": null }];
    if (!(error instanceof ServerError)) {
      text = "The connection to the server was lost. Press Try again once it is back.";
    } else if (error.status === 401) {
      text = "The server needs its API key. Enter it above, and press Try again.";
    } else if (isTooLong && history.length) {
      const limit = error.status === 413 ? "one request" : "the model's context";
      text = `This chat has outgrown ${limit}. Press Forget the older half, or New chat.`;
      const older = history.slice(0, Math.ceil(history.length / 2));
      const forget = () => older.forEach((each) => each.mark({ isForgotten: true }));
      actions = { "Forget the older half": forget };
    } else if (isTooLong) {
      text += " Your message is back in the box: change it there, and press Send.";
      actions = {};
    }
    if (pictured.length && mayBlameImages(error)) {
      text += " To go on with the text alone, press Send without images.";
      actions["Send without images"] = () => {
        for (const each of pictured) {
          each.mark({ withoutImagesFor: [...each.data.withoutImagesFor, model] });
        }
      };
    }
    exchange.data.reply.problem = error instanceof ServerError ? error.message : text;
    this.offer(exchange, text, actions);
  }

  /** Each action is a button, which makes its change, if it has one, and then asks again. */
  offer({ answer }, text, actions) {
    const buttons = Object.entries(actions).map(([label, change]) => {
      const onclick = () => {
        change?.();
        this.retry();
      };
      return h("button", { onclick }, label);
    });
    answer.draw();
    answer.say(h("p", { class: "error", role: "alert" }, text), ...buttons);
  }
}

/** Whether the server refused the request for something other than a sampling setting. */
function mayBlameImages({ status, param }) {
  return [400, 413].includes(status) && !byId("sampling").elements.namedItem(param ?? "");
}
