"""Opens the stores that the flags and the device call for."""

from dataclasses import replace

import torch

from runtime.errors import LoadError
from runtime.model import Model
from runtime.resources import free_memory
from scheduler.messages import TierOptions
from scheduler.tiers.disk import DiskStore
from scheduler.tiers.store import HostStore, Store

HOST_SHARE = 0.25  # of the free memory, beside a GPU


def resolve(options: TierOptions, model: Model) -> TierOptions:
    if not model.transfers and (options.folder or options.host_memory):
        raise LoadError(
            "This model's recurrent state is kept by transformers, and cannot be stored. "
            "Leave out --cache-dir and --host-cache-memory."
        )
    if options.host_memory is None and model.transfers and model.device.type == "cuda":
        return replace(options, host_memory=int(HOST_SHARE * free_memory(torch.device("cpu"))))
    return options


def open_host(options: TierOptions) -> list[Store]:
    return [HostStore(options.host_memory)] if options.host_memory else []


def open_disk(options: TierOptions) -> list[Store]:
    try:
        return [DiskStore(options.folder, options.folder_size)] if options.folder else []
    except OSError as error:
        reason = error.strerror or error
        raise LoadError(f"Cannot use --cache-dir {options.folder}: {reason}.") from error
