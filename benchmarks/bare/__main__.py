"""`make bench-bare`: prints Markdown rows. Every ratio is between figures of the same run."""

import argparse

import uvloop

from benchmarks.bare import download, prefixes, speculation, vllm_start, volume

PARTS = {"prefixes": prefixes, "volume": volume, "download": download, "speculation": speculation}
ON_REQUEST = {"vllm": vllm_start}  # needs the build that `make test-vllm` installs


async def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bare", description=__doc__)
    parser.add_argument("--only", action="append", choices=[*PARTS, *ON_REQUEST], help="repeatable")
    for name in parser.parse_args().only or PARTS:
        print(f"\n{name}\n")
        async for cells in {**PARTS, **ON_REQUEST}[name].rows():
            print("|", " | ".join(f"{c:.2f}" if isinstance(c, float) else c for c in cells), "|", flush=True)


if __name__ == "__main__":
    uvloop.run(main())
