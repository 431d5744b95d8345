"""Writes each job's tokens, and who called, to a database that is opened once."""

import contextlib
import sqlite3

from engine import Engine
from stoker import hooks
from utils import JobInput


@hooks.lifespan
async def database():
    global db
    with contextlib.closing(sqlite3.connect("usage.db", isolation_level=None)) as db:
        db.execute("create table if not exists usage (who, route, prompt_tokens, completion_tokens)")
        yield


@hooks.on_job_end
def record(job: hooks.JobRecord):
    who = job.headers.get("x-customer") or job.user
    db.execute(
        "insert into usage values (?, ?, ?, ?)", (who, job.route, job.prompt_tokens, job.completion_tokens)
    )


def handler(job):
    return Engine().generate(JobInput(job["input"]))
