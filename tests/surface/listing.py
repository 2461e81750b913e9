"""Lists the public interface, a line for each thing that a user's program can name."""

import asyncio
import inspect
import re
from pathlib import Path

import typer

import orchestrator
from orchestrator import Orchestrator, http, mcp, testing
from orchestrator.cli.main import cli_for
from orchestrator.saga.step import ActionOptions, AllStepOptions, CompensationOptions
from orchestrator.worker.settings import WorkOptions

PINNED = Path(__file__).with_name("pinned.txt")
# Users get all other classes from the application, so those constructors are private.
BUILT = {"Breaker", "Fact", "Orchestrator", "Queue", "Retention", "Retry", "Saga", "Trigger", "View"}
# What `**options` stands for.
KEYWORDS = {
    "Saga.step": AllStepOptions,
    "Saga.on_end": ActionOptions,
    "Step.compensate": CompensationOptions,
    "Orchestrator.work": WorkOptions,
}


def lines():
    api = http.create_app(Orchestrator()).openapi()
    return [*python(), *commands(typer.main.get_command(cli_for()), "orchestrator"), *routes(api), *tools()]


def python():
    for module in (orchestrator, testing, http, mcp):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            yield from members(thing, path) if inspect.isclass(thing) else [path + signature(thing)]
    for method, keywords in KEYWORDS.items():
        yield f"keywords of {method}: {', '.join(sorted(keywords.__optional_keys__))}"


def members(cls, path):
    ours = [each for each in cls.__mro__ if each.__module__.startswith("orchestrator.")]
    is_built = cls.__name__ in BUILT or (issubclass(cls, Exception) and "__init__" in vars(cls))
    bases = f" < {cls.__base__.__name__}" if issubclass(cls, Exception) else ""
    yield path + (signature(cls.__init__) if is_built else "") + bases
    found = {name: value for each in reversed(ours) for name, value in vars(each).items() if name[0] != "_"}
    methods = {name: value for name, value in found.items() if inspect.isfunction(value)}
    attributes = {*found, *(name for each in ours for name in inspect.get_annotations(each))} - {*methods}
    for each in ours:
        attributes |= set(re.findall(r"^ +self\.(\w+)(?:: .+?)? = ", inspect.getsource(each), re.MULTILINE))
    if public := sorted(name for name in attributes if name[0] != "_"):
        yield f"{path} has {', '.join(public)}"
    for name, method in sorted(methods.items()):
        yield f"{path}.{name}{signature(method)}"


def signature(function):
    """Without types, which each Python prints in its own way. `typed_program.py` holds those."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare)) + (" async" if inspect.iscoroutinefunction(function) else "")


def commands(command, path):
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        words = (
            each.opts[0] if each.param_type_name == "option" else each.metavar
            for each in inner.params
            if not each.hidden
        )
        yield " ".join([path, name, *words])
        yield from commands(inner, f"{path} {name}")


def routes(api):
    for path, methods in sorted(api["paths"].items()):
        for method, route in sorted(methods.items()):
            given = sorted(each["name"] for each in route.get("parameters", ()) if each["in"] != "path")
            yield " ".join([method.upper(), path, *given, "->", min(route["responses"])])
    for name, schema in sorted(api["components"]["schemas"].items()):
        yield f"JSON {name} has {', '.join(sorted(schema.get('properties', ())))}"


def tools():
    for tool in asyncio.run(mcp.create_server(Orchestrator()).list_tools()):
        yield f"MCP {tool.name}({', '.join(tool.input_schema['properties'])})"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in lines()), encoding="utf-8")
