"""Adds draft tokens to a step, as far as they pay."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from firstword.engine.job import Job
from firstword.scheduling.batch import Batch
from firstword.scheduling.scheduler import Scheduler
from firstword.speculation.drafter import MAX_DRAFT_TOKENS, Draft, DraftBudget, Drafter

T = TypeVar("T")


def with_drafts(batch: Batch, jobs: Sequence[Job], scheduler: Scheduler, drafter: Drafter) -> Batch:
    size, cost = batch.size, scheduler.cost
    # A step that prefills is bound by compute and has used up its time.
    decodes = size.rows == len(batch.chunks) and all(chunk.reaches_end for chunk in batch.chunks)
    if not decodes or not cost.most_rows_seen:
        return batch
    seconds = cost.predict_s(size)
    one_more = size.plus(size.context // size.rows, 1, 1)._replace(context=size.context)
    budget = DraftBudget(
        tokens=size.rows,
        seconds=seconds,
        row_s=cost.predict_s(one_more) - seconds,
        rows_left=scheduler.step_rows - size.rows,
        limit_s=scheduler.tpot_target_s or math.inf,
    )
    drafts = [
        Draft(job.sequence, job.sampler, min(MAX_DRAFT_TOKENS, job.max_length - chunk.end - 1))
        for job, chunk in zip(jobs, batch.chunks, strict=True)
    ]
    drafter.propose([draft for draft in drafts if not _take_forced(draft, budget)], budget)
    for draft in drafts:
        if guide := draft.sampler.guide:
            del draft.tokens[_ask(guide.count_possible, 0, draft.tokens) :]
    if not any(draft.tokens for draft in drafts):
        return batch
    longer = Batch()
    for chunk, draft in zip(batch.chunks, drafts, strict=True):
        chunk.draft_tokens = draft.tokens[: scheduler.make_room(chunk.sequence, len(draft.tokens))]
        longer.add(chunk)
    return longer


def _take_forced(draft: Draft, budget: DraftBudget) -> bool:
    """Tokens that a grammar forces are the surest drafts, but are checked like any other."""
    guide = draft.sampler.guide
    for token in _ask(guide.forced, list[int]())[: draft.room] if guide else ():
        if not budget.is_worth(1):
            break
        budget.take(1)
        draft.tokens.append(token)
    return bool(draft.tokens)


def _ask(question: Callable[..., T], otherwise: T, *arguments: object) -> T:
    """A broken grammar fails its own request when it is sampled, and must not fail the step."""
    try:
        return question(*arguments)
    except Exception:
        return otherwise
