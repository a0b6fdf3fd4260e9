"""The callback's log."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

from servable_lora.artifacts.findings import Finding

logger = logging.getLogger("servable_lora")


class _Fallback(logging.Handler):
    """Prints above the progress bar, unless the program has set up logging for itself."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.getLogger().handlers or len(logger.handlers) > 1:
            return
        try:
            tqdm.write(f"[servable-lora] {self.format(record)}", file=sys.stderr)
        except (OSError, ValueError):
            self.handleError(record)


logger.addHandler(_Fallback())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def format_findings(findings: Iterable[Finding]) -> str:
    return "".join(f"\n  {finding.rule}: {finding.message} {finding.remedy}" for finding in findings)


@contextmanager
def log_failure(task: str) -> Iterator[None]:
    """Log a failure of our own work and go on. It must not end the user's job, or leave one rank behind."""
    try:
        yield
    except Exception as error:
        logger.error("Could not %s (%s: %s). Training is not affected.", task, type(error).__name__, error)
        logger.debug("The failure in full:", exc_info=True)
