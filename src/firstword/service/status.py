"""What the engines are doing, summed over replicas. It is read without stopping them."""

from collections import Counter
from dataclasses import asdict

from firstword.service.service import Service


def read_status(service: Service) -> dict[str, float]:
    router = service.router
    total: Counter[str] = Counter()
    for engine in router.engines:
        scheduler = engine.scheduler
        total.update(
            asdict(engine.counters),
            preemptions=scheduler.num_preemptions,
            running=len(scheduler.running),
        )
        for group, cache in zip(scheduler.groups, scheduler.caches, strict=True):
            total.update(
                kv_used_bytes=cache.pool.num_used * group.block_bytes,
                kv_cached_bytes=cache.pool.num_cached * group.block_bytes,
                kv_capacity_bytes=group.nbytes,
            )
    return {
        **total,
        "waiting": router.num_waiting,
        "kv_usage": total["kv_used_bytes"] / total["kv_capacity_bytes"],
        "restarts": service.cluster.restarts if service.cluster else 0,
        "kv_transfer_bytes": router.traffic.moved_bytes,
        "kv_transfer_seconds": router.traffic.seconds,
    }
