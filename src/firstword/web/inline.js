"use strict";

/** Some of a source's characters. `offsets` says where in the source each of them came from. */
class Excerpt {
  constructor(text, offsets) {
    Object.assign(this, { text, offsets });
  }

  /** Text that stands for the source at `offset`, but is not spelled there. */
  static at(offset, text) {
    return new Excerpt(text, Array(text.length).fill(offset));
  }

  static join(parts) {
    const offsets = [];
    for (const part of parts) for (const offset of part.offsets) offsets.push(offset);
    return new Excerpt(parts.map((part) => part.text).join(""), offsets);
  }

  slice(start, end) {
    return new Excerpt(this.text.slice(start, end), this.offsets.slice(start, end));
  }

  trim() {
    return this.slice(this.text.search(/\S|$/), this.text.trimEnd().length);
  }
}

const ESCAPE = /\\[!-/:-@[-`{-~]|&(?:#\d{1,7}|#[xX][\da-fA-F]{1,6}|[a-zA-Z]\w{1,31});/;
const DESTINATION = /<(?:[^<>\n\\]|\\.)*>|(?!<)(?:[^\s()\\]|\\\S|\([^\s()]*\)){1,2000}/;
const TITLE = /"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|\((?:[^()\\]|\\.)*\)/;
const TARGET = `(${DESTINATION.source})(?:\\s+(${TITLE.source}))?`;
const INLINE = new RegExp(
  [
    `(?<escape>${ESCAPE.source})`,
    "(?<ticks>`+)",
    "(?<run>\\*+|_+|~~+)",
    "<(?<address>(?:https?://|mailto:)[^\\s<>]+|[\\w.+-]+@[a-z\\d-]+(?:\\.[a-z\\d-]+)*)>",
    "(?<lineEnd>(?:\\\\|(?<! ) *)\\n)[ \\t]*",
    "[[\\]]",
  ].join("|"),
  "gi",
);
const MOST_NESTING = 16; // deeper markup stays text, since it could bring the browser down

function unescaped(text) {
  return text.replace(new RegExp(ESCAPE, "g"), (found) => {
    if (found[0] === "\\") return found[1];
    // The parser gets one entity and nothing else. It may know only the start of a name.
    const { textContent } = new DOMParser().parseFromString(`<p>${found}`, "text/html").body;
    return [...textContent].length > 2 ? found : textContent;
  });
}

/** Gives the attributes of a link, or null unless it leads to the web or to an email address. */
function linkTo(destination, title) {
  const href = unescaped(destination.replace(/^<(.*)>$/, "$1"));
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return null;
  const tip = title && { title: unescaped(title.slice(1, -1)) };
  return { href, ...tip, rel: "noreferrer", target: "_blank" };
}

const labelKey = (label) => label.trim().replace(/\s+/g, " ").toLowerCase();

/** Describes a run of *, _ or ~ by CommonMark's rules for where emphasis may open and close. */
function delimiterRun(source, start, end) {
  const before = [...source.text.slice(Math.max(0, start - 2), start)].at(-1) ?? " ";
  const after = [...source.text.slice(end, end + 2)][0] ?? " ";
  const isMark = (letter) => /[\p{P}\p{S}]/u.test(letter);
  const leansOn = (inside, outside) =>
    /\S/.test(inside) && (!isMark(inside) || /\s/.test(outside) || isMark(outside));
  let [opens, closes] = [leansOn(after, before), leansOn(before, after)];
  const mark = source.text[start];
  if (mark === "_") {
    [opens, closes] = [opens && (!closes || isMark(before)), closes && (!opens || isMark(after))];
  }
  // CommonMark would show the arithmetic 2**3 + 4**2 as 23 + 42, with a bold middle.
  if (mark === "*" && /[a-z\d)]/i.test(before) && /\d/.test(after)) opens = false;
  return { mark, opens, closes, length: end - start, unused: source.slice(start, end) };
}

/** Pairs the delimiter runs among `items`, and gives nodes. Marks without a partner are text. */
function emphasize(items, draw) {
  const [done, openers] = [[], []];
  const nodes = (some) => some.map((item) => (item.unused ? draw(item.unused) : item));
  const canPair = (opener, closer) => {
    if (opener.mark !== closer.mark) return false;
    if (closer.mark === "~") return opener.unused.text.length > 1 && closer.unused.text.length > 1;
    const breaksRuleOfThree = (opener.length + closer.length) % 3 === 0 && closer.length % 3 > 0;
    return !((opener.closes || closer.opens) && breaksRuleOfThree);
  };
  for (const item of items) {
    while (item.closes && item.unused.text) {
      const index = openers.findLastIndex((opener) => canPair(opener, item));
      if (index < 0) break;
      const opener = openers[index];
      const used = Math.min(2, opener.unused.text.length, item.unused.text.length);
      const tag = item.mark === "~" ? "s" : ["em", "strong"][used - 1];
      const inside = nodes(done.splice(done.lastIndexOf(opener) + 1));
      done.push(h(tag, {}, inside));
      [opener.unused, item.unused] = [opener.unused.slice(0, -used), item.unused.slice(used)];
      openers.length = opener.unused.text ? index + 1 : index;
    }
    if (item.opens && item.unused.text) openers.push(item);
    if (openers.length > MOST_NESTING) openers.shift();
    done.push(item);
  }
  return nodes(done);
}

/** Gives the nodes of a paragraph, heading or cell. `links` has the document's link definitions. */
function inlines(source, links, draw) {
  const { text, offsets } = source;
  const [items, brackets] = [[], []];
  let at = 0;
  const skip = (pattern) => {
    pattern.lastIndex = at;
    const found = pattern.exec(text);
    if (found) at = pattern.lastIndex;
    return found;
  };

  function code(ticks) {
    const start = at;
    if (!skip(new RegExp(`(?<!\`)${ticks}(?!\`)`, "g"))) return null;
    const inside = source.slice(start, at - ticks.length);
    inside.text = inside.text.replaceAll("\n", " ");
    const isPadded = /^ .+ $/.test(inside.text) && inside.text.trim();
    return h("code", {}, draw(isPadded ? inside.slice(1, -1) : inside));
  }

  function link() {
    if (!brackets.length) return null;
    const [{ index, start }, end] = [brackets.pop(), at];
    const target = skip(new RegExp(`\\(\\s*${TARGET}\\s*\\)`, "y"));
    let attributes = target && linkTo(target[1], target[2]);
    if (!attributes && links.size) {
      at = end;
      attributes = links.get(labelKey(skip(/\[([^[\]]*)\]/y)?.[1] || text.slice(start, end - 1)));
    }
    if (!attributes) {
      at = end;
      return null;
    }
    brackets.length = 0; // a link cannot hold another
    return h("a", attributes, emphasize(items.splice(index).slice(1), draw));
  }

  for (;;) {
    const [from, found] = [at, skip(INLINE)];
    items.push(draw(source.slice(from, found?.index)));
    if (!found) return emphasize(items, draw);
    const { escape, ticks, run, address, lineEnd } = found.groups;
    const [start, end] = [found.index, at];
    let item = null;
    if (escape) item = draw(Excerpt.at(offsets[end - 1], unescaped(escape)));
    else if (ticks) item = code(ticks);
    else if (run) item = run.length <= MOST_NESTING && delimiterRun(source, start, end);
    else if (lineEnd) item = /^(\\| {2})/.test(lineEnd) ? h("br") : "\n";
    else if (address) {
      const href = address.includes(":") ? address : `mailto:${address}`;
      item = h("a", { ...linkTo(href), href }, draw(source.slice(start + 1, end - 1)));
    } else if (found[0] === "[") brackets.push({ index: items.length, start: end });
    else item = link();
    items.push(item || draw(source.slice(start, end)));
  }
}
