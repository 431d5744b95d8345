"""Writes reference.json from the real libraries, in float32 on a CPU. The tests only read that file.

To take the values again, run this file in an environment that has sentence-transformers.
A vector is kept as base64 of one signed byte for each number, which costs 0.0001 of cosine.
"""

import base64
import json
import unicodedata
from pathlib import Path

FILE = Path(__file__).with_suffix(".json")
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

ACCENTS = "Café crème à Zürich, São Paulo and Hà Nội"
TEXTS = {
    "plain": "The capital of France is Paris.",
    "composed": ACCENTS,
    "decomposed": unicodedata.normalize("NFD", ACCENTS),
    "korean": "오늘 날씨가 정말 좋네요",
    "other korean": "주식 시장이 크게 하락했다",
    "chinese": "北京是中国的首都。你好，世界！",
    "japanese": "東京でパンダが「ありがとう」と言った、ｶﾞ",
    "hindi and tamil": "भारत की राजधानी दिल्ली है। தமிழ் மொழி",
    "arabic and hebrew": "السَّلَامُ عَلَيْكُمْ، שָׁלוֹם",
    "greek, russian and turkish": "ΟΔΟΣ Αθηνών, Ёлка и йод, İSTANBUL Straße",
    "punctuation": "“It’s fine”—she said… ¿sí?",
    "symbols": "a+b=c costs $5 or €4 | x^2 ~ ½ ™ a▁b ##ing",
    "emoji": "I \u2764\ufe0f pizza\U0001f355 \U0001f468\u200d\U0001f469\u200d\U0001f467",
    "controls": "\ufeffzero\u200bwidth soft\xadhyphen nul\x00l form\x0cfeed\xa0a\u2028b\tc\r\n\ufffd\ue000",
    "long word": "see " + "ab" * 51 + " and " + "ab" * 5,
    "special tokens": "a [SEP] b[MASK]c [sep] [unused1] [UNK]",
    "blank": " \n",
}
LONG = "The mill by the river ground wheat for the whole valley. " * 25 + "Later it was a museum. " * 50
# For "long", the number of tokens to keep: the model's positions, and sentence-transformers' default.
LIMITS = (512, 256)

QUESTION = "What is the capital of France?"
ANSWER = "Paris is the capital of France."
RANKINGS = {
    "plain": (QUESTION, ["Bananas are yellow. " * 30, ANSWER, "Berlin is the capital of Germany.", "France"]),
    "scripts": (TEXTS["decomposed"], [TEXTS[name] for name in ("composed", "korean", "special tokens")]),
}
# These pairs are cut to PAIR_LIMIT tokens.
PAIR_LIMIT = 32
CUT_RANKINGS = {
    "long document": (QUESTION, [f"{ANSWER} {LONG}"]),
    "long query": (f"{QUESTION} {LONG}", ["Paris", LONG, f"{ANSWER} {LONG} {LONG}"]),
}


def main():
    import numpy as np
    import sentence_transformers
    import transformers

    def packed(text):
        vector = embedder.encode(text)
        return base64.b64encode(np.round(vector / abs(vector).max() * 127).astype(np.int8)).decode()

    def logits(query, documents):
        return [round(float(logit), 3) for logit in reranker.predict([(query, one) for one in documents])]

    libraries = {module.__name__: module.__version__ for module in (sentence_transformers, transformers)}
    embedder = sentence_transformers.SentenceTransformer(EMBEDDER)
    tokens = {name: " ".join(map(str, embedder.tokenizer(text).input_ids)) for name, text in TEXTS.items()}
    vectors = {name: packed(text) for name, text in TEXTS.items()}
    for embedder.max_seq_length in LIMITS:
        vectors[f"long {embedder.max_seq_length}"] = packed(LONG)

    reranker = sentence_transformers.CrossEncoder(RERANKER)  # this model asks for no sigmoid
    scores = {name: logits(*ranking) for name, ranking in RANKINGS.items()}
    reranker = sentence_transformers.CrossEncoder(RERANKER, max_length=PAIR_LIMIT)
    scores |= {name: logits(*ranking) for name, ranking in CUT_RANKINGS.items()}
    values = {"libraries": libraries, "tokens": tokens, "vectors": vectors, "logits": scores}
    FILE.write_text(json.dumps(values, indent=1) + "\n")


if __name__ == "__main__":
    main()
