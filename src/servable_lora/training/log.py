"""The callback's log."""

import logging
import sys
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

from servable_lora.artifacts.findings import Finding
from servable_lora.text import printable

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


def _escape(record: logging.LogRecord) -> bool:
    """Escape the unprintable characters in a message, which may hold names from files and replies from servers.

    Only the line breaks before our own indented lines are kept.
    """
    lines = record.getMessage().split("\n  ")
    record.msg = "\n  ".join(printable(line) for line in lines)
    record.args = ()
    return True


logger.addFilter(_escape)
logger.addHandler(_Fallback())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def format_findings(findings: Iterable[Finding]) -> str:
    return "".join("\n  " + printable(f"{finding.rule}: {finding.message} {finding.remedy}") for finding in findings)


@contextmanager
def log_failure(task: str, unless: Container[Exception] = ()) -> Iterator[None]:
    """Log a failure of our own work and go on, because it must not end the user's job.

    An exception that is in `unless` is raised again. A collective call inside the block must be guarded as
    `sharding/ranks.py` describes.
    """
    try:
        yield
    except Exception as error:
        if error in unless:
            raise
        logger.error("Could not %s (%s: %s). Training is not affected.", task, type(error).__name__, error)
        logger.debug("The failure in full:", exc_info=True)
