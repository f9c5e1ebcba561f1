"""Each kind of slowness gets its own cause and flag."""

from dataclasses import replace

import pytest

from firstword.config import EngineOptions
from firstword.server.monitor.diagnosis import Pressure, Sample, diagnose

QUICK = Sample(
    0, 0, ttft_s=0.1, tpot_s=0.01, prompt_tokens=50, cached_tokens=0, output_tokens=50, running=1
)
CALM = Pressure(preemptions=0, refusals=0, pool_is_full=False, batch_slowdown=1)


@pytest.mark.parametrize(
    ("sample", "pressure", "options", "kind", "flag"),
    [
        ({}, {}, {}, "well", ""),
        ({"ttft_s": 5, "queue_s": 4}, {}, {}, "queue", "--tpot-target"),
        ({"ttft_s": 5, "prompt_tokens": 4000}, {}, {}, "long prompts", "--prefill-replicas"),
        ({"ttft_s": 5}, {"pool_is_full": True}, {}, "missed prefixes", "--kv-memory"),
        ({"ttft_s": 5}, {"pool_is_full": True}, {}, "missed prefixes", "--disk-cache"),
        ({"ttft_s": 5}, {}, {"prefix_cache": False}, "missed prefixes", "--no-prefix-cache"),
        ({"tpot_s": 0.2}, {}, {}, "bandwidth", "--weights q4"),
        ({"tpot_s": 0.2, "prompt_tokens": 8000}, {}, {}, "kv size", "--kv-cache q8"),
        ({"tpot_s": 0.2, "running": 40}, {"batch_slowdown": 5}, {}, "compute", "--replicas"),
        ({}, {"refusals": 3}, {}, "compute", "--max-queue"),
        ({}, {"preemptions": 3}, {"kv_cache": "q8"}, "preemption", "--kv-cache turbo4"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_finding(smol, sample, pressure, options, kind, flag, device):
    samples = [replace(QUICK, **sample)] * 2 + [QUICK]
    setting = replace(CALM, **pressure), smol._service.setup, EngineOptions(device, **options)
    [finding] = diagnose(samples, *setting)
    assert finding.kind == kind and flag in finding.remedy
    if device == "cuda":
        assert "--threads" not in finding.remedy and "cores" not in finding.cause
