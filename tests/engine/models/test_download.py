"""Downloads, through the real huggingface_hub from a hub on loopback."""

import dataclasses
import itertools
import os
import pty
import random
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

from engine.backends.common import lora
from engine.backends.ollama import launch as ollama
from engine.launch import Planner
from engine.models import download, find_folder, find_gguf, locate, store
from engine.models.task import SDK_MIN_DISK_PERCENT, require_space
from engine.runtime.machine import Machine
from tests.engine.models.helpers import GGUF, TRANSFORMERS, hub_cache, kill, result, start, tiny_llama, write
from tests.support.models import lora_gguf
from tests.support.net import until
from utils.errors import ConfigError, HostError

pytestmark = pytest.mark.processes

MIB = 1 << 20
BIG = b"GGUF" + random.Random(0).randbytes(4 * MIB - 4)
FIND = "find_gguf('o/r', settings).path"


def test_only_the_chosen_quantisation_is_fetched_and_only_once(hub, settings, tmp_path):
    hub.add("o/r", {"m-Q4_K_M.gguf": BIG, "m-Q8_0.gguf": GGUF, "mmproj-F16.gguf": GGUF, "README.md": b"x"})
    weights = find_gguf("o/r", settings)
    assert (weights.path.read_bytes(), weights.projector.read_bytes()) == (BIG, GGUF)
    assert hub.downloaded == {"m-Q4_K_M.gguf", "mmproj-F16.gguf"}

    hub.requests.clear()
    with start(FIND, settings.cache_dir, "log") as warm:
        assert result(warm, "log") == weights.path
    assert not hub.requests

    # The branch moves on and another quantisation is fetched: the first is still found.
    hub.add("o/r", {"m-Q4_K_M.gguf": BIG, "m-Q8_0.gguf": GGUF + b"!"})
    assert find_gguf("o/r:Q8_0", settings).path.read_bytes() == GGUF + b"!"
    assert locate("o/r", settings, gguf=True).path == weights.path

    shutil.move(settings.cache_dir, store.BAKED)
    assert find_gguf("o/r", settings).source == "the baked weights"


def test_a_private_folder_at_a_revision(hub, settings):
    files = {**TRANSFORMERS, "model.safetensors": b"v2", "__init__.py": b""}
    hub.add(
        "o/r", {**files, "pytorch_model.bin": b"x", "../outside.json": b"x"}, revision="pr/2", token="hf_1"
    )
    hub.add("o/r", {**files, "model.safetensors": b"main"})
    pinned = settings.model_copy(update={"hf_token": "hf_1", "model_revision": "pr/2"})
    folder = find_folder("o/r", pinned).path
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == files
    assert hub.downloaded == set(files) - {"__init__.py"}
    assert not hub.cdn_tokens
    assert locate("o/r", pinned, gguf=False).path == folder
    assert locate("o/r", settings, gguf=False) is None


@pytest.mark.parametrize(
    ("name", "update", "message"),
    [
        ("o/absent", {}, "no repository o/absent.*HF_TOKEN is not set.*Accepted forms"),
        ("o/gated", {"hf_token": "hf_secret"}, "gated, and HF_TOKEN is wrong"),
        ("o/r", {"model_revision": "v9"}, "'v9'.*MODEL_REVISION"),
        ("o/r:Q3_K_M", {}, "no quantisation Q3_K_M.*Q8_0"),
    ],
)
def test_what_every_worker_would_meet_is_a_config_error(hub, settings, name, update, message):
    hub.add("o/r", {"m-Q8_0.gguf": GGUF})
    hub.add("o/gated", {"m.gguf": GGUF}, token="hf_other", gated=True)
    with pytest.raises(ConfigError, match=message) as caught:
        find_gguf(name, settings.model_copy(update=update))
    assert "hf_secret" not in str(caught.value)
    assert not hub.downloaded


def test_an_outage_is_the_hosts_fault_and_says_what_is_on_disk(hub, settings):
    hub.status = 503
    hub_cache(store.RUNPOD_CACHE, "o/r", {"m-Q8_0.gguf": GGUF})
    with pytest.raises(HostError, match=r"HTTP 503.*no quantisation Q2_K.*Q8_0"):
        find_gguf("o/r:Q2_K", settings)


def test_a_cache_that_cannot_be_written_or_is_full_names_the_setting(hub, settings, tmp_path):
    hub.add("o/r", {"m.gguf": GGUF})
    write(tmp_path, {"cache": b"a file"})
    with pytest.raises(HostError, match=r"Not a directory.*STOKER_CACHE"):
        find_gguf("o/r", settings)
    with pytest.raises(HostError, match=r"needs 1000000.0 GB.*STOKER_CACHE"):
        require_space(tmp_path, 10**15, "download o/r")


def test_a_revision_in_the_name_holds_for_adapters_and_for_ollamas_imports(hub, settings, tmp_path):
    adapter = lora_gguf(tmp_path).read_bytes()
    old = hub.add("o/r", {"m.gguf": adapter + b" old"})
    hub.add("o/r", {"m.gguf": adapter + b" new"})

    def planner(**own):
        changed = settings.model_copy(update={"engine_command": (sys.executable,), **own})
        return Planner(changed, Machine((), 0), port=1)

    adapters = lora.paths(planner(model_revision="v9", lora_adapters=(f"a=o/r:{old}", "o/r:main")), gguf=True)
    assert {name: path.read_bytes()[-3:] for name, path in adapters.items()} == {"a": b"old", "o/r": b"new"}
    dry = dataclasses.replace(planner(model_name=f"o/r:{old}"), dry_run=True)
    _, origin = ollama.plan(dry)
    assert (origin.stored_as, origin.weights.path) == ("stoker/o-r:latest", adapters["a"])


@pytest.fixture
def on_the_queue(monkeypatch):
    """Only Stoker's own reading of these is tested: no SDK runs."""
    monkeypatch.setenv("RUNPOD_WEBHOOK_GET_JOB", "http://127.0.0.1:9/job-take/$ID")
    monkeypatch.delenv("RUNPOD_SKIP_AUTO_SYSTEM_CHECKS")
    usage = types.SimpleNamespace(total=20 * 10**9, free=19 * 10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


def test_the_disk_that_runpods_fitness_check_demands_is_kept_free(on_the_queue):
    require_space(Path("/"), 17 * 10**9, "download o/r")
    with pytest.raises(ConfigError, match=r"needs 17.1 GB.*19.0 GB free.*10% free.*container disk to 21 GB"):
        require_space(Path("/"), 171 * 10**8, "download o/r")


@pytest.mark.parametrize(
    ("folder", "env"),
    [
        ("/dev", {}),  # another file system, as a network volume is
        ("/", {"RUNPOD_WEBHOOK_GET_JOB": ""}),
        ("/", {"ENDPOINT_TYPE": "lb"}),
        ("/", {"RUNPOD_SKIP_AUTO_SYSTEM_CHECKS": "True"}),
        ("/", {"RUNPOD_MIN_DISK_PERCENT": "2"}),
    ],
)
def test_where_that_check_would_pass_or_not_run_the_disk_may_be_filled(
    on_the_queue, monkeypatch, folder, env
):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    require_space(Path(folder), 18 * 10**9, "download o/r")


def test_the_share_of_free_disk_is_the_sdks():
    from runpod.serverless.modules.rp_system_fitness import MIN_DISK_PERCENT

    assert SDK_MIN_DISK_PERCENT == MIN_DISK_PERCENT


@pytest.mark.parametrize("ranges", [True, False])
def test_a_dropped_connection_is_picked_up(hub, settings, ranges):
    hub.add("o/r", {"m.gguf": BIG})
    hub.cuts, hub.ranges = 2, ranges
    assert find_gguf("o/r", settings).path.read_bytes() == BIG
    sent_whole = sum(count for _, _, count in hub.served)
    assert sent_whole < len(BIG) if ranges else sent_whole == len(BIG)


def test_damaged_bytes_are_never_used(hub, settings):
    hub.add("o/r", {"m.gguf": GGUF})
    hub.corrupt = True
    with pytest.raises(HostError, match="SHA-256"):
        find_gguf("o/r", settings)
    assert locate("o/r", settings, gguf=True) is None


@pytest.mark.parametrize("power_cut", [False, True])
async def test_a_killed_start_leaves_nothing_in_use_and_the_next_resumes(hub, settings, power_cut):
    hub.add("o/r", {"m.gguf": BIG})
    hub.hold_from = cut = 3 * MIB + 12345
    entries = [f"-{reached};" for reached in (MIB, 2 * MIB, 3 * MIB, cut)]
    with start(FIND, settings.cache_dir, "log") as first:
        (journal,) = await until(lambda: list(settings.cache_dir.rglob("*.done")))
        await until(lambda: all(entry in journal.read_text() for entry in entries))
        await kill(first)
    assert locate("o/r", settings, gguf=True) is None
    if power_cut:
        next(settings.cache_dir.rglob("*.part")).write_bytes(b"")

    hub.hold_from = None
    hub.served.clear()
    assert find_gguf("o/r", settings).path.read_bytes() == BIG
    assert sum(count for _, _, count in hub.served) == len(BIG) - cut + (len(BIG) if power_cut else 0)
    assert not list(settings.cache_dir.rglob("*.part"))


async def test_two_starts_download_once(hub, settings, tmp_path):
    hub.add("o/r", {"m.gguf": BIG})
    hub.hold_from = 0
    with start(FIND, settings.cache_dir, "a") as a, start(FIND, settings.cache_dir, "b") as b:
        await until(lambda: any("Waiting for another" in (tmp_path / log).read_text() for log in "ab"))
        hub.release.set()
        assert result(a, "a").read_bytes() == result(b, "b").read_bytes() == BIG
    assert sum(count for _, _, count in hub.served) == len(BIG)


def test_a_terminal_gets_a_bar_and_stdout_nothing(hub, settings, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    hub.add("o/r", {"m.gguf": BIG})
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb"):
        with start(FIND, settings.cache_dir, "log", stderr=terminal) as process:
            assert result(process, "log").is_file()
        os.write(terminal, b"END")
        text = b""
        while not text.endswith(b"END"):
            text += shown.read(65536)
    assert "━" in text.decode()


def test_what_huggingface_hub_fetched_is_used_only_if_whole(hub, settings):
    hub.add("o/r", {"a-Q8_0.gguf": GGUF, "mmproj-F16.gguf": GGUF})
    hub.add("o/whole", {"a-Q8_0.gguf": GGUF})
    code = "from huggingface_hub import snapshot_download as get\n"
    code += "get('o/r', allow_patterns='a-*'); get('o/whole')"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
    assert locate("o/whole", settings, gguf=True).source == "the Hugging Face cache"
    assert locate("o/r:Q8_0", settings, gguf=True) is None


def test_rate_limits_refusals_of_the_cdn_and_cuts_with_progress_are_outlasted(hub, settings):
    content = BIG[:MIB]  # one piece
    hub.add("o/r", {"m-Q4_K_M.gguf": content})
    hub.refusals = [("/api/", 429, {"RateLimit": '"api";r=0;t=0'})] * 4 + [("/cdn/", 403, {})] * 2
    hub.cuts = 8
    assert find_gguf("o/r", settings).path.read_bytes() == content
    assert not hub.refusals and not hub.cuts


@pytest.mark.parametrize(
    "refusals", [[("/cdn/", 403, {})] * 99, [("/api/", 429, {"RateLimit": '"api";r=0;t=86400'})]]
)
def test_a_refusal_that_lasts_is_not_taken_for_a_wrong_name(hub, settings, refusals):
    hub.add("o/r", {"m-Q4_K_M.gguf": GGUF})
    hub.refusals = list(refusals)
    with pytest.raises(HostError, match=f"Cannot download o/r .*HTTP {refusals[0][1]}"):
        find_gguf("o/r", settings)


@pytest.mark.parametrize("damaged", [BIG[:MIB], b"", bytes(len(BIG))], ids=["cut", "empty", "zeroed"])
def test_a_damaged_file_in_the_cache_is_fetched_again(hub, settings, damaged):
    hub.add("o/r", {"m-Q4_K_M.gguf": BIG})
    find_gguf("o/r", settings).path.write_bytes(damaged)
    assert find_gguf("o/r", settings).path.read_bytes() == BIG


def test_a_conversion_that_was_cut_short_is_made_again(settings, tmp_path):
    name = str(write(tmp_path / "model", tiny_llama()))
    path = find_gguf(name, settings).path
    whole = path.read_bytes()
    assert find_gguf(name, settings).source == "Stoker's cache"
    for kept in (0, 100, -64):  # nothing, part of the header, and all but the end of the last tensor
        path.write_bytes(whole[:kept])
        assert find_gguf(name, settings).path.read_bytes() == whole


def test_connections_are_added_where_each_is_capped_and_the_hub_is_asked_once(hub, settings):
    hub.add("o/r", {"m.gguf": (content := BIG * 12)}, token="secret")
    hub.bytes_per_s = MIB / 2
    assert find_gguf("o/r", settings.model_copy(update={"hf_token": "secret"})).path.read_bytes() == content
    assert hub.most_sending > download.CONNECTIONS and not hub.cdn_tokens
    assert sum(path.startswith("/o/r/resolve") for path in hub.requests) == 1


def test_connections_stop_doubling_once_the_line_is_full(monkeypatch):
    clock = types.SimpleNamespace(monotonic=itertools.count().__next__)
    monkeypatch.setattr(download, "time", clock)
    for line, reached in ((8, 32), (20, 32), (1000, 64)):
        connections, done = download._Connections(0), 0
        for _ in range(9):
            connections.adapt(done := done + min(connections._allowed, line))
        assert connections._allowed == reached


async def test_a_signed_link_that_expires_is_asked_for_again(hub, settings):
    hub.add("o/r", {"m.gguf": (content := BIG * 20)})
    hub.hold_from = MIB // 2
    with start(FIND, settings.cache_dir, "log") as process:
        await until(lambda: sum("/cdn" in path for path in hub.requests) > 8)
        hub.link += 1
        hub.release.set()
        assert result(process, "log").read_bytes() == content


def test_a_journal_that_was_written_with_larger_pieces_still_counts(tmp_path):
    item = download.Download("http://127.0.0.1:1/m.gguf", tmp_path / "m.gguf", 80 * MIB, None)
    earlier = download._Partial(item, tmp_path, {})
    earlier._data.touch()
    earlier._journal.write_text(f" 0-{3 * MIB}; 0-{7 * MIB}; {10 * MIB}-{20 * MIB}; 0-{81 * MIB};")
    assert download._Partial(item, tmp_path, {}).bytes_done == 17 * MIB


def test_connections_are_halved_for_good_when_the_server_asks_for_less():
    connections, refusal = download._Connections(0), OSError()
    refusal.response = types.SimpleNamespace(status_code=429)
    with pytest.raises(OSError), connections.connection():
        raise refusal
    connections._sampled_at = 0
    connections.adapt(10**12)
    assert connections._allowed == download.CONNECTIONS // 2
