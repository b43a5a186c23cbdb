"""The operations behind the image routes. `_run_pipeline` is their only path to the pipeline."""

import asyncio
import io
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from eyepoint.aligning import Aligner, encode_crop
from eyepoint.decoding import ImageFile
from eyepoint.errors import DeadlineError, NoSuchFaceError
from eyepoint.options import AlignQuery, Options
from eyepoint.pipeline.image_pipeline import Pipeline, compute_requested_area
from eyepoint.pipeline.timing import StageTimer
from eyepoint.pipeline.video_pipeline import VideoPipeline
from eyepoint.results import BatchEntry, BatchResult, BatchTiming, Problem, Result
from eyepoint.runtime.cancellation import CancellationToken
from eyepoint.server.error_handlers import translate_error
from eyepoint.server.executor import ImageExecutor, ImageTask
from eyepoint.server.metrics import Metrics
from eyepoint.server.uploads import RequestBody

_MAX_PREVIEW_SIDE = 4096
_COLOR_MEMORY_FACTOR = 4  # The memory cost of a color pixel, relative to a gray one.


@dataclass
class InferenceRequest:
    """An admitted request whose body has been read. A stream's frame has a `video`."""

    body: RequestBody
    options: Options
    token: CancellationToken
    video: VideoPipeline | None = None
    frame_time: float = 0.0


class InferenceResponse(Response):
    """A response that keeps its `resources` until the socket has taken its body."""

    resources: ExitStack

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.resources:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": self.body, "more_body": True})
            # The server applies backpressure before a message, so this waits for the body above.
            await send({"type": "http.response.body"})


class InferenceService:
    def __init__(self, pipeline: Pipeline, executor: ImageExecutor, metrics: Metrics) -> None:
        self._pipeline, self._executor, self._metrics = pipeline, executor, metrics

    async def locate_image(self, request: InferenceRequest) -> InferenceResponse:
        return await self._run_pipeline(
            request, request.body.extract_image, lambda _, result: _build_json_response(result)
        )

    async def locate_batch(self, request: InferenceRequest) -> InferenceResponse:
        """Process every upload. At the deadline, only the unfinished entries get an error."""
        start_time = perf_counter()
        uploads = await self._executor.run_function(request.token, request.body.extract_uploads)
        entries = [BatchEntry(index=i, name=upload.name) for i, upload in enumerate(uploads)]
        pending = zip(entries, uploads, strict=True)

        async def process_pending_entries() -> None:
            for entry, upload in pending:
                try:
                    entry.result = await self._run_pipeline(
                        request,
                        partial(request.body.decode_upload, upload),
                        lambda _, result: result,
                    )
                except Exception as error:
                    entry.error = Problem.from_error(translate_error(error))
                    if entry.name is not None:
                        prefix = f"{entry.name:.255}, image {entry.index}: "
                        entry.error.detail = prefix + entry.error.detail

        # Each coroutine submits one image at a time, so a batch cannot starve other requests.
        concurrency = self._executor.thread_count + 1
        await asyncio.gather(*(process_pending_entries() for _ in range(concurrency)))
        if not isinstance(request.token.reason, DeadlineError):
            request.token.raise_if_cancelled()
        timing = BatchTiming(total=round((perf_counter() - start_time) * 1000, 3))
        serialize = partial(_build_json_response, BatchResult(results=entries, timing_ms=timing))
        return await self._executor.run_function(CancellationToken(), serialize)

    async def align_face(self, request: InferenceRequest) -> InferenceResponse:
        query = request.options
        assert isinstance(query, AlignQuery)
        aligner = Aligner(query.preset, query.size)

        def build_crop_response(
            file: ImageFile, result: Result
        ) -> InferenceResponse | NoSuchFaceError:
            """Return the error, because raising it would count a valid image as rejected."""
            if query.face >= (face_count := len(result.faces)):
                detail = f"Faces found: {face_count}, counted from 0."
                return NoSuchFaceError(f"{detail} There is no face {query.face}.")
            face = result.faces[query.face]
            transform = ",".join(map(str, aligner.transform(face)))
            headers = {"X-Eyepoint-Faces": str(face_count), "X-Eyepoint-Transform": transform}
            if flaw := aligner.flaw(face):
                headers["X-Eyepoint-Flaw"] = flaw
            content = encode_crop(next(aligner.iter_file_crops(file, [face])), query.format)
            return InferenceResponse(content, headers=headers, media_type=f"image/{query.format}")

        outcome = await self._run_pipeline(
            request, request.body.extract_image, build_crop_response, aligner.size**2
        )
        if isinstance(outcome, NoSuchFaceError):
            raise outcome
        return outcome

    async def render_preview(self, request: InferenceRequest) -> InferenceResponse:
        """Return the image as the pipeline sees it: upright, opaque, 8-bit and without metadata."""

        def encode_preview(file: ImageFile) -> InferenceResponse:
            file.decode_preview(_MAX_PREVIEW_SIDE).save(buffer := io.BytesIO(), "JPEG", quality=90)
            return InferenceResponse(buffer.getvalue(), media_type="image/jpeg")

        def create_task() -> ImageTask[InferenceResponse]:
            file = self._pipeline.open_file(request.body.extract_image(), request.options)
            return ImageTask(
                partial(encode_preview, file), _COLOR_MEMORY_FACTOR * file.memory_cost_pixels
            )

        return await self._executor.run_task(request.token, create_task)

    async def _run_pipeline[T](
        self,
        request: InferenceRequest,
        read_image: Callable[[], bytes],
        build_output: Callable[[ImageFile, Result], T],
        crop_pixels: int = 0,
    ) -> T:
        """Run `read_image`, the pipeline and `build_output` on a thread, and record the metrics.

        `crop_pixels` is the size of the color crop that `build_output` makes, if any.
        """
        pipeline, options, timer = self._pipeline, request.options, StageTimer()

        def create_task() -> ImageTask[tuple[Result, T]]:
            timer.record_stage("queue")
            file = pipeline.open_file(read_image(), options)
            timer.record_stage("decode")
            cost = (
                _COLOR_MEMORY_FACTOR * (file.memory_cost_pixels + crop_pixels)
                if crop_pixels
                else file.memory_cost_pixels
            )
            search_area = compute_requested_area(file.width, file.height, options)
            return ImageTask(partial(process_file, file), cost, search_area)

        def process_file(file: ImageFile) -> tuple[Result, T]:
            timer.record_stage("queue")
            if crop_pixels:
                file.cache_color_pixels()
            result: Result
            if request.video:
                result = request.video.process_frame(file, request.frame_time, timer)
            else:
                result = pipeline.process_image(file, options, timer)
            return result, build_output(file, result)

        try:
            result, output = await self._executor.run_task(request.token, create_task)
        except Exception as error:
            self._metrics.record_failure(pipeline.resolve_method(options), error)
            raise
        # The callback runs after the response has been written, so it adds no latency.
        asyncio.get_running_loop().call_soon(self._metrics.record_result, result)
        return output


def _build_json_response(result: Result | BatchResult) -> InferenceResponse:
    return InferenceResponse(to_json(result), media_type="application/json")
