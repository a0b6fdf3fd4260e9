"""A real llama.cpp server and a real Ollama, on 127.0.0.1."""

import contextlib
import os
import subprocess

from examples.cpu_vllm import Server, free_port, running
from tests.support import systems

THREADS = "1"  # their threads wait for each other by spinning, which is slow beside other work


@contextlib.contextmanager
def llama_cpp(model, *flags, threads=THREADS):
    """Gives the URL."""
    server = Server(free_port())
    command = [systems.program("llama-server"), "--model", model, "--host", "127.0.0.1", "--port", str(server.port)]
    command += ["--offline", "--threads", threads, "--ctx-size", "2048", *flags]
    with running(command, server, cwd=model.parent, log=model.parent / "llama-server.log"):
        yield f"http://127.0.0.1:{server.port}"


class Ollama:
    def __init__(self, folder):
        self.folder = folder
        self.server = Server(free_port(), "/api/version")
        self.url = f"http://127.0.0.1:{self.server.port}"
        self.variables = {"HOME": str(folder), "OLLAMA_HOST": self.url, "OLLAMA_NO_CLOUD": "1"}
        self.program = systems.program("ollama", "ollama-programs")

    def create(self, name, source, *lines):
        """Make a model from a Modelfile with these further lines."""
        modelfile = self.folder / "Modelfile"
        modelfile.write_text("\n".join([f"FROM {source}", f"PARAMETER num_thread {THREADS}", *lines]))
        command = [self.program, "create", name, "--file", modelfile]
        subprocess.run(command, env=os.environ | self.variables, check=True, capture_output=True)
        return name


@contextlib.contextmanager
def ollama(folder):
    found = Ollama(folder)
    with running([found.program, "serve"], found.server, cwd=folder, log=folder / "ollama.log", **found.variables):
        yield found
