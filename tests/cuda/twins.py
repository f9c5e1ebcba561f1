"""Runs every step on both a GPU and the CPU, and fails if their results differ in any bit."""

from dataclasses import dataclass

import numpy as np

from firstword.devices.device import Device, Runner


def assert_same_floats(ours, expected):
    """Any NaN equals any other, because hardware chooses its payload."""
    __tracebackhide__ = True
    ours, expected = np.asarray(ours, np.float32), np.asarray(expected, np.float32)
    assert ours.shape == expected.shape
    differs = ours.view(np.uint32) != expected.view(np.uint32)
    if places := np.argwhere(differs & ~(np.isnan(ours) & np.isnan(expected))).tolist():
        first = tuple(places[0])
        raise AssertionError(
            f"{len(places)} of {ours.shape} numbers differ, from {places[0]} to {places[-1]}. "
            f"The first is {ours[first]!r} on the GPU and {expected[first]!r} on the CPU."
        )


def comparable(sample):
    def bits(logprob):
        return "nan" if np.isnan(logprob) else float(logprob).hex()

    return sample.token, bits(sample.logprob), [(token, bits(x)) for token, x in sample.top]


class TwinRunner(Runner):
    def __init__(self, gpu, cpu):
        super().__init__(gpu.groups, gpu.step_rows)
        self.gpu, self.cpu = gpu, cpu

    def run(self, plan):
        samples = self.gpu.run(plan)
        for draw, ours, expected in zip(plan.draws, samples, self.cpu.run(plan), strict=True):
            assert comparable(ours) == comparable(expected), draw
        return samples

    def outputs(self, plan):
        ours, expected = ([row.copy() for row in x.outputs(plan)] for x in (self.gpu, self.cpu))
        assert_same_floats(ours, expected)
        return iter(ours)

    def read_blocks(self, group, blocks):
        return self.gpu.read_blocks(group, blocks)

    def write_blocks(self, group, blocks, data):
        self.gpu.write_blocks(group, blocks, data)
        self.cpu.write_blocks(group, blocks, data)

    def assert_same_blocks(self):
        """It is for pools that were filled alike before the first step, and that hold no NaN."""
        for index, group in enumerate(self.groups):
            blocks = range(group.num_blocks)
            ours, expected = (x.read_blocks(index, blocks) for x in (self.gpu, self.cpu))
            np.testing.assert_array_equal(ours, expected, err_msg=str(group))


@dataclass
class TwinDevice:
    gpu: Device
    cpu: Device

    def compile(self, graph, weights, groups):
        """It skips the check at start-up, and compiles only the kernels that steps launch."""
        on_gpu = self.gpu._runner(graph, weights, groups)
        return TwinRunner(on_gpu, self.cpu.compile(graph, weights, groups))
