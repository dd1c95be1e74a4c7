"""Images in the playground's chat."""

import json
import subprocess
from random import Random

import pytest
from PIL import Image
from playwright.sync_api import expect
from support.pictures import file_of, in_base64, openai_part, picture
from support.serving import start_server
from support.vision_models import vision_model

pytestmark = pytest.mark.slow

IMAGES = [picture(60, 40, seed) for seed in range(3)]
_SEND_FILE = """(target, [kind, name, type, data]) => {
  const files = new DataTransfer();
  files.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name, { type }));
  const options = { bubbles: true, cancelable: true, clipboardData: files, dataTransfer: files };
  target.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""


@pytest.fixture(scope="module")
def server():
    with start_server(vision_model("idefics3")) as started:
        yield started


def give(ui, kind, name, image, media_type="image/png"):
    field = ui.panel.get_by_label("Message", exact=True)
    field.evaluate(_SEND_FILE, [kind, name, media_type, in_base64(image)])


def choose(ui, name, image):
    with ui.page.expect_file_chooser() as chooser:
        ui.panel.get_by_role("button", name="Attach images").press("Enter")
    chooser.value.set_files({"name": name, "mimeType": "image/png", "buffer": file_of(image)})


def shown(ui, place, count):
    """The alt texts of the images there, each of which must have been drawn."""
    expect(images := ui.panel.locator(f"{place} img")).to_have_count(count)
    return images.evaluate_all("all => Promise.all(all.map(x => x.decode().then(() => x.alt)))")


def test_images_are_pasted_dropped_or_chosen_and_stay_in_the_history(ui):
    give(ui, "paste", "a.png", IMAGES[0])
    give(ui, "drop", "b.png", IMAGES[1])
    choose(ui, "c.png", IMAGES[2])
    assert shown(ui, "form", 3) == ["a.png", "b.png", "c.png"]
    ui.panel.get_by_role("button", name="Remove b.png").press("Enter")
    ui.run(message="Compare.")
    content = [*map(openai_part, IMAGES[::2]), {"type": "text", "text": "Compare."}]
    assert ui.posted[-1]["messages"] == [{"role": "user", "content": content}]
    assert shown(ui, "form", 0) == []

    ui.page.reload()
    give(ui, "paste", "b.png", IMAGES[1])
    assert shown(ui, "form", 1) == ["b.png"]
    ui.run()  # with no text
    first, _, last = ui.posted[-1]["messages"]
    assert (first["content"], last["content"]) == (content, [openai_part(IMAGES[1])])
    ui.panel.get_by_role("button", name="Retry").click()
    ui.wait()
    assert shown(ui, ".output", 3) == ["a.png", "c.png", "b.png"]
    expect(ui.error).to_be_empty()


def test_a_bad_file_is_named_and_the_message_comes_back(ui):
    give(ui, "drop", "a.pdf", b"%PDF", "application/pdf")
    expect(ui.error).to_have_text("a.pdf is not an image.")
    give(ui, "drop", "a.png", IMAGES[0])
    give(ui, "drop", "cut.png", file_of(IMAGES[0])[:200])
    ui.run(message="Hi")
    expect(ui.error).to_contain_text("cut.png is damaged")
    expect(ui.panel.get_by_label("Message", exact=True)).to_have_value("Hi")
    ui.panel.get_by_role("button", name="Remove cut.png").click()
    ui.run()
    assert shown(ui, ".output", 1) == ["a.png"]


def test_a_large_image_can_be_copied_as_code_and_does_not_cost_the_chat_on_a_reload(ui):
    choose(ui, "large.png", Image.frombytes("RGB", (1000, 1000), Random(0).randbytes(3_000_000)))
    assert shown(ui, "form", 1) == ["large.png"]
    ui.run(message="Hi")
    code = ui.copy_code("curl").replace("curl ", "curl --noproxy '*' ", 1)
    done = subprocess.run(["bash"], input=code, capture_output=True, text=True, check=True)
    tokens = json.loads(done.stdout)["usage"]["prompt_tokens"]
    assert ui.facts()[1].startswith(f"{tokens} prompt tokens")
    ui.page.reload()
    expect(ui.panel.locator(".question")).to_contain_text("too large to keep through a reload] Hi")


def test_a_model_that_takes_no_images_says_so(ui, server):
    (model,) = server.http.get("/v1/playground").json()["data"]
    listed = {"data": [model | {"takes_images": False}]}
    ui.page.route("**/v1/playground", lambda route: route.fulfill(json=listed))
    ui.page.reload()
    expect(ui.panel.get_by_role("button", name="Attach images")).to_be_disabled()
    give(ui, "paste", "a.png", IMAGES[0])
    expect(ui.error).to_contain_text("reads only text")
    assert shown(ui, "form", 0) == []
