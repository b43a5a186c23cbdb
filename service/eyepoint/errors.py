"""The exception hierarchy that the library, the service and the client share."""

from typing import ClassVar


class EyepointError(Exception):
    """The base class of eyepoint's exceptions. Their messages are safe to show to a client."""


class ModelStoreError(EyepointError):
    """The model store is missing, is corrupt, or has a newer format than this version reads."""


class SettingsError(EyepointError):
    """A setting has an invalid value."""


class DatasetError(EyepointError):
    """A dataset of labeled faces is invalid or cannot be read."""


class VideoError(EyepointError):
    """A video or a camera cannot be read, or the annotated video cannot be written."""


class DamagedVideoError(VideoError):
    """A video is truncated or corrupt. This is raised after its decodable frames are yielded."""


class TransportError(EyepointError):
    """The client received no valid response from the service."""


class ProblemError(EyepointError):
    """An error that the service reports as an RFC 9457 problem, with a status and a stable code."""

    status: ClassVar[int] = 500
    code: ClassVar[str] = "internal"
    title: ClassVar[str] = "Internal error"


class NoImageError(ProblemError):
    status = 400
    code = "no_image"
    title = "No image"


class MalformedRequestError(ProblemError):
    status = 400
    code = "malformed_request"
    title = "Malformed request"


class UnauthorizedError(ProblemError):
    status = 401
    code = "unauthorized"
    title = "Unauthorized"


class ForbiddenOriginError(ProblemError):
    status = 403
    code = "forbidden_origin"
    title = "Forbidden origin"


class NotFoundError(ProblemError):
    status = 404
    code = "not_found"
    title = "Not found"


class MethodNotAllowedError(ProblemError):
    status = 405
    code = "method_not_allowed"
    title = "Method not allowed"


class BodyTimeoutError(ProblemError):
    status = 408
    code = "body_timeout"
    title = "Body timeout"


class ImageTooLargeError(ProblemError):
    status = 413
    code = "image_too_large"
    title = "Image too large"


class TooManyPixelsError(ProblemError):
    status = 413
    code = "too_many_pixels"
    title = "Too many pixels"


class BatchTooLargeError(ProblemError):
    status = 413
    code = "batch_too_large"
    title = "Batch too large"


class UnsupportedFormatError(ProblemError):
    status = 415
    code = "unsupported_format"
    title = "Unsupported format"


class DamagedImageError(ProblemError):
    status = 422
    code = "damaged_image"
    title = "Damaged image"


class InvalidParameterError(ProblemError):
    status = 422
    code = "invalid_parameter"
    title = "Invalid parameter"


class MethodUnavailableError(ProblemError):
    status = 422
    code = "method_unavailable"
    title = "Method unavailable"


class NoSuchFaceError(ProblemError):
    status = 422
    code = "no_such_face"
    title = "No such face"


class UpgradeRequiredError(ProblemError):
    status = 426
    code = "upgrade_required"
    title = "Upgrade required"


class OverloadedError(ProblemError):
    status = 429
    code = "overloaded"
    title = "Overloaded"


class HeadersTooLargeError(ProblemError):
    status = 431
    code = "headers_too_large"
    title = "Headers too large"


class StoppedError(ProblemError):
    """Processing was canceled for a reason that is unrelated to the image."""


class AbandonedError(StoppedError):
    """The client disconnected, so this appears only in the log. Status 499 follows nginx."""

    status = 499
    code = "abandoned"
    title = "Abandoned"


class NotReadyError(StoppedError):
    status = 503
    code = "not_ready"
    title = "Not ready"


class DeadlineError(StoppedError):
    status = 504
    code = "deadline_exceeded"
    title = "Deadline exceeded"


ERROR_CLASSES_BY_CODE = {
    error_class.code: error_class
    for error_class in (*ProblemError.__subclasses__(), *StoppedError.__subclasses__())
    if error_class is not StoppedError
}
