"""Photograph the chat page of a running server as it answers one question. docs/images/chat.png is made so."""

import argparse
import shutil

from playwright.sync_api import sync_playwright

QUESTION = "Write a short Python function that checks whether a number is prime."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", help="the PNG file to write")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--question", default=QUESTION)
    parser.add_argument("--theme", choices=("light", "dark"), default="light")
    arguments = parser.parse_args()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        viewport = {"width": 900, "height": 700}
        page = browser.new_page(viewport=viewport, device_scale_factor=1.5, color_scheme=arguments.theme)
        page.goto(arguments.url)
        page.get_by_role("textbox").fill(arguments.question)
        page.keyboard.press("Enter")
        page.wait_for_selector('.assistant[aria-busy="false"]', timeout=300_000)
        hidden = page.locator("main").evaluate("(main) => main.scrollHeight - main.clientHeight")
        page.set_viewport_size(viewport | {"height": viewport["height"] + hidden})
        page.screenshot(path=arguments.picture)


if __name__ == "__main__":
    main()
