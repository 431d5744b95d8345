"""The requests that a benchmark sends."""

import dataclasses
import functools
import itertools
import random
from collections.abc import Iterator
from pathlib import Path

from stoker.clients.bench.options import BenchOptions
from stoker.clients.client import log
from stoker.clients.errors import ClientError
from stoker.clients.inputs.rows import Row
from stoker.clients.transport import Body

# Short, common words, which tokenizers keep as one token. None is the start of another.
_VOCABULARY = """
able about add after again air all also animal answer apple area arm ask baby back bad ball bank base bed
begin best big bird black blue boat body book both box boy bread bring build busy buy call camp card case
catch center chair change child city class clean close cloud coast cold color come cook cool copy corn
count cover cross cup cut dark day deep desk doctor dog door down draw dream dress drink drive drop dry each
early earth east easy edge egg end enough enter even every eye face fact fall family farm fast father feed
feel few field fill find fire first fish five floor flow fly food foot forest form four free fresh friend
front fruit full game garden gas gift girl give glass gold good grass great green group grow hair half hand
happy hard head heart heavy help high hill hold home hope horse hot hour house ice idea iron island job join
jump just keep key kind king know lake land large last late laugh lead learn left letter life light line
list little live long look love low main make many map mark meet metal middle milk mind money month moon
more mother move music name near need never new next night north note number ocean offer oil old only open
order other page paint paper park party pass pay people piece place plant play point power press pull push
quick quiet race rain reach read real red rest rich ride right ring river road rock room rule run safe salt
same sand school sea seed send ship shop short show side sign simple sky sleep slow small snow soft song
sound south space speak spring stand star stay step stone story street strong sun table take talk tall teach
team tell thing time today town train tree true turn under unit use valley very visit voice wait walk wall
warm watch water wave week west wheel white wide wild wind wood word work write year young
"""
WORDS = tuple(_VOCABULARY.split())
_COUNTING_WORDS = 3
_SKIPS_SHOWN = 5


def synthetic(tokens: int, seed: int) -> Iterator[str]:
    """Prompts of `tokens` words. The first three spell the prompt's number, fastest digit first.

    So any two differ within those words, and share too short a prefix for the server to cache.
    """
    rng = random.Random(seed)
    digits = [rng.sample(WORDS, len(WORDS)) for _ in range(min(_COUNTING_WORDS, tokens))]
    for number in itertools.count():
        start = []
        for words in digits:
            number, digit = divmod(number, len(WORDS))
            start.append(words[digit])
        yield " ".join(start + rng.choices(WORDS, k=tokens - len(start)))


def _synthetic_rows(options: BenchOptions) -> Iterator[Row]:
    """Each has one of the shared prefixes, if there are any, and then words of its own."""
    rng = random.Random(f"lengths {options.seed}")
    spread = options.length_spread

    def near(tokens: int) -> int:
        return max(1, round(tokens * rng.uniform(1 - spread, 1 + spread)))

    @functools.lru_cache(64)
    def prefix(number: int) -> list[str]:
        return random.Random(f"{options.seed} {number}").choices(WORDS, k=options.shared_prefix_tokens)

    for text in synthetic(round(options.input_tokens * (1 + spread)), options.seed):
        shared_words = prefix(rng.randrange(options.prefixes))
        own_words = text.split()[: near(options.input_tokens)]
        row = Row(0, 0, 0, content=" ".join(shared_words + own_words), embeds=options.embed)
        if spread and not _has_own_limit(options):
            row.parameters["max_tokens"] = near(options.output_tokens)
        yield row


def _has_own_limit(options: BenchOptions) -> bool:
    return "max_completion_tokens" in options.extra_body


def _from_file(path: Path, options: BenchOptions, needed: int) -> list[Row]:
    usable: list[Row] = []
    skipped = 0
    with options.open(path) as source:
        for row in source.rows():
            if row.problem:
                skipped += 1
                if skipped <= _SKIPS_SHOWN:
                    log.warning("%s, line %d, is skipped: %s.", source.name, row.line, row.problem)
                continue
            usable.append(dataclasses.replace(row, record={}))
            if len(usable) == needed:
                break
    if skipped > _SKIPS_SHOWN:
        log.warning("%s more rows are skipped.", f"{skipped - _SKIPS_SHOWN:,}")
    if not usable:
        raise ClientError(f"{path} has no usable prompt.")
    return usable


def _in_arrays(rows: Iterator[Row], size: int) -> Iterator[Row]:
    """Join each `size` rows into one that has all their texts to embed."""
    for first in rows:
        texts: list[str] = []
        for row in (first, *itertools.islice(rows, size - 1)):
            texts += [row.content] if isinstance(row.content, str) else row.content
        yield dataclasses.replace(first, content=texts)


def rows_in_file(options: BenchOptions, requests: int) -> list[Row]:
    """No more than so many requests take, and none if the prompts are made up."""
    return _from_file(options.prompts, options, requests * options.batch_size) if options.prompts else []


def warnings_for(from_file: list[Row], options: BenchOptions, requests: int) -> list[str]:
    if not 0 < len(from_file) < requests * options.batch_size:
        return []
    return [f"{requests} requests share {len(from_file)} prompts, so a prefix cache may flatter them."]


def bodies(from_file: list[Row], options: BenchOptions) -> Iterator[Body]:
    """Endless requests."""
    rows = itertools.cycle(from_file) if from_file else _synthetic_rows(options)
    if options.batch_size > 1:
        rows = _in_arrays(rows, options.batch_size)
    defaults: Body = {} if _has_own_limit(options) else {"max_tokens": options.output_tokens}
    if options.answer_format.response_format:
        defaults["response_format"] = options.answer_format.response_format
    return (options.finish(row.body(defaults, options.chat, options.system)) for row in rows)
