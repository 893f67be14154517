"""Repairs the module paths that ``torch.export`` records, which name the rows of the report."""

from __future__ import annotations

from torch.fx import GraphModule, Node

from torch_ethosu.passes.fx.nodes import modules_of


def _full_path(node: Node) -> str | None:
    """Returns the path of a node's module if the recorded one has lost its beginning."""
    paths = [path for path, _ in modules_of(node)]
    if len(paths) < 2:
        return None
    attributes = (str(x.target) for x in node.all_input_nodes if x.op == "get_attr")
    owners = [name.rpartition(".")[0] for name in attributes]
    if paths[-1] in owners:
        return None
    if owner := next((each for each in owners if each.endswith(f".{paths[-1]}")), None):
        return owner
    # With no weights to tell, a module that lies outside its caller is named after the caller.
    full = paths[0]
    for path in paths[1:]:
        full = path if not full or f"{path}.".startswith(f"{full}.") else f"{full}.{path}"
    return full if full != paths[-1] and "." not in paths[-1] and not owners else None


def restore_module_paths(module: GraphModule) -> None:
    """Adds the full path to each node for which export recorded only the end of it.

    That happens below a module whose ``forward`` was rebound, as Ultralytics' ``fuse()`` does:
    ``0.conv`` and ``1.conv`` both become ``conv``. Their weights keep the full path. The recorded
    path stays on the stack, so that selections by it still match.
    """
    for node in module.graph.nodes:
        if node.op == "call_function" and (path := _full_path(node)):
            kind = modules_of(node)[-1][1]
            node.meta["nn_module_stack"] = {**node.meta["nn_module_stack"], path: (path, kind)}
