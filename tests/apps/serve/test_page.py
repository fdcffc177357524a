"""Tests the page of ``dakb serve`` in headless Chromium."""

import pytest
from helpers import HOSTILE_CLASSES, write_image

expect = pytest.importorskip("playwright.sync_api", reason="playwright is not installed").expect


def test_dropped_images_get_a_prediction_and_an_explanation(app, tmp_path, start_server, page):
    page.goto(start_server(app))
    (tmp_path / "notes.jpg").write_text("no image")
    page.set_input_files("#files", [tmp_path / "notes.jpg", write_image(tmp_path / "<i>.png")])
    expect(page.locator(".prediction h2")).to_have_text(["notes.jpg", "<i>.png"])
    expect(page.locator(".prediction").first).to_contain_text("damaged or not an image")
    expect(page.locator(".rank b").first).to_have_text(HOSTILE_CLASSES[0])
    expect(page.locator(".prediction img")).not_to_have_js_property("naturalWidth", 0)

    page.evaluate("""() => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(50_000_001)], "huge.jpg"));
        document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
    }""")
    expect(page.locator(".prediction").first).to_contain_text("over the limit of 50 MB")
