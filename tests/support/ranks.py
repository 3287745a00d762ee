"""One torchrun rank: gathers five steps of all ranks, which rank 0 saves."""

import sys

import torch
from torch import distributed
from torch.utils.data import DataLoader

import tokenmill
from tokenmill.pytorch import Batches

if __name__ == "__main__":
    distributed.init_process_group("gloo")
    rank, world_size = distributed.get_rank(), distributed.get_world_size()
    loader = tokenmill.open_dataset(sys.argv[1])["train"].loader(
        32, 8, rank=rank, world_size=world_size, start=16
    )
    steps = []
    for _, batch in zip(
        range(5), DataLoader(Batches(loader), batch_size=None, num_workers=2), strict=False
    ):
        parts = [torch.empty_like(batch["inputs"]) for _ in range(world_size)]
        distributed.all_gather(parts, batch["inputs"])
        steps.append(torch.cat(parts))
    if rank == 0:
        torch.save(torch.stack(steps), sys.argv[2])
    distributed.destroy_process_group()
