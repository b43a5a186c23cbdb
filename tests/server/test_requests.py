"""Request formats, responses and errors, through a real uvicorn."""

import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from PIL import Image

from benchmarks.inputs import encode_image
from eyepoint import Result
from tests.support import JPEG, assert_eyes, encode_with_orientation, open_test_image

BASE64_JPEG = base64.b64encode(JPEG).decode()
# Its length is 1 modulo 3, so that its base64 encoding ends in two padding characters.
PADDED_JPEG = JPEG + bytes(2_000_000 + (1 - len(JPEG) - 2_000_000) % 3)
JSON_HEADERS = {"Content-Type": "application/json"}
MULTIPART_HEADERS = {"Content-Type": "multipart/form-data; boundary=b"}
PART_HEADER = b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'

BODY_FORMATS = {
    "raw": {"content": JPEG},
    "raw, with curl's default content type": {
        "content": JPEG,
        "headers": {"Content-Type": "application/x-www-form-urlencoded"},
    },
    "chunked": {"content": [JPEG[:5], JPEG[5:9], JPEG[9:]]},
    "multipart": {"files": {"anything": ("notes.txt", PADDED_JPEG, "text/plain")}},
    "no filename": {"files": {"photo": (None, PADDED_JPEG)}},
    "with a text field": {"files": {"image": JPEG}, "data": {"user": "7"}},
    "no filename, with a text field": {"files": {"image": (None, JPEG)}, "data": {"user": "7"}},
    "any field name, with text fields": {
        "files": {"photo": (None, JPEG)},
        "data": {"user": "é\r\n", "note": "n" * 100_000, "empty": ""},
    },
    "base64": {"json": {"image": BASE64_JPEG}},
    "line breaks": {
        "json": {"image": base64.encodebytes(PADDED_JPEG).decode().replace("\n", "\r\n")}
    },
    "no padding": {"json": {"image": base64.urlsafe_b64encode(PADDED_JPEG).decode().rstrip("=")}},
    "data URL": {"json": {"image": f"data:image/png;base64,{BASE64_JPEG}"}},
    "byte-order mark": {
        "content": json.dumps({"image": BASE64_JPEG}).encode("utf-8-sig"),
        "headers": JSON_HEADERS,
    },
}


def assert_problem(response, status, code, expected_detail=""):
    problem = response.json()
    assert (response.status_code, problem["status"], problem["code"]) == (status, status, code)
    assert response.headers["content-type"] == "application/problem+json"
    assert response.headers["x-request-id"]
    assert expected_detail in problem["detail"]
    assert "PRIVATE" not in response.text


@pytest.mark.parametrize("body_format", BODY_FORMATS)
def test_every_body_format_gives_the_library_result(http, locator, body_format):
    response = http.post("/locate", **BODY_FORMATS[body_format]).text
    result = Result.model_validate_json(response)
    assert result.model_dump_json() == response
    assert result.faces == locator.locate(JPEG).faces
    assert_eyes(result)


@pytest.mark.parametrize(
    ("route", "request_arguments", "status", "code"),
    [
        ("/locate", {}, 400, "no_image"),
        ("/locate", {"json": {"picture": "PRIVATE"}}, 400, "no_image"),
        ("/locate", {"json": {"image": ""}}, 400, "no_image"),
        ("/locate", {"files": {"image": ("a.jpg", b"")}}, 400, "no_image"),
        ("/batch", {"json": {"images": []}}, 400, "no_image"),
        ("/locate", {"content": b'{"PRIVATE', "headers": JSON_HEADERS}, 400, "malformed_request"),
        ("/locate", {"content": b"[" * 99_999, "headers": JSON_HEADERS}, 400, "malformed_request"),
        ("/locate", {"json": {"image": 5}}, 400, "malformed_request"),
        ("/locate", {"json": {"image": BASE64_JPEG, "method": "ipd"}}, 400, "malformed_request"),
        ("/locate", {"json": {"image": "http://PRIVATE.example/a.jpg"}}, 400, "malformed_request"),
        (
            "/locate",
            {"content": b"PRIVATE", "headers": MULTIPART_HEADERS},
            400,
            "malformed_request",
        ),
        (
            "/locate",
            {"content": PART_HEADER + JPEG, "headers": MULTIPART_HEADERS},
            400,
            "malformed_request",
        ),
        ("/locate", {"files": {"a": JPEG, "b": JPEG}}, 400, "malformed_request"),
        ("/locate", {"files": {"a": (None, JPEG), "b": (None, JPEG)}}, 400, "malformed_request"),
        (
            "/locate",
            {"files": {"a": (None, b"\0"), "user": (None, "7")}},
            415,
            "unsupported_format",
        ),
        (
            "/locate",
            {"files": {"a": (None, BASE64_JPEG), "user": (None, "7")}},
            415,
            "unsupported_format",
        ),
        ("/batch", {"content": JPEG}, 400, "malformed_request"),
        ("/locate", {"content": b"PRIVATE"}, 415, "unsupported_format"),
        ("/locate", {"content": JPEG[:9000]}, 422, "damaged_image"),
        ("/locate", {"files": {"a": JPEG}, "data": {"method": "ipd"}}, 422, "invalid_parameter"),
        ("/locate?min_eye_distance=nan", {"content": JPEG}, 422, "invalid_parameter"),
        ("/locate?max_faces=0", {"content": JPEG}, 422, "invalid_parameter"),
        ("/locate?metod=ipd", {"content": JPEG}, 422, "invalid_parameter"),
        ("/batch?method=ipd&method=zep", {}, 422, "invalid_parameter"),
        ("/nowhere", {}, 404, "not_found"),
        ("/models", {}, 405, "method_not_allowed"),
    ],
)
def test_invalid_requests_get_problems(http, route, request_arguments, status, code):
    assert_problem(http.post(route, **request_arguments), status, code)


@pytest.mark.parametrize("is_multipart", [True, False])
def test_batch_keeps_order_and_a_failure_names_its_file(http, is_multipart):
    files = [
        ("é <b>.jpg", JPEG),
        ("b.txt", b"text"),
        ("cat.jpg", encode_image(open_test_image("cat"))),
    ]
    if is_multipart:
        response = http.post(
            "/batch", files=[("f", file) for file in files] + [("images", (None, JPEG))]
        )
    else:
        images = [{"name": name, "image": base64.b64encode(data).decode()} for name, data in files]
        response = http.post("/batch", json={"images": [*images, BASE64_JPEG]})
    entries = response.json()["results"]
    expected_names = [*dict(files), None]
    assert [(entry["index"], entry["name"]) for entry in entries] == list(enumerate(expected_names))
    face_counts = [entry["result"] and len(entry["result"]["faces"]) for entry in entries]
    assert face_counts == [1, None, 0, 1]
    assert entries[1]["error"]["code"] == "unsupported_format"
    assert "b.txt" in entries[1]["error"]["detail"]


def test_batch_without_filenames_ignores_text_fields_and_keeps_invalid_files(http):
    parts = [("user", b"7"), ("photo", JPEG), ("photo", b"text"), ("other", b"\0"), ("last", JPEG)]
    response = http.post("/batch", files=[(field, (None, content)) for field, content in parts])
    codes = [entry["error"] and entry["error"]["code"] for entry in response.json()["results"]]
    assert codes == [None, "unsupported_format", "unsupported_format", None]


@pytest.mark.parametrize("excess_bytes", [0, 1, 900_000])
@pytest.mark.parametrize("body_format", ["raw", "chunked", "multipart", "base64"])
def test_size_limit_applies_to_the_image_and_not_its_encoding(strict, body_format, excess_bytes):
    image = JPEG.ljust(150_000 + excess_bytes, b"\0")
    request = {
        "raw": {"content": image},
        "chunked": {"content": iter([image])},
        "multipart": {"files": {"image": image}},
        "base64": {"json": {"image": base64.encodebytes(image).decode()}},
    }[body_format]
    response = strict.post("/locate", **request)
    if excess_bytes:
        assert_problem(response, 413, "image_too_large", "150,000 bytes (EYEPOINT_MAX_IMAGE_BYTES)")
    else:
        assert response.status_code == 200


def test_batch_size_and_image_limits_are_enforced(strict):
    def post_batch(*images):
        return strict.post("/batch", files=[("images", image) for image in images])

    assert_problem(post_batch(*[b"x"] * 5), 413, "batch_too_large", "EYEPOINT_MAX_BATCH_IMAGES")
    assert_problem(
        post_batch(bytes(200_001), bytes(200_000)), 413, "batch_too_large", "BATCH_BYTES"
    )
    response = post_batch(bytes(150_001), encode_image(open_test_image().resize((700, 700))), JPEG)
    entries = response.json()["results"]
    codes = [entry["error"] and entry["error"]["code"] for entry in entries]
    assert codes == ["image_too_large", "too_many_pixels", None]


def test_concurrent_results_equal_serial_results(http):
    def locate_faces(index):
        method = ("net", "ipd", "zep")[index % 3]
        return http.post(f"/locate?method={method}", content=JPEG).json()["faces"]

    with ThreadPoolExecutor(64) as pool:
        assert list(pool.map(locate_faces, range(64))) == list(map(locate_faces, range(64)))


def test_health_and_models_routes_describe_the_service(http):
    assert http.get("/health/live").json() == http.get("/health/ready").json() == {"status": "ok"}
    manifest = http.get("/models").json()
    assert manifest["version"] == http.post("/locate", content=JPEG).json()["model_version"]
    assert manifest["models"]["net"]["accuracy"]["bioid"]["faces"] == 1521
    assert "commercial" in manifest["models"]["net"]["terms"]


def test_preview_is_downscaled_stripped_and_authenticated(http, strict_server):
    image = encode_with_orientation(open_test_image().resize((5000, 2500)), 6)
    preview = Image.open(io.BytesIO(http.post("/preview", content=image).content))
    assert (preview.format, preview.size, dict(preview.getexif())) == ("JPEG", (4096, 2048), {})
    assert http.post("/preview", content=JPEG[:5000]).json()["code"] == "damaged_image"
    assert httpx.post(f"{strict_server.url}/preview", content=JPEG).status_code == 401
