"""Finding out which of the servers that are only compared with answers at a URL."""

from collections.abc import Callable

from servable_lora.engines.compared.llama_cpp import LlamaCppServer
from servable_lora.engines.compared.ollama import OllamaServer
from servable_lora.engines.compared.openai_server import KEY_VARIABLE as KEY_VARIABLE
from servable_lora.engines.compared.openai_server import OpenAIServer
from servable_lora.errors import HttpError, KeyRefusedError, NotRunError, OtherServerError

NAMES = {kind.key: kind.name for kind in (LlamaCppServer, OllamaServer, OpenAIServer)}


def identify(url: str, seconds_left: Callable[[], float]) -> tuple[OpenAIServer, str]:
    """Return a client for the server, and the server's version."""
    for kind in (LlamaCppServer, OllamaServer):
        server: OpenAIServer = kind(url, seconds_left)
        try:
            return server, server.version()
        except (KeyRefusedError, OtherServerError):
            continue
        except HttpError as error:
            if error.status >= 500:  # such as a model that is still being loaded
                raise

    server = OpenAIServer(url, seconds_left)
    try:
        return server, server.version()
    except HttpError as error:
        detail = f"The server answered {error.status} to a request for /v1/models."
        raise NotRunError(detail, "Pass the URL of a server that has OpenAI's routes.") from None
