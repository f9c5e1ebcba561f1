"use strict";

/** Makes an element. Strings become text nodes, so nothing here can be read as HTML. */
function h(tag, attributes = {}, ...children) {
  const inSvg = ["svg", "path", "line", "circle", "text"].includes(tag);
  const element = inSvg
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(element.style, value);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) element.append(child);
  return element;
}

const byId = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const count = (value) => Math.round(value).toLocaleString("en");
const percent = (share) => `${(100 * share).toFixed(share > 0 && share < 0.1 ? 1 : 0)}%`;
const visible = (piece) => piece.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥");

function duration(seconds) {
  if (seconds >= 1) return `${seconds.toFixed(2)} s`;
  return `${(1000 * seconds).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
}

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

/** Sets the flags in a piece of advice as code. */
function withFlags(text) {
  const parts = text.split(/(--[a-z-]+(?: (?:q\d|turbo\d|cuda|\d+GiB))?)/);
  return parts.map((part, i) => (i % 2 ? h("code", {}, part) : part));
}

function bar(share, label = percent(share)) {
  const fill = h("i", { style: { width: `${100 * Math.min(share, 1)}%` } });
  return h("span", { class: "bar" }, h("span", {}, fill), h("b", {}, label));
}

/** `sides` may give each column's alignment. */
function table(headings, rows, sides = []) {
  const cells = (tag, row) =>
    h(
      "tr",
      {},
      row.map((cell, i) => h(tag, { style: { textAlign: sides[i] ?? "" } }, cell)),
    );
  const body = h(
    "tbody",
    {},
    rows.map((row) => cells("td", row)),
  );
  return h("div", { class: "scroll" }, h("table", {}, h("thead", {}, cells("th", headings)), body));
}

/** One tab stop for a row of tokens. The arrow keys, Home and End move among them. */
function walkWithKeys(element, total, current, select) {
  element.tabIndex = 0;
  element.addEventListener("keydown", (event) => {
    const at = current();
    const to = { ArrowRight: at + 1, ArrowLeft: at - 1, Home: 0, End: total() - 1, Enter: at };
    if (event.target !== element || !(event.key in to) || !total()) return;
    event.preventDefault();
    select(Math.max(0, Math.min(total() - 1, to[event.key])));
  });
}
