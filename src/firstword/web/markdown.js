"use strict";

const INLINE = new RegExp(
  [
    "(?<ticks>`+)(?<code>.+?)\\k<ticks>",
    "\\*\\*(?<strong>\\S.*?)\\*\\*",
    "(?<![\\w*])(?<mark>[*_])(?<em>[^\\s*_](?:.*?\\S)??)\\k<mark>(?![\\w*])",
    "~~(?<del>.+?)~~",
    "\\[(?<a>[^\\]\\n]+)\\]\\((?<href>https?://[^\\s)]+)\\)",
  ].join("|"),
  "dg",
);
const FENCE = /^\s*(```|~~~)/;
const ITEM = /^(\s*)([-*+]|\d{1,9}[.)])\s+/;
const HEADING = /^(#{1,6})\s+/;
const QUOTE = /^\s*> ?/;
const RULE = /^\s*([-*_])(\s*\1){2,}\s*$/;
const UNDERLINE = /^[\s|:-]*\|[\s|:-]*$/;

/**
 * Markdown as elements. `text(start, end)` gives the nodes for a stretch of the source, which lets
 * the caller keep its tokens apart. HTML and images stay text, and links are http or https only.
 */
function markdown(source, text) {
  const cut = (line, skip) => ({ at: line.at + skip, text: line.text.slice(skip) });
  const after = (line, pattern) => cut(line, line.text.match(pattern)?.[0].length ?? 0);
  const indent = (line) => line.text.search(/\S|$/);
  const joined = (lines, render) => lines.map((line, i) => [i > 0 && "\n", render(line)]);

  function inline({ at, text: line }) {
    const nodes = [];
    let done = 0;
    for (const match of line.length < 10000 ? line.matchAll(INLINE) : []) {
      const tag = ["code", "strong", "em", "del", "a"].find((name) => match.groups[name]);
      const [start, end] = match.indices.groups[tag];
      const link = { href: match.groups.href, rel: "noreferrer", target: "_blank" };
      const inner = { at: at + start, text: match.groups[tag] };
      const children = tag === "code" ? text(at + start, at + end) : inline(inner);
      nodes.push(text(at + done, at + match.index), h(tag, tag === "a" ? link : {}, children));
      done = match.index + match[0].length;
    }
    return [nodes, text(at + done, at + line.length)];
  }

  function cells(line) {
    const found = [...line.text.trimEnd().matchAll(/[^|]+/g)];
    return found.map((cell) => inline({ at: line.at + cell.index, text: cell[0] }));
  }

  function blocks(lines, depth) {
    const nodes = [];
    let next = 0;
    const take = (test) => {
      const start = next;
      while (next < lines.length && test(lines[next])) next++;
      return lines.slice(start, next);
    };
    const opensBlock = ({ text: line }) =>
      !line.trim() || [FENCE, ITEM, HEADING, QUOTE, RULE].some((pattern) => pattern.test(line));

    function list(first) {
      const numbered = (line) => /\d/.test(line.text.match(ITEM)[2]);
      const belongs = (line) =>
        ITEM.test(line.text) && indent(line) <= indent(first) && numbered(line) === numbered(first);
      const items = [];
      for (next--; next < lines.length && belongs(lines[next]);) {
        const head = after(lines[next++], ITEM);
        const rest = take((line) => !line.text.trim() || indent(line) > indent(first));
        const margin = Math.min(...rest.filter((line) => line.text.trim()).map(indent));
        const own = rest.map((line) => cut(line, Math.min(margin, indent(line))));
        items.push(h("li", {}, blocks([head, ...own], depth + 1)));
      }
      return numbered(first) ? h("ol", { start: parseInt(first.text) }, items) : h("ul", {}, items);
    }

    while (next < lines.length) {
      const line = lines[next++];
      if (!line.text.trim()) continue;
      if (FENCE.test(line.text)) {
        const code = take((each) => !FENCE.test(each.text));
        const plain = (each) => text(each.at, each.at + each.text.length);
        nodes.push(h("pre", {}, h("code", {}, joined(code, plain))));
        next++;
      } else if (HEADING.test(line.text)) {
        const level = Math.min(6, 2 + line.text.match(HEADING)[1].length);
        nodes.push(h(`h${level}`, {}, inline(after(line, HEADING))));
      } else if (RULE.test(line.text)) {
        nodes.push(h("hr"));
      } else if (QUOTE.test(line.text) && depth < 8) {
        const quoted = [line, ...take((each) => QUOTE.test(each.text))];
        nodes.push(
          h(
            "blockquote",
            {},
            blocks(
              quoted.map((q) => after(q, QUOTE)),
              depth + 1,
            ),
          ),
        );
      } else if (ITEM.test(line.text) && depth < 8) {
        nodes.push(list(line));
      } else if (line.text.includes("|") && UNDERLINE.test(lines[next]?.text ?? "")) {
        next++;
        nodes.push(table(cells(line), take((each) => each.text.includes("|")).map(cells)));
      } else {
        nodes.push(h("p", {}, joined([line, ...take((each) => !opensBlock(each))], inline)));
      }
    }
    return nodes;
  }

  let at = 0;
  const lines = source
    .split("\n")
    .map((line) => ({ at: (at += line.length + 1) - line.length - 1, text: line }));
  return blocks(lines, 0);
}
