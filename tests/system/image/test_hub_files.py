"""The listing for RunPod's Hub, against the settings that it fills in."""

import json
import re

import pytest

from engine.models.names import parse
from stoker.all_settings import GROUPS
from tests.support.worker import ROOT
from utils.settings import Settings

HUB = json.loads((ROOT / ".runpod/hub.json").read_text())
TESTS = json.loads((ROOT / ".runpod/tests.json").read_text())
FORM = {entry["key"]: entry["input"] for entry in HUB["config"]["env"]}
OURS = sorted(FORM.keys() - {"RUNPOD_INIT_TIMEOUT"})  # that one is read by the platform
OWNERS = {name.upper(): group for group in GROUPS for name in group.model_fields}
SCHEMAS = {group: group.model_json_schema()["properties"] for group in GROUPS}
DEFAULTS = {key: field["default"] for key, field in FORM.items() if "default" in field}
PRESETS = {preset["name"]: preset["defaults"] for preset in HUB["config"]["presets"]}
PRESETS["tests.json"] = {entry["key"]: entry["value"] for entry in TESTS["config"]["env"]}


def loaded(key, value):
    """The setting, after the form has turned `value` into a variable."""
    if isinstance(value, bool):
        value = FORM[key]["trueValue" if value else "falseValue"]
    return getattr(OWNERS[key].load({key: str(value)}), key.lower())


def test_every_variable_is_a_setting_and_is_asked_for_once():
    assert set(OURS) <= OWNERS.keys()
    assert len(FORM) == len(HUB["config"]["env"])


@pytest.mark.parametrize("key", OURS)
def test_a_field_has_its_settings_type_default_choices_and_limits(key):
    field, setting = FORM[key], OWNERS[key].model_fields[key.lower()]
    schema = SCHEMAS[OWNERS[key]][key.lower()]
    first = schema.get("anyOf", [schema])[0]
    kind = {"integer": "number", "array": "string"}.get(first["type"], first["type"])
    assert field["type"].replace("huggingface", "string") == kind
    if "default" in field:
        assert loaded(key, field["default"]) == setting.default
    if kind == "boolean":
        assert (loaded(key, True), loaded(key, False)) == (True, False)
    assert [option["value"] for option in field.get("options", ())] == first.get("enum", [])
    if kind == "number":
        assert field["min"] == (first["minimum"] if "minimum" in first else first["exclusiveMinimum"] + 1)
        assert field.get("max") == first.get("maximum")


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_loads_on_top_of_the_defaults(name):
    assert {key for key in FORM if FORM[key].get("required")} <= PRESETS[name].keys() <= FORM.keys()
    env = {key: str(value) for key, value in {**DEFAULTS, **PRESETS[name]}.items()}
    for group in GROUPS:
        group.load(env)
    assert parse(env["MODEL_NAME"], None, "MODEL_NAME").repo


def test_the_defaults_change_no_deadline():
    """Some settings follow another only when that one is set, even to its default."""
    settings = Settings.load({key: str(value) for key, value in DEFAULTS.items()})
    assert settings.reply_timeout == Settings().reply_timeout
    assert DEFAULTS["RUNPOD_INIT_TIMEOUT"] > settings.startup_timeout


def test_the_hub_builds_the_default_engine_and_tests_it_where_it_is_deployed():
    assert re.search(r"^ARG ENGINE=(.*)", (ROOT / "Dockerfile").read_text(), re.M)[1] == Settings().engine
    for name in ("allowedCudaVersions", "gpuCount"):
        assert TESTS["config"][name] == HUB["config"][name]


def test_the_hub_allows_the_images_cuda_and_each_newer_one():
    """RunPod matches the list exactly, so a version that is left out rules out its hosts."""
    guide = (ROOT / "docs/deploy.md").read_text()
    oldest = re.search(r"^\| `llama.cpp` \|.* ([\d.]+) \|$", guide, re.M)[1]
    released = ["12.4", "12.5", "12.6", "12.8", "12.9", "13.0", "13.1", "13.2", "13.3"]
    assert HUB["config"]["allowedCudaVersions"] == released[released.index(oldest) :]
