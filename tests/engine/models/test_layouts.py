"""GGUF repositories as their publishers lay them out."""

import pytest

from engine.models import quants
from engine.models.names import parse
from engine.models.plan import make_plan
from utils.errors import ConfigError


def listing(words):
    """`m` is m.gguf, `m*2` its two shards, and `m+2` its two parts."""
    files = []
    for word in words.split():
        stem, count = word[:-2], range(1, 1 + int(word[-1])) if word[-2:-1] in ("*", "+") else ()
        if not count:
            files.append(f"{word}.gguf")
        elif "*" in word:
            files += [f"{stem}-{number:05}-of-{len(count):05}.gguf" for number in count]
        else:
            files += [f"{stem}.gguf.part{number}of{len(count)}" for number in count]
    return files


def plan(suffix, words):
    return make_plan(parse(f"o/r{suffix}"), [*listing(words), "README.md"], gguf=True)


GEMMA = "m-UD-Q4_K_XL MTP/m-Q4_0-MTP MTP/m-Q8_0-MTP mtp-m"
IN_PARTS = "m.i1-IQ1_S m.i1-Q4_K_M+2 m.i1-Q6_K+3 m.imatrix"
TWINS = "m-Q4_K_M m-MTP-Q4_K_M m-Q8_0 m-MTP-Q8_0"


@pytest.mark.parametrize(
    ("words", "suffix", "chosen"),
    [
        (GEMMA, "", "m-UD-Q4_K_XL"),
        (GEMMA, "/MTP/m-Q4_0-MTP.gguf", "MTP/m-Q4_0-MTP"),
        (GEMMA, "/MTP:Q8_0", "MTP/m-Q8_0-MTP"),
        ("m-Q8_0 mtp-m-Q4_0 dflash-m-Q4_K_M eagle3-m-Q4_K_S dspark-m-Q4_0", "", "m-Q8_0"),
        ("m-Q8_0 mtp-m-Q8_0 dflash-m-Q8_0", ":Q8_0", "m-Q8_0"),
        ("m-Q8_0 m-DFlash2-Q4_K_M m-draft-Q4_0 m.eagle3.Q4_K_S m-assistant-Q4_0", "", "m-Q8_0"),
        ("m-Q8_0 draft/small-Q4_K_M dflash2/x-Q4_0 m-Q4_0-MTP", "", "m-Q8_0"),
        ("m-Q8_0 speculative/x-Q4_0", "", "m-Q8_0"),
        ("m-Q4_0 tokenizer-m-Q4_0 vocoder-m-Q4_0", "", "m-Q4_0"),
        ("M-MTP-IQ2_M", "", "M-MTP-IQ2_M"),
        ("M-MTP-Q4_K_M M-MTP-Q8_0 mtp-M-Q8_0 M-DFlash-Q8_0", ":Q8_0", "M-MTP-Q8_0"),
        ("M-DRAFT-0.5B-Q4_0 M-DRAFT-0.5B-Q8_0", "", "M-DRAFT-0.5B-Q4_0"),
        ("smtp-helper-Q4_0 smtp-Q8_0", "", "smtp-helper-Q4_0"),
        (TWINS, "", "m-Q4_K_M"),
        (TWINS, ":MTP-Q8_0", "m-MTP-Q8_0"),
        ("m-Q4_K_M m-noMTP-Q4_K_M m-draft-Q4_0", "", "m-Q4_K_M"),
        ("m-UD-Q4_K_M BF16/m-BF16*2 m-Q8_0", "", "m-UD-Q4_K_M"),
        ("m-UD-Q4_K_M m-Q4_K_M", "", "m-Q4_K_M"),
        ("m-UD-Q4_K_M m-Q4_K_M", ":ud-q4_k_m", "m-UD-Q4_K_M"),
        ("UD-IQ1_S/m-UD-IQ1_S*2 UD-Q4_K_XL/m-UD-Q4_K_XL*3 Q8_0/m-Q8_0*5", "", "UD-Q4_K_XL/m-UD-Q4_K_XL*3"),
        ("m-UD-IQ1_M m-UD-IQ4_NL m-UD-Q8_K_XL m-BF16", "", "m-UD-IQ4_NL"),
        ("m-Q4_0_4_4 m-Q5_K_S", "", "m-Q5_K_S"),
        ("m-Q2_K m-F16", "", "m-F16"),
        ("m-MXFP4_MOE m-BF16", "", "m-MXFP4_MOE"),
        ("m-Q3KM m-Q4KM m-F16", "", "m-Q4KM"),
        ("m.i1-IQ1_S m.i1-Q4_K_M m.imatrix", "", "m.i1-Q4_K_M"),
        ("m.Q4_K_M m.i1-Q4_K_M", "", "m.Q4_K_M"),
        ("m.Q4_K_M m.i1-Q4_K_M", ":i1-Q4_K_M", "m.i1-Q4_K_M"),
        ("m.i1-IQ1_S m.i1-Q4_K_S m.i1-Q4_K_M+2", "", "m.i1-Q4_K_S"),
        (IN_PARTS, ":IQ1_S", "m.i1-IQ1_S"),
        ("o_m-Q4_K_M/o_m-Q4_K_M*2 o_m-Q2_K o_m-imatrix", "", "o_m-Q4_K_M/o_m-Q4_K_M*2"),
        ("Q4_K_M/model Q8_0/model", "", "Q4_K_M/model"),
        ("m-Q4_K_M old/m-Q4_K_M", "", "m-Q4_K_M"),
        ("m-Q4_K_M-imatrix m-Q8_0-imatrix", "", "m-Q4_K_M-imatrix"),
        ("m-IQ2_M imatrix_unsloth m-BF16-imatrix m.imatrix-v2", "", "m-IQ2_M"),
    ],
)
def test_the_intended_weights_are_chosen(words, suffix, chosen):
    assert plan(suffix, words).files == listing(chosen)


@pytest.mark.parametrize(
    ("words", "suffix", "message"),
    [
        (IN_PARTS, "", r"stores Q4_K_M, Q6_K in parts.*one of: IQ1_S\.$"),
        (IN_PARTS, ":Q6_K", r"stores Q6_K in parts.*one of: IQ1_S\.$"),
        (IN_PARTS, "/m.i1-Q6_K.gguf", r"stores m.i1-Q6_K.gguf in parts.*files: m.i1-IQ1_S.gguf\.$"),
        (IN_PARTS, "/m.i1-Q6_K.gguf.part1of3", "stores m.i1-Q6_K.gguf in parts"),
        ("m.Q8_0+2", "", "stores Q8_0 in parts"),
        (GEMMA, ":Q4_0", r"no quantisation Q4_0.*one of: UD-Q4_K_XL\..*draft.*MTP/m-Q4_0-MTP.gguf"),
        ("dflash-m-Q8_0 mmproj-F16", "", "none of its GGUF files is a model.*dflash-m-Q8_0.gguf"),
        ("m-UD-IQ1_S m-UD-Q2_K_XL BF16/m-BF16*9", "", "one of: BF16, UD-IQ1_S, UD-Q2_K_XL"),
        ("base/m-Q8_0 chat/m-Q8_0", "", "several files.*base/m-Q8_0.gguf, chat/m-Q8_0.gguf"),
        ("m-Q8_0 m-Instruct-Q8_0", "", "several files"),
    ],
)
def test_where_no_file_is_the_obvious_one_the_choices_are_given(words, suffix, message):
    with pytest.raises(ConfigError, match=message):
        plan(suffix, words)


def test_a_draft_head_or_parts_beside_safetensors_are_neither_served_nor_fetched():
    needed = ["config.json", "model.safetensors"]
    found = make_plan(parse("o/r"), [*needed, *listing("mtp-m-Q8_0 m.Q8_0+2")], gguf=True)
    assert (found.kind, found.files) == ("convert", needed)


@pytest.mark.parametrize(
    ("words", "suffix", "chosen"),
    [
        ("m.Q4_K_M m.mmproj-Q8_0 m.mmproj-f16", "", "m.mmproj-f16"),
        ("Q8_0/m-Q8_0*2 AUX/mmproj-m-BF16 AUX/mmproj-m-F16", "", "AUX/mmproj-m-F16"),
        ("Q8_0/m-Q8_0 Q4_0/m-Q4_0 Q8_0/mmproj-F16", "", "Q8_0/mmproj-F16"),
        ("m-MTP-Q8_0 mmproj-m-BF16 mmproj-x-F16", "", "mmproj-m-BF16"),
        ("fast-m-v2-Q8_0 mmproj-m-F16 mmproj-fast-m-BF16 mmproj-model-f16", "", "mmproj-fast-m-BF16"),
        ("m-4B-Q8_0 m-9B-Q4_0 mmproj-m-4B-F16 mmproj-m-9B-BF16", "", "mmproj-m-9B-BF16"),
        ("m-4B-Q8_0 m-9B-Q4_0 mmproj-m-4B-F16", "", None),
        ("4B/model-Q8_0 4B/mmproj-F16 9B/model-Q8_0 9B/mmproj-BF16", "/9B", "9B/mmproj-BF16"),
        ("4B/model-Q8_0 4B/mmproj-F16 1B/model-Q8_0", "/1B", None),
    ],
)
def test_a_model_gets_its_own_projector_and_never_anothers(words, suffix, chosen):
    assert plan(suffix, words).projector == (chosen and f"{chosen}.gguf")


def test_each_variant_is_whole_and_its_suffix_selects_it():
    others = "mtp-m-Q8_0 MTP/m-Q4_0-MTP mmproj-F16 m-imatrix m-Q6_K+2 m-Q4_0_4_4 Q4_K_M/m-Q4_K_M*2"
    offered = {
        ":Q4_K_M": "m-Q4_K_M",
        ":UD-Q4_K_M": "m-UD-Q4_K_M",
        ":Q8_0": "Q8_0/m-Q8_0*2",
        "/m-Q2_K.gguf": "m-Q2_K",
        "/m-chat-Q2_K.gguf": "m-chat-Q2_K",
        "/m-small.gguf": "m-small",
    }
    files = [*listing(" ".join([others, *offered.values()])), "BF16/m-BF16-00002-of-00002.gguf"]
    expected = {suffix: listing(words) for suffix, words in offered.items()}
    for name in ("o/r", "o/r:Q8_0", "o/r/m-Q2_K.gguf"):
        assert quants.variants(parse(name), files) == expected
    for suffix, shards in expected.items():
        assert quants.choose(parse(f"o/r{suffix}"), files) == shards


def test_the_variants_of_a_folder_are_named_from_the_repository():
    files = listing("base/m-Q8_0 chat/m-Q8_0 chat/m-Q4_0")
    expected = {":Q4_0": ["chat/m-Q4_0.gguf"], "/chat/m-Q8_0.gguf": ["chat/m-Q8_0.gguf"]}
    assert quants.variants(parse("o/r/chat"), files) == expected
