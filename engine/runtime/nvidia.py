"""What NVIDIA's driver says of the GPUs: which are present, which CUDA will use, and their memory."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from utils.errors import HostError

DEVICE_FILES = Path("/dev")

_TIMEOUT_S = 20
_CARD = re.compile(r"GPU (?P<index>\d+): (?P<name>.*?)(?: \(UUID: (?P<uuid>.*)\))?\s*$")
_SLICE = re.compile(r"\s+MIG (?P<profile>\S+)\s+Device\s+(?P<index>\d+): \(UUID: (?P<uuid>.*)\)")
_SHARES_MAIN_MEMORY = re.compile(r"\b(GB10|Orin|Thor)\b")
# What nvidia-smi says where it is installed, but there is no GPU to use.
_NO_GPU = re.compile(r"couldn't communicate with the NVIDIA driver|couldn't find libnvidia|No devices")
# A profile's name rounds its memory up: 1g.18gb has 16 GiB.
_LEAST_SHARE_OF_PROFILE = 0.88


class Device(NamedTuple):
    """A card, or a MIG slice of one."""

    name: str
    card_index: str
    uuid: str = ""  # the card's
    slice_index: str = ""  # among its card's slices; empty for a whole card
    slice_uuid: str = ""

    @property
    def shares_main_memory(self) -> bool:
        return bool(_SHARES_MAIN_MEMORY.search(self.name))


class Memory(NamedTuple):
    free: int  # bytes
    total: int


class Listing(NamedTuple):
    devices: list[Device]
    failure: str = ""  # what went wrong with nvidia-smi, if anything did


def present() -> Listing:
    """Where nvidia-smi is missing or fails, the device files and the variables still show a GPU."""
    failure = ""
    try:
        devices = _listed(_nvidia_smi("-L"))
        if devices:
            return Listing(devices)
    except HostError as error:
        failure = error.message
    count = len(list(DEVICE_FILES.glob("nvidia[0-9]*")))
    if failure and not count:
        assigned = re.findall(r"(?:^|,)\s*(?:GPU|MIG)-", os.environ.get("NVIDIA_VISIBLE_DEVICES", ""))
        count = len(assigned)
        if not assigned and not _NO_GPU.search(failure):  # a driver that is there, but broken
            count = 1
    return Listing([Device("NVIDIA GPU", str(index)) for index in range(count)], failure)


def _listed(output: str) -> list[Device]:
    """A card that is divided is replaced by its slices."""
    devices: list[Device] = []
    card = None
    for line in output.splitlines():
        as_card = _CARD.match(line)
        as_slice = _SLICE.match(line)
        if as_card:
            card = Device(as_card["name"], as_card["index"], as_card["uuid"] or "")
            devices.append(card)
        elif card and as_slice:
            if card in devices:
                devices.remove(card)
            name = f"{card.name} MIG {as_slice['profile']}"
            devices.append(Device(name, card.card_index, card.uuid, as_slice["index"], as_slice["uuid"]))
    return devices


def usable(devices: Sequence[Device]) -> list[Device]:
    """Those that CUDA_VISIBLE_DEVICES leaves. With MIG that is one slice: a model cannot span several."""
    visible = list(devices)
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if devices and names is not None:
        visible = []
        for name in names.split(","):
            device = _named(name.strip(), devices)
            if device is None:  # CUDA ignores the rest of the list
                break
            visible.append(device)
    slices = [device for device in visible if device.slice_uuid]
    return slices[:1] or list(dict.fromkeys(visible))[: len(devices)]


def _named(name: str, devices: Sequence[Device]) -> Device | None:
    """By its index, or by the beginning of its UUID."""
    is_uuid = name.startswith(("GPU-", "MIG-"))
    for device in devices:
        has_uuid = device.uuid.startswith(name) or device.slice_uuid.startswith(name)
        if name == device.card_index or (is_uuid and has_uuid):
            return device
    if name.startswith("MIG-"):  # it may exist under another of its names
        return Device("NVIDIA MIG slice", name, slice_uuid=name)
    if name.isdecimal() and int(name) < len(devices):  # newer drivers number the slices of one card
        return devices[int(name)]
    if (is_uuid or name.isdecimal()) and not devices[0].uuid:  # nvidia-smi gave nothing to compare it with
        return Device("NVIDIA GPU", name)
    return None


def memory(devices: Sequence[Device]) -> list[Memory]:
    """Of each of the usable devices; empty unless the driver tells it for all of them."""
    try:
        if devices and devices[0].slice_uuid:
            found = _slice_memory(devices[0]) or _profile_memory(devices[0])
            return [found] if found else []
        cards = _card_memory() if devices else {}
        return [cards[device.card_index] for device in devices]
    except (HostError, KeyError):
        return []


def _card_memory() -> dict[str, Memory]:
    """By index. A card is left out if its figures are words, such as [N/A] or [Insufficient Permissions]."""
    output = _nvidia_smi("--query-gpu=index,uuid,memory.free,memory.total", "--format=csv,noheader,nounits")
    rows = re.findall(r"^(\d+), .*, (\d+), (\d+)\s*$", output, re.MULTILINE)
    return {index: Memory(int(free) << 20, int(total) << 20) for index, free, total in rows}


def _slice_memory(device: Device) -> Memory | None:
    """Only the full report has it: --query-gpu is about the whole card, which a container may not ask."""
    from xml.etree import ElementTree

    try:
        report = ElementTree.fromstring(_nvidia_smi("-q", "-x", "-i", device.card_index))
    except (HostError, ElementTree.ParseError):
        return None
    for entry in report.iter("mig_device"):
        if entry.findtext("index") == device.slice_index:
            free = entry.findtext("fb_memory_usage/free", "").removesuffix(" MiB")
            total = entry.findtext("fb_memory_usage/total", "").removesuffix(" MiB")
            if free.isdecimal() and total.isdecimal():
                return Memory(int(free) << 20, int(total) << 20)
    return None


def _profile_memory(device: Device) -> Memory | None:
    found = re.search(r" MIG \S*\.(\d+)gb", device.name)
    if found:
        least = int((int(found[1]) << 30) * _LEAST_SHARE_OF_PROFILE)
        return Memory(least, least)
    return None


def _nvidia_smi(*arguments: str) -> str:
    """Its output, which is empty if it is not installed. Raises HostError if it fails."""
    program = shutil.which("nvidia-smi")
    if not program:
        return ""
    command = [program, *arguments]
    try:
        run = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise HostError(f"nvidia-smi gave no answer in {_TIMEOUT_S} s") from None
    except OSError as error:
        raise HostError(f"nvidia-smi could not be run ({error.strerror})") from None
    if run.returncode:
        said = (run.stdout.strip() or run.stderr.strip()).partition("\n")[0]
        raise HostError(f"nvidia-smi failed ({said or f'exit code {run.returncode}'})")
    return run.stdout
