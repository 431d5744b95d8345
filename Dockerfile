# docker build --platform linux/amd64 -t stoker [--build-arg ENGINE=vllm] [--build-arg MODEL_NAME=owner/repository] .
# docs/deploy.md has the rest.

# llama.cpp, vllm, ollama or tgi
ARG ENGINE=llama.cpp
# The bases are Ubuntu 24.04 with Python 3.12, except that of TGI, an archived project: 22.04 with 3.10.
# In place of the engine's own image. Any Debian or Ubuntu whose Python is 3.10 or newer will do.
ARG BASE_IMAGE=""

FROM ${BASE_IMAGE:-ghcr.io/ggml-org/llama.cpp:server-cuda-b12679} AS engine-llama.cpp
# The server and its libraries lie in /app, where that image finds them only as its working directory.
ENV PATH="${PATH}:/app" \
    LD_LIBRARY_PATH="/app${LD_LIBRARY_PATH:+:}${LD_LIBRARY_PATH}"

FROM ${BASE_IMAGE:-docker.io/vllm/vllm-openai:v0.34.0} AS engine-vllm

FROM ${BASE_IMAGE:-docker.io/ollama/ollama:0.33.3} AS engine-ollama

FROM ${BASE_IMAGE:-ghcr.io/huggingface/text-generation-inference:3.3.7} AS engine-tgi
# That image has TGI's venv last on PATH, and leaves it to its entry point to put it first.
ENV PATH="/usr/src/.venv/bin:${PATH}"

# hadolint ignore=DL3006
FROM engine-${ENGINE}
ARG ENGINE
ENV ENGINE=${ENGINE} PYTHONUNBUFFERED=1

# vLLM and TGI ship without bytecode, so each cold start would compile thousands of modules again.
# Their packages hold a few files that are not meant to compile.
RUN case "${ENGINE}" in vllm | tgi) \
        packages="$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')" \
        && { python3 -m compileall -qq -j 0 "${packages}" || true; } ;; \
    esac

# A Python that can already make a venv is left alone: it may be the engine's.
# The versions are the distribution's, which differs from engine to engine.
# hadolint ignore=DL3008
RUN set -- ca-certificates tini \
    && { /usr/bin/python3 -c 'import ensurepip' 2>/dev/null || set -- "$@" python3-venv; } \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "$@" \
    && rm -rf /var/lib/apt/lists/*

# The venv stays off PATH, where `python` must remain the engine's. pip compiles what it installs.
WORKDIR /opt/stoker/app
COPY requirements.txt ./
RUN /usr/bin/python3 -m venv /opt/stoker/venv \
    && /opt/stoker/venv/bin/pip install --no-cache-dir -r requirements.txt

# Editable, so that the worker and the `stoker` command run one copy of the code.
# The README is left empty, so that editing it does not fetch the weights again.
COPY pyproject.toml LICENSE ./
COPY utils utils
COPY engine engine
COPY stoker stoker
RUN touch README.md \
    && /opt/stoker/venv/bin/pip install --no-cache-dir --no-deps --editable . \
    && /opt/stoker/venv/bin/python -m compileall -q utils engine stoker \
    && ln -s /opt/stoker/venv/bin/stoker /usr/local/bin/stoker

# Asking vLLM for its flags means importing it, which no worker should pay for.
RUN if [ "${ENGINE}" = vllm ]; then \
        STOKER_CACHE=/opt/stoker/baked /opt/stoker/venv/bin/python -m engine.backends.vllm_flags; \
    fi

# Models named here are baked in and become the defaults. Their token comes by `--secret id=HF_TOKEN`.
ARG MODEL_NAME=""
ARG MODEL_REVISION=""
ARG BASE_MODEL=""
ARG EXTRA_MODELS=""
ARG EMBEDDING_MODEL=""
ARG RERANK_MODEL=""
ENV MODEL_NAME=${MODEL_NAME} MODEL_REVISION=${MODEL_REVISION} \
    BASE_MODEL=${BASE_MODEL} EXTRA_MODELS=${EXTRA_MODELS} \
    EMBEDDING_MODEL=${EMBEDDING_MODEL} RERANK_MODEL=${RERANK_MODEL}
RUN --mount=type=secret,id=HF_TOKEN \
    if [ -f /run/secrets/HF_TOKEN ]; then set -- --token-file /run/secrets/HF_TOKEN; fi \
    && if [ -n "${MODEL_NAME}${EMBEDDING_MODEL}${RERANK_MODEL}" ]; then \
        STOKER_CACHE=/opt/stoker/baked stoker fetch "$@"; \
    fi

# Last, because handler.py is the file that changes.
COPY *.py test_input.json ./
RUN /opt/stoker/venv/bin/python -m compileall -q -l .

# llama.cpp's image probes port 8080, where nothing listens.
HEALTHCHECK NONE
# tini passes signals on and reaps an engine's orphans; with -s, also under a platform's own init.
ENTRYPOINT ["/usr/bin/tini", "-s", "--"]
CMD ["/opt/stoker/venv/bin/python", "-m", "stoker.entry"]
