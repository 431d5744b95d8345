"""BERT's tokenizer, which gives the ids that Transformers gives.

llama.cpp and Ollama each have one too, but theirs differ from it on accents, Korean, Indic scripts, symbols
and letter case. So Stoker tokenizes for them.
"""

import itertools
import unicodedata
from collections.abc import Iterator, Sequence

WORD_START = "\u2581"  # a GGUF marks the pieces that start a word, and not those that continue one

_MAX_WORD_CHARS = 100  # a longer word is one unknown token
_BLOCK_CHARS = 4096
_PUNCTUATION = r"\p{P}!-/:-@\[-`{-~"
_CHINESE = (
    r"\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df"
    r"\U0002a700-\U0002b81f\U0002b920-\U0002ceaf\U0002f800-\U0002fa1f"
)


class WordPiece:
    """`pieces` is a GGUF's vocabulary. Building this and encoding both block."""

    def __init__(self, pieces: Sequence[str]) -> None:
        import regex

        self.size = len(pieces)
        self._starts: dict[str, int] = {}
        self._continuations: dict[str, int] = {}
        self._specials: dict[str, int] = {}
        is_special = regex.compile(r"(?!\[unused)[\[<].+[\]>]").fullmatch
        for token, piece in enumerate(pieces):
            if piece.startswith(WORD_START) and piece != WORD_START:
                self._starts[piece[1:]] = token
            elif is_special(piece):
                self._specials[piece] = token
            else:
                self._continuations[piece] = token
        self.first = self._special("[CLS]", "<s>")
        self.separator = self._special("[SEP]", "</s>")
        self.unknown = self._special("[UNK]", "<unk>")

        # Most GGUFs do not say how text is normalised, but a vocabulary holds only what is left after that.
        self.lowercases = "A" not in self._starts
        self.strips_accents = self.lowercases and not any(letter in self._continuations for letter in "áäéü")

        self._special_text = regex.compile("|".join(map(regex.escape, self._specials)))
        self._ignored = regex.compile(r"[[\p{Cc}\p{Cf}\p{Co}\ufffd]--[\t\n\r]]+", regex.V1)
        self._accents = regex.compile(r"\p{Mn}+")
        self._word = regex.compile(rf"[^\s{_PUNCTUATION}{_CHINESE}]+|\S")
        self._block = regex.compile(rf"(?s).{{1,{_BLOCK_CHARS}}}[^ \n{_CHINESE}]*")

    def _special(self, *spellings: str) -> int:
        for spelling in spellings:
            if spelling in self._specials:
                return self._specials[spelling]
        raise ValueError(f"its vocabulary has no {spellings[0]} token")

    def encode(self, text: str, most: int | None = None) -> list[int]:
        """The first `most` ids of a text, without [CLS] and [SEP]. The rest of the text is not read."""
        return list(itertools.islice(self._tokens(text), most))

    def marked(self, tokens: Sequence[int]) -> list[int]:
        return [self.first, *tokens, self.separator]

    def _tokens(self, text: str) -> Iterator[int]:
        start = 0
        for special in self._special_text.finditer(text):
            yield from self._plain_tokens(text[start : special.start()])
            yield self._specials[special[0]]
            start = special.end()
        yield from self._plain_tokens(text[start:])

    def _plain_tokens(self, text: str) -> Iterator[int]:
        for block in self._block.finditer(text):  # a block ends where a word does
            for word in self._word.finditer(self._normalised(block[0])):
                yield from self._word_tokens(word[0])

    def _normalised(self, text: str) -> str:
        text = self._ignored.sub("", text)
        if self.strips_accents:
            text = self._accents.sub("", unicodedata.normalize("NFD", text))
        if self.lowercases:
            text = text.replace("Σ", "σ").lower()  # Python alone would write ς at the end of a word
        return text

    def _word_tokens(self, word: str) -> list[int]:
        """Split a word greedily, taking the longest known piece each time."""
        if len(word) > _MAX_WORD_CHARS:
            return [self.unknown]
        tokens = []
        pieces = self._starts
        while word:
            length = len(word)
            while length and word[:length] not in pieces:
                length -= 1
            if not length:
                return [self.unknown]
            tokens.append(pieces[word[:length]])
            word = word[length:]
            pieces = self._continuations
        return tokens
