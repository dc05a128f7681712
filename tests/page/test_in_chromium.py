import base64
import re

import pytest
from playwright.sync_api import expect

from tests.support.servers import wait_until
from tests.support.talkers import endless, prompt_text, script

CHAT = "**/v1/chat/completions"
GIF = b"GIF89a\1\0\1\0\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"  # one pixel
MARKDOWN = """# Title

Some **bold**, `code` and [a link](https://example.com/a) 😀.

3. three
4. four

| a | b |
|---|--:|
| 1 | 2 |

```python
def f():
    return "<b>"
```"""


def say(page, text):
    page.keyboard.insert_text(text)
    page.keyboard.press("Enter")


def finished(page, number=1):
    replies = page.locator('.assistant[aria-busy="false"]')
    expect(replies).to_have_count(number)
    return replies.last


def test_a_conversation_in_markdown(page, server):
    server.model.script, server.model.delay = script(MARKDOWN), 0.003
    say(page, "First")
    reply = finished(page)
    for selector, text in {"h1": "Title", "strong": "bold", "p code": "code", "td.right": "2"}.items():
        expect(reply.locator(selector)).to_have_text(text)
    expect(reply.locator('ol[start="3"] li')).to_have_text(["three", "four"])
    expect(reply.locator("pre .keyword")).to_have_text(["def", "return"])
    expect(reply.get_by_role("link")).to_have_attribute("href", "https://example.com/a")
    tokens = len(server.model.script) + 1
    expect(reply.locator(".rates")).to_have_text(re.compile(rf"[\d.]+ tok/s · {tokens} tokens · first after .* prompt"))
    for name, copied in {"Copy code": 'def f():\n    return "<b>"', "Copy reply": MARKDOWN}.items():
        reply.get_by_role("button", name=name).click()
        assert page.evaluate("navigator.clipboard.readText()") == copied

    page.get_by_role("textbox").focus()
    say(page, "Second")
    finished(page, 2)
    assert re.search(f"First.*{re.escape(MARKDOWN)}.*Second", prompt_text(server.model.prompts[-1]), re.S)
    page.get_by_role("button", name="New chat").click()
    say(page, "Third")
    finished(page)
    assert "First" not in prompt_text(server.model.prompts[-1])


def test_model_output_stays_text(page, server):
    html = f'<script>window.ran = 1</script><img src="{server.url}/seen" onerror="window.ran = 1">'
    links = f'[a](javascript:window.ran=1) [b](/health) ![c]({server.url}/seen "t")'
    server.model.script = script(f'{html}\n\n{links}\n\n```"><img>\nx\n```', thought=html)
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    say(page, html)
    reply = finished(page)
    for place in page.locator(".user"), reply.locator("details"), reply.locator("> .markdown"):
        expect(place).to_contain_text(html)
    expect(page.locator("#log :is(script, img)")).to_have_count(0)
    expect(reply.locator("a")).to_have_text(["c"])
    assert page.evaluate("window.ran") is None
    assert f"{server.url}/seen" not in requested


def test_thinking_by_keyboard_alone(page, server):
    server.model.script = script("Four.", thought="Two and two.")
    for key in "Tab", "Tab", "Space", "Shift+Tab", "Shift+Tab", "a", "Shift+Enter", "b", "Enter":
        page.keyboard.press(key)
    reply = finished(page)
    assert re.match(r"think\n.*a\nb", prompt_text(server.model.prompts[0]), re.S)
    expect(reply.locator("summary")).to_contain_text("Thought for")
    expect(reply.get_by_text("Two and two.")).to_be_hidden()
    for key in "Shift+Tab", "Shift+Tab", "Enter":
        page.keyboard.press(key)
    expect(reply.get_by_text("Two and two.")).to_be_visible()


@pytest.mark.parametrize("stop", [lambda page: page.keyboard.press("Escape"), lambda page: page.click("#stop")])
def test_stopping_frees_the_engine_and_keeps_the_text(page, server, stop):
    server.model.script, server.model.delay = endless("**Live** "), 0.02
    say(page, "Go")
    expect(page.locator('[aria-busy="true"] strong')).to_have_text("Live")
    expect(page.locator(".rates")).to_contain_text("tok/s")
    stop(page)
    expect(finished(page)).to_contain_text("Stopped")
    wait_until(lambda: not server.engine.sequences)
    server.model.script = script("Done")
    say(page, "Again")
    finished(page, 2)
    assert "**Live**" in prompt_text(server.model.prompts[-1])


def test_a_long_reply_is_followed_and_its_settled_blocks_are_not_sent_again(page, server):
    server.model.script, server.model.delay = script("".join(f"Line {n}.\n\n" for n in range(100))), 0.002
    sent = []
    page.on("request", lambda r: r.url.endswith("/markdown") and sent.append(r.post_data_json["text"]))
    say(page, "Go")
    expect(finished(page).locator("p")).to_have_text([f"Line {n}." for n in range(100)])
    expect(page.locator(".rates")).to_be_in_viewport()
    assert len(sent) > 2
    assert sum(text.count("Line") for text in sent) <= 100 + 2 * len(sent)


def test_attachments_are_sent_as_parts_and_come_back_if_refused(page):
    page.route(CHAT, lambda route: route.fulfill(status=400, json={"error": {"message": "No <b>towers</b>."}}))
    files = {"a.gif": "image/gif", "b.gif": "image/gif", "c.MP3": "audio/mpeg", "d.pdf": "application/pdf"}
    page.set_input_files("#files", [{"name": name, "mimeType": kind, "buffer": GIF} for name, kind in files.items()])
    expect(page.get_by_role("alert")).to_have_text("d.pdf is neither an image nor a recording.")
    page.get_by_role("button", name="Remove b.gif").click()
    with page.expect_request(CHAT) as request:
        say(page, "What is this?")
    data = base64.b64encode(GIF).decode()
    assert request.value.post_data_json["messages"][0]["content"] == [
        {"type": "image_url", "image_url": {"url": f"data:image/gif;base64,{data}"}},
        {"type": "input_audio", "input_audio": {"data": data, "format": "mp3"}},
        {"type": "text", "text": "What is this?"},
    ]
    expect(page.get_by_role("alert")).to_have_text("No <b>towers</b>.")
    expect(page.get_by_role("textbox")).to_have_value("What is this?")
    expect(page.locator("#attachments li")).to_have_count(2)
    expect(page.locator("article")).to_have_count(0)


def test_files_can_be_dropped_and_pasted(page):
    page.evaluate("""() => {
        const holding = (name) => {
            const data = new DataTransfer();
            data.items.add(new File(["x"], name, { type: "image/png" }));
            return data;
        };
        document.dispatchEvent(new DragEvent("drop", { dataTransfer: holding("dropped.png") }));
        document.activeElement.dispatchEvent(new ClipboardEvent("paste", { clipboardData: holding("pasted.png") }));
    }""")
    expect(page.locator("#attachments img")).to_have_count(2)


def test_the_servers_errors_are_shown(page, server):
    say(page, "x" * 9000)
    expect(page.get_by_role("alert")).to_contain_text("maximum context length")
    server.model.script = [*script("Half"), RuntimeError("fault")]
    page.get_by_role("textbox").fill("")
    say(page, "Go")
    expect(finished(page)).to_contain_text(re.compile("Half.*Cut short"))
    expect(page.get_by_role("alert")).to_be_visible()


def test_text_is_still_shown_when_markdown_cannot_be_drawn(page, server):
    page.route("**/page/markdown", lambda route: route.abort())
    server.model.script = script("**Still** here")
    say(page, "Go")
    expect(finished(page).locator("> .markdown")).to_have_text("**Still** here")


def test_the_key_is_asked_for_and_the_device_shown(page, server):
    def guard(route):
        if route.request.headers.get("authorization") == "Bearer right":
            return route.continue_()
        return route.fulfill(status=401, json={"error": {"message": "No key."}})

    page.route(re.compile("/v1/|/page/(?!static)"), guard)
    page.route("**/health", lambda route: route.fulfill(json={"status": "ok", "device": "the NPU"}))
    page.reload()
    expect(page.get_by_label("API key", exact=True)).to_be_focused()
    say(page, "wrong")
    expect(page.get_by_text("That key was refused.")).to_be_visible()
    say(page, " right ")
    expect(page.get_by_role("status")).to_have_text("Running on the NPU")
    server.model.script = script("**In**")
    say(page, "Hello")
    expect(finished(page).locator("strong")).to_have_text("In")


def test_the_theme_follows_the_system_until_it_is_chosen(page):
    def is_dark():
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0]) < 128

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.click("#theme")
    page.reload()
    assert not is_dark()
