import gc
import signal
import sys


def main() -> None:
    """The `servable-lora` command. Most of a short run is imports, in which the collector finds nothing to free."""
    gc.set_threshold(200_000)
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))  # unwind, to leave no scratch folder
    try:
        from servable_lora.cli import app

        app(prog_name="servable-lora")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        gc.freeze()  # nor does it on the way out


if __name__ == "__main__":
    main()
