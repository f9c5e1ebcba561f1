"""Images in the chat: how they are attached, shown and sent, and what a refusal leaves behind."""

import base64
import io

import pytest
from PIL import Image
from playwright.sync_api import expect

from support.browsing import press, say, wait_until_kept

pytestmark = pytest.mark.slow

GIVE = """([kind, name, type, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], name, {type}));
  const init = {bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data};
  const event = new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, init);
  document.getElementById("prompt").dispatchEvent(event);
}"""


def picture(colour, kind="png"):
    Image.new("RGB", (30, 20), colour).save(data := io.BytesIO(), kind)
    return {"name": f"{colour}.{kind}", "mimeType": f"image/{kind}", "buffer": data.getvalue()}


def part(file):
    url = f"data:{file['mimeType']};base64,{base64.b64encode(file['buffer']).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def choose(page, *files):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add image").click()
    chooser.value.set_files(files)


def assert_shown(images, files):
    """An image that the page's security policy blocks has no width."""
    expect(images).to_have_count(len(files))
    for image, file in zip(images.all(), files, strict=True):
        expect(image).to_have_attribute("alt", file["name"])
        expect(image).to_have_js_property("naturalWidth", 30)


def pretend_to_see(page):
    """The page's requests get the answer that the text model gives to a plain message."""

    def answer(route):
        body = route.request.post_data_json | {"messages": [{"role": "user", "content": "a"}]}
        route.fulfill(response=route.fetch(post_data=body))

    page.route("**/completions", answer)


def test_images_are_chosen_pasted_dropped_kept_and_sent_before_the_text(page, actor):
    actor.says("Seen")
    pretend_to_see(page)
    red, unwanted, green, blue = *map(picture, ("red", "tan", "green")), picture("blue", "jpeg")
    choose(page, red, unwanted)
    expect(page.locator("#attached img")).to_have_count(2)
    for kind, file in (("paste", green), ("drop", blue)):
        page.evaluate(GIVE, [kind, file["name"], file["mimeType"], list(file["buffer"])])
    page.get_by_role("button", name="Remove tan.png").click()
    assert_shown(page.locator("#attached img"), [red, green, blue])
    wait_until_kept(page)
    page.reload()
    assert_shown(page.locator("#attached img"), [red, green, blue])

    first = [*map(part, (red, green, blue)), {"type": "text", "text": "Which?"}]
    assert say(page, "Which?")["messages"] == [{"role": "user", "content": first}]
    expect(page.locator(".answer footer")).to_contain_text("cached)")
    expect(page.locator("#attached")).to_be_empty()
    wait_until_kept(page)
    page.reload()
    choose(page, unwanted)
    expect(page.locator("#attached img")).to_have_count(1)
    later = [message["content"] for message in press(page, "Send")["messages"]]
    assert later == [first, "Seen", [part(unwanted)]]
    assert_shown(page.locator(".question img"), [red, green, blue, unwanted])


def test_other_files_are_refused_and_a_rare_format_becomes_a_png(page, tmp_path):
    (tmp_path / "notes.png").write_text("Not an image.")
    (tmp_path / "red.bmp").write_bytes(picture("red", "bmp")["buffer"])
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate((32 << 20) + 1)
    choose(page, *tmp_path.iterdir())
    expect(page.locator("#rejected")).to_contain_text("notes.png is not an image")
    expect(page.locator("#rejected")).to_contain_text("huge.png is larger than 32 MiB")
    [image] = press(page, "Send")["messages"][0]["content"]
    prefix, data = image["image_url"]["url"].split(",")
    decoded = Image.open(io.BytesIO(base64.b64decode(data)))
    assert (prefix, decoded.format) == ("data:image/png;base64", "PNG")
    assert decoded.convert("RGB").getpixel((0, 0)) == (255, 0, 0)


def test_a_text_model_refuses_an_image_and_the_next_message_works(page, actor):
    actor.says("Fine")
    choose(page, picture("red"))
    expect(page.locator("#attached img")).to_have_count(1)
    with page.expect_response("**/completions") as refusal:
        say(page, "Look.")
    assert refusal.value.status == 400
    expect(page.get_by_role("alert")).to_contain_text(refusal.value.json()["error"]["message"])
    expect(page.get_by_role("alert")).to_be_in_viewport()
    assert say(page, "Then read.")["messages"] == [{"role": "user", "content": "Then read."}]
    expect(page.locator(".markdown")).to_have_text(["Fine"])


def test_a_chat_with_images_goes_on_with_a_text_model(page, actor):
    actor.says("Fine")
    pretend_to_see(page)
    choose(page, picture("red"))
    expect(page.locator("#attached img")).to_have_count(1)
    say(page, "Look.")
    expect(page.locator(".answer footer")).to_contain_text("cached)")
    page.unroute("**/completions")
    say(page, "And now?")
    press(page, "Send without images")
    expect(page.locator(".answer footer").last).to_contain_text("cached)")
    expect(page.locator(".question").first).to_contain_text("The images are not sent")
    texts = [message["content"] for message in say(page, "More.")["messages"]]
    assert texts == ["Look.", "Fine", "And now?", "Fine", "More."]
