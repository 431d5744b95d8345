"""Keeps the import paths that released backends use, for modules that now live elsewhere."""

import importlib
import sys

from utils import job, routes

_MOVED = {
    "engine.client": "engine.calls.client",
    "engine.profile": "engine.calls.profile",
    "engine.request": "engine.calls.request",
    "engine.backends.bridge": "engine.apis",
    "engine.backends.fields": "engine.backends.common.fields",
    "engine.backends.repairs": "engine.backends.common.repairs",
}

for _old, _new in _MOVED.items():
    _package, _, _name = _old.rpartition(".")
    sys.modules[_old] = importlib.import_module(_new)
    setattr(sys.modules[_package], _name, sys.modules[_old])

vars(sys.modules["engine.request"])["ROUTES"] = tuple(routes.ENGINE_ROUTES)
for _name in ("COMPLETIONS", "EMBEDDINGS", "RESPONSES", "MESSAGES", "COUNT_TOKENS", "RERANK", "TOKENIZE"):
    vars(job)[_name] = vars(sys.modules["engine.request"])[_name] = getattr(routes, _name)
