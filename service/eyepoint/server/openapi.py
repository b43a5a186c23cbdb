"""The parts of the OpenAPI document that FastAPI cannot infer, as routes parse their own input."""

import json
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic.json_schema import models_json_schema

from eyepoint.errors import ERROR_CLASSES_BY_CODE, ProblemError
from eyepoint.options import AlignQuery, Options
from eyepoint.results import Problem
from eyepoint.server.error_handlers import PROBLEM_MEDIA_TYPE
from eyepoint.server.uploads import BatchRequest, LocateRequest

type JsonObject = dict[str, Any]

CROP_HEADER_DESCRIPTIONS = {
    "X-Eyepoint-Faces": "How many faces the image has.",
    "X-Eyepoint-Transform": "a,b,c,d,e,f: the point (x, y) maps to (ax + by + c, dx + ey + f).",
    "X-Eyepoint-Flaw": "Present if the face's pose or size makes a poor crop: the reason.",
}
_SCHEMA_PREFIX = "#/components/schemas/"
_FILE_SCHEMA = {"type": "string", "format": "binary"}
_EXAMPLES: JsonObject = json.loads((Path(__file__).parent / "examples.json").read_text())
_IMAGE_ERROR_CODES = {"image_too_large", "too_many_pixels", "damaged_image"}


def describe_errors(codes: set[str]) -> JsonObject:
    """Return the OpenAPI responses for the problem codes `codes`, keyed by status."""
    errors = (
        ERROR_CLASSES_BY_CODE.get(code, ProblemError)(_EXAMPLES["details"][code]) for code in codes
    )
    problems = sorted(
        map(Problem.from_error, errors), key=lambda problem: (problem.status, problem.code)
    )
    responses = {}
    for status, group in groupby(problems, lambda problem: problem.status):
        examples = {problem.code: {"value": problem.model_dump()} for problem in group}
        content = {"schema": {"$ref": f"{_SCHEMA_PREFIX}Problem"}, "examples": examples}
        description = ", ".join(example["value"]["title"] for example in examples.values())
        responses[str(status)] = {
            "description": description,
            "content": {PROBLEM_MEDIA_TYPE: content},
        }
    return responses


def extend_document(document: JsonObject) -> JsonObject:
    """Add the request schemas, the security scheme and an example of each 200 response."""
    _, schemas = models_json_schema(
        [(LocateRequest, "validation"), (BatchRequest, "validation")],
        ref_template=_SCHEMA_PREFIX + "{model}",
    )
    document["components"]["schemas"] |= schemas["$defs"]
    document["components"]["securitySchemes"] = {
        "ApiKey": {"type": "http", "scheme": "bearer", "description": "EYEPOINT_API_KEY, if set."}
    }
    for path, operations in document["paths"].items():
        for operation in operations.values():
            for content in operation["responses"]["200"]["content"].values():
                content["example"] = _EXAMPLES["responses"][path]
    return document


def _describe_operation(
    query_type: type[Options], excluded_codes: set[str], *, is_batch: bool = False
) -> JsonObject:
    """Describe an image route, which can return any documented error but `excluded_codes`."""
    field = "images" if is_batch else "image"
    field_schema = {"type": "array", "items": _FILE_SCHEMA} if is_batch else _FILE_SCHEMA
    form = {"type": "object", "properties": {field: field_schema}, "required": [field]}
    model = (BatchRequest if is_batch else LocateRequest).__name__
    content: JsonObject = {
        "multipart/form-data": {
            "schema": {"title": f"{field.title()}Form", **form},
            "example": {field: ["a.jpg", "b.jpg"] if is_batch else "face.jpg"},
        },
        "application/json": {
            "schema": {"$ref": _SCHEMA_PREFIX + model},
            "example": _EXAMPLES[model],
        },
    }
    if not is_batch:
        content["application/octet-stream"] = {"schema": _FILE_SCHEMA, "example": "The image file."}
    parameters = [
        {"name": name, "in": "query", "description": schema["description"]}
        | {"schema": schema.get("anyOf", [schema])[0]}  # A query string cannot express null.
        for name, schema in query_type.model_json_schema()["properties"].items()
    ]
    return {
        "parameters": parameters,
        "requestBody": {"required": True, "content": content},
        "responses": describe_errors(set(_EXAMPLES["details"]) - excluded_codes),
        "security": [{}, {"ApiKey": []}],
    }


LOCATE_OPERATION = _describe_operation(Options, {"batch_too_large", "no_such_face"})
BATCH_OPERATION = _describe_operation(Options, {*_IMAGE_ERROR_CODES, "no_such_face"}, is_batch=True)
ALIGN_OPERATION = _describe_operation(AlignQuery, {"batch_too_large"})
ALIGN_OPERATION["responses"]["200"] = {
    "description": "The crop",
    "content": {name: {"schema": _FILE_SCHEMA} for name in ("image/png", "image/jpeg")},
    "headers": {
        name: {"description": description, "schema": {"type": "string"}}
        for name, description in CROP_HEADER_DESCRIPTIONS.items()
    },
}
