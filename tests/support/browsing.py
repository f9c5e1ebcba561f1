"""Opens a page in a real browser, and uses it as a person would."""

import contextlib

import pytest

_SCROLLS_SIDEWAYS = """[document.documentElement, ...document.querySelectorAll("#log, aside")]
    .some((each) => each.scrollWidth > each.clientWidth)"""


@contextlib.contextmanager
def opened(browser, url, width=1200):
    """It fails on a script's error, on a request to anywhere else, and on sideways scrolling."""
    with browser.new_context(viewport={"width": width, "height": 800}) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda r: r.url.startswith((url, f"blob:{url}")) or faults.append(r.url))
        page.goto(url)
        yield page
        assert not faults and page.evaluate("window.hacked") is None
        assert page.locator("img:not(.pictures img)").count() == 0
        assert not page.evaluate(_SCROLLS_SIDEWAYS)


def tab_to(page, selector, key="Tab"):
    for _ in range(40):
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
        page.keyboard.press(key)
    pytest.fail(f"{selector} cannot be reached by keyboard")


def say(page, text):
    """Sends a message by keyboard, and returns the body of the request that the page makes."""
    tab_to(page, "#prompt")
    page.keyboard.press("Control+a")
    page.keyboard.insert_text(text)
    return sent_by(page, lambda: page.keyboard.press("Enter"))


def sent_by(page, action):
    with page.expect_request("**/v1/chat/completions") as sent:
        action()
    return sent.value.post_data_json


def press(page, label):
    """Clicks a button that asks for an answer, and returns the body of that request."""
    return sent_by(page, page.get_by_role("button", name=label, exact=True).click)


def wait_until_kept(page):
    """A read of the browser's database waits for the writes that were begun before it."""
    page.evaluate("shelf.get('chat').then(() => true)")
