"""GPUs whose memory nvidia-smi does not simply list: MIG slices, shared memory, and a driver that fails."""

import os

import pytest

from engine.backends.llamacpp import LlamaCpp
from engine.fitting import GB
from engine.launch import Launch, Planner
from engine.runtime import machine, nvidia
from engine.runtime.diagnosis import NoGpu
from engine.runtime.machine import Machine
from engine.supervisor import planning
from engine.supervisor.announce import why_hidden
from tests.support import sparse
from tests.support.gpus import driver, planned, script, sliced_driver
from utils.errors import ConfigError, FaultyHost
from utils.settings import Settings

MIB = 1 << 20
TWO_SLICES = (("2g.48gb", 48500), ("1g.24gb", 24100))


@pytest.fixture(autouse=True)
def _no_real_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(nvidia, "DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("NVIDIA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def on_ollama(tmp_path):
    model = sparse.model(tmp_path, "llama-8b")
    return lambda **env: planned(model, ENGINE="ollama", **env)


def detected(**env):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        found = Machine.detect()
        return found, [gpu.free // MIB for gpu in found.memory()]


def failing_driver(message):
    tool = script("driver/nvidia-smi", f'echo "{message}"; exit 9')
    return {"PATH": f"{tool.parent}{os.pathsep}{os.environ['PATH']}"}


@pytest.mark.parametrize("card_says", ["[Insufficient Permissions]", "[N/A]", "97887"])
def test_a_slice_is_sized_by_its_own_memory_whatever_its_card_says(on_ollama, card_says):
    launch = on_ollama(**sliced_driver(("1g.24gb", 24100), card_says=card_says))
    assert [gpu.free // MIB for gpu in launch.fit.gpus] == [24100]
    assert launch.fit[:2] == on_ollama(**driver((24100, 24192))).fit[:2]


@pytest.mark.parametrize(
    ("visible", "free_mib"),
    [(None, 48500), ("0", 48500), ("GPU-0a", 48500), ("MIG-1", 24100), ("MIG-1b, MIG-0b", 24100)],
)
def test_one_slice_is_used_and_cuda_visible_devices_says_which(visible, free_mib):
    env = {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
    found, memory = detected(**sliced_driver(*TWO_SLICES), **env)
    assert (len(found.gpus), found.usable_gpus, memory) == (2, 1, [free_mib])


def test_a_slice_with_no_figures_gets_no_more_than_its_profile_has():
    _, [free_mib] = detected(**sliced_driver(("1g.18gb", "N/A")))
    assert 15 * 1024 < free_mib <= 16 * 1024  # an H200's has 16 GiB


@pytest.mark.parametrize(
    ("visible", "free_mib"), [("1,0", [2, 1]), ("0,-1,1", [1]), ("2,0", []), ("all", []), ("", [])]
)
def test_cuda_visible_devices_ends_at_its_first_wrong_entry(visible, free_mib):
    found, memory = detected(**driver((1, 1), (2, 2)), CUDA_VISIBLE_DEVICES=visible)
    assert (found.usable_gpus, memory) == (len(free_mib), free_mib)


@pytest.mark.parametrize(("visible", "is_mistake"), [("", False), ("-1", False), ("all", True), ("7", True)])
def test_hiding_every_gpu_by_mistake_counts_as_a_gpu_that_cannot_be_used(monkeypatch, visible, is_mistake):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert isinstance(why_hidden(), NoGpu) is is_mistake


@pytest.mark.parametrize("said", ["[Insufficient Permissions]", "[N/A]"])
def test_a_gpu_of_unknown_memory_is_refused_until_that_is_stated(on_ollama, said):
    env = driver((23000, 24576), (said, said))
    with pytest.raises(ConfigError, match=r"NVIDIA L4.*Set GPU_MEMORY_GB"):
        on_ollama(**env)
    assert [gpu.free for gpu in on_ollama(**env, GPU_MEMORY_GB=24).fit.gpus] == [24 * GB]
    assert on_ollama(**env, ENGINE_ARGS="--num-gpu 0").fit.gpus == ()


def test_a_slice_that_is_not_listed_is_not_taken_for_its_whole_card(on_ollama):
    with pytest.raises(ConfigError, match="Set GPU_MEMORY_GB"):
        on_ollama(**driver((81000, 81920)), CUDA_VISIBLE_DEVICES="MIG-GPU-0a/1/0")


def test_a_driver_that_fails_is_the_hosts_fault(on_ollama):
    with pytest.raises(FaultyHost, match=r"Failed to initialize NVML: Unknown Error.*Set GPU_MEMORY_GB"):
        on_ollama(**failing_driver("Failed to initialize NVML: Unknown Error"))


def test_a_tool_with_no_driver_behind_it_means_no_gpu_unless_one_was_assigned():
    env = failing_driver("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.")
    assert detected(**env, NVIDIA_VISIBLE_DEVICES="all")[0].usable_gpus == 0
    assert detected(**env, NVIDIA_VISIBLE_DEVICES="MIG-0b")[0].usable_gpus == 1


@pytest.mark.parametrize("engine", ["llama.cpp", "ollama"])
def test_a_gpu_that_shares_main_memory_leaves_a_quarter_of_it(tmp_path, monkeypatch, engine):
    monkeypatch.setattr(machine, "ram_bytes", lambda: 120 * GB)
    monkeypatch.setattr(machine, "_available_ram_bytes", lambda: 100 * GB)
    lists_all = script(
        "engine", "echo 'Available devices:'; echo '  CUDA0: GB10 (122880 MiB, 102400 MiB free)'"
    )
    env = driver(("[N/A]", "[N/A]"), name="NVIDIA GB10")
    launch = planned(sparse.model(tmp_path, "llama-8b"), ENGINE=engine, ENGINE_COMMAND=lists_all, **env)
    assert [gpu.free for gpu in launch.fit.gpus] == [75 * GB]


def test_a_smaller_start_that_release_84051fc_remembered_still_counts(tmp_path, monkeypatch):
    record = tmp_path / "fitted" / "f0ba3ce754ddca1f.json"  # as that release named it, for these facts
    record.parent.mkdir()
    record.write_text('{"shrinks": 1}')
    monkeypatch.setattr(planning, "ram_bytes", lambda: 64 * GB)
    monkeypatch.delenv("LLAMA_ARG_THREADS")
    env = {"MODEL_NAME": "o/r", "MAX_MODEL_LEN": "4096", "ENGINE_ARGS": "-fa on"}
    settings = Settings.load(env | {"STOKER_CACHE": str(tmp_path)})
    backend = LlamaCpp(settings)
    monkeypatch.setattr(backend, "plan", lambda planner: Launch([f"shrinks={planner.shrinks}"]))
    planner = Planner(settings, detected(**driver((1, 1)))[0], 0)
    assert planning.Planning(backend, planner).launch.command[0] == "shrinks=1"
