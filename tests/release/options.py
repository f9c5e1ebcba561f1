"""The release's engine options, spelled as keywords, flags and variables."""

# A value that the release accepts for each one, on a tiny model in one process.
ENGINE_OPTIONS = {
    "weights": "q4",
    "kv_cache": "q8/turbo4",
    "calibration": None,  # see `every_option` for the paths
    "kv_memory": "512tokens",
    "max_context": 400,
    "threads": 1,
    "tpot_target": 50,
    "prefix_cache": False,
    "draft": None,
    "draft_weights": "full",
    "chat_template": None,
    "reasoning_effort": "none",
    "revision": "main",
    "cache_dir": None,
    "backend": "native",
    "tensor_parallel": 1,
    "pipeline_parallel": 1,
    "replicas": 1,
    "prefill_replicas": 0,
    "hosts": "",
}
# This template opens a thought, unless thinking is turned off.
THINKING_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if enable_thinking is not false %}<think>\n{% else %}<think>\n\n</think>\n\n{% endif %}"
)


def every_option(folder, draft):
    """Returns a value for every engine option, and writes the files that they name."""
    (folder / "calibration.txt").write_text("The quick brown fox jumps over the lazy dog. " * 9)
    (folder / "template.jinja").write_text(THINKING_TEMPLATE)
    return ENGINE_OPTIONS | {
        "calibration": folder / "calibration.txt",
        "chat_template": folder / "template.jinja",
        "cache_dir": folder / "cache",
        "draft": str(draft),
    }


def as_flags(options):
    spelled = {name.replace("_", "-"): value for name, value in options.items()}
    return [f"--no-{name}" if v is False else f"--{name}={v}" for name, v in spelled.items()]


def as_variables(options):
    return {f"FIRSTWORD_{name.upper()}": str(value) for name, value in options.items()}
