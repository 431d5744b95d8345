"""`JobInput.rewrite_user`: passes all of a request's text through a handler's function."""

from utils.redaction.change import Change
from utils.redaction.walk import Walk

__all__ = ["Change", "Walk"]
