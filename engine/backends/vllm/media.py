"""vLLM's limit on the hosts of pictures. Stoker fetches them in vLLM's place, so it applies that limit."""

import itertools
from collections.abc import Sequence


def allowed_media_domains(command: Sequence[str]) -> tuple[str, ...]:
    domains: list[str] = []
    for index, word in enumerate(command):
        flag, _, value = word.partition("=")
        if flag.replace("_", "-") == "--allowed-media-domains":
            following = itertools.takewhile(lambda word: not word.startswith("-"), command[index + 1 :])
            domains = [value] if value else list(following)
    return tuple(domain.lower() for domain in domains)
