"""vLLM's refusals, reworded to name the setting to change."""

from utils.errors import StokerError, Unsupported
from utils.routes import ENGINE_ROUTES, Task

_NO_PARSER = (
    "`tools` needs a parser on vLLM: set TOOL_CALL_PARSER to the one for this model, such as hermes "
    "(or --tool-call-parser in ENGINE_ARGS), and do not set ENABLE_AUTO_TOOL_CHOICE to false."
)


def reworded(error: StokerError, route: str) -> StokerError:
    """Only vLLM knows whether tools need a parser, since some models bring one."""
    if error.status < 500 and "--tool-call-parser to be set" in error.message:
        return Unsupported(_NO_PARSER, param="tools")
    if error.status == 404 and error.message.endswith("Not Found") and route in ENGINE_ROUTES:
        setting = (ENGINE_ROUTES[route].task or Task.GENERATION).value
        message = f"vLLM offers no {route} for this kind of model: see {setting} and RUNNER."
        return Unsupported(message, param="route")
    return error
