"""Tests the page of ``dakb label`` in headless Chromium."""

import pytest
from helpers import HOSTILE_CLASSES, write_images

from dakb_mm.datasets.custom.annotation_store import AnnotationStore

expect = pytest.importorskip("playwright.sync_api", reason="playwright is not installed").expect


def get_current_name(page):
    return page.locator(".current").get_attribute("title")


def read_labels(root):
    return {record.path: record.label for record in AnnotationStore(root).read() if record.path}


def wait_until_idle(page, labelled_count):
    expect(page.locator("#labelled")).to_have_text(str(labelled_count))
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")


def test_pool_is_labelled_with_the_keyboard(pool, open_labeller, start_server, page):
    page.goto(start_server(open_labeller(pool).app))
    page.fill("#class-names", "finch\ngull\n")
    page.click("#save-classes")
    expect(page.locator("#open-classes small")).to_have_text("2")
    wait_until_idle(page, 0)
    for _ in range(24):
        page.keyboard.type({"f": "fi", "g": "GU", "w": "wren"}[get_current_name(page)[0]] + "\n")
    wait_until_idle(page, 24)
    expect(page.locator(".done")).to_have_count(0)

    page.keyboard.press("Enter")
    wait_until_idle(page, 25)
    for key in ("Shift+ArrowRight", "Shift+ArrowRight", "Enter"):
        page.keyboard.press(key)
    wait_until_idle(page, 28)
    assert all(name.startswith(label) for name, label in read_labels(pool).items())

    page.keyboard.press("Control+z")
    wait_until_idle(page, 25)
    page.keyboard.press("Delete")
    page.keyboard.press("Control+a")
    expect(page.locator(".selected")).to_have_count(22)
    page.keyboard.press("Enter")
    wait_until_idle(page, 47)
    expect(page.locator(".card")).to_have_count(12)
    page.keyboard.press("Control+z")  # Undo returns to the previous batch.
    wait_until_idle(page, 25)
    expect(page.locator(".card")).to_have_count(24)
    assert len(read_labels(pool)) == 25


def test_label_error_is_enlarged_and_confirmed_in_a_narrow_window(
    tmp_path, open_labeller, start_server, page
):
    root = write_images(tmp_path / "<b>photos", {"": 8}, HOSTILE_CLASSES)
    true_label = HOSTILE_CLASSES[0]
    wrong_label = HOSTILE_CLASSES[1]
    (root / true_label / "0.png").rename(root / wrong_label / "<i>odd.png")
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(start_server(open_labeller(root).app))
    page.click("[data-queue=label_errors]")
    expect(page.locator(".card b")).to_have_text(f"{true_label}?")
    page.click(".card img")
    expect(page.locator("#neighbours button")).to_have_text([true_label] * 6)
    expect(page.locator("#detail .note").first).to_contain_text("<i>odd.png")
    expect(page.locator("h1")).to_have_text("<b>photos")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.click("#keep")
    expect(page.locator("#grid")).to_have_text("No label looks wrong.")
    (record,) = AnnotationStore(root).read()
    assert (record.label, record.is_confirmed) == (wrong_label, True)


def test_failed_save_is_not_shown_as_saved(pool, open_labeller, start_server, page):
    page.goto(start_server(open_labeller(pool).app))
    page.click("text=Cancel")
    (pool / "dakb_labels.csv").write_text("damaged")
    page.keyboard.type("gull\n")
    expect(page.locator("#error")).to_contain_text("Not saved")
    expect(page.locator(".done")).to_have_count(0)
