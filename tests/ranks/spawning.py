"""Ranks from mp.spawn, which build their optimizers before init_process_group."""

import os

import averaging
import torch.distributed as dist
import torch.multiprocessing as mp

import ascwfbp


def run_rank(index):
    model, plain = averaging.model_and_optimizer()
    optimizer = averaging.Job().wrap(plain, model)
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=index, world_size=2)
    if index == 1:  # While rank 0 is in a collective of its own.
        assert ascwfbp.local_rank() == 1
    dist.barrier()
    averaging.check(averaging.Job(), model, optimizer)
    dist.destroy_process_group()


if __name__ == "__main__":
    mp.spawn(run_rank, nprocs=2)
