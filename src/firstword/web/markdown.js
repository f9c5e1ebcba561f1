"use strict";

const FENCE = /^(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^#{1,6}(?=\s|$)/;
const UNDERLINE = /^(=+|-+)\s*$/;
const RULE = /^([-*_])(?:[ \t]*\1){2,}\s*$/;
const ITEM = /^(?:(\d{1,9})([.)])|[-*+])(?=\s|$)/;
const DEFINITION = new RegExp(`^\\[([^[\\]]+)\\]:\\s*${TARGET}\\s*$`);

/** What is left of a line once the markers of its quotes and lists have been taken off. */
class Line {
  constructor(rest, column = 0) {
    Object.assign(this, { rest, column });
    const spaces = rest.text.search(/[^ \t]|$/);
    let end = column;
    for (const space of rest.text.slice(0, spaces)) end += space === "\t" ? 4 - (end % 4) : 1;
    this.indent = end - column;
    this.content = rest.slice(spaces);
    this.isBlank = !this.content.text.trim();
  }

  /** Takes off at most this many columns of indentation. A tab may leave some spaces behind. */
  dedent(columns) {
    const goal = this.column + Math.min(columns, this.indent);
    let [used, column] = [0, this.column];
    while (column < goal) column += this.rest.text[used++] === "\t" ? 4 - (column % 4) : 1;
    const spaces = Excerpt.at(this.rest.offsets[0], " ".repeat(column - goal));
    return new Line(Excerpt.join([spaces, this.rest.slice(used)]), goal);
  }

  afterMarker(length) {
    return new Line(this.content.slice(length), this.column + this.indent + length);
  }

  /** A marker counts only if it is not indented as far as code is. */
  match(pattern) {
    return this.indent < 4 ? this.content.text.match(pattern) : null;
  }

  /** Splits a table's row at each pipe that is not escaped. */
  cells() {
    const [row, cells] = [this.content.trim(), [[]]];
    for (const { 0: part, index } of row.text.matchAll(/\\\||\||[^\\|]+|\\/g)) {
      if (part === "|") cells.push([]);
      else cells.at(-1).push(row.slice(part === "\\|" ? index + 1 : index, index + part.length));
    }
    if (!cells[0].length) cells.shift();
    if (!cells.at(-1)?.length) cells.pop();
    return cells.map((parts) => Excerpt.join(parts).trim());
  }
}

/** Builds the tree of a document's blocks a line at a time, as CommonMark's specification does. */
class BlockParser {
  root = { children: [] };
  links = new Map();
  open = [this.root]; // the quotes and list items that the next line may continue
  leaf = null; // the paragraph, code or table that it may continue

  add(line) {
    this.depth = 1; // how many of the open blocks the line is known to lie in
    for (const block of this.open.slice(1)) {
      if (block.tag === "blockquote" && line.match(/^>/)) line = line.afterMarker(1).dedent(1);
      else if (block.tag !== "li") break;
      else if (line.isBlank ? block.children.length : line.indent >= block.margin) {
        line = line.dedent(block.margin);
      } else break;
      this.depth++;
    }
    const fence = this.continued?.fence;
    if (!fence) return this.startBlocks(line);
    if (line.match(/^(`+|~+)\s*$/)?.[1].startsWith(fence)) this.leaf = null;
    else this.leaf.lines.push(line.dedent(this.leaf.margin));
  }

  /** The open leaf, if the line lies in all the blocks around it. */
  get continued() {
    return this.depth === this.open.length ? this.leaf : null;
  }

  /** Closes what the line does not lie in, and adds the block to what remains. */
  append(block) {
    this.open.length = this.depth;
    this.open.at(-1).children.push(block);
    this.leaf = block.lines ? block : null;
    if (block.children) this.depth = this.open.push(block);
  }

  startBlocks(line) {
    const { continued } = this;
    const mayNest = this.depth <= MOST_NESTING;
    let found;
    if (continued?.tag === "pre" && (line.isBlank || line.indent >= 4)) {
      continued.lines.push(line.dedent(4));
    } else if (line.isBlank) {
      [this.open.length, this.leaf] = [this.depth, null];
    } else if (line.indent >= 4 && this.leaf?.tag !== "p") {
      this.append({ tag: "pre", lines: [line.dedent(4)] });
    } else if (continued?.tag === "p" && this.startTable(line)) {
      return;
    } else if (mayNest && line.match(/^>/)) {
      this.append({ tag: "blockquote", children: [] });
      this.startBlocks(line.afterMarker(1).dedent(1));
    } else if ((found = line.match(FENCE))) {
      this.append({ tag: "pre", fence: found[0], margin: line.indent, lines: [] });
    } else if ((found = line.match(HEADING))) {
      const title = line.content.slice(found[0].length, line.content.text.search(/\s#+\s*$|$/));
      this.append({ level: found[0].length, title });
    } else if (continued?.tag === "p" && (found = line.match(UNDERLINE))) {
      const title = Excerpt.join(continued.lines.map((each) => each.content));
      Object.assign(continued, { level: found[0][0] === "=" ? 1 : 2, title });
      this.leaf = null;
    } else if (line.match(RULE)) {
      this.append({ tag: "hr" });
    } else if (!(mayNest && this.startItem(line))) {
      this.addText(line);
    }
  }

  startItem(line) {
    const [marker, number, punctuation] = line.match(ITEM) ?? [];
    if (!marker) return false;
    const rest = line.afterMarker(marker.length);
    if (this.continued?.tag === "p" && (rest.isBlank || Number(number ?? 1) !== 1)) return false;
    const gap = rest.isBlank || rest.indent > 4 ? 1 : rest.indent;
    const margin = line.indent + marker.length + gap;
    this.append({ tag: "li", kind: punctuation ?? marker, number, margin, children: [] });
    if (!rest.isBlank) this.startBlocks(rest.dedent(gap));
    return true;
  }

  /** A row of dashes makes the paragraph's last line the headings of a table. */
  startTable(line) {
    const [paragraph, above] = [this.leaf, this.leaf.lines.at(-1)];
    if (!line.match(/^(?!-\s)[|:-][\s|:-]+$/) || !above.match(/\|/)) return false;
    const dashes = line.cells().map((cell) => cell.text.match(/^(:?)-+(:?)$/));
    if (!dashes.length || dashes.includes(null)) return false;
    if (dashes.length !== above.cells().length) return false;
    paragraph.lines.pop();
    const sides = dashes.map(([, left, right]) =>
      left && right ? "center" : right ? "right" : left && "left",
    );
    this.append({ tag: "table", sides, lines: [above] });
    return true;
  }

  addText(line) {
    // A paragraph goes on even in a line that lacks the markers of the blocks around it.
    if (this.leaf?.tag === "p" || this.continued?.tag === "table") {
      return void this.leaf.lines.push(line);
    }
    const [, label, destination, title] = line.match(DEFINITION) ?? [];
    const link = label && linkTo(destination, title);
    if (link && !this.links.has(labelKey(label))) this.links.set(labelKey(label), link);
    this.append({ tag: "p", lines: link ? [] : [line] });
    if (link) this.leaf = null;
  }
}

/**
 * Gives the elements of CommonMark with tables and strikethrough. `draw(excerpt)` gives the nodes
 * for plain text, which lets the caller keep its tokens apart. HTML stays text, and an image is a
 * link.
 */
function markdown(source, draw) {
  const parser = new BlockParser();
  for (const { 0: text, index } of source.matchAll(/[^\n]*\n|[^\n]+/g)) {
    const offsets = Array.from({ length: text.length }, (_, i) => index + i);
    const line = new Excerpt(text, offsets);
    const isCrLf = text.endsWith("\r\n");
    parser.add(new Line(isCrLf ? Excerpt.join([line.slice(0, -2), line.slice(-1)]) : line));
  }
  const inline = (excerpt) => (excerpt ? inlines(excerpt.trim(), parser.links, draw) : []);

  function element({ tag, level, title, lines, fence, sides, children }) {
    if (level) return h(`h${Math.min(6, level + 2)}`, {}, inline(title)); // below the page's own
    if (tag === "table") {
      const [headings, ...rows] = lines
        .map((line) => line.cells())
        .map((cells) => sides.map((_, column) => inline(cells[column])));
      return table(headings, rows, sides);
    }
    if (!lines) return h(tag, {}, elements(children ?? []));
    while (!fence && lines.at(-1)?.isBlank) lines.pop();
    const text = Excerpt.join(lines.map((line) => (tag === "pre" ? line.rest : line.content)));
    if (tag === "pre") return h("pre", {}, h("code", {}, draw(text)));
    return lines.length > 0 && h("p", {}, inline(text));
  }

  /** Neighbouring items with the same kind of marker form one list. */
  function elements(blocks) {
    const nodes = [];
    blocks.forEach((block, i) => {
      if (block.tag !== "li") return nodes.push(element(block));
      if (block.kind !== blocks[i - 1]?.kind) {
        nodes.push(block.number ? h("ol", { start: Number(block.number) }) : h("ul"));
      }
      nodes.at(-1).append(element(block));
    });
    return nodes.filter(Boolean);
  }

  return elements(parser.root.children);
}
