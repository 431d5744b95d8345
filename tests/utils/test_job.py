import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.strategies import json_values
from utils import JobInput, jsonio
from utils.errors import InvalidRequest

HI = [{"role": "user", "content": "Hi"}]
CHAT = "/v1/chat/completions"


@pytest.mark.parametrize(
    ("given_input", "expected"),
    [
        ({"prompt": "Hi"}, ("Hi", False, None, None)),
        ({"prompt": HI, "stream": True}, (HI, True, None, None)),
        ({"prompt": "ignored", "messages": HI}, (HI, False, None, None)),
        ({"prompt": "Hi", "apply_chat_template": True}, (HI, False, None, None)),
        ({"prompt": "Hi", "stream": "false"}, ("Hi", False, None, None)),
        ({"prompt": "Hi", "sampling_params": {"stream": True}}, ("Hi", True, None, None)),
        ({"openai_route": "/v1/models"}, (None, False, "/v1/models", None)),
        ({"openai_input": {"stream": True}}, (None, True, CHAT, {"stream": True})),
        ({"route": "/tokenize", "body": {"a": 1}, "method": "post"}, (None, False, "/tokenize", {"a": 1})),
    ],
)
def test_shapes(given_input, expected):
    job = JobInput(given_input)
    assert (job.llm_input, job.stream, job.openai_route, job.openai_input) == expected


def test_parameters_count_at_both_levels_and_the_nested_ones_win():
    job = JobInput(
        {"prompt": "Hi", "top_k": 1, "seed": 2, "sampling_params": {"seed": 3}, "max_batch_size": 4}
    )
    assert job.params == {"top_k": 1, "seed": 3}


@pytest.mark.parametrize(
    ("given_input", "field"),
    [
        ({"prompt": {"a": 1}}, "prompt"),
        ({"prompt": 7}, "prompt"),
        ({"messages": []}, "messages"),
        ({"prompt": "Hi", "samplingParams": {"max_tokens": 1}}, "samplingParams"),
        ({"prompt": "Hi", "Apply_Chat_Template": True}, "Apply_Chat_Template"),
        ({"prompt": "Hi", "stream": "maybe"}, "stream"),
        ({"openai_route": CHAT, "openai_input": {"stream": "yes"}}, "stream"),
        ({"prompt": "Hi", "sampling_params": []}, "sampling_params"),
        ({"prompt": "Hi", "max_batch_size": 0}, "max_batch_size"),
        ({"openai_route": 1}, "openai_route"),
        ({"openai_route": CHAT, "openai_input": "text"}, "openai_input"),
        ({"route": CHAT, "method": "DELETE"}, "method"),
        ({"body": {"messages": HI}}, "route"),
        (None, "input"),
        ("Hi", "input"),
    ],
)
def test_a_wrong_input_names_its_field(given_input, field):
    with pytest.raises(InvalidRequest, match=f"`{field}`") as raised:
        JobInput(given_input)
    assert raised.value.param == field


@pytest.mark.parametrize(
    ("name", "items"), [("messages", [*HI, "Hi"]), ("prompt", [*HI, "Hi"]), ("prompt", ["Hi", None])]
)
def test_a_wrong_item_is_named(name, items):
    with pytest.raises(InvalidRequest, match=rf"`{name}\[1\]`") as raised:
        JobInput({name: items})
    assert raised.value.param == name


def test_the_users_text_is_found_in_a_bare_part():
    items = [*HI, {"type": "input_text", "text": "A refund"}]
    assert JobInput({"route": "/v1/responses", "body": {"input": items}}).text == "A refund"


def test_a_bottomless_job_is_refused_and_its_neighbours_survive():
    batch = jsonio.loads(b'[{"x":' + b"[" * 200_000 + b"]" * 200_000 + b'},{"prompt":"[[\\"{"}]')
    with pytest.raises(InvalidRequest, match="100 levels"):
        JobInput(batch[0])
    assert JobInput(batch[1]).llm_input == '[["{'


KEYS = "prompt messages stream sampling_params apply_chat_template max_batch_size openai_route openai_input"


@given(st.dictionaries(st.sampled_from([*KEYS.split(), "route", "body", "method", "x"]), json_values))
def test_any_json_is_accepted_or_refused_by_a_field_name(given_input):
    try:
        job = JobInput(given_input)
    except InvalidRequest as error:
        assert error.param in {*given_input, "route", "stream"}
    else:
        assert isinstance(job.stream, bool)
        assert "x" not in given_input or "x" in job.params


@given(json_values)
def test_json_survives_a_round_trip(value):
    assert jsonio.loads(jsonio.dumps(value)) == value


def test_json_that_orjson_refuses_still_passes():
    assert jsonio.loads(b'"\\ud83d"') == "\ud83d"
    assert jsonio.dumps(["\ud83d", 2**70]) == b'["\\ud83d",1180591620717411303424]'


def test_changing_one_job_input_leaves_another_of_the_same_job_alone():
    given_input = {"openai_route": CHAT, "openai_input": {"max_tokens": 1}}
    JobInput(given_input).openai_input["max_tokens"] = 2
    assert JobInput(given_input).openai_input == {"max_tokens": 1}
