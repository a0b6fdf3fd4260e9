"""Failing, or killing the process, at one step of the package's work."""

import errno
import inspect
import os
import signal
import sys
from collections import Counter
from pathlib import Path

import servable_lora

_PACKAGE = str(Path(servable_lora.__file__).parent)
_FILE_OPERATIONS = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.symlink", "os.chmod", "os.listdir")
# What passes a call on, or contains a failure. These do no work of their own.
_GLUE_FILES = ("patching.py", "log.py", "wrappers.py")
_GLUE = {
    *("agree", "from_every_rank", "__exit__", "Failures.__init__", "raise_again", "compute"),
    *("forward_together.<locals>.<lambda>", "agreed", "stock_gathers", "writes", "act_on_checkpoint"),
    *("ProbeRecorder.record", "ProbeRecorder._run", "RunState.gather", "SaveSession.run", "SaveSession._gather"),
    *("SaveSession.save", "SaveSession.verify", "Run.release", "Run.note_update", "Run.after_checkpoint"),
    *("write_adapters", "write_adapters.<locals>.stock", "on_save", "on_step_begin", "on_optimizer_step"),
    *("on_step_end", "Run.end_step", "Comparisons.end_step", "stop_watching", "catch_up", "ForwardCheck.start"),
}


class Steps:
    """A step is the nth call of one of the package's functions, or the nth file operation of one."""

    def __init__(self):
        self.seen = Counter()
        self._target = None
        self._kill = False
        self._on = False
        sys.addaudithook(self._audit)

    def start(self, target=None, *, kill=False):
        self.seen = Counter()
        self._target = target
        self._kill = kill
        self._on = True
        self.fired = False
        sys.setprofile(self._profile)

    def stop(self):
        sys.setprofile(None)
        self._on = False

    def _profile(self, frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(_PACKAGE) and not code.co_flags & inspect.CO_GENERATOR:
            name = code.co_qualname
            is_glue = code.co_filename.endswith(_GLUE_FILES) or any(f".{name}".endswith(f".{glue}") for glue in _GLUE)
            if not (is_glue or name.endswith("comp>")):
                self._step(f"{Path(code.co_filename).name}:{name}", MemoryError("injected"))

    def _audit(self, event, _):
        frame = sys._getframe(1) if self._on and event in _FILE_OPERATIONS else None
        while frame and "site-packages" not in frame.f_code.co_filename:  # through the standard library
            if frame.f_code.co_filename.startswith(_PACKAGE):
                return self._step(f"{event} in {frame.f_code.co_qualname}", OSError(errno.EIO, "injected"))
            frame = frame.f_back
        return None

    def _step(self, name, error):
        self.seen[name] += 1
        if (name, self.seen[name]) == self._target:
            self.fired = True
            if self._kill:
                os.kill(os.getpid(), signal.SIGKILL)
            raise error
