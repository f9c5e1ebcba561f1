"""Asks a drafter for draft tokens, as far as they pay for their rows in the step."""

import math
from contextlib import suppress

from firstword.engine.job import Job
from firstword.engine.tasks import Generate
from firstword.scheduling.batch import Batch
from firstword.scheduling.scheduler import Scheduler
from firstword.speculation.drafter import MAX_DRAFT_TOKENS, Draft, DraftBudget, Drafter

# One slow step can make draft rows look dear, and only a step with drafts can put that right. So
# after this many steps of one size, their rows are offered at a discount.
_RETRY_STEPS, _RETRY_DISCOUNT = 12, 0.4


def propose_drafts(
    batch: Batch, jobs: list[Job], scheduler: Scheduler, drafter: Drafter
) -> dict[Job, list[int]]:
    size, cost = batch.size, scheduler.cost
    # A step that prefills is bound by compute and has used up its time.
    decodes = all(chunk.reaches_end and chunk.sequence.is_decoding for chunk in batch.chunks)
    if not decodes or not cost.most_rows_seen:
        return {}
    seconds = cost.predict_s(size)
    one_more = size.plus(size.context // len(batch.chunks), 1, 1)._replace(context=size.context)
    row_s = cost.predict_s(one_more) - seconds
    if cost.steps_alike % _RETRY_STEPS == 0:
        row_s *= _RETRY_DISCOUNT
    budget = DraftBudget(
        tokens=len(batch.chunks),
        seconds=seconds,
        row_s=row_s,
        rows_left=scheduler.step_rows - size.rows,
        limit_s=(scheduler.tpot_target_s or math.inf) - scheduler.tower_s,
        redoes=not scheduler.memory.can_rewind,
    )
    drafts = {}
    for job in jobs:
        if isinstance(job.task, Generate):
            room = job.task.max_length - len(job.sequence.tokens) - 1
            room = min(room, MAX_DRAFT_TOKENS, scheduler.most_draft_tokens(job.sequence))
            drafts[job] = Draft(job.sequence, job.task.sampler, room)
    drafter.propose([draft for draft in drafts.values() if not _take_forced(draft, budget)], budget)
    return {job: draft.tokens for job, draft in drafts.items() if draft.tokens}


def _take_forced(draft: Draft, budget: DraftBudget) -> bool:
    """Tokens that a grammar forces are the surest drafts, but are checked like any other."""
    forced: list[int] = []
    if draft.sampler.guide:
        # A broken grammar fails its own request when its mask is made, and must not fail the step.
        with suppress(Exception):
            forced = draft.sampler.guide.forced()
    for token in forced[: draft.room]:
        if not budget.is_worth(1):
            break
        budget.take(1)
        draft.tokens.append(token)
    return bool(draft.tokens)
