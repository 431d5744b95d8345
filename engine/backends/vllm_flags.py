"""`python -m engine.backends.vllm_flags` saves the installed vLLM's flags in STOKER_CACHE.

An image build runs it, so that no start has to wait for them.
"""

import sys

from engine.backends.vllm.flags import installed
from engine.launch import Planner
from engine.runtime.machine import Machine
from utils.errors import HostError, StokerError
from utils.settings import Settings


def main() -> None:
    try:
        settings = Settings.load()
        program = Planner(settings, Machine(), port=0).program("vllm")
        table = installed(program, settings.cache_dir, derive=True)
        if not table or installed(program, settings.cache_dir, derive=False) is None:
            raise HostError(f"Cannot write to {settings.cache_dir}. Check STOKER_CACHE.")
    except StokerError as error:
        sys.exit(f"Error: {error.message}")
    print(f"vLLM has {len(table)} flags.")


if __name__ == "__main__":
    main()
