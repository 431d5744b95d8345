"""`stoker init`, stoker.toml, and a project's own modules."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

from stoker.cli import main
from stoker.project import shape
from tests.support.worker import STOKER, run
from utils.errors import ConfigError
from utils.settings import Settings, environ

TOML = """model = "org/módel"

[settings]
max_model_len = 4096
allow_cpu = true
engine_args = ["--chat-template-file", "my file.jinja"]
lora_adapters = { a = "org/a" }

[endpoint]
gpu = ["L4", "ADA_24"]
max_workers = 3
min_cuda = 12.8
"""


def init(*words):
    return CliRunner().invoke(main, ["init", *words], catch_exceptions=False)


async def test_a_new_project_passes_its_test_and_answers_its_job(fake):
    assert "cd 'my shop'" in init("my shop", "--model", 'org/"$name"').output
    os.chdir("my shop")
    assert (Settings.load().model_name, shape.from_file().name) == ('org/"$name"', "my-shop")
    assert "1 passed" in (await run([Path(sys.executable).with_name("pytest")])).stdout
    done = await run([sys.executable, "handler.py"], {"ENGINE_URL": fake.url})
    assert json.loads(done.stdout)["status"] == "COMPLETED", done.stderr


def test_every_line_that_is_commented_out_is_a_valid_one():
    init(".")
    text = Path("stoker.toml").read_text()
    lines = [line.removeprefix("# ") if " = " in line else line for line in text.splitlines()]
    Path("stoker.toml").write_text("\n".join(lines))
    assert (Settings.load().max_model_len, shape.from_file().idle_timeout) == (16384, 300)


def test_init_overwrites_nothing():
    Path("handler.py").write_text("mine")
    assert "Kept  handler.py" in init(".").output and Path("handler.py").read_text() == "mine"
    assert "is a project already" in init(".", "--model", "org/other").output
    assert "Cannot write the project" in init("handler.py/shop").output
    assert init("shop", "--model", " ").exit_code == 2 and not Path("shop").exists()


@pytest.mark.parametrize(
    "saved",
    [
        TOML.encode(),
        TOML.encode("utf-8-sig"),
        TOML.replace("\n", "\r\n").encode("utf-16"),
        TOML.replace("\n", "\r").encode(),
        TOML.replace("max_", "MAX-").replace("[settings]", "[Settings]").replace("= 3", '= "3"').encode(),
        TOML.replace('model = "org/módel"', "")
        .replace("[settings]", '[settings]\nMODEL_NAME="org/módel"')
        .encode(),
        TOML.replace('["L4", "ADA_24"]', '"L4, ADA_24"').encode(),
    ],
)
def test_the_file_reads_the_same_however_it_was_saved(saved):
    Path("stoker.toml").write_bytes(saved)
    settings = Settings.load()
    assert (settings.model_name, settings.max_model_len, settings.allow_cpu) == ("org/módel", 4096, True)
    assert (settings.engine_args, settings.lora_adapters) == (
        ("--chat-template-file", "my file.jinja"),
        ("a=org/a",),
    )
    assert shape.from_file() == shape.Shape(gpu=("L4", "ADA_24"), max_workers=3, min_cuda="12.8")


def test_variables_and_dotenv_win_over_the_file():
    Path("stoker.toml").write_text(TOML)
    Path(".env").write_text("MAX_MODEL_LEN=1024\nMODEL_NAME=org/dotenv\n")
    with mock.patch.dict(os.environ, {"MODEL_NAME": "org/shell", "allow_cpu": "no"}):
        environ.export_files()
        settings = Settings.load()
        assert (settings.model_name, settings.max_model_len, settings.allow_cpu) == ("org/shell", 1024, False)
        assert os.environ["LORA_ADAPTERS"] == "a=org/a"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("model = org/m", r"is not TOML: .*line 1"),
        ("max_workers = 3", "has `max_workers` at its top"),
        ("[endpoints]", "has `endpoints` at its top"),
        ("settings = 1", "must be a table"),
        ("model = 'a'\n[settings]\nmodel_name = 'b'", "names the model twice"),
        ("[settings]\nlog_level = 'info'\nLOG-LEVEL = 'debug'", "has `log_level` twice"),
        ("[settings]\nhf_token = 'hf_hush-hush'", "may hold no secret.*Set HF_TOKEN in .env"),
        ("[settings]\nengine_args = '--api-key hush-hush'", "may hold no secret"),
        ("[settings]\nmax_workers = 3", r"move it under \[endpoint\]"),
        ("[endpoint]\nmax_model_len = 1", r"move it under \[settings\]"),
        ("[endpoint]\nmax_worker = 1", "Did you mean `max_workers`"),
        ("[endpoint]\nidle_timeout = 3601", "`idle_timeout` in .* less than or equal to 3600"),
        ("[endpoint]\nmin_workers = true", "must be a number"),
    ],
)
def test_a_mistake_in_the_file_is_named(text, said):
    Path("stoker.toml").write_text(text)
    with pytest.raises(ConfigError, match=said) as caught:
        shape.from_file()
    assert "stoker.toml" in caught.value.message and "hush" not in caught.value.message


@pytest.mark.parametrize(
    ("name", "command"),
    [("utils", [sys.executable, "handler.py"]), ("utils", [*STOKER, "run"]), ("engine", [*STOKER, "run"])],
)
async def test_a_module_that_clashes_with_stokers_is_named(name, command):
    init(".")
    Path(f"{name}.py").write_text("helper = 1\n")
    Path("handler.py").write_text(f"{Path('handler.py').read_text()}\nfrom {name} import helper\n")
    [line] = (await run(command)).stderr.splitlines()
    assert f"{name}.py clashes with Stoker's own package `{name}`" in line


async def test_a_containers_command_runs_a_handler_that_does_not_call_main(fake):
    init(".")
    Path("stoker.toml").write_text("[settings]\ngreeting = 'hello'")
    Path("handler.py").write_text("import os\nSAID = os.environ['GREETING']\nhandler = lambda job: SAID\n")
    done = await run([sys.executable, "-I", "-m", "stoker.entry"], {"ENGINE_URL": fake.url})
    assert json.loads(done.stdout)["output"] == ["hello"], done.stderr
