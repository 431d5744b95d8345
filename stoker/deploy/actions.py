"""Deploying, describing and deleting the endpoint of one name."""

import json
import sys
import time
from collections.abc import Callable, Mapping

import click

from stoker.clients import retries
from stoker.clients.errors import ClientError
from stoker.deploy import plan as plans
from stoker.deploy.api import ENDPOINTS, RETRIES, Api, Json, Unsettled, path_of
from stoker.deploy.options import Options
from stoker.deploy.screen import Screen
from stoker.deploy.trial import Trial, snippet
from stoker.deploy.variables import INIT_TIMEOUT

_PULL_S = 900  # for a machine to be found and to pull the image, before the start's own time-out begins
_MOST_LOGS = 2


class Deployment:
    def __init__(self, name: str, api: Api, screen: Screen, *, yes: bool) -> None:
        self._name = name
        self._api = api
        self._screen = screen
        self._yes = yes
        self._say = screen.say

    def deploy(self, env: Mapping[str, str], options: Options) -> None:
        existing = next(iter(self._find()), None)
        plan = plans.make(self._name, env, options, self._api, existing)
        request = plans.changes(existing, plan.body) if existing else plan.body
        self._screen.hide_secrets_of(plan.body["env"])
        self._show(plan, existing, request)
        if not options.dry_run:
            self._apply(plan, existing, request, options)
        elif request:
            self._print_request(existing, request)

    def _apply(self, plan: plans.Plan, existing: Json | None, request: Json, options: Options) -> None:
        if request:
            self._confirm("Update it" if existing else "Create it")
        endpoint = existing or self._create(request)
        queue = self._api.queue(endpoint)
        trial = Trial(queue, self._api.key)
        was_live = bool(existing and existing["workers"]["max"])
        route = plan.routes[0]
        model = None
        try:
            if not existing:
                self._say(f"Created {self._name} as {endpoint['id']}.")
            elif request:
                self._api.update(endpoint, request)
                self._say(f"Updated {self._name} as {endpoint['id']}.")
            if options.test and (request or self._agrees("Send a test job")):
                # An earlier run may have ended before its test. Its endpoint is not live until it is used.
                if was_live and not request:
                    was_live = trial.queue_has_users()
                route, model = self._test(trial, plan, options)
            else:
                self._say("No test job was sent.")
        except BaseException as error:
            left = self._recover(endpoint, trial, was_live=was_live, is_new=not existing)
            if not isinstance(error, ClientError | KeyboardInterrupt):
                self._say(left)
                raise
            step = "The test job failed" if trial.job else "The deployment failed"
            raise ClientError(f"{step}: {str(error) or 'it was interrupted.'}\n{left}") from None
        if was_live and request.keys() & {"image", "env", "gpu", "disk"}:
            self._say("Workers that were already running keep the old settings until RunPod replaces them.")
        self._say(f"Base URL: {queue.base}/openai/v1", "", snippet(queue, route, model), answer=True)

    def _test(self, trial: Trial, plan: plans.Plan, options: Options) -> tuple[str, str | None]:
        """The route that answered the test job, and the model's name."""
        timeout_s = options.timeout_s or int(plan.body["env"][INIT_TIMEOUT]) + _PULL_S
        self._say(f"Sending a test job, which starts a worker. Waiting for up to {timeout_s} s.")
        answered = trial.run(plan.routes, timeout_s)
        self._say("The test job was answered.")
        return answered

    def status(self) -> None:
        for endpoint in self._find(required=True):
            gpu = endpoint.get("gpu") or {}
            limits = endpoint["workers"]
            stopped = "" if limits["max"] else ": it is stopped, and `stoker deploy` starts it again"
            rows = [
                ("Base URL", f"{self._api.queue(endpoint).base}/openai/v1"),
                ("Image", str(endpoint.get("image"))),
                ("GPU", f"{gpu.get('count', 1)} x {', '.join(gpu.get('pools', ()))}"),
                ("Workers", f"{limits['min']} to {limits['max']}{stopped}"),
            ]
            for worker in self._api.workers(endpoint):
                stale = ", with old settings" if worker.get("isStale") else ""
                rows.append(("Worker", f"{worker['id']} is {worker['status'].lower()}{stale}"))
            self._say(f"{self._name} is {endpoint['id']}", *self._table(rows, endpoint["env"]), answer=True)

    def delete(self, *, dry_run: bool) -> None:
        found = self._find(required=True)
        if dry_run:
            for endpoint in found:
                self._say(f"DELETE {self._api.target.base}{path_of(endpoint)}", answer=True)
            return
        ids = ", ".join(endpoint["id"] for endpoint in found)
        self._say(f"Deleting {self._name} ({ids}) cancels its jobs, for good.")
        self._confirm("Delete it")
        for endpoint in found:
            self._api.delete(endpoint)
            self._say(f"Deleted {endpoint['id']}.")

    def _find(self, *, required: bool = False) -> list[Json]:
        """The endpoints of this name that `stoker deploy` has made, oldest first."""
        named = self._api.named(self._name)
        own = [endpoint for endpoint in named if plans.MARK in (endpoint.get("env") or {})]
        if named and not own:
            raise ClientError(
                f"{self._name} ({named[0]['id']}) was not made by `stoker deploy`, so it is left alone. "
                "Choose another --name."
            )
        if required and not own:
            raise ClientError(f"There is no endpoint named {self._name}.")
        for endpoint in own:
            self._screen.hide_secrets_of(endpoint["env"])
        if len(own) > 1:
            self._say(f"Warning: {len(own)} endpoints have this name. An update goes to the oldest alone.")
        return own

    def _create(self, body: Json) -> Json:
        """A create may land long after its reply was lost, so it is looked for and never sent again."""
        if self._find():
            raise ClientError(f"{self._name} has been created meanwhile. Run the command again to update it.")
        try:
            return self._api.create(body)
        except KeyboardInterrupt:
            raise ClientError(f"It was interrupted: --status tells whether {self._name} was made.") from None
        except Unsettled as lost:
            self._say(f"{lost} Looking for the endpoint, in case it was made.")
        for attempt in range(RETRIES):
            time.sleep(retries.FIRST_DELAY_S * 2**attempt)
            try:
                found = self._find()
                if found:
                    return found[0]
            except ClientError as error:
                self._say(str(error))
                break
        raise ClientError(
            f"{self._name} has not appeared. If it does later, it has no job and so costs nothing. "
            "Run the command again in a minute: it looks for the endpoint before it creates one."
        )

    def _recover(self, endpoint: Json, trial: Trial, *, was_live: bool, is_new: bool) -> str:
        """After a failure, stop what costs money, and only then print. Returns how the endpoint is left."""
        lines: list[str] = []

        def attempt(what: str, step: Callable[[], object]) -> bool:
            try:
                step()
            except (Exception, KeyboardInterrupt) as error:  # no step may keep the next from running
                lines.append(f"Could not {what}: {str(error) or 'it was interrupted.'}")
                return False
            return True

        def read_logs() -> None:
            took = trial.worker()
            workers = [took] if took else [worker["id"] for worker in self._api.workers(endpoint)]
            if not workers:
                lines.append("No worker has started, so there is no log.")
            for worker in workers[:_MOST_LOGS]:
                log = self._api.log(endpoint, worker)
                lines.extend([f"The log of worker {worker}:", *(f"  | {line}" for line in log)])

        if trial.job:  # first, because stopping a worker deletes its log
            attempt("read the worker's log", read_logs)
        stop = {"workers": {"min": 0, "max": 0}}
        stopped = not was_live and attempt("stop the endpoint", lambda: self._api.update(endpoint, stop))
        attempt(f"cancel job {trial.job}", trial.cancel)
        # Only a new endpoint's queue is sure to hold nobody else's jobs.
        if trial.may_have_duplicates and not (is_new and attempt("empty its queue", trial.purge)):
            lines.append("A reply was lost, so another test job may wait in the queue until it expires.")
        self._say(*lines)
        if was_live:
            return f"{self._name} was already live, so it is left running, with any update that was made."
        if stopped:
            return f"{self._name} is stopped at 0 workers and cannot bill. Deploy it again, or --delete it."
        return (
            f"WARNING: {self._name} ({endpoint['id']}) COULD NOT BE STOPPED AND MAY BE BILLING. "
            "Remove it with --delete, or set its max workers to 0 in RunPod's console."
        )

    def _show(self, plan: plans.Plan, existing: Json | None, request: Json) -> None:
        self._say(f"Plan for {self._name}", *self._table(plan.rows, plan.body["env"]))
        self._say(*(f"Warning: {warning}" for warning in plan.warnings))
        if existing and not request:
            self._say(f"Nothing to change: {existing['id']} is as planned.")
        elif existing:
            old = existing["env"]
            new = plan.body["env"]
            said = [f"sets {name}" for name in new if old.get(name) != new[name]]
            said += [f"removes {name}" for name in old if name not in new]
            said += [
                f"changes {key} from {json.dumps(existing.get(key))} to {json.dumps(plan.body[key])}"
                for key in request
                if key != "env"
            ]
            self._say(f"The update of {existing['id']}", *(f"  {change}" for change in said))

    def _table(self, rows: list[tuple[str, str]], env: Mapping[str, str]) -> list[str]:
        rows = [*rows, *(("Variable", f"{name}={text}") for name, text in self._screen.shown(env).items())]
        return [f"  {label:9} {text}" for label, text in rows]

    def _print_request(self, existing: Json | None, request: Json) -> None:
        base = self._api.target.base
        self._say(f"PATCH {base}{path_of(existing)}" if existing else f"POST {base}{ENDPOINTS}")
        body = dict(request)
        if "env" in body:
            body["env"] = self._screen.shown(body["env"])
        self._say(*json.dumps(body, indent=2).splitlines(), answer=True)

    def _agrees(self, question: str) -> bool:
        return self._yes or (_has_terminal() and click.confirm(f"{question}?", err=True))

    def _confirm(self, question: str) -> None:
        if not self._agrees(question):
            reason = "" if _has_terminal() else ": there is no terminal to ask on, so add --yes to go ahead"
            raise ClientError(f"Nothing was done{reason}.")


def _has_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())
