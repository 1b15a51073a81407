"""The documented examples that need transformers, and the benchmark at a tiny size."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_docs_example_holds():
    (code,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/transformers.md").read_text(), re.DOTALL)
    assert "assert " in code
    exec(code, {})


def test_the_benchmark_gives_both_the_same_work():
    script = runpy.run_path(ROOT / "packages/torch-bindings/benchmarks/llama.py")
    script["measure"].__globals__.update(ROUNDS=1, DECODE_STEPS=2)
    sizes = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2}
    model = script["make_model"](script["LLAMA_3_8B"] | sizes, "cpu")
    cases = [case._replace(batch=min(case.batch, 2), tokens=12) for case in script["CASES"]]
    _, *rows = script["table"](model, cases)
    assert [float(row.split("|")[-2]) < 0.02 for row in rows] == [True] * len(cases)
