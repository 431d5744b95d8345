"""Clients that reach an endpoint over HTTP: a benchmark, a batch runner and a plain generator.

Nothing here imports `engine` or `utils`, so the package loads in a project that has its own.
"""

from stoker.clients.batch.run import aanswer_rows, answer_rows, arun_batch, run_batch
from stoker.clients.batch.summary import BatchSummary
from stoker.clients.bench.comparison import compare_reports
from stoker.clients.bench.report import load_report
from stoker.clients.bench.run import arun_bench, run_bench
from stoker.clients.bench.table import format_report
from stoker.clients.client import Client
from stoker.clients.errors import ClientError, RequestFailed
from stoker.clients.generator import VLLMRequestGenerator
from stoker.clients.reply import Reply

__all__ = [
    "BatchSummary",
    "Client",
    "ClientError",
    "Reply",
    "RequestFailed",
    "VLLMRequestGenerator",
    "aanswer_rows",
    "answer_rows",
    "arun_batch",
    "arun_bench",
    "compare_reports",
    "format_report",
    "load_report",
    "run_batch",
    "run_bench",
]
