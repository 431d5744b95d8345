"""The cause that a failed start's output is given, and so who hears of it."""

import pytest

from engine.backends.llamacpp.log import PATTERNS
from engine.runtime.diagnosis import diagnose
from utils.errors import ConfigError, FaultyHost, HostError, OutOfMemory


@pytest.mark.parametrize(
    ("line", "kind", "cause"),
    [
        ("RuntimeError: The NVIDIA driver on your system is too old (found 12040)", FaultyHost, "driver"),
        ("Error 803: system has unsupported display driver / cuda driver combination", FaultyHost, "driver"),
        ("Error 804: forward compatibility was attempted on non supported HW", FaultyHost, "driver"),
        ("CUDA error: uncorrectable ECC error encountered", FaultyHost, "driver"),
        ("cudaMalloc failed: CUDA-capable device(s) is/are busy or unavailable", FaultyHost, "busy"),
        ("failed to initialize CUDA: out of memory", OutOfMemory, "out of memory"),
        ("ggml_vulkan: vk::Device::allocateMemory: ErrorOutOfDeviceMemory", OutOfMemory, "out of memory"),
        ("OSError: [Errno 22] Invalid argument: '/runpod-volume/m'", HostError, "file system"),
        ("error: invalid argument: --fast", ConfigError, "unknown flag"),
        ("error loading model vocabulary: unknown pre-tokenizer type: 'x'", ConfigError, "too old"),
        ("tensor 'a' has invalid ggml type 77. should be in [0, 42)", ConfigError, "too old"),
        ("error while loading shared libraries: libgomp.so.1", ConfigError, "library"),
    ],
)
def test_a_line_gives_its_cause(line, kind, cause):
    error = diagnose("The engine", 1, [line, "failed to load model"], PATTERNS)
    assert type(error) is kind
    assert cause in error.message.partition("Likely cause:")[2].partition("Its last output")[0]


def test_a_gpu_that_llama_cpp_did_without_is_not_the_cause_of_a_later_failure():
    lines = [
        "ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected",
        "error: invalid argument: -x",
    ]
    assert "unknown flag" in diagnose("The engine", 1, lines, PATTERNS).message


def test_the_kernels_killer_means_memory_and_other_silence_no_cause():
    assert [type(diagnose("The engine", code, [], PATTERNS)) for code in (-9, 1)] == [OutOfMemory, HostError]
