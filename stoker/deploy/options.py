"""What the command line asks of an endpoint."""

from typing import NamedTuple


class Options(NamedTuple):
    image: str
    registry: str | None
    gpus: tuple[str, ...]
    gpu_count: int | None
    min_cuda: str | None
    disk_gb: int | None
    max_workers: int
    extra_variables: tuple[str, ...]
    send_hf_token: bool
    hf_secret: str | None
    test: bool
    timeout_s: int | None
    dry_run: bool
