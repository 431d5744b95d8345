"""BERT: sentence-transformers embedding models, and cross-encoders for reranking."""

from dataclasses import replace

import gguf

from engine.models.convert.source import Checkpoint, Recipe, Tensor, Untested, require
from engine.models.task_runner import log
from engine.models.wordpiece import WORD_START, WordPiece


class _Bert(Recipe):
    architecture = "bert"
    default_type = "F16"
    pooling: gguf.PoolingType

    def __init__(self, source: Checkpoint) -> None:
        super().__init__(source)
        require(
            self.config,
            "a BERT",
            hidden_act=("gelu",),
            position_embedding_type=(None, "absolute"),
            is_decoder=(None, False),
        )
        sentences = source.json("config_sentence_transformers.json", {})
        require(sentences, "a model", default_prompt_name=(None,), truncate_dim=(None,))
        tokens, self.types = source.vocabulary()
        self.pieces = [_spelled(*pair) for pair in zip(tokens, self.types, strict=True)]
        self._check_tokenizer()

    def _check_tokenizer(self) -> None:
        """Stoker later rebuilds the tokenizer from the vocabulary alone, and that must give this one."""
        tokenizer = self.source.tokenizer
        where = "a tokenizer"
        require(
            tokenizer["model"],
            where,
            type=("WordPiece",),
            continuing_subword_prefix=("##",),
            max_input_chars_per_word=(100,),
        )
        require(tokenizer["pre_tokenizer"], where, type=("BertPreTokenizer",))
        require(tokenizer["post_processor"], where, type=("TemplateProcessing", "BertProcessing"))
        normalizer = tokenizer["normalizer"]
        require(normalizer, where, type=("BertNormalizer",), clean_text=(True,), handle_chinese_chars=(True,))

        words = WordPiece(self.pieces)
        # Without `strip_accents`, accents are stripped if the text is lowered.
        is_implied = words.strips_accents == words.lowercases
        accents = (None, words.strips_accents) if is_implied else (False,)
        where = "this vocabulary"
        require(normalizer, where, lowercase=(words.lowercases,), strip_accents=accents)
        config = self.source.json("tokenizer_config.json", {})  # Transformers lets it override the above
        require(config, where, do_lower_case=(None, words.lowercases), strip_accents=(None, *accents))
        require(config, where, tokenize_chinese_chars=(None, True))
        sentences = self.source.json("sentence_bert_config.json", {})
        require(sentences, where, do_lower_case=(None, False, words.lowercases))

    def describe(self, writer: gguf.GGUFWriter) -> None:
        self.describe_shape(writer)
        writer.add_layer_norm_eps(self.config["layer_norm_eps"])
        writer.add_causal_attention(False)
        writer.add_pooling_type(self.pooling)

        writer.add_token_type_count(self.config["type_vocab_size"])
        writer.add_tokenizer_model("bert")
        writer.add_tokenizer_pre("bert-bge")
        writer.add_token_list(self.pieces)
        writer.add_token_types(self.types)
        self.source.special_tokens(merges=False).add_to_gguf(writer, quiet=True)

    def encoder(self) -> list[Tensor]:
        stored = [replace(tensor, name=tensor.name.removeprefix("bert.")) for tensor in self.source.tensors()]
        unused = ("embeddings.position_ids", "pooler.", "classifier.")
        return self.renamed([t for t in stored if not t.name.startswith(unused)], gguf.MODEL_ARCH.BERT)


class BertEmbedder(_Bert):
    pooling = gguf.PoolingType.MEAN

    def __init__(self, source: Checkpoint) -> None:
        super().__init__(source)
        if not (source.folder / "modules.json").exists():  # as Transformers saves it
            log.warning(
                "The model does not say how to pool, so it gets the mean, as in sentence-transformers."
            )
            return
        modules = {
            module["type"].rpartition(".")[2]: module["path"] for module in source.json("modules.json")
        }
        if set(modules) - {"Normalize"} != {"Transformer", "Pooling"}:
            raise Untested(f"an embedding model made of {', '.join(modules)}")
        pooling = source.json(f"{modules['Pooling']}/config.json")
        modes = [key for key, used in pooling.items() if key.startswith("pooling_mode_") and used]
        if modes != ["pooling_mode_mean_tokens"] and pooling.get("pooling_mode") != "mean":
            raise Untested("an embedding model that does not pool by the mean")

    def tensors(self) -> list[Tensor]:
        return self.encoder()


class BertReranker(_Bert):
    pooling = gguf.PoolingType.RANK

    def __init__(self, source: Checkpoint) -> None:
        super().__init__(source)
        if len(self.config.get("id2label", {})) != 1:
            raise Untested("a classifier with several labels")

    def tensors(self) -> list[Tensor]:
        # The classifier was trained on the pooler's output, so that layer is part of the head.
        head = {"bert.pooler.dense": "cls", "classifier": "cls.output"}
        stored = {tensor.name: tensor for tensor in self.source.tensors()}
        return self.encoder() + [
            replace(stored[f"{old}.{part}"], name=f"{new}.{part}")
            for old, new in head.items()
            for part in ("weight", "bias")
        ]


def _spelled(token: str, kind: gguf.TokenType) -> str:
    """WordPiece marks the pieces that continue a word; llama.cpp marks those that start one."""
    if kind == gguf.TokenType.CONTROL:
        return token
    return token[2:] if token.startswith("##") else WORD_START + token
