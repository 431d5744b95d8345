"""The temporary folder is emptied under a running worker."""

import asyncio
import shutil
import stat

import pytest

from tests.engine.backends.test_sharing import ENV, QUESTIONS, job
from tests.support.worker import queue_worker
from utils import scratch
from utils.settings import DEMO_MODEL


@pytest.mark.real
async def test_jobs_go_on_prefixes_are_shared_again_and_the_engine_can_restart(tmp_path):
    temporary = tmp_path / "tmp"
    temporary.mkdir()
    env = {**ENV, "MODEL_NAME": DEMO_MODEL, "PRELOAD_WEIGHTS": "copy", "TMPDIR": temporary}

    async def ask_together(document):
        jobs = await asyncio.gather(*(worker.run(job(document, question)) for question in QUESTIONS[:2]))
        assert all(one.output[0]["choices"] for one in jobs)

    async with queue_worker(env) as worker:
        await ask_together(1)
        assert list(temporary.rglob("*.kv")) and list(temporary.rglob("*.gguf"))
        shutil.rmtree(temporary)
        await ask_together(2)
        (copy,) = temporary.rglob("*.kv")
        assert [stat.S_IMODE(folder.stat().st_mode) for folder in copy.parents[:2]] == [0o700, 0o700]

        shutil.rmtree(temporary)
        (engine,) = [child for child in worker.descendants() if "llama-server" in child.name()]
        engine.kill()
        assert (await worker.run({"prompt": "Hi", "max_tokens": 1})).output
        assert worker.log().count("Starting the engine") == 2


def test_a_folder_that_another_has_put_in_its_place_is_not_used(tmp_path):
    folder = scratch.new_folder()
    folder.chmod(0o755)
    with pytest.raises(PermissionError):
        scratch.restore(folder)
    folder.rmdir()
    folder.symlink_to(tmp_path)
    with pytest.raises(PermissionError):
        scratch.restore(folder)
