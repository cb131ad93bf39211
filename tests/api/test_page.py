"""The page, in the Chromium that is on the path."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from helpers import scripted, tiny_vision
from helpers.harness import Server


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    page = browser.new_page()
    requests = []
    errors = []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    assert not errors and all(url.startswith((page.url, "data:")) for url in requests)
    page.close()


def say(page, text):
    expect(page.locator("#send")).to_have_text("Send")
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".assistant").last


def test_chat_plan_and_load(page, scripted_server):
    page.goto(scripted_server.url)
    expect(page.locator("#legend li")).to_have_count(4)
    reply = say(page, "Say t")
    expect(reply.locator(".answer")).to_have_text("It is 42.")
    expect(reply.locator(".reasoning")).to_have_text("Six sevens, so")
    expect(page.locator("#peak")).not_to_contain_text("at most 0 ")
    expect(say(page, "<b>Say</b> x").locator(".answer")).to_have_text(scripted.SCRIPTS["x"])
    assert page.locator("#messages :is(b, img)").count() == 0 and page.title() == "tokenmill"


def test_a_refused_message_is_handed_back(page, scripted_server):
    page.goto(scripted_server.url)
    expect(say(page, "a" * 600).locator(".error")).to_contain_text("maximum context length")
    expect(page.get_by_label("Message")).to_have_value("a" * 600)


def test_images_and_the_key(page, vision_model):
    with Server(vision_model, "--api-key", "sesame") as server:
        page.goto(server.url)
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        expect(page.locator("#attach")).to_be_visible()
        page.locator("#files").set_input_files(
            {"name": "a.png", "mimeType": "image/png", "buffer": tiny_vision.encoded(tiny_vision.random_image(60, 40))}
        )
        expect(page.locator("#attached img")).to_have_count(1)
        with page.expect_request("**/chat/completions") as sent:
            expect(say(page, "What is it?").locator(".note")).to_contain_text("the first after")
        assert sent.value.post_data_json["messages"][0]["content"][0]["type"] == "image_url"
