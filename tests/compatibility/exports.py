"""Lists what the public modules of a source tree define, without importing them."""

import ast

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def public_exports(source):
    """By module: `Name`, `Class.member`, and `function(parameters)`."""
    files = [source / "agent/client.py", *sorted(source.glob("agent/wire/*.py")), *sorted(source.glob("probes/*.py"))]
    return {
        ".".join(file.relative_to(source).with_suffix("").parts): list(_definitions(ast.parse(file.read_text())))
        for file in files
        if file.name != "__init__.py"
    }


def _definitions(parent, prefix=""):
    for node in parent.body:
        name = _defined_name(node)
        if not name or name == "model_config" or (name.startswith("_") and name != "__init__"):
            continue
        if isinstance(node, _FUNCTIONS) and "property" not in map(ast.unparse, node.decorator_list):
            yield f"{prefix}{name}({', '.join(one.arg for one in node.args.args + node.args.kwonlyargs)})"
        else:
            yield prefix + name
        if isinstance(node, ast.ClassDef):
            yield from _definitions(node, f"{name}.")


def _defined_name(node):
    if isinstance(node, ast.Assign):
        return node.targets[0].id
    if isinstance(node, ast.AnnAssign):
        return node.target.id
    return node.name if isinstance(node, (ast.ClassDef, *_FUNCTIONS)) else None
