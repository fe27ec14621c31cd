"""What checking a kept cache costs, as a share of building it.

`python -m benchmarks.kept_cache [COPIES]` tokenizes copies of the Python manual with GPT-2's
tokenizer in the function's closure. Each figure is of a process of its own, in CPU seconds.
"""

import json
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import jaxdata as jd
from benchmarks.sequences import _encode, _sections, _tokenizer


def _cache_seconds(folder: Path) -> float:
    gpt2 = _tokenizer()
    tokens = jd.from_jsonl(folder / "text.jsonl").map(
        lambda batch: {"tokens": _encode(gpt2, list(batch["text"]))},
        spec={"tokens": jd.Field((None,), np.uint16)},
        batched=True,
    )
    began = time.process_time()
    tokens.cache(folder / "kept")
    return time.process_time() - began


def main(copies: int = 10) -> None:
    """Build, check, and check again after the file was touched."""
    with tempfile.TemporaryDirectory() as name:
        text = Path(name, "text.jsonl")
        rows = [{"text": f"{i}. {section}"} for section in _sections() for i in range(copies)]
        text.write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(f"{len(rows):,} rows, {text.stat().st_size / 1e6:.0f} MB")
        seconds = {}
        for stage in ("build", "check", "check after touch"):
            if stage == "check after touch":
                text.touch()
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                seconds[stage] = pool.apply(_cache_seconds, [text.parent])
            print(f"{stage}: {seconds[stage]:.2f} s, {seconds[stage] / seconds['build']:.1%}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
