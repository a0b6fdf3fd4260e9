import gc
import signal
import sys


def main() -> None:
    """Run the `servable-lora` command."""
    gc.set_threshold(200_000)  # most of a short run is imports, in which the garbage collector finds nothing to free

    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(number) != signal.SIG_IGN:  # an ignored signal stays ignored, as under nohup
            signal.signal(number, _exit_on_signal)

    try:
        from servable_lora.cli import app

        app(prog_name="servable-lora")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        gc.freeze()  # the garbage collector would find nothing to free at exit either


def _exit_on_signal(number: int, _frame: object) -> None:
    """Exit by unwinding the stack, so that nothing is left half done."""
    sys.exit(128 + number)


if __name__ == "__main__":
    main()
