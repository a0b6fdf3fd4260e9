"""What programs may rely on, as plain data. `python -m tests.support.contract` prints it, to pin a new release."""

import inspect
import json

import msgspec

import servable_lora
from servable_lora.cli import app
from servable_lora.engines import rule_book


def _parameters(function):
    return {
        name: {
            "kind": parameter.kind.name,
            "position": None if parameter.kind is parameter.KEYWORD_ONLY else position,
            "default": "required" if parameter.default is parameter.empty else repr(parameter.default),
        }
        for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items())
    }


def _options(command):
    described = (parameter.to_info_dict() for parameter in command.params)
    return {
        flag if flag.startswith("-") else "PATH": {
            **{key: option.get(key) for key in ("required", "nargs", "is_flag")},
            "default": option["default"] if isinstance(option["default"], bool | int | float | str) else None,
        }
        for option in described
        for flag in option["opts"]
    }


def _json_fields(kind):
    """Each field's type, and the values that a field with fixed choices can have."""
    if isinstance(kind, msgspec.inspect.StructType):
        return {field.name: _json_fields(field.type) for field in kind.fields}
    if isinstance(kind, msgspec.inspect.LiteralType):
        return dict.fromkeys(kind.values, True)
    if isinstance(kind, msgspec.inspect.UnionType):
        return {type(each).__name__: _json_fields(each) for each in kind.types}
    return [_json_fields(kind.item_type)] if hasattr(kind, "item_type") else type(kind).__name__


def contract():
    public = {name: getattr(servable_lora, name) for name in servable_lora.__all__}
    errors = {name: each for name, each in public.items() if inspect.isclass(each) and issubclass(each, Exception)}
    report = servable_lora.Report
    callables = {name: each for name, each in public.items() if name not in errors}
    callables |= {"Report.exit_code": report.exit_code, "Report.to_dict": report.to_dict}
    return {
        "signatures": {name: _parameters(each) for name, each in callables.items()},
        "exceptions": {name: {base.__name__: True for base in each.__mro__} for name, each in errors.items()},
        "commands": {name: _options(command) for name, command in {"": app, **app.commands}.items()},
        "rules": dict.fromkeys(rule_book.reference(), True),
        "report": _json_fields(msgspec.inspect.type_info(report)),
    }


if __name__ == "__main__":
    print(json.dumps(contract(), indent=1))
