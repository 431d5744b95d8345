"""A unit test of a handler, which needs no model: `pytest examples/test_redact.py`."""

from examples.redact import handler
from stoker.testing import ScriptedEngine


def test_a_number_is_redacted_across_chunks():
    engine = ScriptedEngine(["Call 55", "5-01", "99 today."])
    result = engine.run(handler, {"messages": [{"role": "user", "content": "Your number?"}], "stream": True})
    assert result.text == "Call [number] today."
    assert engine.requests[0]["messages"][-1]["content"] == "Your number?"
