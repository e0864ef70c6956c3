"""Rewrites expressions into calls to `chain`, in their own order of evaluation.

`lazy` gives an expression that may evaluate to pending work. `careful` gives a real value, and lets
other work wait across the few things that are harmless. `plain` is for where nothing waits.
"""

import ast
import copy
from collections.abc import Collection
from typing import Any

from ridgeline._accelerate.chain import WAITING, Following
from ridgeline._accelerate.fusions import METHODS
from ridgeline._accelerate.stock import TENSOR_METHODS
from ridgeline._accelerate.symbols import AXIS_METHODS

RUNTIME = "_ridgeline_runtime"
BUILTINS = frozenset({"enumerate", "getattr", "hasattr", "isinstance", "len", "range", "zip"})
"""Those that the rewrite understands, unless the file has its own."""
_LOOKUPS = {"getattr": "attribute", "hasattr": "has_attribute"}
OWN_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.pattern)


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def names_in(node: ast.AST) -> list[str]:
    return [child.id for child in ast.walk(node) if isinstance(child, ast.Name)]


def from_runtime(name: str) -> ast.expr:
    return ast.Attribute(load(RUNTIME), name, ast.Load())


def _tuple(items: list[ast.expr]) -> ast.expr:
    return ast.Tuple(items, ast.Load())


def _is_unpacked(call: ast.Call) -> bool:
    starred = any(isinstance(argument, ast.Starred) for argument in call.args)
    return starred or any(keyword.arg is None for keyword in call.keywords)


def _root(node: ast.expr) -> str | None:
    """The variable in which a look-up starts."""
    match node:
        case (
            ast.Attribute(owner) | ast.Subscript(owner) | ast.Call(ast.Name("getattr"), [owner, *_])
        ):
            return _root(owner)
    return node.id if isinstance(node, ast.Name) else None


class Expressions:
    """For one method, whose first argument is `module`."""

    def __init__(
        self, file: str, module: str, variables: Collection[str], builtins: Collection[str]
    ) -> None:
        self.file, self.module, self.variables, self.builtins = file, module, variables, builtins
        self.holders: set[str] = set()
        """The variables that may hold pending work."""
        self.last_reads: Collection[str] = ()
        """Those whose value the present statement reads once, and for the last time."""
        self.only_added: Collection[ast.Name] = ()
        """The reads in the present statement whose value all its other readers only add."""
        self.written: Collection[str] = ()
        """The variables whose present value may later be written in place."""
        self.changed = False

    def runtime(self, name: str, where: Any, *arguments: ast.expr) -> ast.expr:
        place = ast.Constant(f"{self.file}:{where.lineno}")
        call = ast.Call(from_runtime(name), [load(WAITING), place, *arguments], [])
        return ast.copy_location(call, where)

    def flush(self, where: Any) -> ast.expr:
        """Its value is false."""
        return ast.BoolOp(ast.And(), [load(WAITING), self.runtime("flush", where)])

    def receiver(self, node: ast.expr) -> ast.expr | None:
        """If this calls a tensor's method that pending work may take in."""
        match node:
            case ast.Call(ast.Attribute(owner, name), _, []) if name in METHODS:
                return owner if not _is_unpacked(node) and self.is_lazy(owner) else None
        return None

    def link(self, node: ast.expr) -> tuple[ast.expr, ast.expr] | None:
        """The callee and the input, if this may be the call of a layer or an activation."""
        if not isinstance(node, ast.Call) or _is_unpacked(node) or self.receiver(node):
            return None
        match node:
            case ast.Call(ast.Attribute(input, name), [], []) if name in TENSOR_METHODS:
                method = ast.Subscript(
                    from_runtime("TENSOR_METHODS"), ast.Constant(name), ast.Load()
                )
                return (method, input) if self.is_lazy(input) else None
            case ast.Call(callee, [input], []) if _root(callee) in self.variables:
                return callee, input
            case ast.Call(callee, [input, *_]) if _root(callee) not in (None, *self.builtins):
                return (callee, input) if self.is_lazy(input) else None
        return None

    def is_lazy(self, node: ast.expr) -> bool:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            return self.is_lazy(node.left) or self.is_lazy(node.right)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            return self.is_lazy(node.left)
        if isinstance(node, ast.Name):
            return node.id in self.holders
        return bool(self.receiver(node) or self.link(node))

    def child_name(self, callee: ast.expr) -> str | None:
        match callee:
            case ast.Attribute(ast.Name(self.module), name):
                return name
        return None

    def may_be_child(self, callee: ast.expr) -> bool:
        return _root(callee) in self.variables

    def following(self, then: Following) -> list[ast.expr]:
        return [load(self.module) if then else ast.Constant(None), ast.Constant(then)]  # type: ignore[arg-type]

    def lazy(self, node: Any, then: Following = ()) -> ast.expr:
        if isinstance(node, ast.Name) and node.id in self.last_reads:
            return node
        if not self.is_lazy(node):
            return self.careful(node)
        if isinstance(node, ast.Name):
            return self.runtime("share", node, node, ast.Constant(node in self.only_added))
        self.changed = True
        if receiver := self.receiver(node):
            if node.func.attr in AXIS_METHODS and not then:  # nothing would be gained
                return self._call(copy.copy(node))
            value, name = self.lazy(receiver, then), ast.Constant(node.func.attr)
            arguments = _tuple([self.careful(argument) for argument in node.args])
            return self.runtime("call_method", node, value, name, arguments)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            return self.runtime(
                "multiply", node, self.lazy(node.left, then), self.careful(node.right)
            )
        if isinstance(node, ast.BinOp):
            terms = self.lazy(node.left, then), self.lazy(node.right)
            return self.runtime("add", node, *terms, ast.Constant(False))
        if len(node.args) > 1 or node.keywords:
            callee, input = self._callee(node.func), self.lazy(node.args[0])
            keys: list[Any] = [ast.Constant(keyword.arg) for keyword in node.keywords]
            keywords = ast.Dict(keys, [self.careful(keyword.value) for keyword in node.keywords])
            positional = _tuple([self.careful(argument) for argument in node.args[1:]])
            return self.runtime("call_with", node, callee, input, positional, keywords)

        # Calls on one line go in one step. The others keep their own lines in a traceback.
        callees, inner = [], node
        while (link := self.link(inner)) and inner.lineno == node.lineno:
            if len(inner.args) > 1 or inner.keywords:
                break
            callees.append(link[0])
            inner = link[1]
        names = tuple(self.child_name(each) for each in callees[::-1] if self.may_be_child(each))
        found = [each if _root(each) == RUNTIME else self._callee(each) for each in callees]
        input = self.lazy(inner, names + then)
        function = "call_before_write" if getattr(inner, "id", None) in self.written else "call"
        return self.runtime(function, node, _tuple(found), input, *self.following(then))

    def careful(self, node: Any) -> ast.expr:
        if self.is_lazy(node):
            return self.runtime("settle", node, node if type(node) is ast.Name else self.lazy(node))
        new = copy.copy(node)
        match node:
            case ast.Name() | ast.Constant():
                pass
            # Python mangles a private name only where it stands as an attribute.
            case ast.Attribute(owner, name) if not name.startswith("__"):
                return self.runtime("attribute", node, self.careful(owner), ast.Constant(name))
            case ast.Tuple(items) | ast.List(items) if ast.Starred not in map(type, items):
                new.elts = [self.careful(item) for item in items]
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                new.left = left if isinstance(left, ast.Name) else self.careful(left)
            case ast.Compare(left, _, rest):
                new.left, new.comparators = self.operand(left), [self.operand(n) for n in rest]
            case ast.BinOp(left, _, right):
                new.left, new.right = self.operand(left), self.operand(right)
            case ast.UnaryOp(ast.USub(), ast.Constant()):
                pass
            case ast.UnaryOp(_, operand):
                new.operand = self.operand(operand)
            case ast.BoolOp(_, operands):
                new.values = [self.operand(operand) for operand in operands]
            case ast.IfExp(test, first, second):
                new.test = self.operand(test)
                new.body, new.orelse = self.careful(first), self.careful(second)
            case ast.Subscript(indexed, index):
                new.value, new.slice = self.operand(indexed, "INDEXED"), self.operand(index)
            case ast.Call() if not _is_unpacked(node):
                return self._call(new)
            case _:
                return self._after_flush(node)
        return new

    def operand(self, node: Any, harmless: str = "SETTINGS") -> Any:
        """A careful value for an operator, which would run the code of any other type."""
        new = copy.copy(node)
        match node:
            case None | ast.Constant():
                return node
            case ast.Tuple(items) | ast.List(items) if all(type(n) is ast.Constant for n in items):
                return node
            case ast.Tuple(items) if ast.Starred not in map(type, items):
                new.elts = [self.operand(item, harmless) for item in items]
            case ast.Slice():
                new.lower, new.upper, new.step = map(
                    self.operand, (node.lower, node.upper, node.step)
                )
            case ast.Compare() | ast.BoolOp() | ast.UnaryOp():
                return self.careful(node)  # its own operands have been checked
            case ast.JoinedStr(parts):
                new.values = [self.operand(part) for part in parts]
            case ast.FormattedValue(value, _, None):
                new.value = self.operand(value)
            case ast.FormattedValue():
                new.value = self._then_flush(self.careful(node.value), node)
                new.format_spec = self.plain(node.format_spec)
            case _:
                return self.runtime("expect", node, self.careful(node), from_runtime(harmless))
        return new

    def _after_flush(self, node: ast.expr) -> ast.expr:
        return ast.copy_location(ast.BoolOp(ast.Or(), [self.flush(node), self.plain(node)]), node)

    def _callee(self, node: ast.expr) -> ast.expr:
        new = self.careful(node)
        if isinstance(new, ast.Call) and getattr(new.func, "attr", None) == "attribute":
            new.func = from_runtime("method")
        return new

    def _call(self, call: ast.Call) -> ast.expr:
        """`call` is a copy."""
        name = getattr(call.func, "id", None)
        match name if name in self.builtins and not call.keywords else None, call.args:
            case "getattr" | "hasattr", [owner, key, *default]:
                operands = self.careful(owner), self.operand(key), *map(self.careful, default)
                return self.runtime(_LOOKUPS[str(name)], call, *operands)
            case "isinstance", arguments:
                call.args = list(map(self.careful, arguments))
            case "len", [value]:
                call.args = [self.operand(value, "INDEXED")]
            case "range", bounds:
                call.args = [self.operand(bound) for bound in bounds]
            case _ if call.args or call.keywords:
                # What waits is done after the last argument, so an earlier one may still be fused.
                call.func, call.args = self.careful(call.func), list(map(self.careful, call.args))
                call.keywords = [ast.keyword(k.arg, self.careful(k.value)) for k in call.keywords]
                if call.keywords:
                    call.keywords[-1].value = self._then_flush(call.keywords[-1].value, call)
                else:
                    call.args[-1] = self._then_flush(call.args[-1], call)
            case _ if isinstance(call.func, ast.Attribute):
                call.func = copy.copy(call.func)
                call.func.value = self._then_flush(self.careful(call.func.value), call)
            case _:
                return self._after_flush(call)
        return call

    def _then_flush(self, value: ast.expr, where: ast.expr) -> ast.expr:
        return self.runtime("expect", where, value, _tuple([]))

    def iterable(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Call(ast.Name("enumerate" | "zip" as name), items, []) if (
                name in self.builtins and not _is_unpacked(node)
            ):
                count = 1 if name == "enumerate" else len(items)
                arguments = [*map(self.iterable, items[:count]), *map(self.operand, items[count:])]
                return ast.copy_location(ast.Call(node.func, arguments, []), node)
        return self.runtime("iterate", node, self.careful(node))

    def plain(self, node: Any) -> Any:
        """A copy of a node, or of a list of them, in which each chain ends where it stands."""
        if isinstance(node, list):
            return [self.plain(item) for item in node]
        if not isinstance(node, ast.AST) or isinstance(node, OWN_SCOPES):
            return node
        if isinstance(node, ast.Name):
            is_read = isinstance(node.ctx, ast.Load) and node.id in self.holders
            return self.runtime("settle", node, node) if is_read else node
        if isinstance(node, ast.expr) and self._is_chain(node):
            last_reads, self.last_reads = self.last_reads, ()
            chain = self.runtime("leave", node, self.lazy(node))
            self.last_reads = last_reads
            return chain
        new = copy.copy(node)
        for field, value in ast.iter_fields(node):
            setattr(new, field, self.plain(value))
        return new

    def _is_chain(self, node: ast.expr) -> bool:
        """Whether it does something more with the result of a call."""
        if link := self.link(node):
            return self.is_lazy(link[1]) and not isinstance(link[1], ast.Name)
        terms = (node.left, node.right) if isinstance(node, ast.BinOp) else ()
        return self.is_lazy(node) and any(self.link(term) for term in terms)
