"""A chat model, an embedding model and a reranker in one worker, on real engines."""

import base64
import json
import math
import re
import shutil
import sqlite3
import struct
from pathlib import Path

import pytest
import pytest_asyncio

from engine.fitting import GB
from engine.models.install import ensure_program
from tests.support import entry_points, forms, models, sparse
from tests.support.net import until
from tests.support.serving import program, served
from tests.support.worker import ROOT, STOKER, failed_start, queue_worker, run
from utils.settings import DEMO_MODEL

pytestmark = [pytest.mark.real, pytest.mark.asyncio(loop_scope="module")]

SIDES = {"EMBEDDING_MODEL": models.EMBEDDING_MODEL, "RERANK_MODEL": models.RERANK_MODEL}
STACK = {"MODEL_NAME": DEMO_MODEL, "MAX_MODEL_LEN": 1024, **SIDES}
LONG = "many words " * 300
DOCUMENTS = ["Bananas are yellow.", "Paris is the capital of France.", "Cats sleep a lot."]
RERANK = {"query": "What is the capital of France?", "documents": DOCUMENTS}
LONG_CHAT = {"prompt": "1, 2,", "max_tokens": 1000, "ignore_eos": True, "stream": True}
EMBED = {"route": "/v1/embeddings", "body": {"input": "Hi"}}


def example(name):
    return ("--handler", str(ROOT / "examples" / f"{name}.py"))


def engine_for(child, flag):
    (found,) = [one for one in child.descendants() if "llama-server" in one.name() and flag in one.cmdline()]
    return found


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def stack():
    # The main model's own variables must not reach the others.
    async with program({**STACK, "LLAMA_ARG_ALIAS": "smol", "LLAMA_ARG_UBATCH": 64}) as server:
        await server.child.until(lambda: "Ready at" in server.child.log(), 280)
        yield server


async def vectors(server, given, **more):
    reply = (await server.call("/v1/embeddings", {"input": given, **more})).said
    return [entry["embedding"] for entry in reply["data"]]


async def test_each_route_has_its_model_and_the_listing_health_and_metrics_have_all(stack):
    assert [one["id"] for one in (await stack.call("/v1/models")).said["data"]] == [
        DEMO_MODEL,
        *SIDES.values(),
    ]
    replies = [
        await stack.call("/v1/completions", {"prompt": "Hi", "max_tokens": 1, "model": "any"}),
        await stack.call("/v1/embeddings", {"input": "word " * 200, "model": "text-embedding-3-small"}),
        await stack.call("/v1/rerank", RERANK),
    ]
    assert [reply.said["model"] for reply in replies] == [DEMO_MODEL, *SIDES.values()]
    tokens = [
        await stack.call("/tokenize", {"content": "Hi", "model": name})
        for name in ("", models.EMBEDDING_MODEL)
    ]
    assert tokens[0].said != tokens[1].said
    assert (await stack.call("/health")).said["engines"] == dict.fromkeys(
        ("main", "embedding", "rerank"), "ready"
    )
    metrics = await stack.metrics()
    assert (metrics["stoker_slots"], metrics["stoker_model_slots rerank"]) == (6, 2)
    assert metrics[f"stoker_model_tokens_total prompt {models.EMBEDDING_MODEL}"] >= 202
    log = stack.child.log()
    assert log.rindex("Starting the ") < log.rindex("ready in") and "embedding engine | " in log


async def test_dimensions_give_the_normalised_beginning(stack):
    (whole,), (short,) = await vectors(stack, "Hi"), await vectors(stack, "Hi", dimensions=64)
    assert short == pytest.approx([value / math.hypot(*whole[:64]) for value in whole[:64]], abs=1e-5)
    (packed,) = await vectors(stack, "Hi", dimensions=64, encoding_format="base64")
    assert struct.unpack("<64f", base64.b64decode(packed)) == pytest.approx(short, abs=1e-6)


async def test_truncation_keeps_the_beginning_and_the_markers(stack):
    short, cut = await vectors(stack, ["Hi", LONG], truncate=True)
    for ours, given in ((short, "Hi"), (cut, "many words " * 255)):
        assert ours == pytest.approx((await vectors(stack, given))[0], abs=2e-3)
    (cut,) = await vectors(stack, LONG, truncate_prompt_tokens=6)
    assert cut == pytest.approx((await vectors(stack, "many words many words"))[0], abs=1e-5)
    assert len(await vectors(stack, [2000] * 900, truncate_prompt_tokens=-1, model_token_ids=True)) == 1


@pytest.mark.parametrize(
    ("route", "body", "said"),
    [
        (
            "/v1/embeddings",
            {"input": ["Hi", "." * 99, LONG]},
            r"512 tokens.*`input\[2\]` has 602 .*\"truncate\": true",
        ),
        ("/v1/rerank", {**RERANK, "documents": ["Hi", LONG]}, r"`documents\[1\]`, with the query, has 610"),
        ("/v2/rerank", {**RERANK, "documents": [LONG], "truncate": False}, r"`documents\[0\]`"),
        ("/v1/embeddings", {"input": []}, "`input`"),
        ("/v1/embeddings", {"input": ["a", ""]}, r"`input\[1\]`"),
        ("/v1/embeddings", {"input": ["a", None]}, r"`input\[1\]`"),
        ("/v1/embeddings", {"model": "m"}, "`input`"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "at most 384"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "`dimensions`"),
        ("/v1/embeddings", {"input": "a", "truncate": "END"}, "`truncate`"),
        ("/v2/rerank", {**RERANK, "documents": []}, "`documents`"),
        ("/v2/rerank", {**RERANK, "documents": [{"title": "a"}]}, r'`documents\[0\]`.*under "text"'),
        ("/v1/rerank", {**RERANK, "documents": ["a", {"content": "b"}]}, r'`documents\[1\]`.*under "text"'),
        ("/v1/rerank", {**RERANK, "query": {"question": "a"}}, '`query`.*under "text"'),
        ("/rerank", {"query": "a", "texts": [{"text": None}]}, r'`texts\[0\]`.*under "text"'),
        ("/v1/rerank", {**RERANK, "texts": ["a"]}, "`texts`"),
        ("/v2/rerank", {**RERANK, "top_n": -1}, "`top_n`"),
        ("/rerank", {"documents": DOCUMENTS}, "`query`"),
    ],
)
async def test_a_callers_mistake_is_a_400_that_names_it(stack, route, body, said):
    reply = await stack.call(route, body)
    assert reply.status == 400 and re.search(said, reply.said["error"]["message"]), reply.said
    assert "MAX_MODEL_LEN" not in reply.said["error"]["message"]


async def test_v2_rerank_scores_from_0_to_1_and_cuts_long_documents(stack):
    whole = (await stack.call("/v1/rerank", RERANK)).said["results"]
    top = (await stack.call("/v2/rerank", {**RERANK, "top_n": 2, "model": "rerank-v3.5"})).said["results"]
    assert top == whole[:2] and top[0]["index"] == 1
    assert (await stack.call("/v2/rerank", {**RERANK, "documents": [LONG]})).said["usage"][
        "prompt_tokens"
    ] == 512
    cut = (await stack.call("/v2/rerank", {**RERANK, "documents": [LONG], "max_tokens_per_doc": 10})).said
    assert cut["usage"]["prompt_tokens"] == 20
    assert (await stack.call("/v2/rerank", {"query": LONG, "documents": [LONG]})).status == 200


async def test_documents_come_back_on_request_as_they_were_given(stack):
    documents = [DOCUMENTS[0], {"text": DOCUMENTS[1], "id": 7}]
    results = (
        await stack.call("/rerank", {**RERANK, "documents": documents, "return_documents": True})
    ).said["results"]
    assert [result["document"] for result in results] == [documents[1], {"text": DOCUMENTS[0]}]


async def test_an_embedding_passes_long_chats_and_a_crash_spares_the_other_engines(stack):
    async with (
        stack.open("/v1/completions", LONG_CHAT) as one,
        stack.open("/v1/completions", LONG_CHAT) as two,
    ):
        assert await vectors(stack, "Hi")
        engine_for(stack.child, "--embeddings").kill()
        assert (await stack.call("/v2/rerank", RERANK)).status == 200
        await stack.child.until(lambda: "EMBEDDING_MODEL: The engine" in stack.child.log())
        assert await vectors(stack, "Hi")
        metrics = await stack.metrics()
        assert [metrics[f"stoker_model_restarts_total {name}"] for name in ("main", "embedding")] == [0, 1]
        assert metrics["stoker_model_running main"] == 2 and one.status == two.status == 200


@pytest.mark.parametrize(
    ("env", "lacking"),
    [
        ({"MODEL_NAME": DEMO_MODEL}, ["EMBEDDING_MODEL", "RERANK_MODEL"]),
        ({"MODEL_NAME": models.EMBEDDING_MODEL}, ["MODEL_NAME", "RERANK_MODEL"]),
        ({"MODEL_NAME": models.RERANK_MODEL}, ["MODEL_NAME", "EMBEDDING_MODEL"]),
        (SIDES, ["MODEL_NAME"]),
    ],
)
@pytest.mark.slow
async def test_a_route_with_no_model_names_the_setting(env, lacking):
    calls = {
        "MODEL_NAME": (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
        ),
        "EMBEDDING_MODEL": ("/v1/embeddings", {"input": "Hi"}),
        "RERANK_MODEL": ("/v2/rerank", RERANK),
    }
    async with program({**env, "MAX_MODEL_LEN": 256}) as server:
        await server.child.until(lambda: "Ready at" in server.child.log())
        url, key, *_ = attached_to(server).values()
        async with program({"ENGINE_URL": url, "ENGINE_API_KEY": key}) as attached:
            for setting, call in calls.items():
                for entry_point in (server,) if env is SIDES else (server, attached):
                    reply = await entry_point.call(*call)
                    assert reply.status == (400 if setting in lacking else 200), reply.said
                    assert setting not in lacking or reply.said["error"]["message"].endswith(
                        f"set {setting}."
                    )


@pytest.mark.parametrize(
    ("env", "said"),
    [
        (
            {"EMBEDDING_MODEL": models.RERANK_MODEL},
            r"\(EMBEDDING_MODEL\): it is no embedding model. Name it in RERANK_M",
        ),
        ({"RERANK_MODEL": DEMO_MODEL}, r"\(RERANK_MODEL\): it is no rerank model"),
        ({"EMBEDDING_MODEL": DEMO_MODEL}, "give --pooling in EMBEDDING_ARGS"),
        ({"EMBEDDING_MODEL": "/no/such.gguf"}, r"/no/such.gguf' \(EMBEDDING_MODEL\)"),
        ({**SIDES, "RERANK_ARGS": "--bogus"}, "RERANK_MODEL: llama.cpp exited.*Check RERANK_ARGS"),
        (
            {"ENGINE": "ollama", "RERANK_MODEL": models.RERANK_MODEL},
            "RERANK_MODEL is not supported by Ollama",
        ),
        ({"ENGINE": "tgi", "EMBEDDING_MODEL": "a/b"}, "EMBEDDING_MODEL is not supported by TGI"),
    ],
)
@pytest.mark.slow
async def test_a_model_or_an_engine_that_cannot_do_the_job_is_refused_by_name(env, said):
    _, (job,) = await failed_start(env)
    assert re.search(said, job.error["message"]), job.error


async def test_ollama_embeds_beside_its_chat_model(tmp_path):
    ollama = shutil.which("ollama") or ensure_program("ollama", "ollama", models.CACHE, cuda=False)
    env = {"ENGINE": "ollama", "ENGINE_COMMAND": ollama, "HOME": tmp_path, "STOKER_CACHE": tmp_path}
    env |= dict.fromkeys(("ENGINE_ARGS", "EMBEDDING_ARGS"), "--num-thread 1")
    env |= {
        "MODEL_NAME": models.demo_gguf(),
        "MAX_MODEL_LEN": 256,
        "EMBEDDING_MODEL": models.embedding_gguf(),
    }
    async with program(env) as server:
        assert [len(one) for one in await vectors(server, ["Hi", LONG], truncate=True, dimensions=8)] == [
            8,
            8,
        ]
        assert "`input[1]` has 602 tokens" in str(
            (await server.call("/v1/embeddings", {"input": ["Hi", LONG]})).said
        )
        assert (await server.call("/v1/completions", {"prompt": "Hi", "max_tokens": 1})).status == 200
        assert "RERANK_MODEL" in str((await server.call("/v2/rerank", RERANK)).said)


async def test_on_the_queue_an_embedding_passes_and_at_most_one_chat_waits():
    async with queue_worker(STACK) as worker:
        running = [worker.queue.put(LONG_CHAT) for _ in range(2)]
        await worker.until(lambda: all(job.posts for job in running))
        for job in (EMBED, {"route": "/v2/rerank", "body": RERANK}, EMBED):
            assert (await worker.run(job)).output
        waiting = [worker.queue.put(LONG_CHAT) for _ in range(4)]
        await worker.until(lambda: waiting[0].taken)
        posts = len(running[0].posts)
        await worker.until(lambda: len(running[0].posts) > posts + 30)
        assert [bool(job.taken) for job in waiting] == [True, False, False, False] and not running[0].results


@pytest.mark.slow
async def test_the_three_share_one_budget_and_are_fetched_and_checked_together(tmp_path):
    env = {**SIDES, "MODEL_NAME": sparse.model(tmp_path, "llama-8b")}
    fetched = await run([*STOKER, "fetch"], env)
    assert fetched.stdout.split() == list(
        map(str, (env["MODEL_NAME"], models.embedding_gguf(), models.rerank_gguf()))
    )
    alone, shared = [
        json.loads((await run([*STOKER, "check", "--gpu", "12", "--json"], own)).stdout)
        for own in ({"MODEL_NAME": env["MODEL_NAME"]}, env)
    ]
    taken = [sum(plan["memory_mib"].values()) for plan in (shared, *shared["beside"].values())]
    assert list(shared["beside"]) == list(SIDES) and 11 * 1024 < sum(taken) <= 12 * GB >> 20
    assert alone["pool"] == 48896 and 24576 < shared["pool"] < 32768
    refused = await run([*STOKER, "check", "--gpu", "8"], env)
    assert refused.returncode == 1 and re.search(
        "for the worker's other models.* would do is 12 GB", refused.stdout
    )


async def test_a_real_start_shares_the_budget_too():
    async with queue_worker({**STACK, "GPU_MEMORY_GB": 3.8}) as worker:
        fitted = re.findall(r"Fitted to ([\d.]+) GB: .* = ([\d.]+) GB", worker.log())
    free, taken = (sorted(map(float, column)) for column in zip(*fitted, strict=True))
    assert len(free) == 3 and free[0] < 1.8 and 3.6 < sum(taken) < 3.95


# The examples, on real engines.


async def through(server, text, stream, limit=24):
    """Each route -> what a caller gets, as the text of the answer and as it was sent."""
    found = {}
    for route, body in forms.routed(text, stream, limit).items():
        said = (await server.call(route, body)).said
        is_events = isinstance(said, str) and route != "/generate"
        found[route] = forms.text_of([said] if is_events or not stream else said.splitlines()), str(said)
    return found


def attached_to(server):
    """The settings with which another worker calls this one's engines."""
    env = {}
    for name, port in re.findall(r"Starting the (\w+).* --port (\d+)", server.child.log()):
        env[f"{name.upper()}_URL"] = f"127.0.0.1:{port}"
        env[f"{name.upper()}_API_KEY"] = engine_for(server.child, port).environ()["LLAMA_API_KEY"]
    return env


async def test_a_worker_without_an_engines_key_says_so_and_does_not_start(stack):
    async with served(attached_to(stack)["ENGINE_URL"], wait=False) as server:
        assert "refused the key: check ENGINE_API_KEY" in (await server.life.engines.failed()).message


def serving(stack, name):
    return program(attached_to(stack), (*STOKER, "serve", *example(name)))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.slow
async def test_the_system_prompt_example(stack, stream):
    async with serving(stack, "system_prompt") as server:
        for route, (text, _) in (await through(server, "What is your name? My name is", stream)).items():
            assert "Ada" in text, route


@pytest.mark.parametrize("stream", [False, True])
async def test_the_redacting_example(stack, stream):
    prompt = "Repeat this telephone number exactly: 555-0199\nThe telephone number is"
    async with serving(stack, "redact") as server:
        for route, (text, sent) in (await through(server, prompt, stream, 40)).items():
            assert "[number]" in text and "555-" not in text.removeprefix(prompt), route
            assert route in ("/generate", "/") or "555-" not in sent, route  # these repeat the prompt
        body = {
            "prompt": prompt,
            "max_tokens": 12,
            "temperature": 0,
            "logprobs": 2,
            "stream": stream,
            "verbose": True,
        }
        assert not re.search(
            r"555-|logprob\b|token_logprobs", str((await server.call("/v1/completions", body)).said)
        )


@pytest.mark.parametrize("stream", [False, True])
async def test_the_example_that_answers_itself(stack, stream):
    async with serving(stack, "own_answer") as server:
        for route, (text, _) in (await through(server, "A refund!", stream)).items():
            assert text.endswith("Please write to our support team."), route
        assert (await server.metrics())["stoker_completion_tokens_total"] == 0
        assert "support" not in str(await through(server, "Hi", stream, 2))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.slow
async def test_the_retrieving_example(stack, stream):
    async with serving(stack, "retrieve") as server:
        for route, (text, _) in (
            await through(server, "Where is lunch served? It is served in", stream)
        ).items():
            assert "attic" in text.lower(), route


@pytest.mark.parametrize("stream", [False, True])
async def test_the_usage_example_counts_what_the_caller_did_not_ask_to_see(stack, stream):
    bodies = forms.routed("Count to ten: 1, 2,", stream, 3)
    async with serving(stack, "usage") as server:
        for route, body in bodies.items():
            await server.call(route, body, headers={"X-Customer": "acme"})
        await server.call("/v1/messages", {**bodies["/v1/messages"], "metadata": {"user_id": "ann"}})
        await server.call("/v1/embeddings", {"input": "Hi", "user": "bob"})
        await server.child.until(lambda: server.child.log().count(" completed: ") == 8)
        server.child.process.terminate()
        assert await server.child.exited() == 0
    chat, text = 40, 10
    rows = [
        ("acme", route, chat if "prompt" not in body and "inputs" not in body else text, 3)
        for route, body in bodies.items()
    ]
    rows += [("ann", "/v1/messages", chat, 3), ("bob", "/v1/embeddings", 3, 0)]
    assert sqlite3.connect("usage.db").execute("select * from usage").fetchall() == rows


RELEASED = """
from engine import LlamaCPPEngine, LlamaCPPOpenAIEngine
from utils import JobInput

SYSTEM = {"role": "system", "content": "Your name is Ada. Answer in one sentence."}

async def handler(job):
    job_input = JobInput(job["input"])
    if job_input.messages:
        job_input.messages.insert(0, SYSTEM)
    engine = LlamaCPPOpenAIEngine() if job_input.openai_route else LlamaCPPEngine()
    async for output in engine.generate(job_input):
        yield output
"""


@pytest.mark.parametrize("stream", [False, True])
async def test_inserting_a_system_turn_holds_on_messages_and_responses(stack, stream):
    Path("handler.py").write_text(RELEASED)
    async with program(attached_to(stack)) as server:
        found = await through(server, "What is your name?", stream)
    assert all("Ada" in found[route][0] for route in (forms.CHAT, "/v1/messages", "/v1/responses")), found


EVERY_DOOR = """
import asyncio, logging, os, runpod
from engine import Engine
from stoker import hooks

def note(word):
    with open("seen", "a") as seen:
        seen.write(word + " ")

@runpod.serverless.register_fitness_check
def fit():
    note("checked")

@hooks.lifespan
async def opened():
    global loop
    loop = asyncio.get_running_loop()
    note(str(len(await Engine().embed("Hi"))))
    yield
    note("closed")

@hooks.on_job_end
def ended(job):
    if job.user:
        note(f"{job.outcome}:{len(job.tokens_by_model)}")

async def handler(job):
    assert loop is asyncio.get_running_loop()
    logging.info("the handler's own line")
    if "RUNPOD_WEBHOOK_GET_JOB" not in os.environ:
        runpod.serverless.progress_update(job, "half")
    (best,) = await Engine().rerank("capital of France", ["Cats sleep.", "Paris is the capital."], 1)
    assert best.position == 1 and await Engine().chat("Hi", max_tokens=1)
    yield {"choices": []}
"""


@pytest.mark.parametrize("name", [*entry_points.ENTRY_POINTS, "sdk"])
async def test_the_stack_and_the_hooks_work_at_every_entry_point(name, tmp_path, monkeypatch):
    (tmp_path / "handler.py").write_text(EVERY_DOOR)
    monkeypatch.setattr(entry_points, "HANDLER", [*STOKER, "worker"])
    env = {**STACK, "WORKER_LOOP": "sdk" if name == "sdk" else "stoker", "ALLOWED_ROUTES": forms.CHAT}
    seen = tmp_path / "seen"
    async with entry_points.ENTRY_POINTS.get(name, entry_points.queue_entry_point)(
        env, tmp_path
    ) as entry_point:
        assert (
            await entry_point.send(b'{"user":"ann","messages":[%b]}' % entry_points.MESSAGE)
            == entry_points.OK
        )
        await until(lambda: "completed" in seen.read_text())
    words = seen.read_text().split()
    assert sorted(words[:2]) == ["384", "checked"] and words[2] == "completed:2"
    assert name not in ("run", "serve", "dev") or words[3:] == ["closed"]


@pytest.mark.parametrize("loop", ["stoker", "sdk"])
@pytest.mark.slow
async def test_a_queue_worker_closes_what_it_opened_and_logs_json(stack, loop):
    Path("handler.py").write_text(EVERY_DOOR)
    env = {**attached_to(stack), "WORKER_LOOP": loop, "LOG_FORMAT": "JSON"}
    async with queue_worker(env, command=[*STOKER, "worker"]) as worker:
        job = await worker.run({"prompt": "a secret", "user": "ann"})
        await worker.until(lambda: '"outcome"' in worker.log())
        worker.process.terminate()
        assert await worker.exited() == 0 and Path("seen").read_text().endswith("closed ")
        lines = [json.loads(line) for line in worker.log().splitlines() if line.startswith('{"time"')]
        assert "secret" not in worker.log() and '"ann"' not in worker.log()
    (record,) = [line for line in lines if "outcome" in line]
    wanted = {
        "id": job.id,
        "route": "/v1/completions",
        "model": "smol",
        "status": 200,
        "completion_tokens": 1,
    }
    assert (
        wanted.items() <= record.items()
        and 0 <= record["wait_s"] < record["first_token_s"] < record["total_s"]
    )
    assert "the handler's own line" in [line["message"] for line in lines]


@pytest.mark.slow
async def test_off_the_queue_the_sdks_habits_work_or_do_no_harm(stack):
    Path("handler.py").write_text(EVERY_DOOR)
    done = await run([*STOKER, "run", "-"], attached_to(stack), '{"user": "x"}')
    assert (
        done.returncode == 0 and "own line" in done.stderr and not re.search("ERROR|Traceback", done.stderr)
    )
    Path("handler.py").write_text(EVERY_DOOR.replace('note("checked")', "raise OSError('unfit')"))
    done = await run([*STOKER, "run", "-"], attached_to(stack), "{}")
    assert done.returncode == 1 and "The fitness check fit raised OSError: unfit" in done.stderr
    Path("handler.py").write_text("import logging\nhandler = lambda job: logging.info('own line')")
    assert "INFO    own line" in (await run([*STOKER, "run", "-"], attached_to(stack), "{}")).stderr


async def test_a_lifespan_that_fails_is_told_to_the_waiting_job(stack):
    Path("handler.py").write_text(EVERY_DOOR.replace("global loop", "raise OSError('no database')"))
    async with queue_worker(attached_to(stack), command=[*STOKER, "worker"], wait=False) as worker:
        job = worker.queue.put({"prompt": "Hi"})
        assert (
            await worker.exited() == 1
            and "lifespan opened raised OSError: no database" in job.error["message"]
        )
