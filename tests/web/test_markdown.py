"""The page renders Markdown as markdown-it-py does."""

import random
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import firstword

pytestmark = pytest.mark.slow

WEB = Path(firstword.__file__).parent / "web"
RENDER = """sources => sources.map(source => {
  const checked = ({text, offsets}) => {
    const isOrdered = offsets.every((offset, i) => offset >= (offsets[i - 1] ?? 0));
    if (offsets.length !== text.length || !isOrdered) throw new Error(source);
    return text;
  };
  return h("div", {}, markdown(source, checked)).innerHTML;
})"""
EXAMPLES = [
    "| a | b | c |\n|:--|:-:|--:|\n| | 2 | |\n|1||3|\n| 1 |\n| `a\\|b` | 2 | 3 | 4 |",
    "text\na | b\n--- | ---\n1 | 2\nrow\n\nafter",
    "| a | b |\n|---|\n| 1 | 2 |",
    "````md\n```py\nx\n```\n````\nafter",
    "~~~\n```\n~~~\n\n```\nnever closed\n\n",
    "1. one\n\n   ```sh\n   make\n   \tcc\n   ```\n2. two\n- other\n\n7) seven",
    r"\*not\* \_em\_ \# \\ \a \` 2 \* 3 C:\Users\me \(x\) &amp; &lt;b&gt; &#35; &#x41; &ampx; &",
    "**bold *and* more**, ***both***, **A**pple, __init__, snake_case_name, 2 * 3 * 4, ~~gone~~",
    "**over\ntwo lines**  \nhard\\\nbreak `` a`b `` `*x*` ```a``` ` `",
    "[a](https://a.example/x_(y) 'T') [**b**](<https://b.example>) [c](javascript:x) [d] ![e](http://e)",
    "[1], [text][Two] and [none][3]\n\n[1]: http://a\n[two]: http://b",
    "<https://a.example/?a&b> <me@a.example> <b>",
    "Title\n===\nSub\n---\n# One #\n#no\n####### seven\n***\n- - -",
    "> quote\nlazy\n> - item\n>\n> > deep\n\n    code\n\n\tmore\n\nIn\n1984. it\n+ was",
    "- a\r\n  - b\r\n\r\n    c\r\n-\r\n- 😀*d*😀 中**文**字",
]
BEGINNINGS = ["", "", "", "", "- ", "* ", "1. ", "2) ", "> ", ">", "  ", "   ", "    ", "# ", "## "]
LINES = ["", "", "```", "````", "```js", "~~~", "---", "===", "***"]
WORDS = [*"a  **_`\\.()[]é#!", "b c", "**", "**", "***", "__", "``", "\\*", "](http://a)", "&lt;"]


class Outline(HTMLParser):
    """Lists the tags, their meaningful attributes and the text of some HTML."""

    def __init__(self, html):
        super().__init__()
        self.parts = []
        self.feed(re.sub(r'<div class="scroll">|</div>|<tbody></tbody>', "", html))

    def handle_starttag(self, tag, attrs):
        kept = {k: re.sub("[ ;]", "", v) for k, v in attrs if k in ("href", "title", "style") and v}
        self.parts.append((tag, kept, dict(attrs).get("start", "1")))

    def handle_startendtag(self, tag, attrs):
        self.handle_starttag(tag, attrs)

    def handle_endtag(self, tag):
        self.parts.append(f"/{tag}")

    def handle_data(self, data):
        # markdown-it keeps a line's indentation within backticks, and the specification does not.
        is_span = self.parts[-1][0] == "code" and self.parts[-2][:1] != ("pre",)
        self.parts.append(" ".join(data.split()) if is_span else data)


def expected(source):
    """The page keeps HTML as text, loads no image, and has two levels of headings of its own."""
    parser = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
    parser.disable("image").validateLink = lambda url: url.startswith(("http", "mailto:"))
    parser.normalizeLink = lambda url: url
    parser.add_render_rule("hardbreak", lambda *_: "<br>")
    tokens = parser.parse(source)
    for token in tokens:
        token.hidden = False  # the page's style sheet keeps a list's paragraphs close together
        if token.type.startswith("heading"):
            token.tag = f"h{min(6, int(token.tag[1]) + 2)}"
    html = parser.renderer.render(tokens, parser.options, {})
    return re.sub(r"(</?(?:p|h\d|[uo]l|li|pre|blockquote|hr|t[a-z]+)\b[^>]*>)\n", r"\1", html)


def random_document(rng):
    def line():
        words = "".join(rng.choices(WORDS, k=rng.randint(1, 9))) + rng.choice("a.*_`")
        start = "".join(rng.choices(BEGINNINGS, k=rng.randint(0, 2)))
        return start + (rng.choice(LINES) if rng.random() < 0.3 else words)

    document = "".join(f"{line()}\n" for _ in range(rng.randint(1, 6)))
    # markdown-it lets a marker that is indented as far as code end a paragraph, and it should not.
    return re.sub(r"(?m)^(?=[ >]* {4})", "\n", document).replace("]()", "")


@pytest.fixture(scope="module")
def render(browser):
    page = browser.new_page()
    for name in ("dom.js", "inline.js", "markdown.js"):
        page.add_script_tag(path=WEB / name)
    return lambda sources: page.evaluate(RENDER, sources)


def differences(render, sources):
    pairs = zip(sources, render(sources), map(expected, sources), strict=True)
    return [each for each in pairs if Outline(each[1]).parts != Outline(each[2]).parts]


def test_what_models_write(render):
    assert differences(render, EXAMPLES) == []


def test_random_documents(render):
    rng = random.Random(0)
    assert differences(render, [random_document(rng) for _ in range(2000)]) == []


def test_arithmetic_keeps_its_asterisks_although_commonmark_takes_them(render):
    sums = ["2**3 + 4**2", "x**2 + (a+b)**2", "2*3*4"]
    assert render(sums) == [f"<p>{each}</p>" for each in sums]


def test_a_model_that_repeats_itself_loses_no_text(render):
    sources = [unit * 5000 + "x" for unit in ("> x", ">", "- ", "*x ", "[x", "x* *", "`x``")]
    sources.append("*x " * 5000 + "x* " * 5000)
    for source, html in zip(sources, render(sources), strict=True):
        assert html.count("x") == source.count("x")
