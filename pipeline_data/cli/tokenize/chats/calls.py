"""Tools and their calls, brought to the form that chat templates take."""

from typing import Any

from ..converter import RecordError, parsed, shown


def read_tools(value: Any) -> list[Any] | None:
    tools = parsed(value) or []
    tools = [tools] if isinstance(tools, dict) else tools
    if not isinstance(tools, list):
        raise RecordError(f"'tools' is {shown(tools):.60}, not a list. Mend the record.")
    return [_wrapped(parsed(tool)) for tool in tools] or None


def read_calls(value: Any, name: str) -> list[Any]:
    """From one call or a list of them, or the JSON of either. `name` is the message's."""
    calls = parsed(value)
    calls = list(map(parsed, calls)) if isinstance(calls, list) else [calls]
    for call in calls:
        if not isinstance(function_of(call).get("name"), str):
            raise RecordError(
                f"{name} has the tool call {shown(call):.60}, not an object with a name and "
                "arguments. Mend the record."
            )
    return [_wrapped(_with_arguments(call)) for call in calls]


def function_of(entry: Any) -> dict[str, Any]:
    """What has the name, in a tool or a call."""
    inner = entry.get("function", entry) if isinstance(entry, dict) else None
    return inner if isinstance(inner, dict) else {}


def with_function(entry: dict[str, Any], **changes: Any) -> dict[str, Any]:
    if "function" in entry:
        return entry | {"function": entry["function"] | changes}
    return entry | changes


def _with_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Llama calls them parameters. A table leaves out what is empty."""
    function = function_of(call)
    if function.get("arguments") is not None:
        return call
    own = {key: value for key, value in function.items() if key != "parameters"}
    own["arguments"] = function.get("parameters") or {}
    return call | {"function": own} if "function" in call else own


def _wrapped(entry: Any) -> Any:
    is_bare = isinstance(entry, dict) and "function" not in entry and "name" in entry
    if not is_bare or entry.get("type", "function") != "function":
        return entry
    outer = {key: entry[key] for key in ["id"] if key in entry}
    inner = {key: value for key, value in entry.items() if key not in ("id", "type")}
    return {**outer, "type": "function", "function": inner}
