"""The pixel budget bounds how many pixels are decoded concurrently."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from benchmarks.inputs import encode_image, load_test_image
from benchmarks.processes import run_service

THREAD_COUNT = 8
SIDE_PIXELS = 3000
PIXEL_COUNT = SIDE_PIXELS * SIDE_PIXELS


def get_peak_memory_bytes(worker):
    lines = Path(f"/proc/{worker.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def create_image(width):
    return encode_image(
        load_test_image("astronaut", width, SIDE_PIXELS, noise_std=0), "WEBP", method=0, quality=20
    )


def measure_peak_growth(pixel_budget, images):
    """Post each image concurrently on every thread. Return the growth of the peak after each."""
    with (
        run_service(threads=THREAD_COUNT, pixel_budget=pixel_budget) as server,
        httpx.Client(base_url=server.url, timeout=120) as client,
        ThreadPoolExecutor(THREAD_COUNT) as pool,
    ):

        def count_faces(image):
            return len(client.post("/locate", content=image).json()["faces"])

        (worker,) = server.list_workers()
        initial_bytes = get_peak_memory_bytes(worker)
        growth_bytes = []
        for image in images:
            assert list(pool.map(count_faces, [image] * THREAD_COUNT)) == [1] * THREAD_COUNT
            growth_bytes.append(get_peak_memory_bytes(worker) - initial_bytes)
        return growth_bytes


def test_images_at_or_over_the_budget_run_serially():
    image = create_image(SIDE_PIXELS)
    (parallel_bytes,) = measure_peak_growth(THREAD_COUNT * PIXEL_COUNT, [image])
    at_budget_bytes, over_budget_bytes = measure_peak_growth(
        PIXEL_COUNT, [image, create_image(SIDE_PIXELS + 1)]
    )
    assert at_budget_bytes < parallel_bytes / 2
    assert over_budget_bytes < parallel_bytes / 2
