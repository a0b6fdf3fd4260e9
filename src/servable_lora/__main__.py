import gc
import signal
import sys


def main() -> None:
    """The `servable-lora` command. Most of a short run is imports, in which the collector finds nothing to free."""
    gc.set_threshold(200_000)
    for sign in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(sign) != signal.SIG_IGN:  # as under nohup
            signal.signal(sign, lambda number, _frame: sys.exit(128 + number))  # unwind, to leave nothing half done
    try:
        from servable_lora.cli import app

        app(prog_name="servable-lora")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        gc.freeze()  # nor does it on the way out


if __name__ == "__main__":
    main()
