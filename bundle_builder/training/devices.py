"""Validates the PyTorch device that a user asks for."""

from bundle.errors import UsageError, require_extra


def check_device(device: str, extra: str) -> None:
    """Raise UsageError unless PyTorch can use `device`. `extra` is the package extra that installs PyTorch."""
    if device == "cpu":  # torch takes seconds to import
        return
    require_extra(extra, "torch")
    import torch

    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:  # the type depends on how torch was built
        raise UsageError(f"PyTorch cannot use the device '{device}'. Omit --device to use the CPU.") from error
