"""Does a running server turn conversations into the token ids that training used?"""

import datetime
from collections.abc import Callable

import msgspec

from servable_lora.artifacts.evidence import SmokeResult
from servable_lora.artifacts.prompt_record import ids_digest
from servable_lora.engines.protocol import Check
from servable_lora.errors import HttpError, NotRunError
from servable_lora.formats.chat_templates import CONVERSATIONS, Chat, with_own
from servable_lora.rules.conventions import flag_name
from servable_lora.text import some


def with_prompt_result(result: SmokeResult, check: Check, ask: Callable[[Chat], list[int]]) -> SmokeResult:
    record = check.prompt
    if result.outcome != "passed" or record is None or record.date not in (None, str(datetime.date.today())):
        return result
    if not check.task.depends_on("--chat-template"):
        return result
    fixed = [ids_digest(ids) if ids else None for ids in record.token_ids]
    fixed += [None] * (len(CONVERSATIONS) - len(fixed))  # an earlier release had fewer
    chats = with_own(check.chats)
    trained = dict(zip(chats, [*fixed, *record.chats_sha256[: len(check.chats)]], strict=False))
    # The printed command is not claimed to render a kind of conversation that the training data lacks.
    names = [name for name in trained if trained[name] and (name not in record.unmatched or record.data_has(name))]
    served = {name: _digest(ask, chats[name]) for name in names}
    if differing := [name for name in names if served[name] != trained[name]]:
        needs = " and ".join(flag_name(check.target, need.flag) for need in check.prompt_needs)
        return msgspec.structs.replace(
            result,
            outcome="other-prompt",
            detail=f"The server's chat route gives other token ids than training did, for {some(differing)}.",
            remedy=f"Start the server with the {needs} that `servable-lora verify` prints."
            if needs
            else "Check the server's --chat-template, --tokenizer and --default-chat-template-kwargs.",
        )
    return msgspec.structs.replace(result, same_prompts=bool(names))


def _digest(ask: Callable[[Chat], list[int]], chat: Chat) -> str | None:
    try:
        return ids_digest(ask(chat))
    except HttpError as error:
        if error.from_api and error.status in (400, 500):  # it has no template, or its template refuses
            return None
        raise NotRunError(f"The server answered {error.status} to a chat request.", "Allow its chat route.") from None
