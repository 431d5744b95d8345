"""Vectors and scores on real engines are those of Transformers."""

import re
import shutil

import pytest
import pytest_asyncio

from engine.models.install import ensure_program
from tests.support import models
from tests.support.net import free_port
from tests.support.serving import program, served
from tests.support.worker import Child
from tests.system.retrieval import reference, rig
from tests.system.retrieval.reference import ANSWER, LONG, QUESTION, TEXTS
from utils.routes import EMBEDDINGS, RERANK, TOKENIZE

pytestmark = [pytest.mark.real, pytest.mark.asyncio(loop_scope="module")]

PAIR = {"query": QUESTION, "documents": ["Bananas are yellow.", ANSWER]}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def llama(tmp_path_factory):
    """It runs offline, from a cache of release 84051fc, whose own reranker gave wrong scores."""
    cache = tmp_path_factory.mktemp("released")
    rig.write_released_cache(cache)
    env = {"MODEL_NAME": models.RERANK_MODEL, "EMBEDDING_MODEL": models.EMBEDDING_MODEL}
    env |= {"STOKER_CACHE": cache, "HF_HUB_OFFLINE": 1, "ENGINE_COMMAND": models.llama_server()}
    async with program(env) as server:
        await server.child.until(lambda: "Ready at" in server.child.log(), 280)
        yield server


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def ollama(tmp_path_factory):
    home = tmp_path_factory.mktemp("ollama")
    command = shutil.which("ollama") or ensure_program("ollama", "ollama", models.CACHE, cuda=False)
    env = {"ENGINE": "ollama", "ENGINE_COMMAND": command, "HOME": home, "STOKER_CACHE": home}
    env |= {"MODEL_NAME": models.embedding_gguf(), "ENGINE_ARGS": "--num-thread 1"}
    async with program(env) as server:
        await server.child.until(lambda: "Ready at" in server.child.log(), 280)
        server.command = command
        server.home = home
        yield server


@pytest.fixture(params=["llama", "ollama"])
def embedder(request):
    return request.getfixturevalue(request.param)


def attached_to(server, flag):
    """A second worker in front of the first one's engine."""
    (engine,) = [one for one in server.child.descendants() if flag in one.cmdline()]
    port = engine.cmdline()[-1]
    return served(f"http://127.0.0.1:{port}", ENGINE_API_KEY=engine.environ().get("LLAMA_API_KEY", ""))


async def test_vectors_are_the_models_own_in_every_script(embedder):
    assert await rig.disagreements(embedder, TEXTS) == {}


async def test_a_cut_text_gives_the_vector_of_its_beginning(embedder):
    assert await rig.disagreements(embedder, {"long 512": LONG}, truncate=True) == {}
    assert await rig.disagreements(embedder, {"long 256": LONG}, truncate_prompt_tokens=256) == {}
    said = await rig.refusal(embedder, EMBEDDINGS, {"input": ["a" * 9999] * 5 + ["." * 511]})
    assert re.search(r"512 tokens.*`input\[5\]` has 513 tokens", said)


@pytest.mark.parametrize("route", RERANK)
async def test_scores_are_the_models_own_from_0_to_1(llama, route):
    await rig.check_ranking(llama, "plain", route)


async def test_scores_hold_for_other_scripts_and_for_cut_pairs(llama):
    await rig.check_ranking(llama, "scripts")
    for name in reference.CUT_RANKINGS:
        await rig.check_ranking(llama, name, truncate_prompt_tokens=reference.PAIR_LIMIT)


async def test_teis_form_scores_from_0_to_1(llama):
    body = {"query": QUESTION, "texts": PAIR["documents"], "return_text": True}
    best, other = (await llama.call("/rerank", body)).said
    assert best == {"index": 1, "score": pytest.approx(0.9998, abs=1e-4), "text": ANSWER}
    assert 0 < other["score"] < 1e-4


async def test_a_replys_documents_can_be_sent_again(llama):
    first = (await llama.call("/v1/rerank", {**PAIR, "return_documents": True})).said["results"]
    documents = [result["document"] for result in first]
    body = {"query": {"text": QUESTION}, "documents": documents, "return_documents": True}
    again = (await llama.call("/v1/rerank", body)).said["results"]
    assert [result["document"] for result in again] == documents == [{"text": ANSWER}, documents[1]]
    assert await rig.disagreements(llama, {"plain": {"text": TEXTS["plain"]}}, encoding_format="FLOAT") == {}


async def test_the_models_own_ids_are_taken_when_the_caller_says_so(llama):
    body = {"content": TEXTS["korean"], "add_special": True, "model": models.EMBEDDING_MODEL}
    tokens = (await llama.call(TOKENIZE, body)).said["tokens"]
    assert " ".join(map(str, tokens)) == rig.VALUES["tokens"]["korean"]
    assert await rig.disagreements(llama, {"korean": tokens}, model_token_ids=True) == {}


@pytest.mark.parametrize("given", [[791, 6864], [[791, 6864]], ["Hi", [791, 6864]]])
async def test_other_token_ids_are_refused_with_langchains_option(embedder, given):
    assert "check_embedding_ctx_length=False" in await rig.refusal(embedder, EMBEDDINGS, {"input": given})


@pytest.mark.parametrize(
    ("route", "body", "said"),
    [
        (EMBEDDINGS, {"input": ["a", ""]}, "`input[1]`"),
        (EMBEDDINGS, {"input": ["a", None]}, "`input[1]`"),
        (EMBEDDINGS, {"input": ["a", ["b", "c"]]}, "`input[1]`"),
        (EMBEDDINGS, {"input": ["a", {"content": "b"}]}, "`input[1]`"),
        (EMBEDDINGS, {"input": [[1], [30522]], "model_token_ids": True}, "`input[1]`"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "int8"}, "`encoding_format`"),
        (EMBEDDINGS, {"input": "a", "truncate": True, "truncation_side": "left"}, "`truncation_side`"),
        ("/v1/rerank", {**PAIR, "documents": ["a", 7]}, "`documents[1]`"),
        ("/v1/rerank", {**PAIR, "documents": ["a", {"image": "b"}]}, "`documents[1]`"),
        ("/rerank", {"query": "a", "texts": ["a", LONG]}, "`texts[1]`"),
        ("/rerank", {"query": "a", "texts": ["a"], "raw_scores": True}, "`raw_scores`"),
    ],
)
async def test_a_mistake_is_named_with_its_place(llama, route, body, said):
    assert said in await rig.refusal(llama, route, body)


async def test_a_worker_that_did_not_start_the_engine_gives_the_same_numbers(llama):
    async with attached_to(llama, "--embeddings") as worker:
        assert await rig.disagreements(worker, TEXTS) == {}
    async with attached_to(llama, "--reranking") as worker:
        await rig.check_ranking(worker, "scripts")


async def test_an_ollama_of_the_users_own_gives_the_right_vector_or_names_the_input(ollama):
    (store,) = ollama.home.glob("ollama/*")  # the import of the file as it is
    address = f"127.0.0.1:{free_port()}"
    env = {"HOME": ollama.home, "OLLAMA_MODELS": store, "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": 1}
    with Child([str(ollama.command), "serve"], env):
        async with served(f"http://{address}", ENGINE_ARGS="--num-thread 1") as worker:
            for name, text in TEXTS.items():
                reply = await worker.call(EMBEDDINGS, {"input": ["Hi", text, "Hi"]})
                if reply.status == 200 or name in ("decomposed", "korean", "emoji", "symbols", "controls"):
                    assert await rig.disagreements(worker, {name: text}) == {}
                else:
                    assert "`input[1]` holds punctuation or marks" in reply.said["error"]["message"]
