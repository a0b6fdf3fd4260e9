"""All six stages for an export: a model's folder, or a GGUF model or adapter."""

import datetime
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from servable_lora.artifacts.adapter import holds_adapter
from servable_lora.artifacts.base_lookup import local_folder
from servable_lora.artifacts.base_model import read_entries, weights_files
from servable_lora.artifacts.evidence import EvidenceLevel, SmokeResult
from servable_lora.artifacts.lora_config import CONFIG_FILE
from servable_lora.artifacts.stages import Stage, all_stages
from servable_lora.comparison.exports.folder_export import FolderExport
from servable_lora.comparison.exports.gguf_adapter import compare_adapter
from servable_lora.comparison.exports.gguf_export import GgufExport, weights_of
from servable_lora.comparison.exports.quantized import read_matrices
from servable_lora.comparison.exports.weight_stages import IF_UNCLEAR, ExportedWeights, Measured, compare_weights
from servable_lora.comparison.prompt_stages import compare_prompts
from servable_lora.comparison.server_stages import Report, concluded
from servable_lora.comparison.setting_stages import compare_sampling, compare_stop
from servable_lora.comparison.trained import TrainedSide
from servable_lora.errors import ReadError, RefusalError, UsageError
from servable_lora.formats.gguf_files import GgufFile, parts_of
from servable_lora.formats.stored import StoredTensor
from servable_lora.repair.arrays import LazyArray
from servable_lora.repair.base_weights import BaseWeights
from servable_lora.repair.editable import EditableAdapter
from servable_lora.repair.merge_plan import MergePlan
from servable_lora.text import count, some

ReadAdapter = Callable[[], tuple[EditableAdapter, Mapping[str, LazyArray] | None]]
"""Gives the adapter, and the adapter from before the first step if that is needed."""

_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError, OverflowError)


def find_export(path: Path) -> Path:
    """Return the folder of a model or its GGUF file. A folder that has only one GGUF model stands for that."""
    if path.is_file() and path.name != "config.json" and path.suffix not in (".safetensors", ".bin"):
        return path  # Ollama stores a GGUF file under its hash
    if path.is_file():
        return find_export(path.parent)
    if not path.is_dir():
        raise UsageError(f"{path} does not exist. Pass a model's folder, a GGUF file, or a URL that begins with http.")

    try:
        if weights_files(path):
            return path
    except ReadError as error:
        raise UsageError(f"{path} cannot be read: {error}.") from None

    files = {parts_of(file)[0] for file in path.glob("*.gguf") if parts_of(file) and "mmproj" not in file.name}
    if len(files) == 1:
        return files.pop()
    if files:
        raise UsageError(f"{path} has several GGUF files ({some(sorted(file.name for file in files))}). Pass one.")
    if holds_adapter(path):
        raise UsageError(f"{path} holds an adapter, and no merged model. Check it with `servable-lora verify`.")
    raise UsageError(f"{path} holds no model's weights, or one of their files is missing. Export the model again.")


def compare_with_export(trained: TrainedSide, read_adapter: ReadAdapter, path: Path, report: Report) -> SmokeResult:
    stages: list[Stage] = []
    try:
        measured = _compare(trained, read_adapter, path, report, stages)
    except UsageError:
        raise
    except RefusalError as error:
        measured = _not_measured(f"The trained weights cannot be worked out. {error.detail}", error.remedy)
    except ReadError as error:
        measured = _not_measured(f"The weights cannot be compared: {error}.", IF_UNCLEAR)
    except _MALFORMED as error:
        detail = f"The export has a setting or a tensor of an unknown form ({str(error)[:200]})."
        measured = _not_measured(detail, IF_UNCLEAR)

    evidence: EvidenceLevel = "static" if measured.kept is None else "weights"
    result = SmokeResult("not-run", evidence=evidence, kept=measured.kept)
    return concluded(result, all_stages([measured.base, measured.adapter, *stages], measured.base.detail))


def _not_measured(reason: str, remedy: str) -> Measured:
    return Measured(Stage("base", "not-compared", reason), Stage("adapter", "not-compared", reason, remedy))


def _compare(
    trained: TrainedSide, read_adapter: ReadAdapter, path: Path, report: Report, stages: list[Stage]
) -> Measured:
    """Add each other stage to `stages` as soon as it is known, and then compare the weights."""
    check = trained.check
    settings: dict[str, Any] = {}
    if check.base:
        settings = check.base.settings | check.facts.config_overrides
    chats = [prompt.chat for prompt in trained.prompts(datetime.date.today())]

    export: FolderExport | GgufExport
    if path.is_dir():
        export = FolderExport(path, check, chats)
    else:
        file = GgufFile(path)
        if file.setting("general.type") == "adapter":
            return compare_adapter(read_adapter()[0], file)
        export = GgufExport(file, trained.codec, chats)

    text, tokens = compare_prompts(trained, export)
    stages += [text, _with_vocabulary(tokens, trained, export)]
    stages += [compare_sampling(trained, export), compare_stop(trained, export)]
    other_settings = export.other_settings(settings)
    if other_settings:
        words = some([f"{name} is {value}" for name, value in other_settings.items()])
        detail = f"Its config is not the trained model's: {words}."
        stages.append(Stage("base", "differs", detail, "Export it with the config that training had."))

    weights: ExportedWeights
    if isinstance(export, FolderExport):
        if (path / CONFIG_FILE).exists():
            detail = f"The folder also has {CONFIG_FILE}, so transformers applies an adapter to the merged weights."
            stages.append(Stage("adapter", "differs", detail, "Keep the merged model in a folder of its own."))
        export.open_weights()
        weights = export
    else:
        weights = weights_of(file, settings)
    return _compare_weights(trained, read_adapter, weights, report)


def _compare_weights(
    trained: TrainedSide, read_adapter: ReadAdapter, weights: ExportedWeights, report: Report
) -> Measured:
    adapter, initial = read_adapter()
    base = adapter.check.base
    folder = local_folder(base.id, base.revision) if base else None
    entries = read_entries(folder) if folder else {}
    matrices = read_matrices(entries)

    # The plan needs only the name and the shape of a quantized weight.
    unquantized = {}
    for key, matrix in matrices.items():
        entry = entries.get(key) or entries[f"{key}_packed"]
        unquantized[key] = StoredTensor(entry.path, "F32", matrix.shape, 0, 0) if matrix.is_quantized else entry
    plan = MergePlan(adapter, BaseWeights(adapter.source, unquantized), initial)

    training = trained.check.facts.training
    was_quantized = bool(training and training.quantization)
    token_count = max(trained.codec.ids.values()) + 1 if trained.codec else 0
    return compare_weights(plan, matrices, weights, was_quantized, token_count, report)


def _with_vocabulary(stage: Stage, trained: TrainedSide, export: FolderExport | GgufExport) -> Stage:
    """A few texts show only a few tokens, so compare the id of every token too."""
    theirs = export.vocabulary()
    if stage.result == "differs" or trained.codec is None or theirs is None:
        return stage

    if not theirs:
        return Stage("tokens", "differs", "The export has no vocabulary that can be read.", export.remedies["tokens"])

    padding = trained.special_tokens.get("pad_token")
    base = trained.check.base
    training = trained.check.facts.training
    rows = (training and training.vocab_size) or (base and base.vocab_size) or math.inf
    other = []
    for token, token_id in trained.codec.ids.items():
        their_id = theirs.get(token, theirs.get(token.replace("▁", " ")))  # as GGUF spells an added token
        if their_id != token_id and token != padding and token_id < rows:
            other.append(token)
    if other:
        names = some([repr(token) for token in sorted(other)])
        detail = f"The export's vocabulary has another id, or none, for {count(len(other), 'token')} ({names})."
        return Stage("tokens", "differs", detail, export.remedies["tokens"])
    if isinstance(export, GgufExport):
        return Stage("tokens", "same", "In the vocabulary and the BOS. Only a server shows how it splits a text.")
    return stage
