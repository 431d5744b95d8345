"""The campaign's mix of jobs, and what must be true of each when it is over."""

from tests.support.fake_queue import events, text

PROMPT_MARK, ANSWER_MARK = "private-prompt", "private-answer"
# What a sound job may fail with, when the engine or the queue fails under it.
OUTSIDE_CAUSES = {"engine_unavailable", "engine_timeout", "delivery_error"}
ENGINE_FAULTS = {"drop": "incomplete_stream", "error-event": "engine_error", "reset": "engine_unavailable"}
EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"


def make(rng, number):
    if rng.random() < 0.03:
        wrong = [{"prompt": {PROMPT_MARK: 1}}, {}, {"route": "/slots"}, {"prompt": PROMPT_MARK, "n": 0}]
        return rng.choice(wrong)
    if rng.random() < 0.1:
        return {"route": EMBEDDINGS, "body": {"input": PROMPT_MARK}}
    if rng.random() < 0.1:
        documents = [PROMPT_MARK * count for count in rng.sample(range(1, 9), 4)]
        return {"route": RERANK, "body": {"query": PROMPT_MARK, "documents": documents, "top_n": 1}}
    tokens, stream = rng.randint(2, 40), rng.random() < 0.6
    fake = {"token": f" {ANSWER_MARK}-{number}-é#", "gap": rng.choice([0, 0.002, 0.005])}
    if stream and (chance := rng.random()) < 0.08:
        broken = {"fault": rng.choice(list(ENGINE_FAULTS)), "at": rng.randrange(tokens)}
        fake |= broken if chance < 0.04 else {"cut_at_byte": rng.randrange(tokens * 150)}
    prompt = rng.choice([{"prompt": PROMPT_MARK}, {"messages": [{"role": "user", "content": PROMPT_MARK}]}])
    body = {**prompt, "max_tokens": tokens, "stream": stream, "fake": fake}
    if rng.random() < 0.5:
        return {**body, "max_batch_size": rng.choice([None, None, 4])}
    return {
        "openai_route": "/v1/completions" if "prompt" in body else "/v1/chat/completions",
        "openai_input": body,
    }


def audit(jobs, cancelled, tally):
    problems = []
    for job in jobs:
        if job.id.startswith("own-"):
            continue
        if not job.results:
            tally["jobs cancelled" if job.id in cancelled else "jobs lost"] += 1
        else:
            tally[
                "jobs completed" if "output" in job.results[0] else f"jobs failed: {job.error['type']}"
            ] += 1
        if problem := _problem(job, job.id in cancelled):
            problems.append(f"{job.id} {problem}")
    return problems


def _problem(job, cancelled):
    if len(job.results) > 1:
        return f"ended twice: {job.results}"
    if not job.results and not cancelled:
        return "never ended"
    if problem := _delivery_problem(job):
        return problem
    if job.results and job.results[0].get("output") == []:
        return "completed with no output"
    if job.input.get("route") in (EMBEDDINGS, RERANK):
        return _retrieval_problem(job) if job.results else None
    body = job.input.get("openai_input", job.input)
    if "fake" not in body:
        refused = not job.results or ("error" in job.results[0] and job.error["status"] in (400, 502))
        return None if refused else f"was wrong, yet gave {job.results}"

    fake = body["fake"]
    whole = "".join(fake["token"].replace("#", str(i)) for i in range(body["max_tokens"]))
    if body["stream"] and not whole.startswith(text(job.sse)):
        return f"streamed the wrong text: {text(job.sse)!r}"
    if not job.results:
        return None
    if "error" in job.results[0]:
        kind = job.error["type"]
        if kind not in OUTSIDE_CAUSES and kind != ENGINE_FAULTS.get(fake.get("fault")):
            return f"failed without cause: {job.error}"
        told = (
            not body["stream"] or kind == "delivery_error" or events(job.sse)[-1:] == [{"error": job.error}]
        )
        return None if told else "failed without an error event"
    if body["stream"]:
        # A result that the queue refused comes again with its deltas joined, so only the text must agree.
        complete = all(
            text(sse) == whole and sse.endswith("[DONE]\n\n") for sse in (job.sse, "".join(job.output))
        )
    else:
        (choice,) = job.output[0]["choices"]
        complete = choice.get("text", choice.get("message", {}).get("content")) == whole
    return None if complete else f"completed with the wrong text: {job.output}"


def _delivery_problem(job):
    if len(set(map(repr, job.posts))) < len(job.posts):  # no two tokens of an answer are alike
        return f"had a chunk posted twice: {job.posts}"
    if job.results and "error" in job.results[0] and job.error["type"] == "delivery_error":
        is_streamed = job.input.get("openai_input", job.input).get("stream")
        in_doubt = any(kind == "stream" and fault not in ("busy", 429) for kind, fault in job.faults)
        is_excused = ("done", 400) in job.faults or (is_streamed and in_doubt)
        if not is_excused and "POST_TIMEOUT" not in job.error["message"]:  # a busy machine can cause that
            return f"failed needlessly: {job.error}"
    return None


def _retrieval_problem(job):
    if "error" in job.results[0]:
        return None if job.error["type"] in OUTSIDE_CAUSES else f"failed without cause: {job.error}"
    (reply,), documents = job.output, job.input["body"].get("documents")
    if documents:
        right = [result["index"] for result in reply["results"]] == [documents.index(max(documents))]
    else:
        right = reply["model"] == "embedding" and len(reply["data"]) == 1
    return None if right else f"completed with the wrong answer: {reply}"
