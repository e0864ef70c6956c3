"""Rewrites chains such as `act(norm(conv(x)) + y)` into calls to `pending`.

A *lazy* expression may evaluate to a pending layer. An *inert* one only looks things up, so it may
be evaluated early or twice.
"""

import ast
import copy
from collections.abc import Collection
from typing import Any

from ridgeline._accelerate.activations import METHODS

RUNTIME = "_ridgeline_runtime"
INERT_BUILTINS = frozenset({"enumerate", "getattr", "hasattr", "isinstance", "len", "range", "zip"})

_INERT_NODES = (
    *(ast.Name, ast.Constant, ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.keyword),
    *(
        ast.BoolOp,
        ast.BinOp,
        ast.UnaryOp,
        ast.Compare,
        ast.IfExp,
        ast.JoinedStr,
        ast.FormattedValue,
    ),
    *(ast.boolop, ast.operator, ast.unaryop, ast.cmpop, ast.expr_context),
)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)

Callees = list[ast.expr] | None
"""All that an expression calls, or None if it may do more than call them."""


def runtime_call(name: str, *args: ast.expr, keywords: Collection[ast.keyword] = ()) -> ast.Call:
    function = ast.Attribute(ast.Name(RUNTIME, ast.Load()), name, ast.Load())
    return ast.Call(function, list(args), list(keywords))


def settled(node: ast.expr, obstacle: str) -> ast.expr:
    return runtime_call("settle", node, ast.Constant(obstacle))


def used_at(line: int) -> str:
    return f"line {line} needs its output as it is"


def held(node: ast.expr, callees: Callees, line: int) -> ast.expr:
    obstacle = f"line {line} runs other code before its output is used"
    if callees is None:
        return settled(node, obstacle)
    if not callees:
        return node
    return runtime_call("hold", node, ast.Constant(obstacle), *copy.deepcopy(callees))


def names_in(node: ast.AST) -> list[str]:
    return [child.id for child in ast.walk(node) if isinstance(child, ast.Name)]


def _joined(first: Callees, second: Callees) -> Callees:
    return None if first is None or second is None else first + second


def _activation_method(node: ast.expr) -> ast.Attribute | None:
    match node:
        case ast.Call(func=ast.Attribute() as method, args=[], keywords=[]):
            return method if method.attr in METHODS else None
    return None


class Expressions:
    """For one function. `variables` are its local names, and `builtins` the inert ones it sees."""

    def __init__(self, variables: Collection[str], builtins: Collection[str]) -> None:
        self.variables = variables
        self.builtins = builtins
        self.changed = False

    def is_inert(self, node: ast.AST) -> bool:
        return all(
            isinstance(child, _INERT_NODES)
            or (isinstance(child, ast.Call) and getattr(child.func, "id", None) in self.builtins)
            for child in ast.walk(node)
        )

    def callees(self, node: ast.expr) -> Callees:
        if self.is_inert(node):
            return []
        if isinstance(node, ast.BinOp):
            return _joined(self.callees(node.left), self.callees(node.right))
        if isinstance(node, ast.Subscript) and self.is_inert(node.slice):
            return self.callees(node.value)
        if isinstance(node, ast.Call) and self._is_link(node):
            return _joined(self.callees(node.args[0]), [node.func])
        return None

    def lazy(
        self, node: ast.expr, takeable: Collection[str], taken: dict[str, Callees], before: Callees
    ) -> ast.expr | None:
        """The lazy form of `node`, or None if it has none.

        It may consume the pending variables in `takeable`. Those it does are put in `taken`, each
        with what runs before it is read; `before` is what runs before `node`.
        """
        result: ast.expr | None = None
        if isinstance(node, ast.Name) and node.id in takeable:
            taken[node.id] = before
            return node
        if isinstance(node, ast.Call) and self._is_link(node):
            first = self.lazy(node.args[0], takeable, taken, before)
            if first is not None or self._may_be_norm(node):
                arguments = (first or self.eager(node.args[0]), *node.args[1:])
                name = "call" if len(arguments) == 1 and not node.keywords else "call_with"
                result = runtime_call(name, node.func, *arguments, keywords=node.keywords)
        elif method := _activation_method(node):
            if (first := self.lazy(method.value, takeable, taken, before)) is not None:
                result = runtime_call("call_method", first, ast.Constant(method.attr))
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            left = self.lazy(node.left, takeable, taken, before)
            right = self.lazy(node.right, takeable, taken, _joined(before, self.callees(node.left)))
            if left is not None:
                left = held(left, self.callees(node.right), node.lineno)
            if left is not None or right is not None:
                terms = (left or self.eager(node.left), right or self.eager(node.right))
                result = runtime_call("add", *terms)
        if result is None:
            return None
        self.changed = True
        return ast.copy_location(result, node)

    def eager(self, node: Any) -> Any:
        """A copy of a node, or of a list of them, in which each chain settles where it stands."""
        if isinstance(node, list):
            return [self.eager(item) for item in node]
        if not isinstance(node, ast.AST) or isinstance(node, _SCOPES):
            return node
        if isinstance(node, ast.expr) and self._is_chain(node):
            chain = self.lazy(node, (), {}, [])
            if chain is not None:
                return ast.copy_location(settled(chain, used_at(node.lineno)), node)
        result = copy.copy(node)
        for field, value in ast.iter_fields(node):
            setattr(result, field, self.eager(value))
        return result

    def _is_link(self, call: ast.Call) -> bool:
        """Whether only the first argument does any work."""
        return (
            bool(call.args)
            and not isinstance(call.args[0], ast.Starred)
            and all(self.is_inert(part) for part in (call.func, *call.args[1:], *call.keywords))
        )

    def _is_chain(self, node: ast.expr) -> bool:
        """Whether `node` does something more with the result of a call."""
        if isinstance(node, ast.Call) and not _activation_method(node):
            return bool(node.args) and not self.is_inert(node.args[0])
        return isinstance(node, (ast.Call, ast.BinOp))

    def _may_be_norm(self, call: ast.Call) -> bool:
        root = call.func
        while isinstance(root, (ast.Attribute, ast.Subscript)):
            root = root.value
        local = isinstance(root, ast.Name) and root.id in self.variables
        return local and len(call.args) == 1 and not call.keywords
