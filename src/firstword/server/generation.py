"""Starts the generation that a route asks for, and records how it ended."""

import time
from dataclasses import replace

from fastapi import Request, Response

from firstword.errors import RequestError
from firstword.request import SamplingParams
from firstword.server.delivery import Delivery, while_connected
from firstword.server.gate import api_of
from firstword.server.models import model_of
from firstword.server.reply import Reply
from firstword.server.state import state_of, visit_of
from firstword.service.opening import generating

MAX_ANSWERS = 2048


async def generate(
    request: Request, prompts: list[object], params: SamplingParams, *, reply: Reply, streamed: bool
) -> Response:
    """Submits the prompts, and returns the response that will deliver their answers.

    A bad request or a full queue raises here, while the client can still be sent an error status.
    """
    if not 0 < len(prompts) * params.n <= MAX_ANSWERS:
        raise RequestError(f"prompt times n must ask for 1 to {MAX_ANSWERS} answers.", "prompt")
    state, visit, served = state_of(request), visit_of(request), await model_of(request, "generate")
    waited_s = time.perf_counter() - visit.began

    def on_end(problem: str | None) -> None:
        state.metrics.observe(reply.results, served.name)
        state.live.end(served.service, pieces, reply.results, is_complete=not problem)
        line, counts = visit.line, reply.token_counts()
        line.error = problem
        if reply.results or not problem:
            line.prompt_tokens, line.cached_tokens = counts.prompt, counts.cached
            line.generated_tokens = counts.generated
        if reply.results:
            line.ttft_s = round(waited_s + min(each.timings.ttft_s for each in reply.results), 4)

    submitting = generating(served.service).submit_async(
        prompts,
        replace(params, adapter=served.adapter) if served.adapter else params,
        streamed=streamed or reply.may_end_early,
        with_progress=streamed and reply.wants_progress,
        read_only=True,
        max_queue=state.options.max_queue,
        account=visit.account,
    )
    pieces = await while_connected(request.receive, submitting)
    state.live.begin(served.service, pieces)
    return Delivery(pieces, reply, api=api_of(request), streamed=streamed, on_end=on_end)
