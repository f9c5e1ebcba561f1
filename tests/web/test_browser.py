"""The chat page and the page of `firstword explain`, in a real browser and mostly by keyboard."""

import json

import pytest
from playwright.sync_api import expect

from firstword.service.offers import Offer
from firstword.service.registry import Registry
from support.acting import save_actor, saying
from support.browsing import opened, say, tab_to
from support.checkpoints import SMOL
from support.commands import firstword
from support.serving import serving, serving_registry
from support.waiting import hook_steps, wait_until

pytestmark = pytest.mark.slow

HOSTILE = '</script><img src=x onerror="window.hacked=1"><!--'
ANSWER = f"""# Title
Some **bold**, *slanted*, `a<b` and snake_case_name. {HOSTILE}
[good](https://example.com/) [bad](javascript:window.hacked=1) ![picture](ftp://example.com/a.png)

1. one
   - inner
2. two

```html
<b>x</b>
```

| a | b |
|---|---|
| 1 | 2 |
"""


@pytest.mark.parametrize("width", [1200, 380])
def test_chat_with_a_key_markdown_and_alternatives(browser, tmp_path, width):
    with (
        serving(save_actor(tmp_path, True), {"api_key": "sésame"}) as server,
        saying(server.service.tokenizer, ANSWER),
        opened(browser, server.url, width) as page,
    ):
        assert server.fetch("/ui/status").status == 401
        for key, trouble in (("wrong", "That key is wrong."), ("sésame", "")):
            expect(page.locator("#key")).to_be_focused()
            page.keyboard.press("Control+a")
            page.keyboard.insert_text(key)
            page.keyboard.press("Enter")
            expect(page.locator("#trouble")).to_have_text(trouble)
        say(page, HOSTILE)
        expect(page.locator(".answer footer")).to_contain_text("tokens/s")
        assert page.locator(".question").inner_text() == HOSTILE
        body = page.locator(".markdown")
        assert HOSTILE in body.inner_text() and "snake_case_name" in body.inner_text()
        for selector, texts in {
            "h3": ["Title"],
            "strong": ["bold"],
            "em": ["slanted"],
            "code": ["a<b", "<b>x</b>"],
            "a": ["good"],
            "ol ul li": ["inner"],
            "td": ["1", "2"],
        }.items():
            assert [text.strip() for text in body.locator(selector).all_inner_texts()] == texts

        body.locator("strong span").first.click()
        expect(page.locator(".choices .on")).to_have_text("b")
        tab_to(page, ".markdown", "Shift+Tab")
        page.keyboard.press("ArrowRight")
        expect(page.locator(".choices .on")).to_have_text("o")
        assert page.locator(".choices tbody tr").count() >= 5

        expect(page.locator(".finding").first).to_be_visible()
        expect(page.locator("#maps canvas:not([aria-label*=' 0 cached'])")).to_be_visible()
        status = server.fetch("/ui/status", Authorization="Bearer sésame".encode()).text
        assert "hacked" not in status + page.locator("aside").inner_html()
        assert set(json.loads(status)["maps"][0]["cells"]) == {"c", "f"}


def test_a_long_prompt_shows_its_progress(browser, tiny_llama, monkeypatch):
    with serving(tiny_llama) as server, opened(browser, server.url) as page:
        was_seen = []

        def pause_after_one_step(plan):
            wait_until(lambda: plan.positions[0] == 0 or was_seen)

        hook_steps(monkeypatch, server.engine, pause_after_one_step)
        say(page, "abc " * 200)
        progress = page.get_by_text("Reading the prompt: 256 of")
        expect(progress).to_contain_text("s left")
        was_seen.append(True)
        expect(page.get_by_text("Reading the prompt")).to_have_count(0)


def test_sampling_controls_stopping_and_errors(browser):
    with serving(SMOL) as server, opened(browser, server.url) as page:
        tab_to(page, "#controls summary")
        page.keyboard.press("Enter")
        for name, value in (("temperature", "0"), ("max_tokens", "6")):
            tab_to(page, f"[name={name}]")
            page.keyboard.insert_text(value)
        say(page, "Count to 500.")
        expect(page.locator(".answer footer")).to_contain_text("6 out, cut at the limit")
        expected = server.chat("Count to 500.", temperature=0, max_tokens=6).choices[0].message
        assert page.locator(".markdown").inner_text().split()[-1] == expected.content.split()[-1]

        page.fill("[name=max_tokens]", "")
        page.fill("[name=temperature]", "100")
        say(page, "Go on.")
        expect(page.locator(".markdown").last).not_to_be_empty()
        tab_to(page, "#send")
        expect(page.locator("#send")).to_have_text("Stop")
        page.keyboard.press("Enter")
        expect(page.locator(".answer footer").last).to_contain_text("stopped")
        wait_until(lambda: server.metric("aborts_total") == 1)

        page.fill("[name=top_p]", "7")
        say(page, "Again.")
        expect(page.get_by_role("alert")).to_contain_text("top_p must be")
        expect(page.locator("#prompt")).to_have_value("Again.")


@pytest.fixture(scope="module")
def explained(tiny_llama, tmp_path_factory):
    """Runs `firstword explain`, and returns the path of its page and its report."""
    path = tmp_path_factory.mktemp("explain") / "page.html"
    flags = "--html", path, "--json", "--max-tokens", 4, "--seed", 0
    return path, json.loads(firstword("explain", tiny_llama, HOSTILE + '"REPORT"', *flags).stdout)


@pytest.mark.parametrize("width", [1200, 380])
def test_the_page_of_explain(browser, explained, width):
    path, report = explained
    with opened(browser, path.as_uri(), width) as page:
        assert page.locator("section").count() == 7
        opening = page.locator("section").first
        assert report["summary"] in opening.inner_text()
        assert opening.locator(".finding").all_inner_texts() == report["advice"] != []
        pieces = "".join(page.locator("section .chips > span code").all_inner_texts())
        assert HOSTILE.replace(" ", "␣") in pieces

        def picture():
            return page.evaluate("document.getElementById('heat').toDataURL()")

        seen = {picture()}
        for selector, key in [
            ("select", "Home"),
            ("[type=range]", "ArrowLeft"),
            ("[aria-pressed=false]", "Enter"),
        ]:
            tab_to(page, selector)
            page.keyboard.press(key)
            assert picture() not in seen
            seen.add(picture())
        tab_to(page, "#answer")
        page.keyboard.press("End")
        assert page.locator("#answer code").last.get_attribute("class") == "on"
        assert page.locator(".blocks .shared").count() == len(report["token_ids"]) - 1


def test_a_menu_chooses_among_several_models(browser, tiny_llama, tiny_of):
    registry = Registry([Offer("first", str(tiny_llama)), Offer("<b>", str(tiny_of("qwen2")))])
    with serving_registry(registry) as server, opened(browser, server.url, width=360) as page:
        expect(page.locator("#model")).to_have_text("not loaded")
        page.locator("#models").select_option("<b>")
        page.locator("#controls summary").click()
        page.locator("[name=max_tokens]").fill("3")
        page.locator("#prompt").fill("the")
        page.keyboard.press("Enter")
        expect(page.locator("#models option")).to_have_text(["first", "<b> (loaded)"])
        expect(page.locator("#figures")).to_contain_text("Waiting")
        assert page.locator("#models").input_value() == "<b>"

        expect(page.locator(".answer footer")).to_contain_text("cached)")
        page.reload()
        expect(page.locator("#models")).to_have_value("<b>")
        page.locator("#models").select_option("first")
        assert say(page, "And you?")["model"] == "first"
        expect(page.locator("#models option")).to_have_text(["first (loaded)", "<b> (loaded)"])
