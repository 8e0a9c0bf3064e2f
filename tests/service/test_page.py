import pytest
from playwright.sync_api import expect

from featshard.pipelines import caption
from featshard.store import FeatureStore
from tests.service.conftest import MARKUP
from tests.support.browser import chromium, sign_in
from tests.support.photos import write_image
from tests.support.scenes import write_store
from tests.support.serving import READ, UPLOAD, serving

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page, errors, requests = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        yield page
        assert page.title() == "featshard"
    assert not errors
    assert all(
        url.removeprefix("blob:").startswith("http://127.0.0.1:") and "token-that" not in url for url in requests
    )


def search(page, kind, text):
    page.get_by_label("Search by").select_option(kind)
    page.locator("input[type=search]").fill(text)
    page.get_by_role("button", name="Find").click()


def test_browsing(page, gallery_service):
    page.goto(gallery_service.url)
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("does not accept")
    sign_in(page, READ)
    expect(page.locator(".card .name")).to_have_text([MARKUP, "chelsea.png", "astronaut.png", "coffee.png"])
    expect(page.locator(".card img")).to_have_count(3)
    expect(page.locator(".card .missing")).to_have_count(1)
    expect(page.get_by_text("Add a photograph")).to_have_count(0)
    search(page, "object", "Cup")
    expect(page.locator(".card .name")).to_have_text(["coffee.png"])
    search(page, "concept", "cat")
    expect(page.locator(".card .name")).to_have_text([MARKUP, "chelsea.png"])
    search(page, "name", "<IMG")
    expect(page.locator(".card")).to_have_count(1)
    page.locator(".card").click()
    expect(page.locator("h1")).to_have_text(f"photos/{MARKUP}")
    expect(page.locator(".card").first).to_have_text("chelsea.png1.00")
    expect(page.locator(".chips a").first).to_contain_text("cat")
    page.get_by_text("Failed (1)").click()
    expect(page.locator("tr")).to_contain_text("<b>empty.jpgthe file is empty")
    page.get_by_text("Recipes").click()
    expect(page.locator("main")).to_contain_text("facebook/detr-resnet-50")


def test_boxes_lie_where_they_should_and_words_show_attention(page, gallery, gallery_service):
    page.goto(f"{gallery_service.url}/#image?id=coffee")
    sign_in(page, READ)
    (expected,) = caption(gallery / "run", gallery / "store", images=["coffee"]).captions
    expect(page.locator(".caption")).to_have_text(expected.caption)
    stage, best = page.locator(".stage").bounding_box(), page.locator(".box").last.bounding_box()
    left, top, right, _ = FeatureStore.open(gallery_service.root).get("coffee", "regions")["boxes"][0]
    drawn = [each * 600 / stage["width"] for each in (best["x"] - stage["x"], best["y"] - stage["y"], best["width"])]
    assert drawn == pytest.approx([left, top, right - left], abs=2)
    expect(page.locator(".veil")).to_be_hidden()
    page.locator(".caption span").last.hover()
    expect(page.locator(".veil")).to_be_visible()
    shades = "c => new Set(c.getContext('2d').getImageData(0, 0, c.width, c.height).data).size"
    assert page.locator(".veil").evaluate(shades) > 2


def test_dropping_a_photograph(page, gallery_service, tmp_path):
    page.goto(gallery_service.url)
    sign_in(page, UPLOAD)
    expect(page.get_by_text("Add a photograph")).to_be_visible()
    dropped = (
        "bytes => { const d = new DataTransfer(); d.items.add(new File([new Uint8Array(bytes)], 'a.png')); return d }"
    )
    transfer = page.evaluate_handle(dropped, list(write_image(tmp_path / "a.png", 0).read_bytes()))
    page.dispatch_event("body", "drop", {"dataTransfer": transfer})
    expect(page.locator("h1")).to_contain_text("uploads/")
    expect(page.locator(".stage img")).to_be_visible()
    expect(page.locator(".caption span").first).to_be_visible()
    page.locator("input[type=file]").set_input_files({"name": "a.jpg", "mimeType": "image/jpeg", "buffer": b"text"})
    expect(page.get_by_role("alert")).to_contain_text("not an image")


def test_paging_without_any_photograph(page, tmp_path):
    with serving(write_store(tmp_path / "store", range(130))) as service:
        page.goto(service.url)
        sign_in(page, READ)
        page.get_by_text("Next").first.click()
        expect(page.locator(".card .name").first).to_have_text("scene60.jpg")
        page.get_by_label("Page").first.fill("3")
        page.keyboard.press("Enter")
        expect(page.locator(".card .missing")).to_have_count(10)
        page.locator(".card").first.click()
        expect(page.locator(".box.named")).to_have_count(2)
