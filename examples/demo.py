"""`make demo`: train with the callback, verify the run, deploy it to a real vLLM, and audit that server."""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.table import Table

from examples.cpu_vllm import NotStartedError, Server, serving
from servable_lora import verify
from servable_lora.engines.diagnosis import explain_failure
from servable_lora.engines.vllm.known_errors import KNOWN_ERRORS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM_VERSION = "0.32.0"
UNSEEN_QUESTIONS = ("What is the capital of France?", "What do cows drink?", "Who painted the Mona Lisa?")


def answer(server: Server, model: str, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    reply = server.request("/v1/chat/completions", model=model, messages=messages, temperature=0, max_tokens=32)
    return json.loads(reply)["choices"][0]["message"]["content"].strip()


def main(vllm_python: Path) -> None:
    console = Console(markup=False, highlight=False)
    Path("runs").mkdir(exist_ok=True)
    output = Path("runs", Path(tempfile.mkdtemp(prefix="demo-", dir="runs")).name, "pirate")

    console.rule(f"1/4  Train {MODEL}")
    from examples.train_sft import train  # slow to import, so say something first

    train(MODEL, str(output), vllm=VLLM_VERSION)

    run(console, "2/4", "verify", output)

    log = output.with_name("vllm.log")
    console.print(f"\nStarting vLLM {VLLM_VERSION} on the CPU, without an adapter. It takes a minute (log: {log})")
    try:
        deploy_and_audit(console, vllm_python, output, log)
    except NotStartedError:
        text = log.read_text(errors="replace")
        cause = explain_failure(KNOWN_ERRORS, "vLLM did not start", text, "See its log.")
        sys.exit(f"{cause.detail}\n{cause.remedy}")
    console.print(f"The server is stopped. The adapter is in {output}.")


def deploy_and_audit(console: Console, vllm_python: Path, output: Path, log: Path) -> None:
    argv = verify(output).adapters[-1].serve.argv
    with serving(vllm_python, argv[: argv.index("--lora-modules")], cwd=output, log=log) as server:
        url = f"http://127.0.0.1:{server.port}"
        run(console, "3/4", "deploy", output, "--to", url)
        show_answers(console, server, output.name)
        run(console, "4/4", "audit", url)


def run(console: Console, step: str, *words: object) -> None:
    console.rule(f"{step}  servable-lora {' '.join(map(str, words))}")
    done = subprocess.run([sys.executable, "-m", "servable_lora", *map(str, words)])
    if done.returncode:  # the command has said why
        sys.exit(done.returncode)


def show_answers(console: Console, server: Server, name: str) -> None:
    rows = [(text, answer(server, MODEL, text), answer(server, name, text)) for text in UNSEEN_QUESTIONS]
    table = Table("question", "base model", "with the adapter", show_lines=True)
    for row in rows:
        table.add_row(*row)
    console.print(table)
    if any(base == adapted for _, base, adapted in rows):
        sys.exit("The adapter did not change every answer.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-python", type=Path, required=True, help="an interpreter with the CPU build of vLLM")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwind, so that the server is stopped
    main(parser.parse_args().vllm_python)
