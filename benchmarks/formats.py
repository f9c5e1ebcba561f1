"""Prefill and decode beside llama.cpp on 1.7B, for the GGUF types that speed.py leaves out.

A file that the folder lacks is made from its 1.7B-bf16.gguf, with llama.cpp's own quantizer.
"""

from pathlib import Path

from harness import Setting, output_of, read_arguments
from speed import DECODE, PREFILL, Row, measure_all

SIZE = "1.7B"
KINDS = ["Q5_K_M", "Q3_K_M", "Q2_K", "Q5_1", "IQ4_NL", "IQ4_XS", "MXFP4"]
TARGETS = {PREFILL: 1.3, DECODE: 1.3}


def make_file(setting: Setting, kind: str) -> None:
    path = Path(setting.gguf(SIZE, kind))
    if path.exists():
        return
    # Without --pure, llama.cpp gives MXFP4 only to experts.
    flags, name = (["--pure"], "MXFP4_MOE") if kind == "MXFP4" else ([], kind)
    source, unfinished = setting.gguf(SIZE, "bf16"), path.with_suffix(".part")
    output_of([setting.llama_cpp / "llama-quantize", *flags, source, unfinished, name])
    unfinished.rename(path)


def main() -> None:
    setting = read_arguments(__doc__)
    rows = [Row(SIZE, kind, work, target) for kind in KINDS for work, target in TARGETS.items()]
    rows = [row for row in rows if setting.wants(row.name)]
    for row in rows:
        make_file(setting, row.kind)
    measure_all(setting, rows)


if __name__ == "__main__":
    main()
