"""The routes, and the query parsing that they share."""

from starlette.requests import HTTPConnection

from eyepoint.errors import InvalidParameterError
from eyepoint.options import Options
from eyepoint.server.logging import current_log_entry
from eyepoint.server.state import get_state


def parse_options(connection: HTTPConnection, query_type: type[Options] = Options) -> Options:
    """Validate the query against `query_type` and the model store, and log the method."""
    parameters = connection.query_params
    if len(parameters.multi_items()) > len(parameters):
        raise InvalidParameterError("A query parameter is given twice.")
    options = query_type.parse_values(dict(parameters))
    current_log_entry.get().method = get_state(connection).pipeline.resolve_method(options)
    return options
