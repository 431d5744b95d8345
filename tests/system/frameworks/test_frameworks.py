"""LangChain and LlamaIndex, unmodified, on one worker's three models. `make test-frameworks` runs these."""

import json
import sys
from pathlib import Path

import pytest

from tests.support import models
from tests.support.serving import program
from tests.support.worker import run
from utils.settings import DEMO_MODEL

pytestmark = pytest.mark.frameworks

PYTHON = Path(sys.prefix, "frameworks/bin/python")
NOTES = ["Bananas are yellow.", "Paris is the capital of France.", "Cats sleep a lot.", "Rome is in Italy."]


@pytest.mark.parametrize("name", ["langchain", "llamaindex"])
async def test_it_retrieves_reranks_and_answers(name):
    assert PYTHON.exists(), "The frameworks are not installed: run `make test-frameworks`."
    sides = {"EMBEDDING_MODEL": models.EMBEDDING_MODEL, "RERANK_MODEL": models.RERANK_MODEL}
    async with program(
        {"MODEL_NAME": DEMO_MODEL, "MAX_MODEL_LEN": 1024, "API_KEY": "test-key", **sides}
    ) as server:
        script = Path(__file__).with_name(f"with_{name}.py")
        command = [PYTHON, script, server.url, "test-key", "What is the capital of France?", *NOTES]
        done = await run(command, {"LANGSMITH_TRACING": "false"})
    assert done.returncode == 0, done.stderr
    best, score, answer = json.loads(done.stdout)
    assert best == NOTES[1] and 0 < score < 1 and "Paris" in answer
