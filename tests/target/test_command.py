import json

from servable_lora.model.base import BaseModel
from servable_lora.target.command import Module, module_name, serve_command
from servable_lora.target.flags import parse_flags


def command(name="run", path="/out/run", flags="--enable-lora", **fields):
    base = BaseModel(id="tiny", **fields)
    return serve_command(base, parse_flags(flags).argv, [Module(module_name(name, base), path)])[3:]


def test_the_command_pins_the_revision():
    assert command(revision="abc") == ["--revision", "abc", "--enable-lora", "--lora-modules", "run=/out/run"]


def test_the_command_keeps_the_server_s_own_adapters():
    assert command(flags="--lora-modules a=/a --enable-lora") == [
        "--lora-modules",
        "run=/out/run",
        "a=/a",
        "--enable-lora",
    ]


def test_names_and_paths_that_vllm_would_misread():
    assert json.loads(command("lr=1,r=8", "/out/lr=1,r=8")[-1]) == {"name": "lr-1-r-8", "path": "/out/lr=1,r=8"}
    assert json.loads(command(path="/out/lr=1")[-1])["path"] == "/out/lr=1"
    assert command("tiny")[-1] == "tiny-lora=/out/run"
