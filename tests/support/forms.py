"""One question in every form that a caller may send it."""

from stoker.testing import Result

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def routed(text, stream, limit=24):
    """Each route that writes text -> its body."""
    turns, common = [{"role": "user", "content": text}], {"stream": stream, "temperature": 0}
    parts = [{"role": "user", "content": [{"type": "text", "text": text}]}]
    return {
        CHAT: {"messages": turns, "max_tokens": limit, **common},
        COMPLETIONS: {"prompt": text, "max_tokens": limit, **common},
        "/v1/messages": {"messages": parts, "max_tokens": limit, **common},
        "/v1/responses": {"input": text, "max_output_tokens": limit, **common},
        "/generate_stream" if stream else "/": {"inputs": text, "parameters": {"max_new_tokens": limit}},
        "/generate": {"prompt": text, "max_tokens": limit, **common},
    }


def jobs(text, stream, limit=24):
    """A name for each form -> a job's input."""
    bodies = routed(text, stream, limit)
    plain = {"messages": bodies[CHAT], "prompt": bodies[COMPLETIONS]}
    return {route: {"route": route, "body": body} for route, body in bodies.items()} | plain


FORMS = [(form, stream) for stream in (False, True) for form in jobs("", stream)]


def text_of(outputs):
    return Result(outputs, None, None).text
