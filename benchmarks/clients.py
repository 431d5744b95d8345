"""Checks the clients against an engine whose pace is known. Exits 1 if a goal is missed.

python -m benchmarks.clients accuracy    `stoker bench` at 64 streams, within 3% of the engine's figures
python -m benchmarks.clients memory      `stoker batch` at 30,000 rows, within 5% of its memory at 3,000
"""

import argparse
import gzip
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.worker import STOKER, paced_engine

STREAMS = 64
ROUNDS = 8
TOKENS = 100
PREFILL_S = 0.2
GAP_S = 0.02
TOLERANCE = 0.03
ROWS = (3_000, 30_000)
FORMS = ((".json", ".jsonl"), (".csv.gz", ".xlsx"), (".parquet", ".parquet"), (".csv", ".csv"))
MOST_GROWTH = 1.05


def accuracy(folder: Path) -> bool:
    report = folder / "report.json"
    flags = f"--concurrency {STREAMS} --requests {STREAMS * ROUNDS} --output-tokens {TOKENS}".split()
    with paced_engine(STREAMS, PREFILL_S, GAP_S) as url:
        subprocess.run(
            [*STOKER, "bench", url, *flags, "--json", report], check=True, stdout=subprocess.DEVNULL
        )
    saved = json.loads(report.read_bytes())
    [level] = saved["levels"]
    latency_s = PREFILL_S + TOKENS * GAP_S
    figures = {
        "time to first token, mean ms": (level["ttft_ms"]["mean"], (PREFILL_S + GAP_S) * 1000),
        "inter-token latency, mean ms": (level["itl_ms"]["mean"], GAP_S * 1000),
        "time per output token, mean ms": (level["tpot_ms"]["mean"], GAP_S * 1000),
        "latency, mean ms": (level["latency_ms"]["mean"], latency_s * 1000),
        "requests per second": (level["requests_per_s"], STREAMS / latency_s),
        "output tokens per second": (level["output_tokens_per_s"], STREAMS * TOKENS / latency_s),
    }
    print(f"{f'stoker bench, {STREAMS} streams':32}{'measured':>10}{'known':>10}{'error':>8}")
    for name, (measured, known) in figures.items():
        print(f"{name:32}{measured:10.2f}{known:10.2f}{measured / known - 1:+8.1%}")
    print(f"{level['failed']} failed; the client used {level['client']['cpu_share']:.0%} of a core")
    for warning in saved["warnings"]:
        print(warning)
    return not level["failed"] and all(abs(got / known - 1) <= TOLERANCE for got, known in figures.values())


def peak_memory_mb(command: list[str]) -> float:
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"`stoker batch` exited with {child.returncode}.")
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def write_rows(path: Path, count: int) -> None:
    """JSON is one array on one line, the form that most tempts a reader to load it whole."""
    prompts = (f"{row} {'word ' * 100}" for row in range(count))
    if path.suffix == ".parquet":
        code = "import sys, pandas; pandas.read_csv(sys.argv[1]).to_parquet(sys.argv[2])"
        write_rows(path.with_suffix(".csv"), count)
        subprocess.run([sys.executable, "-c", code, path.with_suffix(".csv"), path], check=True)
        return
    with gzip.open(path, "wt") if path.suffix == ".gz" else path.open("w") as file:
        if path.suffix == ".json":
            file.writelines(f'{"," if at else "["}{{"prompt": "{one}"}}' for at, one in enumerate(prompts))
            file.write("]")
        else:
            file.writelines(f"{line}\n" for line in itertools.chain(["prompt"], prompts))


def peak_of_a_batch_mb(folder: Path, rows: int, given: str, wanted: str) -> float:
    """The higher of a fresh run and one that resumes it."""
    prompts = folder / f"{rows}{given}"
    output = folder / f"{rows}-out{wanted}"
    results = output if wanted == ".jsonl" else Path(f"{output}.results")
    write_rows(prompts, rows)
    with paced_engine(STREAMS, 0, 0) as url:
        command = [
            *STOKER,
            "batch",
            str(prompts),
            "--url",
            url,
            "--output",
            str(output),
            "--max-tokens",
            "20",
        ]
        fresh = peak_memory_mb(command)
        os.truncate(results, int(results.stat().st_size * 0.95))
        return max(fresh, peak_memory_mb(command))


def memory(folder: Path) -> bool:
    growths = []
    for given, wanted in FORMS:
        few, many = (peak_of_a_batch_mb(folder, rows, given, wanted) for rows in ROWS)
        print(
            f"stoker batch, {given} to {wanted}: {few:.1f} MB, and {many:.1f} MB at {ROWS[1]:,} rows",
            flush=True,
        )
        growths.append(many / few)
    return max(growths) <= MOST_GROWTH


def main() -> None:
    checks = {"accuracy": accuracy, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("only", nargs="?", choices=list(checks))
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        missed = [name for name, check in checks.items() if only in (None, name) and not check(Path(folder))]
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
