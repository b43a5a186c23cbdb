"""The objects that all requests to one application share."""

from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from starlette.requests import HTTPConnection

from eyepoint.errors import NotReadyError
from eyepoint.pipeline.image_pipeline import Pipeline, PipelineConfig
from eyepoint.server.admission import Budget, RequestCanceller
from eyepoint.server.executor import ImageExecutor
from eyepoint.server.inference import InferenceService
from eyepoint.server.metrics import Metrics
from eyepoint.server.settings import Settings


class ServiceState:
    def __init__(self, settings: Settings) -> None:
        """Load and warm up the models. Closing `resources` stops the threads."""
        self.settings, self.resources = settings, ExitStack()
        config = PipelineConfig(
            settings.default_method, settings.max_pixels, settings.max_search_area, settings.threads
        )
        self.pipeline = Pipeline.load(settings.model_store, config)
        self.resources.enter_context(self.pipeline)
        self.metrics = Metrics(settings, self.pipeline)
        directory = self.metrics.directory or self.resources.enter_context(TemporaryDirectory())
        self.executor = ImageExecutor(settings, Path(directory))
        self.resources.enter_context(closing(self.executor))
        self.inference = InferenceService(self.pipeline, self.executor, self.metrics)
        self.canceller = RequestCanceller(settings.request_timeout)
        self.byte_budget = Budget(settings.queue_bytes, "bytes (EYEPOINT_QUEUE_BYTES)")
        self.request_budget = Budget(settings.queue_requests, "requests (EYEPOINT_QUEUE_REQUESTS)")
        self.request_budget.on_change = partial(self.metrics.adjust_gauge, "queue_depth")
        self.stream_budget = Budget(settings.max_streams, "streams (EYEPOINT_MAX_STREAMS)")
        self.stream_budget.on_change = partial(self.metrics.adjust_gauge, "streams_open")
        # Streams that have not sent their key yet cannot lock out those that have.
        self.login_budget = Budget(settings.max_streams, "streams (EYEPOINT_MAX_STREAMS)")


def get_state(connection: HTTPConnection) -> ServiceState:
    """Return the application's state, or raise `NotReadyError` after the shutdown grace."""
    state: ServiceState = connection.app.state.service
    if state.canceller.is_closed:
        raise NotReadyError("The service is starting or stopping.")
    return state
