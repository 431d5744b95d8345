"""`python handler.py`: picks the entry point from the flags and the environment, as RunPod's SDK does."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

from stoker.jobs import Handler
from stoker.platforms import local
from utils.errors import FaultyHost, StartupError, StokerError
from utils.settings import environ


def main(handler: Handler) -> None:
    """Run the worker, or one local job, and exit."""
    _run(lambda: handler, Path(sys.argv[0]).absolute())


def _run(load: Callable[[], Handler], script: Path | None) -> None:
    flags = _parser().parse_args()
    if flags.rp_log_level:
        os.environ["RUNPOD_LOG_LEVEL"] = flags.rp_log_level.upper()
    try:
        if flags.test_input is not None:
            sys.exit(local.run(load(), local.parse_job(flags.test_input, "--test_input")))
        elif flags.rp_serve_api:
            from stoker.devqueue import server

            where = {"host": flags.rp_api_host, "port": flags.rp_api_port}
            server.run(**where, workers=flags.rp_api_concurrency, handler_file=script)
        elif not serve_platform(load):
            job_file = Path(local.DEFAULT_JOB)
            if script and not job_file.exists():
                job_file = script.parent / job_file
            job = local.read_job(job_file)
            sys.exit(local.run(load(), job))
    except StokerError as error:
        sys.exit(f"Error: {error.message}")
    except KeyboardInterrupt:
        sys.exit(130)


def serve_platform(load_handler: Callable[[], Handler]) -> bool:
    """Serve the platform that the environment describes until it stops the worker. False if there is none."""
    on_queue = bool(os.environ.get("RUNPOD_WEBHOOK_GET_JOB"))
    try:
        if _load_balanced():
            from stoker.platforms.http import server

            on_queue = False  # so that a failure is not reported to a queue
            server.run(load_handler())
            return True
        if on_queue:
            from stoker.platforms.runpod import worker

            worker.run(load_handler())
        return on_queue
    except StartupError as error:
        if on_queue and not isinstance(error, FaultyHost):
            from stoker.platforms.runpod import startup_error

            startup_error.report(error)
        raise


def _load_balanced() -> bool:
    env = environ.lenient_environment()
    if "ENDPOINT_TYPE" not in env:
        return False
    from stoker.platforms.http.settings import EndpointSettings

    return EndpointSettings.load(env).load_balanced


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="With RunPod's variables set, work on its queue; with ENDPOINT_TYPE=load-balancer, "
        "serve HTTP. Otherwise run test_input.json."
    )
    parser.add_argument("--test_input", metavar="JSON", help="run this job instead")
    parser.add_argument(
        "--rp_serve_api", action="store_true", help="start a local queue, as `stoker dev` does"
    )
    parser.add_argument("--rp_api_host", metavar="HOST", help="where the local queue listens")
    parser.add_argument("--rp_api_port", metavar="PORT", type=int, help="the local queue's port")
    parser.add_argument(
        "--rp_api_concurrency", metavar="N", type=int, default=1, help="its number of workers"
    )
    parser.add_argument("--rp_log_level", metavar="LEVEL", help="the RunPod SDK's own log level")
    return parser


if __name__ == "__main__":  # a container's command, which also runs a handler.py that does not call `main`
    from stoker.project import handler as project_handler

    _run(lambda: project_handler.load_handler(None), None)
