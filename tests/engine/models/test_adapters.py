"""PEFT adapters: what is converted and how, what is refused, and an adapter that brings its base."""

import dataclasses
import json
import sys

import gguf
import numpy as np
import pytest

from engine import backends
from engine.launch import Flags, Planner
from engine.models import task_runner
from engine.models.adapters import lineage
from engine.runtime.machine import Machine
from tests.engine.models.helpers import llama, tiny_llama, write
from tests.support import models, sparse
from tests.support.peft import peft_files, peft_folder
from utils.errors import ConfigError, HostError, NoSuchAdapter

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
VISION = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj"
BASE = "Llama-3.1-8B-Instruct.gguf"


def tiny(seed=0, **options):
    """An adapter's files for `write_base`'s model."""
    usual = {"layers": 2, "shapes": {"self_attn.q_proj": (8, 8), "self_attn.k_proj": (4, 8)}, "r": 2}
    return peft_files(seed, **usual | {"base_model_name_or_path": "org/base"} | options)


def pair(module, b=1):
    return {f"{module}.lora_A.weight": np.ones((2, 8)), f"{module}.lora_B.weight": np.full((8, 2), b)}


def write_base(path, architecture="llama"):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(2)
    writer.add_head_count(2)
    writer.add_head_count_kv(1)
    for layer in range(2):
        writer.add_tensor(f"blk.{layer}.attn_q.weight", np.zeros((8, 8), np.float32))
        writer.add_tensor(f"blk.{layer}.attn_k.weight", np.zeros((4, 8), np.float32))
    models.finish_gguf(writer)
    return path


@pytest.fixture
def planner(settings, tmp_path):
    write_base(tmp_path / BASE)

    def build(**own):
        own = {"model_name": BASE, "engine_command": (sys.executable,), **own}
        return Planner(settings.model_copy(update=own), Machine(), port=1)

    return build


def plan(planner):
    return backends.configured(planner.settings).plan(planner)


def tensors_in(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def test_b_is_scaled_for_each_module_and_permuted_only_for_llama(planner, tmp_path):
    rows = {f"{QUERY}.lora_B.weight": np.arange(8).repeat(2).reshape(8, 2)}
    rows |= {name.replace("layers.0", "layers.1"): values for name, values in rows.items()}
    options = {"use_rslora": True, "lora_alpha": 2**0.5, "alpha_pattern": {r"1\.self_attn\.q_proj": 8**0.5}}
    folder = str(write(tmp_path / "a", tiny(tensors=rows | pair(VISION, b=0), **options)))
    on_llama = tensors_in(planner().adapter(folder, gguf=True))
    assert on_llama["blk.0.attn_q.weight.lora_b"][:, 0] == pytest.approx([0, 2, 1, 3, 4, 6, 5, 7])
    assert on_llama["blk.1.attn_q.weight.lora_b"][:, 0] == pytest.approx([0, 4, 2, 6, 8, 12, 10, 14])
    assert len(on_llama) == 8

    write_base(tmp_path / BASE, "qwen2")
    on_qwen = tensors_in(planner().adapter(folder, gguf=True))
    assert on_qwen["blk.0.attn_q.weight.lora_b"][:, 0] == pytest.approx(range(8))


def test_a_conversion_is_kept_until_the_adapter_is_overwritten(planner, tmp_path, monkeypatch):
    folder = write(tmp_path / "a", tiny())
    started = planner(lora_adapters=(f"a={folder}",), model_name=None, engine_args=("-m", BASE))
    first = Flags(plan(started).command).value("--lora")
    with monkeypatch.context() as patch:
        patch.delattr(task_runner, "run")
        assert str(planner().adapter(str(folder), gguf=True)) == first
        again = plan(dataclasses.replace(started, on_demand={"b": tmp_path / BASE}))
        assert (again.adapters, again.default_adapter) == (("a", "b"), None)
    write(folder, tiny(seed=1))
    second = started.adapter(str(folder), gguf=True)
    assert second.read_bytes() != (tmp_path / first).read_bytes()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (tiny(use_dora=True), "DoRA"),
        (tiny(peft_type="LOHA"), "LOHA"),
        (tiny(modules_to_save=["lm_head"]), "modules_to_save.*lm_head"),
        (tiny(trainable_token_indices=[1]), "trainable tokens"),
        (tiny(bias="all"), "biases"),
        (tiny(init_lora_weights="pissa_niter_4"), "pissa_niter_4"),
        (tiny(use_next_years_idea=True), "use_next_years_idea"),
        (tiny(lora_alpha="8"), "lora_alpha, which is not a number"),
        (tiny(alpha_pattern={"(": 1}), "alpha_pattern"),
        (tiny(rank_pattern={"q_proj": 4}), "rank"),
        (tiny(tensors={f"{QUERY}.lora_magnitude_vector": np.ones(8)}), "lora_magnitude_vector"),
        (tiny(tensors=pair("base_model.model.lm_head")), "adapts lm_head"),
        (tiny(tensors=pair(VISION)), "vision layers"),
        (tiny(tensors=pair(QUERY, b=np.nan)), "NaN"),
        (tiny(layers=0), "no LoRA tensors"),
        (tiny(layers=1), "another base.*1 layers, and the base 2"),
        (tiny(layers=3), "another base.*layers.2"),
        (tiny(shapes={"self_attn.k_proj": (8, 8)}), "another base.*8 x 8, and the base's 4 x 8"),
        (tiny(auto_mapping={"base_model_class": "Qwen2ForCausalLM"}), "another base.*Qwen2ForCausalLM"),
        (tiny(base_model_name_or_path="meta-llama/Llama-3.1-8B"), "trained on meta-llama/Llama-3.1-8B"),
        ({**tiny(), "adapter_config.json": b"["}, "not a JSON object"),
        ({**tiny(), "adapter_model.safetensors": tiny()["adapter_model.safetensors"][:-4]}, "cut short"),
        ({"adapter_config.json": b"{}", "adapter_model.bin": b""}, "pickled"),
    ],
)
def test_what_would_not_give_pefts_numbers_is_refused_by_name(planner, tmp_path, files, message):
    with pytest.raises(ConfigError, match=f"LORA_SOURCES.*{message}") as refusal:
        planner().adapter(str(write(tmp_path / "a", files)), gguf=True, setting="LORA_SOURCES")
    assert not isinstance(refusal.value, NoSuchAdapter)
    assert not list(tmp_path.glob("cache/converted/**/*.gguf"))


def test_another_family_and_a_gguf_adapter_for_another_base_are_refused(planner, tmp_path):
    adapter = str(models.lora_gguf(tmp_path))
    with pytest.raises(ConfigError, match=r"another base.*attn_output"):
        planner().adapter(adapter, gguf=True)
    write_base(tmp_path / BASE, "granite")
    with pytest.raises(ConfigError, match="its architecture is llama, and the base's granite"):
        planner().adapter(adapter, gguf=True)
    with pytest.raises(ConfigError, match="architecture is granite, and Stoker converts adapters for Llama"):
        planner().adapter(str(write(tmp_path / "a", tiny())), gguf=True)


@pytest.mark.parametrize(
    ("recorded", "served", "differ"),
    [
        (
            "unsloth/Meta-Llama-3.1-8B-Instruct-bnb-4bit",
            "bartowski/Meta-Llama-3.1-8B-Instruct-GGUF:Q8_0",
            False,
        ),
        ("unsloth/llama-3-8b-Instruct-bnb-4bit", "meta-llama/Meta-Llama-3-8B-Instruct", False),
        ("unsloth/Qwen3-8B-unsloth-bnb-4bit", "bartowski/Qwen_Qwen3-8B-GGUF", False),
        ("google/gemma-3-4b-it", "google/gemma-3-4b-it-qat-q4_0-gguf", False),
        ("google/gemma-2b-it", "org/gemma-2b-it-GGUF", False),
        ("meta-llama/Llama-3.1-8B-Instruct", "/models/llama3-8b.gguf", False),
        ("meta-llama/Llama-3.1-8B-Instruct", "me/our-model-GGUF", False),
        ("/workspace/llama-3.1-8b", "unsloth/Llama-3.1-8B-Instruct-GGUF", False),
        ("models/llama-3.1-8b", "unsloth/Llama-3.1-8B-GGUF", False),
        ("meta-llama/Llama-3.1-8B", "unsloth/Llama-3.1-8B-Instruct-GGUF", True),
        ("meta-llama/Meta-Llama-3-8B", "meta-llama/Llama-3.1-8B", True),
        ("Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen2.5-Coder-7B-Instruct-GGUF", True),
        ("Qwen/Qwen3-8B-Base", "Qwen/Qwen3-8B-GGUF", True),
        ("mistralai/Mistral-7B-Instruct-v0.2", "org/Mistral-7B-Instruct-v0.3-GGUF", True),
        ("mistralai/Mistral-7B-v0.1", "/models/llama3-8b.gguf", True),
        ("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct", True),
    ],
)
def test_only_names_that_clearly_differ_are_another_base(recorded, served, differ):
    assert lineage.are_different_models(recorded, served) is differ


def test_a_name_that_is_no_adapter_costs_no_weights(planner, hub, tmp_path):
    hub.add("o/model", tiny_llama())
    hub.add("o/model-GGUF", {"m-Q4_0.gguf": sparse.model(tmp_path, "llama-8b")})
    for source in ("hf://o/none", "hf://o/model", "hf://o/model-GGUF", "/none", str(tmp_path / BASE)):
        with pytest.raises(NoSuchAdapter):
            planner().adapter(source, gguf=True)
    assert "model.safetensors" not in hub.downloaded and hub.bytes_served < 10**7
    hub.status = 400
    with pytest.raises(HostError):
        planner().adapter("hf://o/none", gguf=True)


def test_only_the_adapter_comes_from_a_repository_that_holds_the_merged_model_too(planner, hub, tmp_path):
    files = {**tiny_llama(), "lora_model.Q4_K_M.gguf": tmp_path / BASE, **tiny()}
    hub.add("o/a", {f"run/{name}": content for name, content in files.items()}, revision="v1")
    assert len(tensors_in(planner().adapter("hf://o/a@v1/run", gguf=True))) == 8
    assert hub.downloaded == {"run/adapter_config.json", "run/adapter_model.safetensors"}


def test_an_adapter_as_the_model_is_fetched_with_its_base_and_then_starts_offline(planner, hub, tmp_path):
    hub.add("unsloth/base", {"m-Q4_K_M.gguf": tmp_path / BASE})
    files = tiny(base_model_name_or_path="unsloth/base-unsloth-bnb-4bit")
    hub.add("me/tuned", {**files, "chat_template.jinja": b"{{ messages }}"}, revision="v2")
    own = {"model_name": "me/tuned", "model_revision": "v2"}
    own["lora_adapters"] = (f"other={write(tmp_path / 'other', tiny(seed=1))}",)
    plan(dataclasses.replace(planner(**own), fetching=True))
    hub.requests.clear()
    launch = plan(planner(**own))
    assert (launch.adapters, launch.default_adapter) == (("me/tuned", "other"), "me/tuned")
    assert launch.weights.path.name == "m-Q4_K_M.gguf" and not hub.requests
    assert Flags(launch.command).value("--chat-template-file").endswith("chat_template.jinja")
    assert launch.env["LLAMA_ARG_CACHE_RAM"] == "0"


def test_a_base_that_only_the_training_machine_had_is_named_in_base_model(planner, tmp_path):
    folder = str(write(tmp_path / "lr=1e-4", tiny(base_model_name_or_path="/scratch/base")))
    with pytest.raises(
        ConfigError, match=r"/scratch/base, a path on the machine that trained it.*BASE_MODEL"
    ):
        plan(planner(model_name=folder))
    with pytest.raises(ConfigError, match=r"'/none', the base model of the adapter.*BASE_MODEL"):
        plan(planner(model_name=folder, base_model="/none"))
    launch = plan(planner(model_name=folder, base_model=BASE, served_model_name="mine"))
    assert (launch.weights.path.name, launch.default_adapter) == (BASE, "mine")


def test_a_gguf_adapter_as_the_model_needs_a_whole_model_in_base_model(planner, tmp_path):
    adapter = str(models.lora_gguf(tmp_path))
    with pytest.raises(ConfigError, match=r"does not name its base model.*BASE_MODEL"):
        plan(planner(model_name=adapter))
    with pytest.raises(ConfigError, match="is an adapter too"):
        plan(planner(model_name=adapter, base_model=str(write(tmp_path / "a", tiny()))))


def test_on_vllm_the_adapter_has_the_served_name_and_is_checked_against_config_json(planner, tmp_path):
    config = {"model_type": "llama", "hidden_size": 8, "num_key_value_heads": 1, "num_hidden_layers": 2}
    base = write(tmp_path / "base", tiny_llama(config))
    folder = write(tmp_path / "tuned", tiny(base_model_name_or_path=str(base)))
    started = planner(engine="vllm", model_name=str(folder), served_model_name="base")
    started.cache["flags"] = {}
    launch = plan(started)
    flags = Flags(launch.command)
    assert (flags.value("--model"), flags.value("--served-model-name")) == (str(base), "base-base")
    assert json.loads(flags.value("--lora-modules")) == {"name": "base", "path": str(folder)}
    assert (launch.adapters, launch.default_adapter) == (("base",), "base")
    with pytest.raises(ConfigError, match="another base"):
        started.adapter(str(write(tmp_path / "deeper", tiny(layers=3))), gguf=False)


def test_an_ordinary_model_on_disk_is_planned_with_no_child(planner, monkeypatch):
    monkeypatch.delattr(task_runner, "run")
    launch = plan(planner())
    assert (launch.weights.path.name, launch.adapters, launch.default_adapter) == (BASE, (), None)


@pytest.mark.real
async def test_a_converted_adapter_changes_the_demo_models_answer(planner, tmp_path):
    base = models.demo_gguf()
    adapter = planner(model_name=str(base)).adapter(str(peft_folder(tmp_path / "a")), gguf=True)
    async with llama(base, "--lora", adapter, "--no-warmup") as post:
        job = {"prompt": "The capital of France is", "temperature": 0, "n_predict": 2}
        plain, tuned = (post("/completion", **job, lora=[{"id": 0, "scale": s}])["content"] for s in (0, 1))
    assert "Paris" in plain and "Paris" not in tuned
