"""Both dialects on real Ollama, and on real vLLM under `make test-vllm`."""

import json

import pytest

from engine import engines
from handler import handler
from tests.stoker.dialects import rig
from tests.support.fake_queue import events
from tests.system.conformance.rig import environment, running
from utils.errors import StokerError

COUNTING = "1, 2, 3, 4,"


async def outputs(route, **body):
    return await rig.outputs(handler, {"route": route, "body": body}, engines.started())


@pytest.mark.parametrize(
    "kind", ["ollama", pytest.param("vllm", marks=(pytest.mark.vllm, pytest.mark.timeout(900)))]
)
async def test_the_dialects_answer_as_on_llama_cpp(kind, tmp_path):
    async with running(environment(kind, "plain", tmp_path)):
        asked = {"max_new_tokens": 6, "details": True, "top_n_tokens": 2}
        (reply,) = await outputs("/generate", inputs=COUNTING, parameters=asked)
        details = reply["details"]
        assert (reply["generated_text"], details["finish_reason"]) == (" 5, 6,", "length")
        assert len(details["tokens"]) == details["generated_tokens"] == 6
        assert details["tokens"][0]["logprob"] < 0 and len(details["top_tokens"][0]) == 2

        stopping = {"stop": ["5,"], "details": True}
        last = events("".join(await outputs("/generate_stream", inputs=COUNTING, parameters=stopping)))[-1]
        assert (last["generated_text"], last["details"]["finish_reason"]) == (" 5,", "stop_sequence")
        with pytest.raises(StokerError, match="maximum context length"):
            await outputs("/generate", inputs="word " * 300)

        legacy = {
            "prompt": COUNTING,
            "n": 2,
            "top_k": 1,
            "max_tokens": 6,
            "stop": "6",
            "use_beam_search": False,
        }
        expected = {"text": [f"{COUNTING} 5, "] * 2}
        assert await outputs("/generate", **legacy) == [expected]
        assert json.loads((await outputs("/generate", **legacy, stream=True))[-1]) == expected
