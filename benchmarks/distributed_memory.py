"""What one process holds under FSDP, as a share of what it holds under DDP.

    torchrun --standalone --nproc-per-node 2 benchmarks/distributed_memory.py [--quick]

It counts the bytes of storage behind the parameters, the gradients and Adam's state of a
transformer after a step, on the process that holds the most. Activations, and the block that is
gathered during a pass, are not counted.
"""

import argparse

import torch
from torch import nn

from hookfit import fit, hookimpl


def storage_bytes(tensors):
    local = (each.to_local() if hasattr(each, "placements") else each for each in tensors)
    storages = (each.untyped_storage() for each in local)
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def measure(plugin, width, depth):
    held = {}

    @hookimpl
    def on_step_end(state):
        parameters = list(state.model.parameters())
        moments = [t for each in state.optimizers[0].state.values() for t in each.values()]
        kinds = {"parameters": parameters, "gradients": [p.grad for p in parameters]}
        for name, tensors in {**kinds, "optimizer": moments}.items():
            held[name] = max(state.world.gather(storage_bytes(tensors)))

    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    layers = nn.TransformerEncoder(layer, depth), nn.Flatten(), nn.Linear(4 * width, 10)
    data = torch.randn(64, 4, width), torch.randint(10, (64,))
    options = {"batch_size": 2, "steps": 2, "plugins": [plugin, on_step_end], "progress": False}
    return held, fit(nn.Sequential(*layers), data, **options).world


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a smoke run")
    shape = (128, 2) if parser.parse_args().quick else (384, 6)
    (whole, world), (sharded, _) = measure("ddp", *shape), measure("fsdp", *shape)
    for name in whole if world.rank == 0 else ():
        print(
            f"{name:11} DDP {whole[name] / 2**20:6.1f} MiB   FSDP {sharded[name] / 2**20:6.1f} MiB"
            f"   {sharded[name] / whole[name]:.3f} of it, on {world.size} processes"
        )


if __name__ == "__main__":
    main()
