"""The COCO keypoints JSON schema, and a writer that exports predictions to labeling tools."""

from pydantic import BaseModel, FiniteFloat

from eyepoint.results import Eye, Face, Point, Result

# The values of the visibility flag, which follows the x and y of each keypoint.
UNLABELED = 0
OCCLUDED = 1
SEEN = 2

_KEYPOINT_NAMES = ["right_eye", "left_eye", "nose", "mouth_right", "mouth_left"]
_SKELETON = [(1, 2), (1, 3), (2, 3), (3, 4), (3, 5), (4, 5)]  # One-based keypoint indices.
_FACE_CATEGORY_ID = 1
_Id = int | str


class CocoImage(BaseModel):
    id: _Id
    file_name: str
    width: int | None = None
    height: int | None = None


class Category(BaseModel):
    id: _Id
    name: str = ""
    supercategory: str | None = None
    keypoints: list[str] = []
    skeleton: list[tuple[int, int]] = []


class Annotation(BaseModel):
    id: _Id
    image_id: _Id
    category_id: _Id
    keypoints: list[int | FiniteFloat] = []
    """A flat list of x, y and visibility for each keypoint of the category."""
    num_keypoints: int = 0
    bbox: list[FiniteFloat] = []
    area: float = 0
    iscrowd: int = 0
    segmentation: object = []
    attributes: dict[str, object] = {}


class Document(BaseModel):
    info: object = {"description": "Faces, model-labelled by eyepoint."}
    licenses: object = []
    images: list[CocoImage]
    categories: list[Category]
    annotations: list[Annotation]


class CocoWriter:
    """Accumulates results in `document`. Image and annotation IDs start at 1."""

    def __init__(self) -> None:
        face_category = Category(
            id=_FACE_CATEGORY_ID,
            name="face",
            supercategory="",
            keypoints=_KEYPOINT_NAMES,
            skeleton=_SKELETON,
        )
        self.document = Document(images=[], categories=[face_category], annotations=[])

    def add_result(self, file_name: str, result: Result) -> None:
        image_id = len(self.document.images) + 1
        self.document.images.append(
            CocoImage(id=image_id, file_name=file_name, width=result.width, height=result.height)
        )
        for face in result.faces:
            annotation_id = len(self.document.annotations) + 1
            self.document.annotations.append(
                _build_annotation(face, annotation_id, image_id, result)
            )


def _build_annotation(face: Face, annotation_id: int, image_id: int, result: Result) -> Annotation:
    # The box is clipped to the image, because labeling tools reject boxes that extend outside it.
    left = max(face.box.x, 0)
    top = max(face.box.y, 0)
    right = min(face.box.x + face.box.width, result.width)
    bottom = min(face.box.y + face.box.height, result.height)
    width = round(max(right - left, 0), 1)
    height = round(max(bottom - top, 0), 1)
    keypoints = [_build_keypoint(getattr(face, name), result) for name in _KEYPOINT_NAMES]
    return Annotation(
        id=annotation_id,
        image_id=image_id,
        category_id=_FACE_CATEGORY_ID,
        keypoints=[value for keypoint in keypoints for value in keypoint],
        num_keypoints=sum(visibility != UNLABELED for _, _, visibility in keypoints),
        bbox=[left, top, width, height],
        area=round(width * height, 1),
    )


def _build_keypoint(point: Point | None, result: Result) -> tuple[float, float, int]:
    """Return (x, y, visibility). A point that is missing or outside the image is unlabeled."""
    if point is None or not (0 <= point.x <= result.width and 0 <= point.y <= result.height):
        return 0, 0, UNLABELED
    is_occluded = isinstance(point, Eye) and point.state in ("sunglasses", "hidden")
    return point.x, point.y, OCCLUDED if is_occluded else SEEN
