"""Tests the demo page and /docs in Chromium."""

import base64
import io
import json
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from benchmarks.inputs import create_face_grid, encode_image
from benchmarks.processes import find_free_port
from tests.helpers.videos import render_two_people
from tests.support import (
    EYES,
    IMAGE_DIRECTORY,
    JPEG,
    encode_with_orientation,
    get_metric,
    open_test_image,
    require_executable,
    run_nginx,
    wait_until,
)

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)
NET_COLOR_RGB = (0, 200, 83)

READ_PATCH_SCRIPT = """(canvas, [x, y, size]) =>
  canvas.getContext("2d").getImageData(x, y, size, size).data.join()"""
RECORD_TRACKS_SCRIPT = """() => {
  const getUserMedia = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
  window.tracks = [];
  navigator.mediaDevices.getUserMedia = async (constraints) => {
    const stream = await getUserMedia(constraints);
    tracks.push(...stream.getTracks());
    return stream;
  };
}"""
ARE_TRACKS_ENDED_SCRIPT = """() =>
  tracks.length > 0 && tracks.every((track) => track.readyState === "ended")"""
LAY_OUT_LABELS_SCRIPT = "async (result) => (await import('./static/draw.js')).layOutLabels(result)"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """Chromium with a fake webcam that shows two people, of whom the left one blinks."""
    video_path = tmp_path_factory.mktemp("webcam") / "video.mjpeg"
    video_path.write_bytes(
        b"".join(encode_image(Image.fromarray(frame)) for frame in render_two_people())
    )
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags += ["--disable-gpu", "--disable-software-rasterizer"]
    flags += ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    flags += [f"--use-file-for-fake-video-capture={video_path}"]
    with sync_playwright() as playwright:
        path = shutil.which("chromium-headless-shell") or require_executable("chromium")
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def page(browser, server):
    """The demo page. It must raise no JavaScript error and request nothing from another host."""
    page = browser.new_page()
    urls, errors = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.goto(server.url)
    yield page
    page.close()
    assert not errors
    assert not [url for url in urls if not re.match(r"(blob:)?http://127\.0\.0\.1:|data:", url)]


def choose_file(page, name, content):
    page.set_input_files("#file", {"name": name, "mimeType": "image/jpeg", "buffer": content})


def read_canvas(page, selector, media_type="image/png"):
    url = page.eval_on_selector(selector, "(canvas, type) => canvas.toDataURL(type)", media_type)
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def read_canvas_patch(page, selector, left, top, size):
    """Return the (size * size, 3) RGB pixels of a square on the first matching canvas."""
    values = page.eval_on_selector(selector, READ_PATCH_SCRIPT, [left, top, size])
    return np.array(values.split(","), int).reshape(-1, 4)[:, :3]


def create_thumbnail(image):
    return np.asarray(image.convert("L").resize((40, 30), Image.Resampling.BOX), float)


def click_image(page, x_fraction, y_fraction):
    expect(page.locator("#image")).to_be_visible()
    box = page.locator("#image").bounding_box()
    position = {"x": x_fraction * box["width"], "y": y_fraction * box["height"]}
    page.click("#image", position=position)


def test_sample_can_be_run_by_keyboard(page, server):
    for key in ("Tab", "Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("article h2")).to_contain_text(["net", "ipd", "zep"])
    expect(page.locator("figcaption").first).to_contain_text(re.compile(r"Right: 20[34]\.\d, 10"))
    expect(page.locator("#command")).to_contain_text(f"{server.url}/locate?method=net")


def test_copied_command_runs_in_empty_directory(page, tmp_path):
    page.context.grant_permissions(["clipboard-read"])
    page.click("#sample")
    page.click("#copy")
    command = page.evaluate("navigator.clipboard.readText()")
    assert require_executable("curl")
    assert len(json.loads(subprocess.check_output(command, shell=True, cwd=tmp_path))["faces"]) == 1


@pytest.mark.parametrize(
    "image_format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF", "BMP", "GIF", "PPM"]
)
def test_markers_are_drawn_on_eyes_in_every_orientation(page, image_format):
    upright = open_test_image().crop((0, 0, 400, 300))
    expected = create_thumbnail(upright)
    has_exif = image_format not in ("BMP", "GIF", "PPM")
    for orientation in range(1, 9) if has_exif else [1]:
        if has_exif:
            content = encode_with_orientation(upright, orientation, image_format)
        else:
            content = encode_image(upright, image_format)
        choose_file(page, f"{orientation}.img", content)
        expect(page.locator("#status")).to_contain_text(f"1 face in {orientation}.img, 400")
        actual = create_thumbnail(read_canvas(page, "#image", "image/jpeg"))
        assert np.median(abs(actual - expected)) < 3, orientation
        for eye in EYES:  # The canvas is three times the size of the image.
            left, top = round(3 * eye.real) - 5, round(3 * eye.imag) - 5
            pixels = read_canvas_patch(page, "#image", left, top, size=10)
            assert (pixels == NET_COLOR_RGB).all(1).any(), orientation


def test_rotated_large_image_fits_phone_viewport(page):
    page.set_viewport_size({"width": 375, "height": 700})
    upright = open_test_image().crop((60, 0, 444, 512))
    choose_file(page, "phone.jpg", encode_with_orientation(upright.resize((3024, 4032)), 6))
    expect(page.locator("#status")).to_contain_text("1 face in phone.jpg, 3024")
    # The magnified eye is centered on the iris, so a pixel next to the marker is dark.
    assert read_canvas_patch(page, ".eyes canvas", 128, 98, size=1).max() < 120
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


@pytest.mark.parametrize("event", ["drop", "paste"])
def test_dropped_or_pasted_file_is_processed(page, event):
    page.evaluate(
        """([type, bytes]) => {
          const data = new DataTransfer();
          data.items.add(new File([new Uint8Array(bytes)], "input.jpg"));
          document.dispatchEvent(type === "drop" ? new DragEvent(type, { dataTransfer: data })
            : new ClipboardEvent(type, { clipboardData: data }));
        }""",
        [event, list(JPEG)],
    )
    expect(page.locator("#status")).to_contain_text("1 face in input.jpg")
    assert page.is_visible("#save") == (event == "paste")
    if event == "paste":
        with page.expect_download() as download:
            page.click("#save")
        assert download.value.suggested_filename == "input.jpg"
        assert download.value.path().read_bytes() == JPEG


def test_webcam_keeps_selected_track_and_counts_its_blinks(page):
    page.click("#webcam")
    expect(page.locator("#status")).to_contain_text("2 faces in the webcam")
    expect(page.locator(".head-pose")).to_contain_text("yaw")
    expect(page.locator("#command")).to_contain_text("eyepoint track 0")
    # Track IDs follow the order of detection, and the first frame may not show both people.
    click_image(page, 0.75, 0.4)
    expect(page.locator("#chart-caption")).to_contain_text(re.compile(r"Face [01]\..*green: 0"))
    blinking_id = str(1 - int(page.input_value("#face-select")))
    click_image(page, 0.25, 0.4)
    caption_pattern = re.compile(rf"Face {blinking_id}\..*green: [2-9]")
    expect(page.locator("#chart-caption")).to_contain_text(caption_pattern)
    assert page.input_value("#face-select") == blinking_id
    assert len(read_canvas(page, "#chart").getcolors(100_000)) > 3


@pytest.mark.parametrize("scenario", ["double click", "immediate stop", "unplugged"])
def test_camera_and_stream_are_released(page, http, scenario):
    page.evaluate(RECORD_TRACKS_SCRIPT)
    if scenario == "immediate stop":
        page.click("#sample")
        expect(page.locator("#results")).to_be_visible()
        page.evaluate("async () => { await webcam.click(); await webcam.click(); }")
    else:
        page.dblclick("#webcam")
        expect(page.locator("#status")).to_contain_text("2 faces")
    if scenario == "double click":
        page.click("text=Stop the webcam")
    elif scenario == "unplugged":
        page.evaluate("tracks[0].dispatchEvent(new Event('ended'))")
        expect(page.get_by_role("alert")).to_contain_text("unplugged")
    wait_until(lambda: page.evaluate(ARE_TRACKS_ENDED_SCRIPT))
    expect(page.locator("#webcam")).to_have_text("Start the webcam")
    wait_until(lambda: get_metric(http, "eyepoint_streams_open") == 0)


def test_click_selects_face_and_labels_do_not_overlap_or_clip(page, http):
    image = encode_image(create_face_grid(9, 5).crop((30, 35, 1410, 800)))
    choose_file(page, "crowd.jpg", image)
    click_image(page, 0.5, 0.46)
    x, y = map(float, re.findall(r"[\d.]+", page.locator("figcaption").first.inner_text())[:2])
    assert (x, y) == pytest.approx((669, 345), abs=3)
    result = http.post("/locate", content=image).json()
    label_counts = np.zeros((result["height"], result["width"]), int)
    labels = page.evaluate(LAY_OUT_LABELS_SCRIPT, result)
    for label in labels:
        left, top, width, height = (round(label[key]) for key in ("x", "y", "width", "height"))
        assert min(left, top) >= 0
        # The shapes differ, and the addition raises, if the label extends past the image.
        label_mask = np.ones((height - 1, width - 1), int)
        label_counts[top : top + height - 1, left : left + width - 1] += label_mask
    assert (len(labels), label_counts.max()) == (45, 1)


def test_page_recovers_from_error_and_escapes_file_names(page):
    choose_file(page, "notes.jpg", b"not an image")
    expect(page.get_by_role("alert")).to_contain_text("We read JPEG")
    choose_file(page, "a.heic", encode_image(open_test_image(), "HEIF"))
    expect(page.locator("#status")).to_contain_text("1 face in a.heic")
    choose_file(page, "<img src=x>'.jpg", encode_image(create_face_grid(3, 2)))
    expect(page.locator("#status")).to_contain_text("6 faces in <img src=x>'.jpg")
    expect(page.locator("#command")).to_contain_text("""'@<img src=x>'\\''.jpg'""")
    expect(page.locator("#face-select option")).to_have_count(6)


def test_upload_prompts_for_api_key(page, strict_server):
    page.goto(strict_server.url)
    page.click("#sample")
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.keyboard.type("sécret\n")
    expect(page.get_by_role("alert")).to_contain_text("key is wrong")
    page.keyboard.type("secret\n")
    expect(page.locator("#status")).to_contain_text("1 face")
    expect(page.locator("#command")).not_to_contain_text("secret")


def test_webcam_prompts_for_api_key(page, strict_server):
    page.goto(strict_server.url)
    page.click("#webcam")
    expect(page.get_by_role("alert")).to_contain_text("needs its API key")
    page.keyboard.type("guess\n")
    expect(page.get_by_role("alert")).to_contain_text("key is wrong")
    page.keyboard.type("secret\n")
    expect(page.locator("#status")).to_contain_text("2 faces in the webcam")


def test_pending_request_hides_previous_results(page):
    page.click("#sample")
    expect(page.locator("#results")).to_be_visible()
    page.route("**/locate*", lambda route: None)
    choose_file(page, "next.jpg", JPEG)
    expect(page.locator("#status")).to_have_text("Processing the photo…")
    expect(page.locator("#results")).to_be_hidden()


@pytest.fixture
def prefixed_url(server, tmp_path):
    """The URL of an nginx reverse proxy that serves only the service, under /eyes/."""
    port = find_free_port()
    location_block = f"location /eyes/ {{ proxy_pass {server.url}/; }}"
    server_block = f"server {{ listen 127.0.0.1:{port}; {location_block} }}"
    config = f"client_body_buffer_size 1m; proxy_max_temp_file_size 0; {server_block}"
    with run_nginx(config, port, tmp_path) as proxy:
        yield f"{proxy.url}/eyes"


def test_page_works_behind_path_prefix(page, prefixed_url):
    page.goto(prefixed_url)
    page.click("#sample")
    expect(page.locator("#command")).to_contain_text(f"{prefixed_url}/locate")


@pytest.mark.parametrize("has_prefix", [False, True])
def test_file_can_be_uploaded_from_docs(page, server, prefixed_url, has_prefix):
    page.goto(f"{prefixed_url if has_prefix else server.url}/docs")
    page.click("[data-path='/locate']")
    page.set_input_files("input[type=file]", IMAGE_DIRECTORY / "astronaut.jpg")
    page.click("button.execute")
    expect(page.locator(".live-responses-table")).to_contain_text("right_eye")


@pytest.mark.parametrize("path", ["/locate", "/batch"])
def test_json_can_be_sent_from_docs(page, server, path):
    page.goto(f"{server.url}/docs")
    page.click(f"[data-path='{path}']")
    for media_type in ("application/json", "multipart/form-data", "application/json"):
        page.select_option(".opblock-section-request-body select.content-type", media_type)
    expect(page.locator("textarea.body-param__text")).to_have_value(re.compile(r'"UDUK'))
    page.click("button.execute")
    expect(page.locator(".live-responses-table")).to_contain_text("model_version")
