import time


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


def hook_steps(monkeypatch, engine, hook):
    """Has the engine call `hook(plan)` in each step, just before it waits for the step's end."""
    start = engine.runner.start

    def hooked_start(plan):
        wait = start(plan)

        def hooked_wait():
            hook(plan)
            return wait()

        return hooked_wait

    monkeypatch.setattr(engine.runner, "start", hooked_start)
