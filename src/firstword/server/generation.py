"""Starts the generation that a route asks for, and records how it ended."""

from fastapi import Request, Response

from firstword.errors import RequestError
from firstword.request import SamplingParams
from firstword.server.delivery import Delivery, Ending, while_connected
from firstword.server.gate import add_to_log_line, api_of
from firstword.server.reply import Reply
from firstword.server.state import account_of, state_of

MAX_ANSWERS = 2048


async def generate(
    request: Request, prompts: list[object], params: SamplingParams, *, reply: Reply, streamed: bool
) -> Response:
    """Submits the prompts, and returns the response that will deliver their answers.

    A bad request or a full queue raises here, while the client can still be sent an error status.
    """
    state = state_of(request)
    service = state.generator()
    if not 0 < len(prompts) * params.n <= MAX_ANSWERS:
        raise RequestError(f"prompt times n must ask for 1 to {MAX_ANSWERS} answers.", "prompt")

    def on_end(ending: Ending) -> None:
        state.metrics.observe(reply.results)
        state.live.observe(reply.results, service)
        add_to_log_line(request, _summary(reply) if ending == "completed" else ending)

    submitting = service.submit_async(
        prompts,
        params,
        streamed=streamed or reply.may_end_early,
        with_progress=streamed and reply.wants_progress,
        read_only=True,
        max_queue=state.options.max_queue,
        account=account_of(request),
    )
    pieces = await while_connected(request.receive, submitting)
    return Delivery(pieces, reply, api=api_of(request), streamed=streamed, on_end=on_end)


def _summary(reply: Reply) -> str:
    counts = reply.token_counts()
    return f"{counts.prompt} prompt tokens ({counts.cached} cached), {counts.generated} generated"
