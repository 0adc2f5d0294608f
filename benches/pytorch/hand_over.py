"""A CUDA tensor's round trip through torch.multiprocessing's queues: hand_over.py HALF WARM_UP ROUNDS

This process fills the first half and sends the tensor, and the other copies that half to the second. PyTorch
cannot send a received tensor back, so the answer is a tensor of the other's own, which brings the event that
orders the streams. Prints the median microseconds for each kind of queue, as JSON.
"""

import json
import statistics
import sys
import time
from typing import Any

import torch
import torch.multiprocessing


def tensors(half: int) -> list[torch.Tensor]:
    """Two tensors of one segment. A receiver that keeps the second need not map the first each time."""
    return [torch.zeros(2 * half, dtype=torch.uint8, device="cuda") for _ in range(2)]


def echo(pairs: list[tuple[Any, Any]], half: int, rounds: int) -> None:
    answer, anchor = tensors(half)
    for there, back in pairs:
        kept = there.get()
        back.put(anchor)
        for _ in range(rounds):
            received = there.get()
            received[half:].copy_(received[:half])
            # A tensor that is still known here would be rebuilt with no wait for the sender's stream.
            del received
            back.put(answer)
        del kept
    pairs[-1][0].get()


def main() -> None:
    half, warm_up, rounds = map(int, sys.argv[1:])
    context = torch.multiprocessing.get_context("spawn")
    queues: dict[str, tuple[Any, Any]] = {
        "Queue": (context.Queue(), context.Queue()),
        "SimpleQueue": (context.SimpleQueue(), context.SimpleQueue()),
    }
    other = context.Process(target=echo, args=(list(queues.values()), half, warm_up + rounds), daemon=True)
    other.start()
    (tensor, anchor), medians = tensors(half), {}
    first, second = tensor[:half], tensor[half:]
    for kind, (there, back) in queues.items():
        there.put(anchor)
        kept, times = back.get(), []
        for index in range(warm_up + rounds):
            value, start = index % 255 + 1, time.perf_counter()
            first.fill_(value)
            there.put(tensor)
            answer = back.get()
            torch.cuda.current_stream().synchronize()
            times.append((time.perf_counter() - start) * 1e6)
            del answer
            if not bool(second.eq(value).all()):
                sys.exit(f"{kind} brought wrong bytes in round {index}")
        del kept
        medians[kind] = statistics.median(times[warm_up:])
    there.put(None)
    other.join()
    print(json.dumps(medians))


if __name__ == "__main__":
    main()
