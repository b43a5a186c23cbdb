"""The service's settings. Each is also the environment variable `EYEPOINT_<NAME>`."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from eyepoint import options
from eyepoint.errors import SettingsError
from eyepoint.results import Method
from eyepoint.runtime.cpus import count_usable_cpus

PREFIX = "EYEPOINT_"
METRICS_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
MIN_BODY_BYTES_PER_SECOND = 4096
"""For uploads and responses. A slower transfer could occupy a queue slot for hours."""


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True)

    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=1, le=65535)
    workers: PositiveInt = Field(default_factory=count_usable_cpus)
    # Beyond four threads, contention for the GIL cancels the gain.
    threads: PositiveInt = Field(default_factory=lambda: min(count_usable_cpus(), 4))
    model_store: Path | None = None
    default_method: Method = "net"
    api_key: SecretStr | None = None
    cors_origins: Annotated[list[str], NoDecode] = []
    max_image_bytes: PositiveInt = options.MAX_IMAGE_BYTES
    max_pixels: PositiveInt = options.MAX_PIXELS
    max_search_area: PositiveInt = options.MAX_SEARCH_AREA
    max_batch_bytes: PositiveInt = options.MAX_BATCH_BYTES
    max_batch_images: PositiveInt = options.MAX_BATCH_IMAGES
    queue_requests: PositiveInt = 256
    queue_bytes: PositiveInt = 384 * options.MIB
    pixel_budget: PositiveInt = 32_000_000
    body_timeout: PositiveFloat = 15.0
    max_streams: PositiveInt = 64
    max_message_bytes: PositiveInt = 16 * options.MIB
    stream_idle_timeout: PositiveFloat = 30.0
    worker_timeout: PositiveInt = 10
    # Both are below the 60 s timeouts of the client, nginx and the deployment files.
    request_timeout: PositiveFloat = 50.0
    shutdown_grace: float = Field(default=25.0, ge=0)

    @field_validator("api_key")
    @classmethod
    def _strip_api_key(cls, key: SecretStr | None) -> SecretStr | None:
        """A key read from a file often ends in a line break, which no header can carry."""
        if key is None:
            return None
        if not (trimmed := key.get_secret_value().strip()) or not trimmed.isprintable():
            raise ValueError("it is blank, or holds a control character")
        return SecretStr(trimmed)

    @field_validator("cors_origins", mode="before")
    @classmethod
    def _split_origins(cls, value: str | list[str]) -> list[str]:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @classmethod
    def from_environment(cls) -> Self:
        try:
            return cls()
        except ValidationError as error:
            causes = (f"{PREFIX}{str(e['loc'][0]).upper()}: {e['msg']}." for e in error.errors())
            raise SettingsError(" ".join(causes)) from None
