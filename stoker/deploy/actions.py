"""Deploying, describing, rolling back and deleting the endpoint of one name."""

import contextlib
import json
import time
from collections.abc import Callable
from typing import Any

from stoker.clients import retries
from stoker.clients.errors import ClientError
from stoker.clients.running import block_on
from stoker.deploy import calling, record, report, secrets, state, watching
from stoker.deploy.api import ENDPOINTS, RETRIES, Api, Json, Refused, Unsettled, is_load_balancer, path_of
from stoker.deploy.plan import Plan, Wishes
from stoker.deploy.screen import Screen
from stoker.deploy.state import State
from stoker.deploy.trial import Trial
from stoker.deploy.variables import INIT_TIMEOUT

NOTHING_CHANGED = "Nothing was changed, so nothing new can bill."

_PULL_S = 900  # for a machine to be found and to pull the image, before the start's own time-out begins
_RUNPODS_INIT_S = 420
_BILLED_DAYS = 30


class Deployment:
    def __init__(self, name: str, api: Api, screen: Screen, *, dry_run: bool) -> None:
        self._name = name
        self._api = api
        self._screen = screen
        self._say = screen.say
        self._dry_run = dry_run
        # What may bill because of this command, as it stands now.
        self._endpoints_bill = ""
        self._volumes_bill = ""
        self._may_be_created = False

    @property
    def if_it_ends_now(self) -> str:
        return f"{self._endpoints_bill} {self._volumes_bill}".strip() or NOTHING_CHANGED

    def deploy(self, wishes: Wishes, *, test: bool, timeout_s: int | None) -> None:
        existing = next(iter(self._find()), None)
        plan = Plan(wishes, self._api, existing)
        inputs = calling.inputs_for(plan.sizer.tasks(), plan.sizer.settings.allowed_routes)
        if plan.is_load_balanced:
            calling.as_request(inputs[0])
        self._screen.hide_secrets_of(plan.wanted["env"])
        self._say(*report.planned(plan, self._screen.shown))
        if not self._is_agreed(existing, plan.wanted, plan.request):
            return
        if plan.volumes.to_create:
            self._create_volume(plan.volumes.to_create)
            plan = Plan(wishes, self._api, existing)
        test = test and bool(plan.request or self._screen.agrees("Send a test job"))
        timeout_s = timeout_s or int(plan.env.get(INIT_TIMEOUT, _RUNPODS_INIT_S)) + _PULL_S

        try:
            secrets.upload(self._api, plan.secrets)
            endpoint = existing or self._create(plan)
            caller = self._caller(endpoint)
            answered = self._go_live(endpoint, plan, caller, inputs if test else [], timeout_s)
        finally:
            had_secrets = plan.live and secrets.named_in(record.previous_release(plan.live))
            if (plan.secrets or had_secrets) and not self._may_be_created:  # and then needs them
                self._delete_old_secrets()
        self._say(f"Base URL: {caller.base_url}", "", caller.snippet(answered or inputs[0]), answer=True)

    def rollback(self) -> None:
        endpoint = self._find(required=True)[0]
        live = state.of(endpoint)
        back = record.previous_release(live)
        if back is None:
            raise ClientError(f"{self._name} has no earlier release to go back to.")
        self._screen.hide_secrets_of(back["env"])
        if secrets.missing(self._api, secrets.named_in(back)):
            raise ClientError("The secrets that held the earlier release's files have been deleted.")
        request = state.update(back, state.differing(live, back))
        if self._is_agreed(endpoint, back, request):
            self._endpoints_bill = (
                f"--status tells which release is live. {report.what_bills(self._name, live)}"
            )
            self._api.update(endpoint, request)
            self._say(f"{self._name} is back at release {state.release(back)}. --rollback again undoes that.")

    def status(self) -> None:
        for endpoint in self._find(required=True):
            workers = block_on(self._api.workers(endpoint))
            base_url = self._caller(endpoint).base_url
            lines = report.status(endpoint, base_url, workers, self._cost(endpoint), self._screen.shown)
            self._say(*lines, answer=True)

    def logs(self) -> None:
        """Until Ctrl-C."""
        watcher = watching.Watcher(
            self._api,
            self._find(required=True)[0],
            lambda worker: self._say(f"Worker {watching.described(worker)}."),
            lambda worker, event: self._say(f"{worker} | {event.get('line', '')}", answer=True),
        )

        async def follow() -> None:
            async with contextlib.aclosing(watcher):
                await watcher.look()
                if not watcher.workers:
                    self._say("No worker runs now. Waiting for one; Ctrl-C ends this.")
                await watcher.run()

        with contextlib.suppress(KeyboardInterrupt):
            block_on(follow())

    def delete(self) -> None:
        if not (self._find() or self._dry_run):  # a create that never landed may have left some
            self._delete_old_secrets()
        found = self._find(required=True)
        if self._dry_run:
            self._say(*(f"DELETE {self._api.target.base}{path_of(one)}" for one in found), answer=True)
            return
        ids = ", ".join(endpoint["id"] for endpoint in found)
        self._say(f"Deleting {self._name} ({ids}) cancels its jobs, for good.")
        self._screen.confirm("Delete it")
        self._endpoints_bill = f"{self._name} may still exist and bill: run this again."
        for endpoint in found:
            self._api.delete(endpoint)
            volume = " Its volume is kept, and bills until you delete it in RunPod's console."
            self._say(f"Deleted {endpoint['id']}.{volume if state.of(endpoint)['volume'] else ''}")
        self._delete_old_secrets()

    def _find(self, *, required: bool = False) -> list[Json]:
        """The endpoints of this name that `stoker deploy` has made, oldest first."""
        named = [endpoint for endpoint in self._api.endpoints() if endpoint["name"] == self._name]
        own = [endpoint for endpoint in named if state.MARK in (endpoint.get("env") or {})]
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

    def _caller(self, endpoint: Json) -> calling.Caller:
        kind = calling.HttpCaller if is_load_balancer(endpoint) else calling.QueueCaller
        return kind(self._api.address(endpoint), self._api.key)

    def _cost(self, endpoint: Json) -> str:
        try:
            today, month = (self._api.cost(endpoint, days) for days in (1, _BILLED_DAYS))
        except ClientError as error:
            return f"not known: {error}"
        return f"${today:.2f} today (UTC) and ${month:.2f} in {_BILLED_DAYS} days, without any volume"

    def _is_agreed(self, existing: Json | None, wanted: State, request: Json) -> bool:
        """Show what would change, and ask. False for a dry run."""
        if existing and not request:
            self._say(f"Nothing to change: {existing['id']} is as planned.")
        elif existing:
            self._say(f"The update of {existing['id']}", *report.changes(state.of(existing), wanted))
        if request and self._dry_run:
            base = self._api.target.base
            self._say(f"PATCH {base}{path_of(existing)}" if existing else f"POST {base}{ENDPOINTS}")
            masked = {"env": self._screen.shown(request["env"])} if "env" in request else {}
            self._say(*json.dumps(request | masked, indent=2).splitlines(), answer=True)
        elif request:
            self._screen.confirm("Update it" if existing else "Create it")
        return not self._dry_run

    def _create_volume(self, volume: Json) -> None:
        bills = "bills until you delete it in RunPod's console."
        self._volumes_bill = f"The volume {volume['name']} may have been created. If so, it {bills}"
        try:
            self._api.create_volume(volume)
        except Refused:
            self._volumes_bill = ""
            raise
        self._volumes_bill = f"The new volume {volume['name']} {bills}"
        self._say(f"Created the volume {volume['name']}.")

    def _create(self, plan: Plan) -> Json:
        """A create may land long after its reply was lost, so it is looked for and never sent again."""
        if self._find():
            raise ClientError(f"{self._name} has been created meanwhile. Run the command again to update it.")
        bills = "its warm workers bill" if plan.wanted["min_workers"] else "it bills once it is sent a job"
        self._may_be_created = True
        self._endpoints_bill = (
            f"{self._name} may have been created, and then {bills}: see --status, and --delete it or "
            "deploy again."
        )
        try:
            endpoint = self._api.create(plan.request)
        except Unsettled as lost:
            self._say(f"{lost} Looking for the endpoint, in case it was made.")
            endpoint = self._wait_for_it()
        except ClientError:
            self._endpoints_bill = ""
            self._may_be_created = False
            raise
        self._may_be_created = False
        return endpoint

    def _wait_for_it(self) -> Json:
        for attempt in range(RETRIES):
            time.sleep(retries.FIRST_DELAY_S * 2**attempt)
            found = self._find()
            if found:
                return found[0]
        raise ClientError(f"{self._name} has not appeared.")

    def _go_live(
        self, endpoint: Json, plan: Plan, caller: calling.Caller, inputs: list[Any], timeout_s: int
    ) -> Any:
        """Update the endpoint unless it is new, and test it. Returns the input that was answered."""
        request = plan.request if plan.live else None
        trial = None
        is_changed = must_stop = False
        self._endpoints_bill = report.what_bills(self._name, plan.live or plan.wanted)
        earlier = block_on(self._api.workers(endpoint)) if plan.live and inputs else []
        try:
            must_stop = not plan.live
            if request:
                is_changed = True
                self._api.update(endpoint, request)
            if request or not plan.live:
                done = "Updated" if request else "Created"
                self._say(f"{done} {self._name} as {endpoint['id']}, release {state.release(plan.wanted)}.")
            elif inputs:  # an earlier run may have ended before its test. It is not live until it is used
                must_stop = not block_on(caller.has_users())
            answered = None
            if inputs:
                self._say(f"Sending a test job, which starts a worker. Waiting for up to {timeout_s} s.")
                trial = Trial(self._api, endpoint, caller, self._say, earlier, is_update=bool(request))
                answered = block_on(trial.run(inputs, timeout_s))
        except BaseException as error:
            is_changed &= trial is not None or not isinstance(error, Refused)
            self._undo(endpoint, plan, caller, is_changed=is_changed, must_stop=must_stop)
            self._say(*(trial.logs() if trial else ()))
            if not isinstance(error, ClientError | KeyboardInterrupt):
                raise
            step = "The test job failed" if trial else "The deployment failed"
            raise ClientError(f"{step}: {str(error) or 'it was interrupted.'}") from None
        self._endpoints_bill = report.what_bills(self._name, plan.wanted)
        self._say("The test job was answered." if trial else "No test job was sent.")
        if plan.live and plan.live["max_workers"] and state.release(plan.live) != state.release(plan.wanted):
            self._say("Workers that were busy keep the older release until RunPod has replaced them.")
        return answered

    def _undo(
        self, endpoint: Json, plan: Plan, caller: calling.Caller, *, is_changed: bool, must_stop: bool
    ) -> None:
        """Put back what was live, or stop an endpoint that has never worked."""
        if is_changed or must_stop:
            back = plan.live if is_changed and plan.live else record.stopped(plan.wanted)
            request = state.update(back, state.differing(plan.wanted, back))
            not_done, way_out = ("ROLLED BACK", "--rollback") if is_changed else ("STOPPED", "--delete")
            self._endpoints_bill = (
                f"WARNING: {self._name} ({endpoint['id']}) COULD NOT BE {not_done} AND MAY BE BILLING. "
                f"Try {way_out}, or set its max workers to 0 in RunPod's console."
            )
            if self._attempt("undo it", lambda: self._api.update(endpoint, request)):
                undone = (
                    f"The update was rolled back to release {state.release(back)}. " if is_changed else ""
                )
                self._endpoints_bill = undone + report.what_bills(self._name, back)

        def withdraw() -> None:
            warning = block_on(caller.withdraw(is_new=not plan.live))
            self._say(*filter(None, [warning]))

        self._attempt("cancel the test job", withdraw)

    def _delete_old_secrets(self) -> None:
        self._attempt("delete old secrets", lambda: secrets.delete_unneeded(self._api, self._name))

    def _attempt(self, what: str, step: Callable[[], object]) -> bool:
        """No such step may keep the next from running."""
        try:
            step()
        except (Exception, KeyboardInterrupt) as error:
            self._say(f"Could not {what}: {str(error) or 'it was interrupted.'}")
            return False
        return True
