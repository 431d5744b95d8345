"""The one form that every refusal of the local queue takes."""

from aiohttp import web
from aiohttp.typedefs import Handler

from stoker.web.bodies import json_reply
from utils.errors import InvalidRequest, StokerError


@web.middleware
async def refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    headers = {}
    try:
        return await handler(request)
    except web.HTTPMethodNotAllowed as wrong:
        allowed = ", ".join(sorted(wrong.allowed_methods))
        headers["Allow"] = allowed
        error: StokerError = InvalidRequest(f"This route takes {allowed}, not {wrong.method}.", status=405)
    except web.HTTPNotFound:
        message = "There is no such route. Try POST /runsync, or /openai/v1 as an OpenAI client's base URL."
        error = InvalidRequest(message, status=404, type="route_not_found")
    except StokerError as raised:
        error = raised
    return json_reply({"error": error.details()}, error.status, headers)
