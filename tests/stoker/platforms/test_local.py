"""`python handler.py` and `stoker run`, as a user types them."""

import contextlib
import json
import os
import pty
import re
import subprocess
from pathlib import Path

import psutil
import pytest

from stoker.platforms import local
from tests.support import models
from tests.support.fake_engine import words
from tests.support.net import free_port, until
from tests.support.worker import FAKE_ENGINE, HANDLER, ROOT, STOKER, alive, queue_worker, run
from utils.errors import InvalidRequest

pytestmark = pytest.mark.processes

SHORT = '{"input": {"prompt": "Hé", "max_tokens": 2}}'


@pytest.mark.real
async def test_the_first_run_answers_on_a_real_engine_offline_and_leaves_nothing():
    models.demo_gguf(), models.llama_server()
    closed = f"http://127.0.0.1:{free_port()}"
    done = await run(HANDLER, {"HF_ENDPOINT": closed, "HTTPS_PROXY": closed})
    result = json.loads(done.stdout)
    assert (done.returncode, list(result), result["status"]) == (0, ["id", "status", "output"], "COMPLETED")
    assert "Paris" in result["output"][0]["choices"][0]["message"]["content"]
    assert "demo model" in done.stderr
    port = re.search(r"--port (\d+)", done.stderr)[1]
    assert not [
        p for p in psutil.process_iter(["cmdline"]) if (p.info["cmdline"] or [])[-2:] == ["--port", port]
    ]


@pytest.mark.parametrize(
    ("command", "stdin"),
    [
        ([*HANDLER, "--test_input", SHORT], None),
        ([*STOKER, "run", "-"], SHORT),
        ([*STOKER, "run", "-"], '{"prompt": "Hé", "max_tokens": 2}'),
        ([*STOKER, "run", "utf-8-sig"], None),
        ([*STOKER, "run", "utf-16"], None),
    ],
)
async def test_ways_to_give_a_job(fake, command, stdin):
    for encoding in ("utf-8-sig", "utf-16"):
        Path(encoding).write_bytes(f"\r\n{SHORT}\r\n\r\n".encode(encoding))
    done = await run(command, {"ENGINE_URL": fake.url}, stdin)
    assert json.loads(done.stdout)["output"][0]["choices"][0]["text"] == words(2)
    assert fake.calls[0].body["prompt"] == "Hé"


async def test_a_failed_job_exits_1_with_the_error_as_runpod_shows_it(fake):
    done = await run(
        [*HANDLER, "--test_input", '{"id": "j", "input": {"prompt": 7}}'], {"ENGINE_URL": fake.url}
    )
    result = json.loads(done.stdout)
    assert (done.returncode, result["id"], result["status"], "output" in result) == (1, "j", "FAILED", False)
    assert json.loads(result["error"])["param"] == "prompt"


@pytest.mark.parametrize(
    ("arguments", "stdin", "env", "said"),
    [
        (["missing.json"], None, {}, "missing.json"),
        (["-"], '{"input": \n{"prompt" "a"}}', {}, "line 2"),
        (["-"], "[]", {}, "one object"),
        (["-"], "[" * 100_000, {}, "nested"),
        (["-"], " " * 20_000_001, {}, "20,000,000"),
        (["--chat", "Hi"], None, {"PREFETCH": "-1"}, "PREFETCH='-1'"),
    ],
    ids=["no-file", "not-json", "list", "deep", "huge", "setting"],
)
async def test_a_mistake_is_one_line_on_stderr(arguments, stdin, env, said):
    done = await run([*STOKER, "run", *arguments], env, stdin)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert said in done.stderr


async def test_on_a_terminal_text_shows_as_it_comes_and_ctrl_c_stops_the_engine():
    job = json.dumps({"prompt": "Hi", "stream": True, "fake": {"fault": "stall", "token": "\x1b[2Jword "}})
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    env = {**os.environ, "ENGINE_COMMAND": FAKE_ENGINE, "ENGINE_ARGS": "-m paced"}
    shown = bytearray()

    def screen():
        with contextlib.suppress(BlockingIOError):
            shown.extend(os.read(ours, 4096))
        return shown.count(b"word") == 3

    with psutil.Popen(
        [*HANDLER, "--test_input", job], env=env, stdout=theirs, stderr=subprocess.DEVNULL
    ) as child:
        try:
            await until(screen, explain=lambda: shown)
            children = child.children(recursive=True)
        finally:
            child.send_signal(2)
        assert child.wait(60) == 130
    os.close(ours), os.close(theirs)
    assert b"\x1b" not in shown
    assert children and not alive(children)


async def test_the_system_prompt_example_in_the_docs_runs_locally_and_under_the_loop(llama_url):
    recipe = re.search(
        r"```python\n(.*?add_system.*?)```", (ROOT / "docs/handler.md").read_text(), re.DOTALL
    )[1]
    last_lines = (ROOT / "handler.py").read_text().splitlines(keepends=True)[-4:]
    Path("handler.py").write_text("".join([recipe, *last_lines]))
    question = {
        "messages": [{"role": "user", "content": "What is your name?"}],
        "temperature": 0,
        "max_tokens": 12,
    }
    env, edited = {"ENGINE_URL": llama_url}, [HANDLER[0], "handler.py"]

    outputs = [json.loads((await run([*STOKER, "run", "-"], env, json.dumps(question))).stdout)["output"]]
    async with queue_worker(env, command=edited) as worker:
        outputs.append(
            (await worker.run({"openai_route": "/v1/chat/completions", "openai_input": question})).output
        )
    assert all("Ada" in output[0]["choices"][0]["message"]["content"] for output in outputs), outputs


def test_a_job_with_comments_and_trailing_commas_is_read_as_batch_reads_it():
    typed = '// mine\n{"input": {"prompt": "a // b", # short\n "stop": ["."],},}\n'
    assert local.parse_job(typed, "job.json")["input"] == {"prompt": "a // b", "stop": ["."]}
    with pytest.raises(InvalidRequest, match="is not JSON"):
        local.parse_job(typed * 2, "job.json")
