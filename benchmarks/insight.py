"""`firstword plan` beside `firstword bench`, and what the web page's live view costs."""

import statistics
import threading
import urllib.request

from firstword.config import EngineOptions
from firstword.insight.limits import Probe
from firstword.insight.machines import Machine
from firstword.insight.plan import estimate_seconds
from firstword.insight.speed import Stopwatch, Work
from firstword.ops.isa import choose_isa
from firstword.service.model import open_model
from harness import THREADS, Setting, hub_id, print_header, print_row, read_arguments, server
from serving import OURS, crowd_seconds

WORKS = (
    Work(False, 512),
    Work(True, 32),
    Work(True, 32, 4),
    Work(True, 32, 16),
    Work(True, 16, 1, 2048),
)


def estimates(setting: Setting) -> None:
    """The machine is measured before each run, as `plan` would, since its bandwidth drifts."""
    probe = Probe(choose_isa(), THREADS)
    print_header("Estimated time over measured, `q8`", *(work.name for work in WORKS))
    for size in ("135M", "360M", "1.7B"):
        model = open_model(hub_id(size), EngineOptions())
        stopwatch, ratios = Stopwatch(model), []
        for _ in range(setting.rounds):
            machine = Machine("", probe.limits(), 0, measured=True)
            estimated = [estimate_seconds(machine, model.setup.step, work.load()) for work in WORKS]
            pairs = zip(estimated, WORKS, strict=True)
            ratios.append([seconds / stopwatch.time(work, 1).seconds for seconds, work in pairs])
        print_row(size, *(f"{statistics.median(own):.2f}" for own in zip(*ratios, strict=True)))


def live_view(setting: Setting) -> None:
    """It asks ten times as often as a page does, so that the cost stands out from the noise."""

    def seconds(url: str, watched: bool) -> float:
        done = threading.Event()

        def watch() -> None:
            while not done.wait(0.1) and watched:
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                opener.open(f"{url}/ui/status").read()

        threading.Thread(target=watch).start()
        try:
            return crowd_seconds(url, 4, 0, 16, 64)
        finally:
            done.set()

    with server(OURS) as url:
        ratios = [seconds(url, True) / seconds(url, False) for _ in range(8 * setting.rounds)]
    cost = statistics.median(ratios) - 1
    print(f"\nTen open live views cost {cost:.1%} of the throughput, and one {cost / 10:.2%}.")


if __name__ == "__main__":
    chosen = read_arguments(__doc__)
    for part in (estimates, live_view):
        if chosen.wants(part.__name__):
            part(chosen)
