"""Ollama's names, plan and templates, and the cases that need a model or a GPU that tests do not have."""

import logging

import pytest

from engine.backends.ollama import Ollama, requests, store
from engine.backends.ollama.address import BROWSER_BLOCKED_PORTS
from engine.backends.ollama.server import Card
from engine.backends.ollama.template import ChatTemplate
from engine.calls.profile import Profile
from engine.calls.request import Request
from engine.launch import Launch, Planner
from engine.runtime.machine import Machine
from tests.support import models
from tests.support.hub import Hub
from utils.errors import ConfigError, InvalidRequest
from utils.routes import CHAT
from utils.settings import Settings

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Plans a start, and starts nothing. The Hub is an empty one on loopback."""

    def planned(name, **more):
        settings = Settings(model_name=name, engine_command="true", stoker_cache=tmp_path / "cache", **more)
        return Ollama(settings).plan(Planner(settings, Machine(), 1234))

    for name in ("OLLAMA_MODELS", "OLLAMA_NUM_PARALLEL", "OLLAMA_CONTEXT_LENGTH", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    with Hub() as planned.hub:
        monkeypatch.setenv("HF_ENDPOINT", planned.hub.url)
        yield planned


@pytest.mark.parametrize("name", ["llama3.2", "llama3.2:1b", "example.test:5000/team/model:q4"])
def test_an_ollama_name_is_left_for_the_server_to_pull(plan, name):
    assert plan(name).weights is None and not plan.hub.requests


def test_owner_and_name_are_tried_on_the_hub_and_else_left_for_the_server(plan):
    plan.hub.add("acme/smol-GGUF", {"smol-Q8_0.gguf": b"GGUF" + bytes(60)})
    for name in ("acme/smol-GGUF:Q8_0", "hf.co/acme/smol-GGUF:Q8_0", "acme/smol-GGUF/smol-Q8_0.gguf"):
        assert plan(name).weights.path.name == "smol-Q8_0.gguf"
    assert plan("someone/model:8b").weights is None


def test_the_server_is_private_and_settings_win_over_ollamas_variables(plan, monkeypatch):
    for name, value in (("HOST", "0.0.0.0"), ("NUM_PARALLEL", "5"), ("CONTEXT_LENGTH", "999")):
        monkeypatch.setenv(f"OLLAMA_{name}", value)
    launch = plan("llama3.2", max_model_len=512, engine_args="--num-gpu 20 --port 1")
    assert launch.command[1:] == ["serve"] and launch.slots == 5
    host, _, port = launch.env["OLLAMA_HOST"].partition(":")
    assert host.startswith("127.") and int(port) in BROWSER_BLOCKED_PORTS
    assert launch.url == f"http://{launch.env['OLLAMA_HOST']}"
    expected = {"CONTEXT_LENGTH": "512", "NO_CLOUD": "1", "KEEP_ALIVE": "-1"}
    assert {name: launch.env[f"OLLAMA_{name}"] for name in expected} == expected


@pytest.mark.real
def test_what_ollama_cannot_use_is_refused_before_it_starts(plan, tmp_path):
    for part in (1, 2):
        (tmp_path / f"big-0000{part}-of-00002.gguf").write_bytes(b"GGUF" + bytes(60))
    (tmp_path / "bad.jinja").write_text("{% if %}")
    (tmp_path / "empty.jinja").write_text("\n", encoding="utf-16")
    for name, flags, cause in (
        ("what is this?", "", r"llama3\.2:1b.*owner/repository"),
        (tmp_path / "big-00001-of-00002.gguf", "", "split GGUF"),
        (models.demo_gguf(), "--chat-template-file bad.jinja", "does not parse"),
        (models.demo_gguf(), "--chat-template-file none.jinja", "Cannot read"),
        (models.demo_gguf(), "--chat-template-file empty.jinja", "is empty"),
        ("llama3.2", "--chat-template-file bad.jinja", "brings its own"),
        ("llama3.2", "--num-thread many", "whole number"),
    ):
        with pytest.raises(ConfigError, match=cause):
            plan(str(name), engine_args=flags)


def test_names_are_compared_as_ollama_compares_them():
    assert store.same("Llama3.2", "registry.ollama.ai/library/llama3.2:latest")
    assert not store.same("llama3.2", "llama3.2:1b")
    assert store.full_name("owner/repository/folder") is store.full_name("model.gguf") is None


@pytest.mark.real
def test_a_template_survives_the_store_and_knows_its_special_tokens():
    template = ChatTemplate.of_gguf(models.demo_gguf(), "{{ bos_token }}*/}}{{ eos_token }}")
    assert ChatTemplate.carried_by(template.as_go_template()).render(HI) == "<|im_start|>*/}}<|im_end|>"
    assert ChatTemplate("{{ bos_token }}a", "<s>", adds_bos=True).render(HI) == "a"


@pytest.mark.parametrize("source", ["{{ raise_exception('no') }}", "{{ messages.pop() }}"])
def test_a_template_that_raises_fails_the_job_alone(source):
    with pytest.raises(InvalidRequest, match="template refused"):
        ChatTemplate(source).render(HI)


def test_tools_are_offered_only_if_ollama_could_parse_the_calls():
    listed = (
        "{{ tools | tojson }}{% for m in messages %}{% for c in m.tool_calls %}CALL{% endfor %}{% endfor %}"
    )
    as_json = ChatTemplate(listed.replace("CALL", "[TOOL_CALLS] [{{ c.function | tojson }}]"))
    as_xml = ChatTemplate(listed.replace("CALL", "<function={{ c.function.name }}><parameter=key>"))
    assert "{{ if .ToolCalls }}[TOOL_CALLS] {" in as_json.as_go_template()
    assert "Tools" not in as_xml.as_go_template().partition("*/}}")[2]


def sent(body, *capabilities, template=None, penalises=True):
    request = Request(CHAT, {"messages": HI, **body})
    requests.translate(request)
    return requests.call(request, Card(frozenset(capabilities), frozenset(), template, penalises), {})[1]


def test_a_penalty_is_refused_where_ollamas_sampler_has_none():
    assert sent({"repetition_penalty": 1, "presence_penalty": 0}, penalises=False)
    with pytest.raises(InvalidRequest, match="repetition_penalty"):
        sent({"repetition_penalty": 1.2}, penalises=False)


def test_pictures_keep_their_place_and_need_a_model_that_sees():
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    body = {"messages": [{"role": "user", "content": [{"type": "text", "text": "See"}, picture]}]}
    (message,) = sent(body, "vision", template=ChatTemplate("<{{ messages[0].content }}>"))["messages"]
    assert (message["content"], message["images"]) == ("<See\n[img]>", ["AAAA"])
    with pytest.raises(InvalidRequest, match="image_url"):
        sent(body)


@pytest.mark.parametrize(("on_gpu", "said"), [(0, "none of it"), (600, "only 60%"), (1000, None)])
def test_the_share_on_the_cpu_is_read_from_the_loaded_model(on_gpu, said):
    ollama = Ollama(Settings())
    ollama._loaded = {"size": 1000, "size_vram": on_gpu}
    share = ollama.why_on_cpu(Launch([]), [], Profile({}, 1))
    assert said in share if said else share is None


def test_a_log_line_keeps_its_details_only_on_request():
    line = 'time=1 level=WARN source=harmonyparser.go:9 msg="no such function" name="secret"'
    assert Ollama(Settings()).log_line(line) == (logging.WARNING, line.removesuffix(' name="secret"'))
    assert Ollama(Settings(log_content=True)).log_line(line) == (logging.WARNING, line)
