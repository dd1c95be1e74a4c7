"""Converts a checkpoint's pickled weights to safetensors, without running any of its code."""

import torch
from safetensors.torch import save_file

from truetoken.backends.torch.failures import guarded_load
from truetoken.checkpoints.derived import deriving
from truetoken.checkpoints.folder import FolderCheckpoint
from truetoken.errors import LoadError


def convert_pickles(checkpoint: FolderCheckpoint) -> None:
    """Raises LoadError."""
    targets = {pickle: checkpoint.converted(pickle) for pickle in checkpoint.pickles()}
    with deriving(checkpoint.source) as draft:
        for stale in {*draft.parent.glob("*.safetensors")} - {*targets.values()}:
            stale.unlink()
        for pickle, target in targets.items():
            if target.exists():
                continue
            with guarded_load(f"cannot convert {pickle}, of which only tensors are read"):
                state = torch.load(pickle, map_location="cpu", weights_only=True)
                if not (isinstance(state, dict) and all(map(torch.is_tensor, state.values()))):
                    raise LoadError(f"{pickle} holds something other than named tensors")
                for name, tensor in state.items():  # tied tensors must not share their memory
                    state[name] = tensor.clone(memory_format=torch.contiguous_format)
                save_file(state, draft)
            draft.replace(target)
