"""Running the user's code, such as a chat template or a forward pass, without a trace in training."""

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
    """Not an `Exception`, so that no handler on the way takes it for the template's own error."""


@contextlib.contextmanager
def own_random_state(device: torch.device | None = None) -> Iterator[None]:
    """What runs inside draws the same numbers each time, and leaves training's generators as they were."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device and device.type == "cuda" else []):
            random.seed(0)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def template_time_limit() -> Iterator[None]:
    """Interrupt a Jinja template that loops. A thread could not be stopped, and would slow training for ever."""
    deadline, earlier = time.thread_time() + TEMPLATE_SECONDS, sys.gettrace()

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
        sys.settrace(earlier)
