"""Answers from the best of a few notes. It needs EMBEDDING_MODEL and RERANK_MODEL."""

import numpy as np

from engine import Engine
from stoker import hooks
from utils import JobInput

NOTES = ["The office opens at nine.", "The wifi password is tulip.", "Lunch is served in the attic."]
engine = Engine()
vectors = []


@hooks.lifespan
async def index():
    vectors[:] = await engine.embed(NOTES)
    yield


async def handler(job):
    job_input = JobInput(job["input"])
    question = job_input.text
    if question:
        scores = np.dot(vectors, await engine.embed(question, truncate=True))
        closest = [NOTES[i] for i in np.argsort(scores)[-2:]]
        (best,) = await engine.rerank(question, closest, top_n=1)
        job_input.add_system(f"Answer from this note: {best.text}")
    async for output in engine.generate(job_input):
        yield output
