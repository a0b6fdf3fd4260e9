"""Compare how many tokens training and the server's processor make of an image, and find the settings that agree."""

import copy
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from servable_lora.artifacts.run_comparisons import ImageComparison
from servable_lora.training import data_turns
from servable_lora.training.trained_prompt import Renderer
from servable_lora.training.undisturbed import own_random_state

Image = Any  # Pillow's, which only a multimodal run has

_SIZES = ((200, 150), (640, 480), (1200, 1600))
_ROWS = 3
_RESIZING_ERROR = 0.1
"""LLaMA-Factory resizes an image before the processor does, so the two sides can round to different patches."""
_SETTINGS = (
    "size",
    "max_image_size",
    "min_pixels",
    "max_pixels",
    "do_resize",
    "do_image_splitting",
    "do_pan_and_scan",
    "crop_to_patches",
    "min_patches",
    "max_patches",
    "max_soft_tokens",
)


class _Example(NamedTuple):
    images: list[Image]
    tokens: int
    """How many image tokens training makes of them."""


def image_token_id(config: object) -> int | None:
    for name in ("image_token_id", "image_token_index"):
        token = getattr(config, name, None)
        if isinstance(token, int):
            return token
    return None


def compare_images(renderer: Renderer, token: int, base_folder: Path) -> ImageComparison:
    """It never touches the data loader: a few rows go through a copy of the collator."""
    with own_random_state():
        processor = _trained_processor(renderer)
        examples = _examples(renderer, processor, token)
    if not examples:
        return ImageComparison("failed", "the trainer has no processor, and no row with an image could be read")

    served = transformers.AutoProcessor.from_pretrained(base_folder, local_files_only=True, trust_remote_code=False)
    error = _RESIZING_ERROR if _llamafactory_plugin(renderer) else 0
    by_default = [_count(served, example.images, token, {}) for example in examples]
    detail = ""
    for example, tokens in zip(examples, by_default, strict=True):
        if tokens != example.tokens:
            detail = (
                f"Training made {example.tokens} tokens of an image, and the base model's processor makes {tokens}."
            )

    for arguments in _settings_to_try(processor, served, is_needed=bool(detail)):
        counts = [_count(served, example.images, token, arguments) for example in examples] if arguments else by_default
        pairs = zip(counts, examples, strict=True)
        if all(math.isclose(tokens, example.tokens, rel_tol=error) for tokens, example in pairs):
            return ImageComparison("same", detail, arguments)
    return ImageComparison("differs", detail)


def _trained_processor(renderer: Renderer) -> Any:
    for holder in (getattr(renderer.collator, "processor", None), renderer.processor):
        if hasattr(holder, "image_processor"):
            return holder
    return None


def _llamafactory_plugin(renderer: Renderer) -> Any:
    template = getattr(renderer.collator, "template", None)
    return getattr(template, "mm_plugin", None)


def _examples(renderer: Renderer, processor: Any, token: int) -> list[_Example]:
    plugin = _llamafactory_plugin(renderer)
    examples = []
    if plugin is None:
        for row in data_turns.first_rows(renderer.dataset, _ROWS):
            images = _images_in(row)
            if images:
                batch = copy.copy(renderer.collator)([copy.deepcopy(row)])  # type: ignore[operator]
                examples.append(_Example(images, int((batch["input_ids"] == token).sum())))
    if examples or processor is None:
        return examples

    from PIL import Image as pillow

    for size in _SIZES:
        images = [pillow.new("RGB", size)]
        if plugin:
            question = {"role": "user", "content": "<image>"}
            (message,) = plugin.process_messages([question], images, [], [], processor)
            tokens = renderer.tokenizer.encode(message["content"]).count(token)
        else:
            tokens = _count(processor, images, token, {})
        examples.append(_Example(images, tokens))
    return examples


def _images_in(value: object) -> list[Image]:
    """Return the images anywhere in a row."""
    if type(value).__module__.startswith("PIL."):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())

    images = []
    if isinstance(value, list):
        for item in value:
            images += _images_in(item)
    return images


def _count(processor: Any, images: Sequence[Image], token: int, arguments: Mapping[str, Any]) -> int:
    content = [{"type": "image"} for _ in images]
    text = processor.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    encoded = processor(text=[text], images=[list(images)], return_tensors="pt", **copy.deepcopy(arguments))
    return int((encoded["input_ids"] == token).sum())


def _settings_to_try(trained: Any, served: Any, *, is_needed: bool) -> Iterator[dict[str, Any]]:
    """Yield arguments for the server's processor. A changed setting comes first: it may show only on other images."""
    if trained is not None:
        ours = json.loads(trained.image_processor.to_json_string())
        theirs = json.loads(served.image_processor.to_json_string())
        changed = {name: ours[name] for name in _SETTINGS if ours.get(name) not in (None, theirs.get(name))}
        if changed:
            yield changed

        most_pixels = getattr(trained, "image_max_pixels", None)  # LLaMA-Factory's
        if most_pixels and is_needed:
            least_pixels = theirs.get("min_pixels") or theirs.get("size", {}).get("shortest_edge")
            yield {"min_pixels": least_pixels, "max_pixels": most_pixels}
    yield {}
