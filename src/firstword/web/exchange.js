"use strict";

/** A user's message and the reply to it. `data` is what a reload keeps. */
class Exchange {
  constructor(data) {
    this.data = data;
    this.answer = new Answer(data.reply);
    this.pictures = h("div", { class: "pictures" }, data.images.map(thumbnail));
    this.remark = h("small");
    const text = h("div", { class: "plain" }, data.text);
    const question = h("article", { class: "question" }, this.pictures, text, this.remark);
    this.element = h("div", {}, question, this.answer.element);
    this.mark({});
  }

  /** Notes what is no longer sent: all of it if it `isForgotten`, or its images to some models. */
  mark(changes) {
    const { isForgotten, withoutImagesFor: models } = Object.assign(this.data, changes);
    this.element.classList.toggle("forgotten", Boolean(isForgotten));
    const images = models.length ? `The images are not sent to ${models.join(" or ")}.` : "";
    this.remark.textContent = isForgotten ? "The model no longer sees this exchange." : images;
  }

  imagesFor(model) {
    return this.data.withoutImagesFor.includes(model) ? [] : this.data.images;
  }

  async question(model) {
    const { text } = this.data;
    const parts = await Promise.all(this.imagesFor(model).map(imagePart));
    const content = parts.length ? [...parts, ...(text ? [{ type: "text", text }] : [])] : text;
    return { role: "user", content };
  }

  /** Ends the answer with a note under it. One without a note is still running, or has failed. */
  conclude(note) {
    this.data.reply.note = note;
    this.answer.draw();
    this.answer.say(note);
  }
}

function pace(ttft, tpot) {
  return `TTFT ${duration(ttft)}${tpot ? ` · ${(1 / tpot).toFixed(1)} tokens/s` : ""}`;
}

function summaryOf({ timings, usage }, isCut) {
  const prompt = `${usage.prompt_tokens} in (${usage.prompt_tokens_details.cached_tokens} cached)`;
  const output = `${usage.completion_tokens} out${isCut ? ", cut at the limit" : ""}`;
  return `${pace(timings.ttft_s, timings.tpot_s)} · ${prompt}, ${output}`;
}

/** The server sends no timings for a stopped answer, so these are from its tokens' arrivals. */
function summaryOfStopped(began, arrivals) {
  if (!arrivals.length) return "Stopped";
  const tpot = (arrivals.at(-1) - arrivals[0]) / 1000 / Math.max(1, arrivals.length - 1);
  return `${pace((arrivals[0] - began) / 1000, tpot)} · stopped`;
}
