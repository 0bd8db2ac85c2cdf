"""`workload.py NAME` allocates in one way, and answers `alloc`, `free` and `info` as `gpu-alloc --serve` does."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import driver_api
from driver_api import Release


def torch(size: int, allocator: str = "", in_graph: bool = False) -> Release:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = allocator
    module = importlib.import_module("torch")
    if not module.version.cuda:
        raise ImportError("this PyTorch was built without CUDA")
    held: list[Any] = []
    if in_graph:
        graph = module.cuda.CUDAGraph()
        with module.cuda.graph(graph):
            held += [graph, module.ones(size, dtype=module.uint8, device="cuda")]
        graph.replay()
    else:
        held.append(module.ones(size, dtype=module.uint8, device="cuda"))
    module.cuda.synchronize()

    def release() -> None:
        held.clear()
        module.cuda.synchronize()
        module.cuda.empty_cache()

    return release


def jax(size: int) -> Release:
    module = importlib.import_module("jax")
    if module.default_backend() != "gpu":
        raise ImportError("this JAX has no GPU back end")
    array = module.numpy.ones(size, dtype="uint8").block_until_ready()
    release: Release = array.delete
    return release


def cupy(size: int) -> Release:
    module = importlib.import_module("cupy")
    held = [module.zeros(size, dtype="uint8")]
    module.cuda.Device().synchronize()

    def release() -> None:
        held.clear()
        module.get_default_memory_pool().free_all_blocks()

    return release


LIMITED: dict[str, Callable[[int], Release]] = {
    "cuda-linear": driver_api.linear,
    "cuda-pitch": driver_api.pitched,
    "cuda-array": driver_api.array,
    "cuda-pool": driver_api.pooled,
    "cuda-graph": driver_api.graph_node,
    "cuda-vmm": driver_api.virtual,
    "cuda-vmm-released-while-mapped": partial(driver_api.virtual, release_early=True),
    "torch": torch,
    "torch-expandable": partial(torch, allocator="expandable_segments:True"),
    "torch-async": partial(torch, allocator="backend:cudaMallocAsync"),
    "torch-graphs": partial(torch, in_graph=True),
    "jax": jax,
    "cupy": cupy,
}


def command_for(name: str) -> list[str]:
    return [sys.executable, "-B", __file__, name]


BUILT_IN = {name: command_for(name) for name in LIMITED}


def answer(allocate: Callable[[int], Release], releases: list[Release], words: list[str]) -> str:
    try:
        if words[0] == "alloc":
            releases.append(allocate(int(words[1].removesuffix("Mi")) << 20))
            return "granted"
        if words[0] == "free":
            releases.pop()()
            return "freed"
        total, free = driver_api.memory_info()
        return f"total {total >> 20} free {free >> 20}"
    except ImportError as error:
        return f"missing: {' '.join(str(error).split())}"
    except Exception as error:  # noqa: BLE001 - each framework has an exception of its own for a full GPU
        text = " ".join(f"{type(error).__name__}: {error}".split())
        is_refusal = words[0] == "alloc" and "outofmemory" in text.lower().replace(" ", "")
        return "out of memory" if is_refusal else f"error: {text}"


def main() -> None:
    allocate = {**LIMITED, "cuda-managed": driver_api.managed}[sys.argv[1]]
    # Frameworks print too.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    releases: list[Release] = []
    for line in sys.stdin:
        print(answer(allocate, releases, line.split()), file=answers, flush=True)


if __name__ == "__main__":
    main()
