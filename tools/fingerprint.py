"""Prints, as JSON, what this tree hands to a GPU: PTX, launches and the ops' schemas.

`compare_commits.py` runs each commit's own copy, so this file may use that commit's private names.
What it prints must hold none of them.
"""

import argparse
import hashlib
import json
import random
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import fingerprint_calls
import torch

import cute_core
from cute_core.attention.combine.spec import Combine
from cute_core.runtime import cache
from cute_core.runtime.gpus import Device
from cute_core.runtime.launch import hooked
from cute_core.runtime.spec import Launch, Pointer, TensorMap, kernel_parameters

_SM_COUNTS = {"sm_90a": 132, "sm_100a": 148}
_COUNTER, _EMPTY = 1 << 60, 1 << 61  # addresses that no tensor has


class Recorder:
    """A launch hook that runs nothing."""

    def __init__(self, arch: str) -> None:
        self.device = Device(-1, "recorder", arch, _SM_COUNTS[arch], 50 << 20)
        self.counter = _COUNTER
        self.launches: list[tuple[Any, list[Any], list[int]]] = []

    def run(self, launch: Launch, addresses: tuple[int, ...]) -> None:
        values = (value for _, value in kernel_parameters(launch.params))
        slots = [x.slot for x in values if isinstance(x, (Pointer, TensorMap))]
        empty = {i for i, x in enumerate(launch.tensors) if x and 0 in x.shape}
        used = [_EMPTY if slot in empty else addresses[slot] for slot in slots]
        self.launches.append((launch.spec, list(launch.words()), used))


def _tensors(name: str, x: Any) -> list[tuple[str, torch.Tensor]]:
    """Those in an argument, a result or a variant."""
    if isinstance(x, cute_core.Variant):
        x = vars(x)
    if isinstance(x, (tuple, list, dict)):
        items = x.items() if isinstance(x, dict) else enumerate(x)
        return [found for key, item in items for found in _tensors(f"{name}.{key}", item)]
    return [(name, x)] if isinstance(x, torch.Tensor) else []


def _owner(address: int, tensors: list[tuple[str, torch.Tensor]]) -> str | None:
    for name, x in tensors:
        if 0 <= address - x.data_ptr() < x.untyped_storage().nbytes():
            return f"{name}+{address - x.data_ptr()}"
    return {0: "null", _COUNTER: "counter", _EMPTY: "empty"}.get(address)


def launches(arch: str, labels: dict[Any, str]) -> dict[str, Any]:
    """Memory that a call allocates for itself is named by its dtype and shape."""
    found: dict[str, Any] = {}
    with hooked(recorder := Recorder(arch)):
        for name, call in fingerprint_calls.calls():
            with _allocations() as allocations:
                results = call.function(**call.arguments)
            tensors = _tensors("argument", call.arguments) + _tensors("result", results)
            for x in allocations:
                tensors.append((f"{x.dtype} of shape {tuple(x.shape)}", x))
            for i, (spec, words, addresses) in enumerate(recorder.launches):
                found[f"{arch} {name} launch {i}"] = {
                    "spec": labels.get(spec, "not listed"),
                    "grid and words": words,
                    "pointers": [_owner(address, tensors) or "unknown" for address in addresses],
                }
            recorder.launches.clear()
    return found


@contextmanager
def _allocations() -> Iterator[list[torch.Tensor]]:
    """The tensors that a call makes. They are kept alive, so that no two have one address."""
    made: list[torch.Tensor] = []

    def kept(make: Any) -> Any:
        return lambda *args, **kwargs: made.append(make(*args, **kwargs)) or made[-1]

    with patch.multiple(torch, empty=kept(torch.empty), empty_strided=kept(torch.empty_strided)):
        yield made


def ptx_digests(labels: dict[Any, str], sample: int | None) -> dict[str, str]:
    """A sample takes from each family and dtype in turn."""
    groups: dict[str, list[Any]] = {}
    for spec, label in labels.items():
        groups.setdefault(re.sub(r" \d+| #\d+", "", label), []).append(spec)
    shuffled = (random.Random(name).sample(specs, len(specs)) for name, specs in groups.items())
    ranked = sorted(((i, n, x) for n, specs in enumerate(shuffled) for i, x in enumerate(specs)))
    specs = [spec for *_, spec in ranked][:sample]
    cute_core.precompile(specs)
    digests = {}
    for spec in specs:
        text = cache.ptx(spec)
        entry = re.search(r"\.entry (\w+)", text)[1]  # it holds the spec's class name
        digests[labels[spec]] = hashlib.sha256(text.replace(entry, "kernel").encode()).hexdigest()
    return digests


def schemas() -> dict[str, str]:
    names = [x for x in torch._C._dispatch_get_all_op_names() if x.startswith("cute_attention::")]
    return {x: str(torch._C._get_schema(x, "")) for x in sorted(names)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch", choices=_SM_COUNTS)
    parser.add_argument("--sample", type=int, help="compile only so many kernels")
    options = parser.parse_args()
    labels = fingerprint_calls.kernels(options.arch)
    for dtype in ("bfloat16", "float16", "float32"):
        labels[Combine(options.arch, dtype, dtype)] = f"{options.arch} merge_states {dtype}"
    found = {
        "kernels listed": dict.fromkeys(labels.values(), True),
        "launches": launches(options.arch, labels),
        "op schemas": schemas(),
        "PTX": ptx_digests(labels, options.sample),
    }
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    main()
