"""Chat and completions: limits, sampling, and the shape of what comes back."""

from tests.system.conformance.rig import (
    SERVED,
    call,
    chat,
    complete,
    events,
    failure,
    finish,
    joined,
    outputs,
    text,
)
from tests.system.conformance.table import feature
from utils.routes import COMPLETIONS

PROMPT_TOKENS = 36  # the question in the demo model's own template, which adds a system message
COUNTING, COUNTING_TOKENS = "1, 2, 3, 4,", 11
COUNTING_IDS = [33, 28, 216, 34, 28, 216, 35, 28, 216, 36, 28]
REFRAIN = "red fish blue fish " * 5


@feature("Chat, in the model's own template")
async def own_template():
    for how in (call, joined):
        reply = await chat(how)
        assert (reply["object"], reply["model"]) == ("chat.completion", SERVED)
        assert reply["choices"][0]["message"]["role"] == "assistant"
        assert text(reply) == "The capital of France is Paris."
        assert reply["usage"]["prompt_tokens"] == PROMPT_TOKENS
    parts = [{"role": "user", "content": [{"type": "text", "text": "Name the capital of France."}]}]
    assert (await chat(messages=parts, max_tokens=1))["usage"]["prompt_tokens"] == PROMPT_TOKENS


@feature("Completions, with no template")
async def raw_completions():
    for how in (call, joined):
        reply = await complete(how)
        assert (reply["object"], reply["model"], text(reply)) == ("text_completion", SERVED, " 5, 6,")
        assert reply["usage"]["prompt_tokens"] == COUNTING_TOKENS


@feature("Finish reasons `stop` and `length`")
async def finish_reasons():
    for how in (call, joined):
        assert finish(await chat(how)) == "stop"
        assert finish(await chat(how, max_tokens=2)) == finish(await complete(how)) == "length"


@feature("Usage; in a stream last, alone and on request")
async def usage():
    expected = {"prompt_tokens": COUNTING_TOKENS, "completion_tokens": 6, "total_tokens": COUNTING_TOKENS + 6}
    assert expected.items() <= (await complete())["usage"].items()
    for job in (chat, complete):
        *chunks, last = await job(events, max_tokens=3, stream_options={"include_usage": True})
        assert last["choices"] == [] and last["usage"]["completion_tokens"] == 3
        assert {chunk["id"] for chunk in chunks} == {last["id"]}
        assert not any(chunk.get("usage") for chunk in [*chunks, *await job(events, max_tokens=3)])


@feature("`max_tokens`, `max_completion_tokens`")
async def token_limits():
    for job in (chat, complete):
        reply = await job(max_tokens=None, max_completion_tokens=3)
        assert reply["usage"]["completion_tokens"] == 3
        assert (await failure(job(max_tokens=0))).param == "max_tokens"
    assert finish(await chat(max_tokens=-1)) == "stop"


@feature("`stop`, as a string or a list")
async def stop():
    for how, value in ((call, "6"), (joined, "6"), (call, ["never", "6"])):
        reply = await complete(how, stop=value)
        assert (text(reply), finish(reply)) == (" 5, ", "stop")
    assert text(await chat(stop=" is")) == "The capital of France"


@feature("`n`", "n")
async def several_choices():
    for how in (call, joined):
        reply = await complete(how, n=3, max_tokens=3)  # more than the slots, and at temperature 0
        assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2]
        assert {text(reply, index) for index in range(3)} == {" 5,"}
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (COUNTING_TOKENS, 9)
    reply = await complete(prompt="My favourite", n=2, temperature=2, seed=1)
    assert text(reply, 0) != text(reply, 1)
    assert len((await chat(n=2, max_tokens=1))["choices"]) == 2


@feature("`prompt` as a list of strings", "prompt")
async def several_prompts():
    for how in (call, joined):
        reply = await complete(how, prompt=[COUNTING, "2, 3, 4, 5,"], max_tokens=3)
        assert [text(reply, 0), text(reply, 1)] == [" 5,", " 6,"]
        assert reply["usage"]["prompt_tokens"] == 2 * COUNTING_TOKENS
        assert reply["usage"]["completion_tokens"] == 6


@feature("`prompt` as token ids", "prompt")
async def token_ids():
    assert text(await complete(prompt=COUNTING_IDS)) == " 5, 6,"


@feature("`seed`", "seed")
async def seed():
    one, again, other = [
        text(await complete(prompt="My favourite", temperature=2, seed=seed)) for seed in (7, 7, 8)
    ]
    assert one == again != other


@feature("`top_k`, `top_p`, `min_p`")
async def truncated_sampling():
    hot = {"temperature": 2, "seed": 3, "prompt": "My favourite", "top_k": 100, "top_p": 1, "min_p": 0}
    greedy = text(await complete(prompt=hot["prompt"], max_tokens=4))
    assert text(await complete(**hot, max_tokens=4)) != greedy
    for narrow in ({"top_k": 1}, {"top_p": 0.0001}, {"min_p": 1.0}):
        assert text(await complete(**hot | narrow, max_tokens=4)) == greedy, narrow


@feature("`repetition_penalty`, also as `repeat_penalty`", "repetition_penalty")
async def repetition_penalty():
    job = {"prompt": REFRAIN + "red", "max_tokens": 4}
    assert text(await complete(**job)) == " fish blue fish red"
    one, other = [
        text(await complete(**job, **{name: 5})) for name in ("repetition_penalty", "repeat_penalty")
    ]
    assert one == other != " fish blue fish red"


@feature("`frequency_penalty`", "frequency_penalty")
async def frequency_penalty():
    job = {"prompt": REFRAIN + "red", "max_tokens": 24}
    assert text(await complete(**job, frequency_penalty=2)) != text(await complete(**job))


@feature("`logit_bias`", "logit_bias")
async def logit_bias():
    assert text(await complete(logit_bias={"33": 100}, max_tokens=3)) == "111"


@feature("`ignore_eos`", "ignore_eos")
async def ignore_eos():
    assert (await chat(ignore_eos=True, max_tokens=12))["usage"]["completion_tokens"] == 12


@feature("`min_tokens`", "min_tokens")
async def min_tokens():
    assert (await chat(min_tokens=12))["usage"]["completion_tokens"] >= 12


@feature("`stop_token_ids`", "stop_token_ids")
async def stop_token_ids():
    assert finish(await complete(stop_token_ids=[28])) == "stop"


@feature("`best_of` above 1", "best_of")
async def best_of():
    await complete(best_of=2, temperature=1)


@feature("`suffix`", "suffix")
async def suffix():
    await complete(suffix=" 7, 8")


@feature("`echo`", "echo")
async def echo():
    for how in (call, joined):
        assert text(await complete(how, echo=True)) == f"{COUNTING} 5, 6,"


@feature("`echo` with `logprobs`", "echo")
async def echo_with_logprobs():
    # Not checked against the SDK's type, which has no place for the null of a prompt's first token.
    body = {"prompt": COUNTING, "echo": True, "logprobs": 1, "max_tokens": 1}
    (reply,) = await outputs({"route": COMPLETIONS, "body": body})
    assert len(reply["choices"][0]["logprobs"]["tokens"]) == COUNTING_TOKENS + 1


@feature("`logprobs` on chat", "logprobs")
async def chat_logprobs():
    for how, top in ((call, 2), (joined, 2), (call, None)):
        reply = await chat(how, logprobs=True, top_logprobs=top, max_tokens=3)
        entries = reply["choices"][0]["logprobs"]["content"]
        assert [entry["token"] for entry in entries] == ["The", " capital", " of"]
        assert all(entry["logprob"] <= 0 and len(entry["top_logprobs"]) == (top or 0) for entry in entries)
        assert entries[0]["bytes"] == list(b"The")


@feature("`logprobs` on completions, in OpenAI's shape", "logprobs")
async def completion_logprobs():
    for how, top in ((call, 2), (joined, 2), (call, 0)):
        found = (await complete(how, logprobs=top, max_tokens=3))["choices"][0]["logprobs"]
        assert (found["tokens"], found["text_offset"]) == ([" ", "5", ","], [0, 1, 2])
        for token, logprob, best in zip(
            found["tokens"], found["token_logprobs"], found["top_logprobs"], strict=True
        ):
            assert best[token] == logprob <= 0 and len(best) == max(top, 1)


@feature("Unknown fields, and values that change nothing")
async def harmless_fields():
    harmless = {"n": 1, "best_of": 1, "use_beam_search": False, "logit_bias": {}, "stop": None, "seed": None}
    harmless |= {"ignore_eos": False, "min_tokens": 0, "presence_penalty": 0, "repetition_penalty": 1}
    harmless |= {"top_k": -1, "response_format": {"type": "text"}, "user": "u", "made_up_field": {"a": 1}}
    assert text(await complete(**harmless, echo=False, suffix=None, logprobs=None)) == " 5, 6,"
    assert text(await chat(**harmless, tools=[], logprobs=False, max_tokens=2)) == "The capital"
