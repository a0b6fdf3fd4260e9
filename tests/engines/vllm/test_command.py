import json
from pathlib import Path

from servable_lora.artifacts.adapter import Adapter
from servable_lora.artifacts.base_model import BaseModel
from servable_lora.artifacts.facts import AdapterFacts
from servable_lora.engines.choice import EngineChoices
from servable_lora.rules import Check
from servable_lora.workflows.reporting import serve_command


def command(path="/out/run", flags="--enable-lora", **fields):
    engine = EngineChoices.of(vllm_args=flags).first_engine()
    facts = AdapterFacts(Path(path), Adapter(), base=BaseModel(id="tiny", **fields))
    return list(serve_command(Check(facts, engine)).argv[3:])


def test_the_command_pins_the_revision():
    assert command(revision="abc") == ["--revision", "abc", "--enable-lora", "--lora-modules", "run=/out/run"]


def test_the_command_keeps_the_server_s_own_adapters():
    want = ["--lora-modules", "run=/out/run", "a=/a", "--enable-lora"]
    assert command(flags="--lora-modules a=/a --enable-lora") == want


def test_names_and_paths_that_vllm_would_misread():
    assert json.loads(command("/out/lr=1,r=8")[-1]) == {"name": "lr-1-r-8", "path": "/out/lr=1,r=8"}
    assert json.loads(command("/out/lr=1")[-1])["path"] == "/out/lr=1"
    assert command("/out/tiny")[-1] == "tiny-lora=/out/tiny"


def test_an_adapter_that_the_server_lists_keeps_its_name():
    flags = "--enable-lora --lora-modules a=/x a-2=/y a-3=/p/a a-4=/z"
    assert command("/p/a", flags) == flags.split()
