"""A prefix that jobs share is computed once, on real llama.cpp."""

import asyncio
import contextlib
import itertools
import os
import random
import stat
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Engine
from engine.backends.llamacpp.backend import LlamaCpp
from engine.backends.llamacpp.prefixes import copies, prefill, prompts
from engine.engines import Engines
from engine.launch import Flags, Planner
from engine.models.model_info import ModelInfo
from engine.runtime.machine import Machine
from tests.support import models, sparse
from tests.support.net import until
from tests.support.worker import queue_worker
from utils import JobInput
from utils.settings import DEMO_MODEL, Settings

ENV = {"MAX_MODEL_LEN": "512", "MAX_CONCURRENCY": "4"}
NOUNS = "lighthouse harbour mountain library telescope staircase orchestra newspaper".split()  # noqa: SIM905
QUESTIONS = ("Name a colour.", "Who wrote this?", "What is two and two?", "Say hello.")


def job(document, question, **more):
    words = " ".join(random.Random(document).choices(NOUNS, k=70))
    turns = [{"role": "system", "content": f"{document}: {words}"}, {"role": "user", "content": question}]
    return {"messages": turns, "max_tokens": 1, "temperature": 0, **more}


async def answer(fields):
    return [output async for output in Engine().generate(JobInput(fields))][-1]


def computed(reply):
    return reply["usage"]["prompt_tokens"] - reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def likeliest(reply):
    return {
        one["token"]: one["logprob"] for one in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    }


@contextlib.asynccontextmanager
async def running(**env):
    async with Engines(Settings.load({**os.environ, **ENV, **env})) as engines:
        await engines.ready()
        yield engines


async def engines_own_count(engines):
    client = engines.link().client
    headers = {"Authorization": f"Bearer {client.api_key}"}
    async with client._session.get(f"{client.url}/metrics", headers=headers) as page:
        return int(float((await page.text()).split("\nllamacpp:prompt_tokens_total ")[1].split()[0]))


@pytest.mark.real
async def test_a_document_is_read_once_and_the_answers_are_those_of_reading_it_alone():
    jobs = [job(1, question, logprobs=True, top_logprobs=8) for question in QUESTIONS]
    async with running(ENGINE_ARGS="--metrics") as engines:
        replies = await asyncio.gather(*map(answer, jobs))
        *followers, leader = sorted(replies, key=computed)
        length = leader["usage"]["prompt_tokens"]
        assert computed(leader) == length and all(computed(reply) < 20 for reply in followers)
        assert leader["timings"]["prompt_n"] == length
        assert 0 <= await engines_own_count(engines) - sum(map(computed, replies)) <= 1

        # The next document's first job comes alone, and the others while it is being read.
        first = asyncio.create_task(answer(job(2, QUESTIONS[0], max_tokens=8, ignore_eos=True)))
        await until(lambda: len(engines.link().backend._prefixes._copies._all) == 2)
        later = await asyncio.gather(*(answer(job(2, question)) for question in QUESTIONS[1:]))
        assert computed(await first) > 60 and all(computed(reply) < 20 for reply in later)
        assert computed(await answer(job(1, "And now?"))) < 20  # no slot holds it any more, but its copy does

        for fields, shared in zip(jobs[1:3], replies[1:3], strict=True):
            alone = await answer({**fields, "cache_prompt": False})
            expected, got = likeliest(alone), likeliest(shared)
            assert computed(alone) == alone["usage"]["prompt_tokens"]
            assert all(got[token] == pytest.approx(expected[token], abs=0.25) for token in list(expected)[:3])


@pytest.mark.real
async def test_jobs_that_get_their_slots_one_by_one_still_share_and_guessing_ends(monkeypatch):
    count_prompt = LlamaCpp.count_prompt

    async def after_the_first(backend, client, request, profile):
        if QUESTIONS[0] not in str(request.body):
            await until(lambda: engines.link().scheduler.answered or backend._prefixes._copies._all)
        return await count_prompt(backend, client, request, profile)

    monkeypatch.setattr(LlamaCpp, "count_prompt", after_the_first)
    monkeypatch.setattr(prefill, "_GUESSES", 2)
    monkeypatch.setattr(prefill, "_ARRIVING_S", 60)
    async with running() as engines:
        await answer({"messages": [{"role": "user", "content": QUESTIONS[0]}], "max_tokens": 1})
        engines.link().scheduler.answered = 0
        replies = await asyncio.gather(*(answer(job(1, question)) for question in QUESTIONS[:3]))
        assert sum(computed(reply) > 60 for reply in replies) == 1

        # Each of these restores the document, and adds a long text of its own that nobody shares.
        for number in range(4):
            await answer(job(1, job(100 + number, "")["messages"][0]["content"]))
        assert len(engines.link().backend._prefixes._copies._all) == 1 + 2


@pytest.mark.real
async def test_followers_outlast_a_leader_that_leaves_and_a_job_that_is_too_long_fails_alone():
    async with running() as engines:
        held = engines.link().backend._prefixes._copies
        leader, *followers = (asyncio.create_task(answer(job(3, question))) for question in QUESTIONS[:3])
        await until(lambda: held._all and held._all[0].readers == 2)
        leader.cancel()
        too_long = await answer(job(3, "word " * 600))
        assert too_long["type"] == "context_length_exceeded"
        assert min(map(computed, await asyncio.gather(*followers))) < 20 and engines.main.restarts == 0


@pytest.mark.real
async def test_a_model_that_cannot_be_wound_back_soon_stops_being_copied(tmp_path, caplog):
    caplog.set_level("INFO")
    model = sparse.small_recurrent(tmp_path / "mamba.gguf")
    async with running(
        MODEL_NAME=str(model), MAX_MODEL_LEN="4096", ENGINE_ARGS="--ctx-checkpoints 0"
    ) as engines:
        for document in "ab":
            # Sampled, this model may end its answer at once, and that job's reading is not copied.
            limits = {"max_tokens": 1, "temperature": 0}
            jobs = [{"prompt": f"{document * 1500} {tail * 20}", **limits} for tail in "wxyz"]
            assert all("choices" in reply for reply in await asyncio.gather(*map(answer, jobs)))
        assert caplog.text.count("reuses nothing") == 1 and engines.main.restarts == 0
        assert len(list(engines.main._launch.scratch.iterdir())) == 1


@pytest.mark.real
async def test_a_recurrent_model_that_ends_its_answer_at_once_survives_its_prefill(tmp_path):
    model = sparse.small_recurrent(tmp_path / "mamba.gguf")
    ends = {"logit_bias": [[2, 100]], "temperature": 0}
    async with running(MODEL_NAME=str(model), MAX_MODEL_LEN="4096") as engines:
        jobs = [{"prompt": f"{'a' * 1500} {tail}", **ends} for tail in "xy"]
        assert all("choices" in reply for reply in await asyncio.gather(*map(answer, jobs)))
        assert engines.main.restarts == 0


@pytest.mark.real
async def test_speculation_drafts_what_is_copied_and_changes_no_text():
    copying = {"prompt": "red fish blue fish one fish two fish old fish new fish, " * 9, "max_tokens": 70}
    async with running(NGRAM_SPECULATION="on"):
        reply = await answer({**copying, "temperature": 0})
    assert (
        reply["timings"]["draft_n_accepted"] > 20 and reply["choices"][0]["text"].strip() in copying["prompt"]
    )


@pytest.mark.real
async def test_the_copies_are_private_and_go_with_a_worker_that_is_killed(tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    async with queue_worker({**ENV, "MODEL_NAME": DEMO_MODEL, "TMPDIR": temporary}) as worker:
        jobs = [worker.queue.put(job(1, question)) for question in QUESTIONS]
        await worker.until(lambda: all(one.results for one in jobs))
        (copy,) = temporary.rglob("*.kv")
        assert stat.S_IMODE(copy.parent.stat().st_mode) == 0o700
        worker.process.kill()
        await until(lambda: not list(temporary.glob("stoker-*")))


@pytest.mark.real
@pytest.mark.parametrize(
    ("env", "is_on"),
    [
        ({}, True),
        ({"SHARE_PREFIXES": "off"}, False),
        ({"MAX_CONCURRENCY": "1"}, False),
        ({"LORA_ADAPTERS": "a=ADAPTER"}, False),
        ({"ENGINE_ARGS": "--lora ADAPTER"}, False),
        ({"ENGINE_ARGS": "--slot-save-path ."}, False),
    ],
)
def test_who_shares(env, is_on, tmp_path):
    adapter = str(models.lora_gguf(tmp_path))
    given = {name: value.replace("ADAPTER", adapter) for name, value in env.items()}
    settings = Settings.load({**os.environ, **ENV, **given})
    launch = LlamaCpp(settings).plan(Planner(settings, Machine(), 1))
    assert (launch.scratch is not None) is is_on
    assert len(Flags(launch.command).values("--slot-save-path")) == (is_on or "slot" in str(env))


def test_a_request_with_a_picture_or_audio_shares_nothing():
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    text = {"type": "text", "text": "Look."}
    assert prompts.prompt_of({"messages": [{"role": "user", "content": [text]}]})
    assert not prompts.prompt_of({"messages": [{"role": "user", "content": [text, picture]}]})
    assert not prompts.prompt_of({"prompt": {"prompt_string": "Look.", "multimodal_data": [""]}})


def test_copies_keep_to_their_budget_and_the_least_recently_used_goes_first(tmp_path):
    keys = {"general.architecture": "a", "a.block_count": 1, "a.embedding_length": 25}
    held = copies.Copies(tmp_path, ModelInfo(keys))
    held.budget = 2500
    Path(tmp_path, "stray.kv").touch()

    def save(tokens):
        held.use(copy := copies.Copy(b"", tokens=tokens))
        if held.make_room(copy):
            Path(tmp_path, copy.name).touch()
            held.saved(copy, 100 * tokens)
            return copy
        return held.drop(copy)

    first, second = save(10), save(10)
    held.use(first)
    third = save(10)
    assert {path.name for path in tmp_path.iterdir()} == {first.name, third.name} and second not in held
    assert save(26) is None and first in held
    first.readers = third.readers = 1
    assert save(10) is None


def test_a_copy_must_be_quicker_than_computing(tmp_path):
    held = copies.Copies(tmp_path, ModelInfo())
    assert held.pays(600, 60_000) and not held.pays(100, 100)
    for _ in range(3):
        held.computing.add(100, 1000)
        held.copying.add(10, 1000)
    assert held.pays(600, 2000) and not held.pays(600, 4000)


@given(st.binary(min_size=64, max_size=300), st.binary(max_size=9), st.binary(max_size=9))
def test_the_common_length(start, one, other):
    same = list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))
    assert prompts.common_length(start + one, start + other) == len(start) + len(same)


def test_tools_are_shared_only_together_with_the_system_turn():
    def asked(system, question):
        turns = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        return prompts.prompt_of({"tools": [{"description": "a" * 900}], "messages": turns})

    assert prompts.common_length(asked("A", "one"), asked("A", "two")) > 900
    assert prompts.common_length(asked("A", "one"), asked("B", "one")) == 0
