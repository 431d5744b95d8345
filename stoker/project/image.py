"""The engines' public images, and a build context for an image of a project."""

import re
import shutil
from pathlib import Path

from stoker.project import bundle, files, packages
from stoker.project.handler import DEFAULT_FILE
from utils.errors import ConfigError

CUDA = {"llama.cpp": "12.8", "vllm": "13.0", "ollama": "12.8", "tgi": "12.4"}  # of the engines' images
CONTEXT = Path(".stoker/image")

_COPY_PROJECT = """
# The project. The copy of its requirements tells a deployed worker that it need not install them.
COPY project/ ./
"""
_INSTALL_REQUIREMENTS = """\
RUN /opt/stoker/venv/bin/pip install --no-cache-dir -r requirements.txt \\
    && cp requirements.txt /opt/stoker/installed
"""


def _public_images() -> dict[str, str]:
    """By engine. The Dockerfile is the one place that names them."""
    dockerfile = (packages.CONTAINER / "Dockerfile").read_text()
    return {engine: name for name, engine in re.findall(r"BASE_IMAGE:-(\S+)} AS engine-(\S+)", dockerfile)}


def of_engine(engine: str) -> str:
    if engine not in CUDA:
        raise ConfigError(f"Stoker knows no public image for ENGINE={engine}. Name yours with --image.")
    return _public_images()[engine]


def is_an_engines(image: str) -> bool:
    """Whether it is some version of an engine's own image, and so has no Stoker in it."""
    return _repository(image) in map(_repository, _public_images().values())


def engine_in(image: str) -> str | None:
    """As far as the name tells. Stoker's published images have their engine at the end of the tag."""
    for engine, public in _public_images().items():
        is_tagged = image.partition("@")[0].endswith((f"-{engine}", f":{engine}"))
        if is_tagged or _repository(image) == _repository(public):
            return engine
    return None


def _repository(image: str) -> str:
    return re.sub(r"^docker\.io/|(:[^/@]*)?(@.*)?$", "", image)


def write_context(folder: Path, engine: str) -> Path:
    """Lay Stoker out as its checkout is, with the project beside it. The Dockerfile then needs no more."""
    names = files.listed(folder)
    sources = {name: bundle.SOURCE / name for name in (*bundle.source_files(), DEFAULT_FILE)}
    sources |= {name: packages.CONTAINER / name for name in ("pyproject.toml", "LICENSE", files.REQUIREMENTS)}
    sources |= {f"project/{name}": folder / name for name in names}
    sources["test_input.json"] = Path(__file__).with_name("template") / "test_input.json"
    context = folder / CONTEXT
    shutil.rmtree(context, ignore_errors=True)
    (context / "project").mkdir(parents=True)
    (context.parent / ".gitignore").write_text("*\n")
    for name, source in sources.items():
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, context / name)

    dockerfile = (packages.CONTAINER / "Dockerfile").read_text()
    if engine in CUDA:
        dockerfile = dockerfile.replace("ARG ENGINE=llama.cpp", f"ARG ENGINE={engine}")
    dockerfile += _COPY_PROJECT
    if packages.own_requirements(folder, names):
        dockerfile += _INSTALL_REQUIREMENTS
    (context / "Dockerfile").write_text(dockerfile)
    return context
