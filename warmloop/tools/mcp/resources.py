"""A server's resources, as two more of its tools. Each maps to a request, and its answer to a tool's result."""

from collections.abc import Container

from warmloop.conversation.encoding import Json, to_text

LIST, TEMPLATES, READ = "resources/list", "resources/templates/list", "resources/read"

_READ_ONLY = {"readOnlyHint": True}
_TOOLS: dict[str, Json] = {
    LIST: {
        "name": "list_resources",
        "description": "List this server's resources (files, documents, records) by URI, and its URI templates.",
        "inputSchema": {
            "type": "object",
            "properties": {"cursor": {"type": "string", "description": "The nextCursor of the page before."}},
        },
        "annotations": _READ_ONLY,
    },
    READ: {
        "name": "read_resource",
        "description": "Read one of this server's resources by URI: from its list, a template or a resource link.",
        "inputSchema": {"type": "object", "properties": {"uri": {"type": "string"}}, "required": ["uri"]},
        "annotations": _READ_ONLY,
    },
}
_SHOWN = ("uri", "uriTemplate", "name", "title", "description", "mimeType", "size")


def tools_beside(taken: Container[str]) -> dict[str, Json]:
    """The definitions, by method. A tool of the server's own keeps its name."""
    return {
        method: tool | {"name": f"mcp_{tool['name']}"} if tool["name"] in taken else tool
        for method, tool in _TOOLS.items()
    }


def entries_in(page: Json) -> list[Json]:
    """The resources or templates on a page of either list."""
    entries = page.get("resources") or page.get("resourceTemplates")
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []


def list_result(page: Json, templates: list[Json]) -> Json:
    entries = (*entries_in(page), *templates)
    lines = [to_text({key: entry[key] for key in _SHOWN if entry.get(key) is not None}) for entry in entries]
    if page.get("nextCursor") is not None:
        lines.append(to_text({"nextCursor": page["nextCursor"]}))
    return {"content": [{"type": "text", "text": "\n".join(lines) or "It lists no resources."}]}


def read_result(answer: Json) -> Json:
    contents = answer.get("contents") or []
    contents = contents if isinstance(contents, list) else [contents]
    return {"content": [{"type": "resource", "resource": each} for each in contents]}


def has_links(result: Json) -> bool:
    content = result.get("content")
    return isinstance(content, list) and any(isinstance(b, dict) and b.get("type") == "resource_link" for b in content)
