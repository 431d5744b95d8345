import asyncio
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web

from stoker.clients import RequestFailed, VLLMRequestGenerator
from tests.stoker.clients.servers import MockGenerate, prompts_file, refusal, results, sse
from tests.support.fake_engine import words
from tests.support.net import free_port, serve
from utils.errors import ContextOverflow

USER = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(("stream", "ending"), [(False, b""), (True, b"\0"), (True, b"\n"), (True, b"\n\0")])
@pytest.mark.parametrize("echo", [True, False])
async def test_legacy_vllm_loses_the_prompt_only_from_the_front(stream, ending, echo):
    mock = MockGenerate(ending=ending, echo=echo)
    mock.pieces = [" say", " Hi", " é\n"]
    async with serve(mock.routes()) as url:
        one = VLLMRequestGenerator(f"{url}/generate", stream=stream, top_k=4)
        assert await asyncio.to_thread(one, "Hi") == " say Hi é\n"
        assert (
            await VLLMRequestGenerator(f"{url}/generate", 2, stream=stream).acall("Hi") == [" say Hi é\n"] * 2
        )
    sampling = {"n": 1, "max_tokens": 1024, "temperature": 0, "stop": ["</s>"], "top_k": 4}
    assert mock.bodies[0] == {"prompt": "Hi", "stream": stream, **sampling}


async def test_an_answer_that_starts_like_the_prompt_is_kept_unless_echo_is_on(fake):
    assert await VLLMRequestGenerator(f"{fake.url}/v1/completions", max_tokens=2).acall(" w0") == words(2)
    assert await VLLMRequestGenerator(fake.url, max_tokens=2, stream=True, echo=True).acall(" w0") == " w1"


async def test_the_url_and_the_prompt_pick_the_route(server, queue):
    assert await VLLMRequestGenerator(f"{server.url}/v1/chat/completions").acall("Hi") == "re: Hi"
    assert await VLLMRequestGenerator(f"{server.url}/v1", n=2).acall(USER) == ["re: Hi", "re: Hi!"]
    assert [body["messages"] for body in server.bodies] == [USER, USER]
    assert await VLLMRequestGenerator(queue.url).acall("Hi") == "re: Hi"


async def test_tgi_at_generate_is_recognised_by_its_refusal():
    async with serve(MockGenerate(tgi=True, info=False).routes()) as url:
        generate = VLLMRequestGenerator(f"{url}/generate", stop="END")
        assert await generate.acall("Hi") == " é two"
        with pytest.raises(RequestFailed, match="not chat messages"):
            await generate.acall(USER)


async def test_together_key_is_a_header_and_the_model_is_looked_up_once(server):
    made = VLLMRequestGenerator(server.url, use_beam_search=True, TOGETHER_API_KEY="together")
    generate = pickle.loads(pickle.dumps(made))
    await generate.acall("a")
    await generate.acall("b")
    assert (server.headers[0]["Authorization"], server.other_calls) == ("Bearer together", ["/v1/models"])
    assert "together" not in str(server.bodies).lower()
    assert server.bodies[0]["use_beam_search"] is True


async def test_an_overflow_lowers_max_tokens_for_that_call_and_an_error_raises(server):
    overflow = ContextOverflow.of(1100, 100, 1024)
    server.script = lambda body, _: refusal(400, overflow.message) if body["max_tokens"] > 1000 else None
    generate = VLLMRequestGenerator(server.url)
    assert (await generate.acall("Hi"), generate.max_tokens) == ("re: Hi", 1024)
    server.script = lambda *_: web.Response(status=400, text="no")
    with pytest.raises(RequestFailed, match="no"):
        await generate.acall("Hi")


async def test_it_can_be_called_while_a_loop_is_running():
    with pytest.raises(RequestFailed, match="Cannot reach"):
        VLLMRequestGenerator(f"127.0.0.1:{free_port()}/generate")("Hi")


SCRIPT = """
import sys
from stoker.cli import main
from stoker.clients import VLLMRequestGenerator

url = sys.argv[1]
assert "openai" not in sys.modules
print(VLLMRequestGenerator(url, max_tokens=2)("Hi"))
main(["batch", "in.txt", "--url", url, "--output", "out.jsonl"], standalone_mode=False)
main(["bench", url, "--concurrency", "1", "--requests", "1"], standalone_mode=False)
assert not {"utils", "engine"} & sys.modules.keys()
import utils
print(utils.WHOSE)
"""


async def test_the_clients_work_in_a_project_with_its_own_utils_and_engine(fake):
    for name in ("utils.py", "engine.py"):
        Path(name).write_text("WHOSE = 'the project'")
    Path("script.py").write_text(SCRIPT)
    prompts_file(1)
    argv = [sys.executable, "script.py", fake.url]
    ran = await asyncio.to_thread(subprocess.run, argv, capture_output=True, text=True, timeout=120)
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout.startswith(words(2)) and ran.stdout.endswith("the project\n")
    assert results()[0]["text"] == words(1024)


async def test_the_stream_of_a_job_that_started_over_is_not_taken_for_one_answer(queue):
    def streamed(body):
        is_first = len(queue.prompts) == 1
        texts = ["One ", "One ", "two"] if is_first else ["One ", "two"]
        events = [{"choices": [{"text": text}]} for text in texts]
        end = {"choices": [{"finish_reason": "stop"}]}
        return {"status": "COMPLETED", "retries": int(is_first), "output": [sse(*events, end, "[DONE]")]}

    queue.script = streamed
    assert await VLLMRequestGenerator(queue.url, stream=True).acall("Count") == "One two"
