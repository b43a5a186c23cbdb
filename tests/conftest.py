import httpx
import pytest
from hypothesis import HealthCheck, settings

from benchmarks.processes import run_service
from eyepoint import Locator
from eyepoint.locator import get_pipeline

pytest.register_assert_rewrite("tests.support")
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that none of them runs alone at the end."""
    names = [
        "accuracy",
        "pipeline",
        "fine_tuning",
        "loop",
        "workers",
        "page",
        "deployment",
        "isolation",
    ]
    ranks = {f"test_{name}.py": rank for rank, name in enumerate(names)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


@pytest.fixture(scope="session")
def locator():
    with Locator() as locator:
        yield locator


@pytest.fixture(scope="session")
def pipeline(locator):
    return get_pipeline(locator)


@pytest.fixture(scope="session")
def server():
    with run_service() as server:
        yield server


@pytest.fixture(scope="session")
def http(server):
    with httpx.Client(base_url=server.url, timeout=60) as client:
        yield client


@pytest.fixture(scope="session")
def strict_server():
    """A service with small limits and an API key."""
    limits = {"max_image_bytes": 150_000, "max_batch_bytes": 400_000, "max_batch_images": 4}
    with run_service(
        **limits,
        max_pixels=400_000,
        api_key="secret",
        body_timeout=1,
        cors_origins="https://app.example",
    ) as server:
        yield server


@pytest.fixture(scope="session")
def strict(strict_server):
    headers = {"Authorization": "Bearer secret"}
    with httpx.Client(base_url=strict_server.url, headers=headers, timeout=60) as client:
        yield client
