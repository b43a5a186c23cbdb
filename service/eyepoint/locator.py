"""`Locator`, the library's entry point for still images."""

import os
from typing import Self

from eyepoint.inputs import Channels, Image
from eyepoint.models.manifest import Manifest
from eyepoint.options import MAX_PIXELS, MAX_SEARCH_AREA, Options
from eyepoint.pipeline.image_pipeline import Pipeline, PipelineConfig
from eyepoint.results import Method, Result


class Locator:
    """Finds faces and their pupils. Create one, and share it between threads or processes."""

    def __init__(
        self,
        model_store: str | os.PathLike[str] | None = None,
        *,
        default_method: Method = "net",
        max_pixels: int = MAX_PIXELS,
        max_search_area: int = MAX_SEARCH_AREA,
        threads: int | None = None,
    ) -> None:
        """Load, validate and warm up every model in `model_store`, or else the bundled models.

        `threads` is the size of the thread pool on which `ipd` and `zep` search for eyes.
        """
        config = PipelineConfig(default_method, max_pixels, max_search_area, threads)
        self._pipeline = Pipeline.load(model_store, config)

    @property
    def default_method(self) -> Method:
        return self._pipeline.config.default_method

    @property
    def manifest(self) -> Manifest:
        """The description of each loaded model."""
        return self._pipeline.manifest

    @property
    def model_version(self) -> str:
        """The hash of the loaded weights and thresholds, which every result carries."""
        return self._pipeline.model_version

    def locate(
        self,
        image: Image,
        *,
        method: Method | None = None,
        max_faces: int = 100,
        min_eye_distance: float | None = None,
        channels: Channels | None = None,
    ) -> Result:
        """Return the faces in `image`: a file's bytes, a path, or an array.

        A color array needs `channels`, "rgb" or "bgr". `min_eye_distance` is in pixels.
        """
        options = Options.parse_values(
            {"method": method, "max_faces": max_faces, "min_eye_distance": min_eye_distance}
        )
        return self._pipeline.locate_image(image, options, channels)

    def close(self) -> None:
        """Stop the thread pool."""
        self._pipeline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def get_pipeline(locator: Locator) -> Pipeline:
    """Return the pipeline behind `locator`. For use inside eyepoint only."""
    return locator._pipeline  # noqa: SLF001
