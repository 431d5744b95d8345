"""The command of TGI's launcher."""

from engine.backends.common import lora
from engine.launch import LOOPBACK, Flags, Launch, Planner
from utils.settings import environ

OWN_QUEUE = 128  # the requests that TGI takes at once by default


def plan(planner: Planner, default_slots: int) -> Launch:
    settings = planner.settings
    env = environ.environment()
    flags = Flags(settings.engine_args)
    flags.forbid("--hostname")
    flags.forbid("--port", "-p")
    program = planner.program("text-generation-launcher")
    # The launcher reads each flag from a variable too, and stops at one that is given twice.
    named = flags.value("--model-id")
    if not named and not settings.model_name:
        named = env.get("MODEL_ID")
    weights = None if named else planner.weights(planner.model_name(), gguf=False)
    slots = planner.slots(default_slots, default_slots)

    own = ["--model-id", str(weights.path)] if weights else []
    if named and settings.model_revision:
        own += flags.unless_given("--revision", settings.model_revision)
    if settings.max_model_len:
        own += flags.unless_given("--max-total-tokens", settings.max_model_len)
    if "MAX_CONCURRENT_REQUESTS" not in env:  # past this TGI refuses requests instead of queueing them
        own += flags.unless_given("--max-concurrent-requests", max(OWN_QUEUE, 2 * slots))
    if planner.machine.usable_gpus > 1 and not {"NUM_SHARD", "SHARDED"} & env.keys():
        own += flags.unless_given("--num-shard --sharded", planner.machine.usable_gpus)
    adapters = lora.paths(planner, gguf=False)
    if adapters:
        own += flags.unless_given("--lora-adapters", ",".join(f"{n}={p}" for n, p in adapters.items()))

    variables = {
        "CORS_ALLOW_ORIGIN": "http://nowhere.invalid",  # or any page could read the routes that take no key
        "USAGE_STATS": env.get("USAGE_STATS", "off"),
        "PAYLOAD_LIMIT": env.get("PAYLOAD_LIMIT", "200000000"),  # its own 2 MB is less than a photograph
        "TRUST_REMOTE_CODE": str(settings.trust_remote_code).lower(),  # TGI takes no 1 or 0
        "LOG_LEVEL": "debug" if settings.log_content and settings.log_level == "debug" else "info",
    }
    if settings.hf_token:
        variables["HF_TOKEN"] = settings.hf_token
    command = [*program, *own, *flags.words, "--hostname", LOOPBACK, "--port", str(planner.port)]
    return Launch(command, variables, flags.value("--api-key"), weights, slots)
