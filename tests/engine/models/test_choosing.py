"""Names, and which files they pick."""

import pytest

from engine.models import public_name
from engine.models.names import parse
from engine.models.plan import make_plan
from utils.errors import ConfigError

REPOSITORY = [
    "README.md",
    "config.json",
    "m-BF16.gguf",
    "m-IQ4_XS.gguf",
    "m-Q2_K.gguf",
    "m-Q2_K_L.gguf",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m.fp16.gguf",
    "m-imatrix.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "Q6_K/m-Q6_K-00001-of-00003.gguf",
    "Q6_K/m-Q6_K-00003-of-00003.gguf",
]
SHARDS = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]


def plan(name, files=REPOSITORY, gguf=True):
    return make_plan(parse(name), files, gguf=gguf)


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("o/r", ["m-Q4_K_M.gguf"]),
        ("o/r:latest", ["m-Q4_K_M.gguf"]),
        ("o/r:main", ["m-Q4_K_M.gguf"]),
        ("o/r:q2_k", ["m-Q2_K.gguf"]),
        ("o/r:F16", ["m.fp16.gguf"]),
        ("o/r:Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("o/r:UD-Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("o/r:Q8_0", SHARDS),
        ("o/r/Q8_0", SHARDS),
        (f"o/r/{SHARDS[1]}", SHARDS),
        ("o/r/M-iq4_xs.gguf", ["m-IQ4_XS.gguf"]),
        ("o/r:m-BF16.gguf", ["m-BF16.gguf"]),
        ("hf.co/o/r:BF16", ["m-BF16.gguf"]),
        ("https://huggingface.co/o/r/resolve/main/m-Q2_K.gguf?download=true", ["m-Q2_K.gguf"]),
        ("https://huggingface.co/o/r/tree/main?show_file_info=m-Q2_K.gguf", ["m-Q2_K.gguf"]),
        ("https://huggingface.co/o/r/tree/main/Q8_0#files", SHARDS),
    ],
)
def test_a_name_picks_one_quantisation(name, files):
    assert plan(name).files == files


def test_a_link_keeps_a_revision_that_has_slashes():
    ref = parse("https://huggingface.co/o/r/blob/refs%2Fpr%2F1/m.gguf")
    assert (ref.revision, ref.inner) == ("refs/pr/1", "m.gguf")


SHA = "0c351dd" + "a" * 33


@pytest.mark.parametrize(
    ("name", "configured", "revision", "rest", "served"),
    [
        ("o/r:main", None, "main", "", "o/r"),
        (f"o/r:{SHA}", None, SHA, "", "o/r"),
        ("o/r:0C351DD", None, "0c351dd", "", "o/r"),
        (f"https://huggingface.co/o/r:{SHA}", None, SHA, "", "o/r"),
        ("o/r:refs/pr/2", None, "refs/pr/2", "", "o/r"),
        ("o/r:Q8_0:main", None, "main", "Q8_0", "o/r:Q8_0"),
        (f"o/r:{SHA}:BF16", None, SHA, "BF16", "o/r:BF16"),
        ("o/r/m.gguf:main", None, "main", "m.gguf", "o/r/m.gguf"),
        ("o/r@v1.0:Q8_0", None, "v1.0", "Q8_0", "o/r:Q8_0"),
        ("hf://o/r@refs/pr/2/m.gguf", None, "refs/pr/2", "m.gguf", "o/r/m.gguf"),
        ("o/r:main", "v2", "v2", "", "o/r"),
        (f"o/r:{SHA}", "main", SHA, "", "o/r"),
        ("o/r:0c351dd", SHA, SHA, "", "o/r"),
        ("o/r:bf16", None, "", "bf16", "o/r:bf16"),
        ("o/r:main-Q8_0", "v2", "v2", "main-Q8_0", "o/r:main-Q8_0"),
    ],
)
def test_a_name_may_carry_a_revision_which_clients_do_not_see(name, configured, revision, rest, served):
    ref = parse(name, configured)
    assert (ref.repo, ref.revision, ref.inner + ref.quant) == ("o/r", revision, rest)
    assert public_name(name) == served


def test_two_revisions_are_not_guessed_between():
    with pytest.raises(ConfigError, match="revision 0c351dd, and MODEL_REVISION is v2"):
        parse("o/r:0c351dd", "v2")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("o/r:Q4_K", "no quantisation Q4_K.*BF16, F16, IQ4_XS, Q2_K, Q2_K_L, Q4_K_M, Q8_0, UD-Q4_K_XL"),
        ("o/r:Q6_K", "missing: Q6_K/m-Q6_K-00002-of-00003.gguf"),
        ("o/r/other.gguf", "no file other.gguf.*m-BF16.gguf"),
        ("o/r/README.md", "neither a GGUF file nor a folder"),
        ("llama3:8b", "ENGINE=ollama"),
        ("my model", "not a model name.*owner/repository:QUANT"),
        ("o/r/../x.gguf", "not a model name"),
        ("o/r:refs/../../x", "not a model name"),
        ("o/r@..%2Fx", "not a model name"),
        ("s3://bucket/model", "not a model name"),
        ("/no/such/folder", "no such file or folder"),
        ("absent.gguf", "no such file or folder"),
    ],
)
def test_a_wrong_name_is_refused_with_the_choices(name, message):
    with pytest.raises(ConfigError, match=message):
        plan(name)


def test_two_models_of_one_quantisation_are_not_guessed_between():
    with pytest.raises(ConfigError, match=r"several files.*base-Q8_0.gguf, chat-Q8_0.gguf"):
        plan("o/r:Q8_0", ["base-Q8_0.gguf", "chat-Q8_0.gguf"])


def test_a_model_published_whole_and_split_is_fetched_once():
    assert plan("o/r", [*SHARDS, "m-Q8_0.gguf"]).files == ["m-Q8_0.gguf"]


def test_one_projector_comes_with_the_model():
    files = [*REPOSITORY, "mmproj-F32.gguf", "mmproj-F16.gguf", "mmproj-BF16.gguf"]
    assert plan("o/r:Q8_0", files).files == [*SHARDS, "mmproj-F16.gguf"]
    assert plan("o/r:F16", files).files == ["m.fp16.gguf", "mmproj-F16.gguf"]


def test_a_folder_has_each_weight_once():
    needed = ["1_Pooling/config.json", "2_Dense/model.safetensors", "chat_template.jinja", "config.json"]
    needed += ["model-00001-of-00001.safetensors", "modeling_x.py", "tokenizer.model"]
    others = ["pytorch_model.bin", "consolidated.safetensors", "original/params.json", "onnx/model.onnx"]
    others += ["2_Dense/pytorch_model.bin", "checkpoint-5/model.safetensors", "m-Q8_0.gguf", "README.md"]
    assert plan("o/r", needed + others, gguf=False).files == needed
    assert plan("o/r:Q8_0", needed + others, gguf=False).files == ["m-Q8_0.gguf"]
    assert plan("o/r", needed + others).files == ["m-Q8_0.gguf"]


def test_older_weights_serve_where_there_are_no_safetensors():
    files = ["config.json", "pytorch_model.bin", "training_args.bin"]
    assert plan("o/r", files, gguf=False).files == files[:2]


def test_a_quantisation_of_a_safetensors_repository_names_what_can_be_had():
    with pytest.raises(ConfigError, match=r"no Q4_K_M.*Q8_0, F16, F32"):
        plan("o/r:Q4_K_M", ["config.json", "model.safetensors"])


@pytest.mark.parametrize(
    ("name", "served"),
    [
        ("Org/Repo:Q8_0", "Org/Repo:Q8_0"),
        ("llama3:8b", "llama3:8b"),
        ("llama3:main", "llama3:main"),
        ("models.example.com/user/model:main", "models.example.com/user/model:main"),
        ("/models/Qwen2.5-7B.gguf", "Qwen2.5-7B"),
        ("./big-00001-of-00003.gguf", "big"),
        ("/models/Qwen2.5-7B/", "Qwen2.5-7B"),
        ("/volume/hub/models--Org--Repo/snapshots/abc/m.gguf", "Org/Repo"),
    ],
)
def test_the_served_name_is_never_a_path(name, served):
    assert public_name(name) == served
