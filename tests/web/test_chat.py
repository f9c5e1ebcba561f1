"""The chat: its buttons, its tokens, what it keeps, and how it gets past a failure."""

import pytest
from playwright.sync_api import expect

from support.browsing import press, say, wait_until_kept

pytestmark = pytest.mark.slow


def talk(page, text):
    request = say(page, text)
    expect(page.locator(".answer footer").last).to_contain_text("cached)")
    return request


def contents(request):
    return [message["content"] for message in request["messages"]]


def test_a_reload_keeps_the_chat_the_draft_and_the_settings(page, actor):
    actor.says("<think>Hm.</think>**Yes**")
    page.locator("#controls summary").click()
    page.fill("[name=system]", "Be brief.")
    talk(page, "One?")
    page.fill("#prompt", "Two")
    wait_until_kept(page)
    page.reload()
    expect(page.locator("#prompt")).to_have_value("Two")
    expect(page.locator(".answer details")).to_contain_text("Hm.")
    page.locator(".markdown strong span").first.click()
    expect(page.locator(".choices .on")).to_have_text("Y")
    assert contents(talk(page, "Two?")) == ["Be brief.", "One?", "**Yes**", "Two?"]

    page.get_by_role("button", name="New chat").click()
    wait_until_kept(page)
    page.reload()
    assert contents(talk(page, "Three?")) == ["Be brief.", "Three?"]


def test_a_reload_in_the_middle_of_an_answer_keeps_its_question(page, actor):
    actor.says("Slowly", first=2)
    say(page, "Well?")
    expect(page.locator(".markdown")).to_have_text("Sl")
    wait_until_kept(page)
    page.reload()
    actor.goes_on()
    assert contents(press(page, "Try again")) == ["Well?"]
    expect(page.locator(".markdown")).to_have_text(["Slowly"])


def test_a_seed_arrives_exactly(page, actor, stage, monkeypatch):
    seeds, prepare = [], stage.service.prepare

    def watching(prompts, params, account):
        seeds.append(params.seed)
        return prepare(prompts, params, account)

    monkeypatch.setattr(stage.service, "prepare", watching)
    actor.says("Yes")
    page.locator("#controls summary").click()
    page.fill("[name=seed]", "8051915711912455106")
    talk(page, "Seeded?")
    assert seeds == [8051915711912455106]


def test_a_double_click_sends_once_and_escape_stops(page, actor):
    actor.says("Slowly", first=2)
    page.fill("#prompt", "Well?")
    page.locator("#send").dblclick()
    expect(page.locator(".markdown")).to_have_text(["Sl"])
    assert page.locator("#send").inner_text() == "Stop"
    page.keyboard.press("Escape")
    expect(page.locator(".answer footer")).to_contain_text("stopped")


def test_alternatives_open_beside_their_token_while_the_answer_grows(page, actor):
    actor.says("Start of it " + "\n\nline" * 60, first=5)
    say(page, "Well?")
    expect(page.locator(".markdown")).to_have_text("Start")
    token = page.locator("[data-token='1']")
    token.hover()
    page.mouse.down()
    actor.goes_on(300)  # enough to redraw its paragraph, and to scroll it out of sight
    page.wait_for_function("() => chat.exchanges[0].data.reply.tokens.length === 305")
    page.evaluate("chat.exchanges[0].answer.draw()")  # as its timer does
    page.mouse.up()
    expect(page.locator(".choices .on")).to_have_text("t")
    actor.goes_on()
    expect(page.locator(".answer footer")).to_contain_text("cached)")

    def assert_beside(token):
        expect(token).to_be_in_viewport()
        expect(page.locator(".choices")).to_be_in_viewport(ratio=1)
        own, other = token.bounding_box(), page.locator(".choices").bounding_box()
        gaps = other["y"] - own["y"] - own["height"], own["y"] - other["y"] - other["height"]
        assert 0 <= max(gaps) < 10

    assert_beside(token)
    page.keyboard.press("End")
    assert_beside(page.locator(".markdown .on"))
    page.keyboard.press("Escape")
    expect(page.locator(".choices")).to_be_empty()


def test_reasoning_is_open_until_the_answer_begins(page, actor):
    actor.says("<think>If <b> then</think>So.", first=7)
    say(page, "Why?")
    reasoning = page.locator(".answer details div")
    expect(reasoning).to_have_text("If <b>")
    expect(reasoning).to_be_visible()
    actor.goes_on()
    expect(page.locator(".markdown")).to_have_text("So.")
    expect(reasoning).to_be_hidden()
    page.get_by_text("Reasoning").click()
    assert reasoning.inner_text() == "If <b> then"


def test_wide_answers_do_not_scroll_the_page_sideways(page, actor):
    """The `page` fixture checks for sideways scrolling when the test ends."""
    page.set_viewport_size({"width": 360, "height": 700})
    long = "x" * 150
    actor.says(f"# {long}\n```\n{long}\n```\n- `{long}`\n\n|a|b|\n|-|-|\n||{long}|")
    talk(page, long)
    assert page.locator(".markdown td").all_inner_texts() == ["", long]
    assert page.locator("pre").evaluate("pre => pre.scrollWidth > pre.clientWidth")


def test_a_chat_that_outgrows_the_context_can_forget_its_start(page, actor):
    actor.says("Yes")
    say(page, "x" * 3000)
    expect(page.get_by_role("alert")).to_contain_text("change it there, and press Send")
    a, b, c = (letter * 800 for letter in "abc")
    talk(page, a)
    talk(page, b)
    say(page, c)
    expect(page.get_by_role("alert")).to_contain_text("outgrown the model's context")
    assert contents(press(page, "Forget the older half")) == [b, "Yes", c]
    expect(page.locator(".markdown")).to_have_text(["Yes"] * 3)
    expect(page.locator(".forgotten")).to_contain_text(a)
    expect(page.locator("#prompt")).to_have_value("")


@pytest.mark.parametrize("is_mid_stream", [False, True])
def test_a_lost_connection_can_be_tried_again(page, actor, is_mid_stream):
    def cut(route):
        if is_mid_stream:
            return route.fulfill(body="\n\n".join(route.fetch().text().split("\n\n")[:3]))
        route.abort()

    actor.says("Whole")
    page.route("**/completions", cut, times=1)
    say(page, "Well?")
    expect(page.get_by_role("alert")).to_contain_text("connection to the server was lost")
    assert contents(press(page, "Try again")) == ["Well?"]
    expect(page.locator(".markdown")).to_have_text(["Whole"])
