"""Comparing with the values that the real libraries gave, and making the GGUF files that others publish."""

import base64
import hashlib
import json
import math
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest

from tests.support import models
from tests.system.retrieval import reference

VALUES = json.loads(reference.FILE.read_text())


# The SHA-256 of the conversions that release 84051fc wrote.
RELEASED = {
    models.RERANK_MODEL: "3c6fa4232d24036ad042ef2782fa585c16f37ca8989181793ef50fb9a803ed0b",
    models.EMBEDDING_MODEL: "a7fe7692e4c7945002da10d3bb08c09ac5abc76c312e6e89d41ceeb6efc4364e",
}


def write_released_cache(cache):
    """Lay both models out as release 84051fc did. Their safetensors are left out, so none can be remade."""
    conversions = {models.RERANK_MODEL: models.rerank_gguf(), models.EMBEDDING_MODEL: models.embedding_gguf()}
    for name, conversion in conversions.items():
        content = conversion.read_bytes()
        assert hashlib.sha256(content).hexdigest() == RELEASED[name]
        repo = Path("hub", "models--" + name.lower().replace("/", "--"))
        shutil.copytree(models.CACHE / repo, cache / repo, ignore=shutil.ignore_patterns("*.safetensors"))
        commit = (cache / repo / "refs/main").read_text().split()[0]
        folder = cache / "converted/v1" / hashlib.sha256(f"{commit}\n".encode()).hexdigest()[:16]
        folder.mkdir(parents=True)
        (folder / f"{name.partition('/')[2].lower()}.gguf").write_bytes(content)


def cosine(one, other):
    return np.dot(one, other) / np.linalg.norm(one) / np.linalg.norm(other)


async def vectors(server, given, **more):
    reply = await server.call("/v1/embeddings", {"input": given, **more})
    assert reply.status == 200, reply.said
    return [entry["embedding"] for entry in reply.said["data"]]


async def disagreements(server, texts, **more):
    """The cosine of each text whose vector is not the reference's of that name."""
    cosines = {}
    for name, vector in zip(texts, await vectors(server, list(texts.values()), **more), strict=True):
        expected = np.frombuffer(base64.b64decode(VALUES["vectors"][name]), np.int8)
        cosines[name] = cosine(vector, expected.astype(float))
    return {name: value for name, value in cosines.items() if not value >= 0.999}


async def check_ranking(server, name, route="/v1/rerank", **more):
    """Compared as logits, since the sigmoid would hide an error near 0 or 1."""
    query, documents = (reference.RANKINGS | reference.CUT_RANKINGS)[name]
    reply = await server.call(route, {"query": query, "documents": documents, **more})
    assert reply.status == 200, reply.said
    scores = {result["index"]: result["relevance_score"] for result in reply.said["results"]}
    logits = {index: math.log(score / (1 - score)) for index, score in scores.items()}
    assert logits == pytest.approx(dict(enumerate(VALUES["logits"][name])), abs=0.02)
    assert list(scores.values()) == sorted(scores.values(), reverse=True)


async def refusal(server, route, body):
    reply = await server.call(route, body)
    assert reply.status == 400, reply.said
    return reply.said["error"]["message"]


def tiny_reranker(target, keys=None, without=()):
    """Write a GGUF with a BERT reranker's header and head. `without` names keys or tensors to leave out."""
    keys = {
        "bert.attention.causal": False,
        "bert.pooling_type": int(gguf.PoolingType.RANK),
        "tokenizer.ggml.model": "bert",
        "tokenizer.ggml.tokens": ["[UNK]", "[CLS]", "[SEP]", "▁a"],
        **(keys or {}),
    }
    shapes = {"token_embd.weight": (4, 8), "token_types.weight": (2, 8), "cls.output.weight": (1, 8)}
    shapes |= {"cls.output.bias": (1,), "cls.bias": (8,), "cls.weight": (8, 8)}
    writer = gguf.GGUFWriter(target, "bert")
    for name, value in keys.items():
        if name not in without:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, shape in shapes.items():
        if name not in without:
            writer.add_tensor(name, np.ones(shape, np.float32))
    models.finish_gguf(writer)
    return target
