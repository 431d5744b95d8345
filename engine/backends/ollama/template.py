"""An imported GGUF's own chat template, on an engine that reads only Go templates.

`ollama create` swaps the Jinja template for the nearest of a few of its own, or for none. So Stoker renders
the prompt itself, and the model is stored with a Go template that passes it through. That one also carries
the Jinja source in a comment, for any worker that attaches, and the tags from which Ollama learns how
to pick tool calls and reasoning out of an answer.
"""

import base64
import dataclasses
import datetime
import functools
import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from engine.models import header
from utils.errors import ConfigError, InvalidRequest, TemplateRefusal

if TYPE_CHECKING:
    import jinja2

_CARRIED = re.compile(r"\{\{/\* stoker ([\w+/=]+) \*/\}\}")
_CALL_TAG = re.compile(r"<[^<>{}]*(?:tool|function|python)[^<>{}]*>|\[TOOL_CALLS\]", re.IGNORECASE)
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    source: str
    bos_token: str = ""
    eos_token: str = ""
    adds_bos: bool = False  # the tokenizer puts it in front, so the prompt must not

    @classmethod
    def of_gguf(cls, path: Path, source: str | None = None) -> "ChatTemplate":
        """`source` replaces the file's template. With neither it is ChatML, as in llama.cpp."""
        keys = {key.removeprefix("tokenizer.ggml."): value for key, value in header.entries(path)}
        tokens = dict(enumerate(keys.get("tokens", ())))
        bos = tokens.get(keys.get("bos_token_id", -1), "")
        eos = tokens.get(keys.get("eos_token_id", -1), "")
        adds_bos = keys.get("add_bos_token", keys.get("model") == "llama" or keys.get("pre") == "llama-bpe")
        return cls(source or keys.get("tokenizer.chat_template") or _CHATML, bos, eos, bool(adds_bos))

    @classmethod
    def carried_by(cls, go_template: str) -> "ChatTemplate | None":
        found = _CARRIED.match(go_template)
        return cls(**json.loads(base64.b64decode(found[1]))) if found else None

    def as_go_template(self) -> str:
        import jinja2

        try:
            _compiled(self.source)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(
                f"The chat template does not parse (line {error.lineno}: {error.message}). "
                "Give another with --chat-template-file in ENGINE_ARGS."
            ) from None
        carried = base64.b64encode(json.dumps(dataclasses.asdict(self)).encode()).decode()
        hints = ""
        if "</think>" in self.source:
            hints += "{{ if false }}<think>{{ .Thinking }}</think>{{ end }}"
        tag = self._call_tag()
        if tag is not None:
            hints += "{{ if .ToolCalls }}" + tag + " {}{{ $.Tools }}{{ end }}"
        return "{{/* stoker " + carried + " */}}{{ range .Messages }}{{ .Content }}" + hints + "{{ end }}"

    def render(self, messages: list[dict[str, Any]], **variables: Any) -> str:
        """The prompt. A last message from the assistant is continued, as Ollama and llama.cpp do."""
        begun = ""
        if len(messages) > 1 and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
            begun = messages[-1]["content"]
            messages = messages[:-1]
        own = {"bos_token": self.bos_token, "eos_token": self.eos_token, "add_generation_prompt": True}
        try:
            prompt = _compiled(self.source).render({**own, **variables, "messages": messages})
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateRefusal(
                f"The chat template refused the messages: {error}", param="messages"
            ) from None
        return (prompt.removeprefix(self.bos_token) if self.adds_bos else prompt) + begun

    def _call_tag(self) -> str | None:
        """What precedes a tool call, if the template writes calls as the JSON that Ollama can parse."""
        function = {"name": "probe_name", "description": "probe_about", "parameters": {"properties": {}}}
        tools = [{"type": "function", "function": function}]
        question = {"role": "user", "content": "Hi"}
        made = {"name": "probe_call", "arguments": {"probe_key": 1}}
        calls = [{"id": "probe1234", "type": "function", "function": made}]
        answer = {"role": "assistant", "content": "", "tool_calls": calls}
        try:
            prompt = self.render([question], tools=tools)
            whole = self.render([question, answer], tools=tools)
        except InvalidRequest:
            return None
        if "probe_about" not in prompt or not re.search(r'probe_call.*"probe_key":', whole, re.DOTALL):
            return None
        shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071 - these are not paths
        shared = re.sub(r"<[^<>]*$", "", shared)  # <think> and <tool_call> begin alike
        before_the_name = whole.removeprefix(shared).partition("probe_call")[0]
        tag = _CALL_TAG.search(before_the_name)
        return tag[0] if tag else ""


@functools.lru_cache(maxsize=16)
def _compiled(source: str) -> "jinja2.Template":
    """With the environment that `transformers` gives templates."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    jinja.globals["raise_exception"] = refuse
    jinja.globals["strftime_now"] = lambda form: datetime.datetime.now().astimezone().strftime(form)
    # These tags only mark the answer for training.
    source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
    return jinja.from_string(re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source))
