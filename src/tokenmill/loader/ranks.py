"""Tells whether this process is one of several that a launcher has started."""

import os
import sys

# These are set by torchrun, accelerate and DeepSpeed; by Slurm; by Open MPI; and by MPICH.
_SIZES = ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def sign_of_several_processes() -> str | None:
    """Returns what shows it, such as "WORLD_SIZE is 8", or None if nothing does."""
    for name in _SIZES:
        if (size := os.environ.get(name, "")).isdecimal() and int(size) > 1:
            return f"{name} is {size}"
    distributed = sys.modules.get("torch.distributed")
    has_group = distributed and distributed.is_available() and distributed.is_initialized()
    if distributed and has_group and distributed.get_world_size() > 1:
        return f"torch.distributed has {distributed.get_world_size()} processes"
    return None
