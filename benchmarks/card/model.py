"""The simulated card's model: two layers of zeros, with a vocabulary in which each word is one token.

Its cache takes 8 KiB a token, a sixteenth of an 8B model's. pace.c chooses what it says.
"""

import itertools
from pathlib import Path

import gguf
import numpy as np

from tests.support.models import finish_gguf

CONTEXT = 131072
CELL_BYTES = 8192
WORDS = [" " + "".join(letters) for letters in itertools.product("bdfgklmnpr", "aeiou", "bdfgklmnpr")]

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CONTROL = ["<s>", "<|im_start|>", "<|im_end|>"]
_PIECES = [word.replace(" ", "▁") for word in WORDS]
# The tokenizer reaches a word by merging, so each of its beginnings must be a token too.
_BEGINNINGS = sorted({piece[:length] for piece in _PIECES for length in (1, 2, 3)})
_VOCABULARY = {
    "<unk>": gguf.TokenType.UNKNOWN,
    **dict.fromkeys(_CONTROL, gguf.TokenType.CONTROL),
    **dict.fromkeys([*_PIECES, *_BEGINNINGS], gguf.TokenType.NORMAL),
    **{f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)},
}
_TOKENS = list(_VOCABULARY)
_FIRST_WORD = _TOKENS.index(_PIECES[0])
_NEWLINE = _TOKENS.index("<0x0A>")  # the last token of every prompt

_LAYERS = 2
_WIDTH = 64
_HEADS = 8
_HEAD_SIZE = 128


def answer(prompt_tokens: int, period: int) -> list[str]:
    """The words that follow a prompt of this length. `successor` in pace.c must agree."""
    words: list[str] = []
    token = _NEWLINE
    while True:
        count = prompt_tokens + len(words)
        mixed = count * 2654435761 % 2**32
        word = (7 * token + (mixed >> 12)) % len(WORDS)
        dice = ((mixed ^ word * 40503) * 2246822519 % 2**32) >> 12
        if dice % period == 0 or count % (2 * period) == 0:
            return words
        token = _FIRST_WORD + word
        words.append(WORDS[word])


def write(path: Path) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    _add_dimensions(writer)
    _add_tokenizer(writer)
    for name, shape in _tensor_shapes().items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    finish_gguf(writer)


def _add_dimensions(writer: gguf.GGUFWriter) -> None:
    writer.add_context_length(CONTEXT)
    writer.add_block_count(_LAYERS)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_vocab_size(len(_TOKENS))
    writer.add_head_count(_HEADS)
    writer.add_head_count_kv(_HEADS)
    writer.add_key_length(_HEAD_SIZE)
    writer.add_value_length(_HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-5)


def _add_tokenizer(writer: gguf.GGUFWriter) -> None:
    writer.add_tokenizer_model("llama")
    writer.add_token_list(_TOKENS)
    writer.add_token_types([int(kind) for kind in _VOCABULARY.values()])
    writer.add_token_scores([0.0] * len(_TOKENS))
    writer.add_unk_token_id(_TOKENS.index("<unk>"))
    writer.add_bos_token_id(_TOKENS.index("<s>"))
    writer.add_eos_token_id(_TOKENS.index("<|im_end|>"))
    writer.add_add_space_prefix(False)
    writer.add_chat_template(_TEMPLATE)


def _tensor_shapes() -> dict[str, tuple[int, ...]]:
    attention = _HEADS * _HEAD_SIZE
    layer: dict[str, tuple[int, ...]] = {"attn_output": (_WIDTH, attention)}
    layer |= dict.fromkeys(["attn_norm", "ffn_norm"], (_WIDTH,))
    layer |= dict.fromkeys(["attn_q", "attn_k", "attn_v"], (attention, _WIDTH))
    layer |= dict.fromkeys(["ffn_gate", "ffn_up", "ffn_down"], (_WIDTH, _WIDTH))
    shapes: dict[str, tuple[int, ...]] = {"token_embd": (len(_TOKENS), _WIDTH), "output_norm": (_WIDTH,)}
    for index in range(_LAYERS):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    return shapes
