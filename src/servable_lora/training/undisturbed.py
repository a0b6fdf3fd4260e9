"""Run the user's code, such as a chat template or a forward pass, without any effect on training."""

import contextlib
import random
import sys
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch

TEMPLATE_SECONDS = 2.0


class TemplateTimeout(BaseException):
    """Raised when a chat template runs for too long.

    It is not an `Exception`, so that no handler on the way mistakes it for the template's own error.
    """


@contextlib.contextmanager
def own_random_state(device: torch.device | None = None) -> Iterator[None]:
    """Seed Python's `random` for the block, and restore training's generators (Python, NumPy and torch) afterwards.

    Code inside the block draws the same numbers from `random` each time.
    """
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    cuda_devices = []
    if device and device.type == "cuda":
        cuda_devices.append(device)

    try:
        with torch.random.fork_rng(cuda_devices):
            random.seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextlib.contextmanager
def template_time_limit() -> Iterator[None]:
    """Interrupt a Jinja template that runs for too long.

    This uses a trace function. A thread could not be stopped, and would slow training for ever.
    """
    deadline = time.thread_time() + TEMPLATE_SECONDS
    previous_trace = sys.gettrace()

    def trace(frame: FrameType, _event: str, _argument: object) -> Any:
        if frame.f_code.co_filename != "<template>":
            return None
        if time.thread_time() > deadline:
            raise TemplateTimeout
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous_trace)
