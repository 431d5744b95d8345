"""Whether a reply that came without an error holds an answer."""

from stoker.clients.errors import EMPTY_ANSWER, RequestFailed
from stoker.clients.reply import Choice, Reply, is_empty
from stoker.clients.transport import Body


class Unanswered(RequestFailed):
    """The reply is kept, since it was paid for."""

    def __init__(self, message: str, type: str = EMPTY_ANSWER, reply: Reply | None = None) -> None:
        super().__init__(message, type)
        self.reply = reply or Reply()  # unpickling passes only the message, and sets the rest afterwards


def check_answered(reply: Reply, body: Body) -> None:
    """Raises Unanswered, unless each choice has an answer."""
    for number, vector in enumerate(reply.embeddings, 1):
        if not vector:
            subject = which("embedding", number, len(reply.embeddings))
            raise Unanswered(f"{subject} is empty.", EMPTY_ANSWER, reply)
    for number, index in enumerate(sorted(reply.choices), 1):
        choice = reply.choices[index]
        subject = which("answer", number, len(reply.choices))
        if choice.finish_reason == "content_filter":
            message = f"The server's content filter stopped {subject.lower()}."
            raise Unanswered(message, "content_filter", reply)
        if choice.refusal:
            place = f" in {subject.lower()}" if len(reply.choices) > 1 else ""
            raise Unanswered(f"The model refused{place}: {choice.refusal}", "refusal", reply)
        cause = _why_empty(choice, body)
        if cause:
            raise Unanswered(f"{subject} is empty: {cause}.", EMPTY_ANSWER, reply)


def which(noun: str, number: int, count: int) -> str:
    """The subject of a sentence: "The answer", or "Answer 2 of 3"."""
    return f"{noun.capitalize()} {number} of {count}" if count > 1 else f"The {noun}"


def _why_empty(choice: Choice, body: Body) -> str | None:
    text = "".join(choice.parts)
    if not is_empty(text):
        return None
    has_reasoned = choice.has_reasoning or bool(text.strip())
    if choice.finish_reason == "length":
        doing = "was still reasoning" if has_reasoned else "had written no text"
        return f"the model {doing} at the limit on tokens. Raise --max-tokens"
    if choice.tool_calls:
        if not body.get("tools"):
            return "the model called a tool, though the request offers none"
        if body.get("stream"):
            return "the model only called tools. Ask without `stream` to get the calls"
        return None
    if has_reasoned:
        return "the model stopped after its reasoning"
    if body.get("stop"):
        return "the model ended, or met a stop string, before any text"
    return "the model ended before any text" if "messages" in body else "the model ended at once. Try --chat"
