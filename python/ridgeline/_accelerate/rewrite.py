"""Rewrites a method's statements so that its local variables may hold pending work.

A variable hands that work on only where it is read for the last time, and anywhere else it is
settled. All that waits is done before a statement that is not understood.
"""

import ast
from collections.abc import Collection, Iterator
from types import CodeType
from typing import Any

from ridgeline._accelerate.chain import WAITING, Following
from ridgeline._accelerate.expressions import OWN_SCOPES, Expressions, load, names_in

_MODES = ("autocast", "enable_grad", "inference_mode", "no_grad", "record_function")
_HANDLES_ERRORS = (ast.Try, ast.TryStar, ast.ExceptHandler, ast.With)
_LOOK_AHEAD = 4


def _assign(name: str, value: ast.expr, where: ast.stmt) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), where)


def _assignment(node: ast.AST) -> tuple[str, ast.expr] | None:
    match node:
        case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
            ast.Name(name), _, ast.expr() as value
        ):
            return name, value
    return None


def _written_in_place(node: ast.AST) -> str | None:
    match node:
        case ast.AugAssign(ast.Name(name)) | ast.Subscript(ast.Name(name), _, ast.Store()):
            return name
        case ast.Call(ast.Attribute(ast.Name(name), method)) if method.endswith("_"):
            return name
    return None


def _start(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _end(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset


def _walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    if not isinstance(node, OWN_SCOPES):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _walk_scope(child)


def _has_chain(node: ast.stmt) -> bool:
    return any(getattr(child, "attr", None) == "leave" for child in _walk_scope(node))


def _only_sets_a_mode(item: ast.withitem) -> bool:
    """Any other context might swallow an exception, and go on with a variable that is spent."""
    function = getattr(item.context_expr, "func", None)
    return getattr(function, "attr", getattr(function, "id", None)) in _MODES


class Rewriter:
    def __init__(self, code: CodeType, tree: ast.FunctionDef, builtins: Collection[str]) -> None:
        variables = {*code.co_varnames, *code.co_cellvars}
        self.expressions = Expressions(code.co_filename, code.co_varnames[0], variables, builtins)
        nodes = [node for statement in tree.body for node in ast.walk(statement)]
        self.names = [node for node in nodes if isinstance(node, ast.Name)]
        self.statements = sorted((n for n in nodes if isinstance(n, ast.stmt)), key=_start)
        self.in_loop = self.in_with = False
        sums = [n for n in nodes if isinstance(n, ast.BinOp) and isinstance(n.op, ast.Add)]
        self.terms = {term for each in sums for term in (each.left, each.right)}
        self.writes = [(name, node) for node in nodes if (name := _written_in_place(node))]

        # A closure could read its variables at any time.
        hidden = {name for n in nodes if isinstance(n, OWN_SCOPES) for name in names_in(n)}
        eligible = variables - hidden - {*code.co_cellvars, code.co_varnames[0]}
        assignments = [found for node in nodes if (found := _assignment(node))]
        self.aliases = [(name, n.id) for name, n in assignments if isinstance(n, ast.Name)]
        holders, is_lazy = self.expressions.holders, self.expressions.is_lazy
        while more := {name for name, value in assignments if is_lazy(value)} & eligible - holders:
            holders |= more

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        return [new for statement in statements for new in self._statement(statement)]

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        rewrite = self.expressions
        rewrite.last_reads = ()
        rewrite.only_added, rewrite.written = self._only_added(node), self._written(node)
        if (assignment := _assignment(node)) is not None:
            name, value = assignment
            self._find_last_reads(node, value, [name])
            if name not in rewrite.holders:
                return [_assign(name, rewrite.careful(value), node)]
            return [_assign(name, rewrite.lazy(value, self._following(name, node)), node)]

        new: ast.stmt
        match node:
            case ast.AugAssign(ast.Name(name), ast.Add(), value) if (
                name in rewrite.holders and name not in names_in(value)
            ):
                self._find_last_reads(node, value, [])
                terms = load(name), rewrite.lazy(value), ast.Constant(True)
                new = _assign(name, rewrite.runtime("add", node, *terms), node)
            case ast.Assign(
                [ast.Subscript(ast.Name() as items, ast.Name() | ast.Constant() as index)],
                ast.Name(),
            ):
                return self._store(node, items, index)
            case ast.AugAssign(
                ast.Subscript(ast.Name() as items, ast.Name() | ast.Constant() as index),
                _,
                ast.Constant(),
            ):
                return self._store(node, items, index)
            case ast.Return(
                ast.Call(
                    ast.Attribute(ast.Call(ast.Name("super"), [], []), "forward") as method,
                    [input],
                    [],
                )
            ) if not self.in_with and not isinstance(input, ast.Starred):
                rewrite.changed = True
                new = ast.Return(
                    rewrite.runtime(
                        "call_base", node, rewrite.careful(method), rewrite.careful(input)
                    )
                )
            case ast.Assign(targets, value):
                self._find_last_reads(node, value, [])
                value = rewrite.runtime("leave", node, rewrite.lazy(value))
                new = ast.Assign(rewrite.plain(targets), value)
            case ast.Return(ast.expr() as value):
                self._find_last_reads(node, value, rewrite.holders)
                value = rewrite.lazy(value)
                new = ast.Return(rewrite.runtime("leave", node, value) if self.in_with else value)
            case ast.If(test, body, orelse):
                new = ast.If(rewrite.operand(test), self.block(body), self.block(orelse))
            case ast.For() | ast.While():
                return self._loop(node)
            case ast.With(items, body) if all(map(_only_sets_a_mode, items)):
                items = rewrite.plain(items)
                outer, self.in_with = self.in_with, True
                new = ast.With(items, [*self.block(body), self._flush(body[-1])])
                self.in_with = outer
                return [self._flush(node), ast.copy_location(new, node)]
            case ast.Pass() | ast.Expr(ast.Constant()) | ast.Global() | ast.Nonlocal():
                return [node]
            case _:
                return self._opaque(node)
        return [ast.copy_location(new, node)]

    def _store(self, node: ast.stmt, items: ast.expr, index: ast.expr) -> list[ast.stmt]:
        """Filling a list, as a video model does its cache, lets work wait."""
        rewrite, adds = self.expressions, ast.Constant(isinstance(node, ast.AugAssign))
        check = rewrite.runtime("before_store", node, items, index, adds)
        guarded = ast.Expr(ast.BoolOp(ast.And(), [load(WAITING), check]))
        return [ast.copy_location(guarded, node), rewrite.plain(node)]

    def _flush(self, where: ast.stmt) -> ast.stmt:
        return ast.copy_location(ast.Expr(self.expressions.flush(where)), where)

    def _opaque(self, node: ast.stmt) -> list[ast.stmt]:
        new = self.expressions.plain(node)
        for parent in list(_walk_scope(new)):
            for field in ("body", "orelse", "finalbody"):
                if not isinstance(block := getattr(parent, field, None), list):
                    continue
                block = [n for each in block for n in self._settled_first(each)]
                # A chain that raises leaves work pending, which a handler could tell.
                if isinstance(parent, _HANDLES_ERRORS) and any(map(_has_chain, block)):
                    block = [ast.copy_location(ast.Try(block, [], [], [self._flush(node)]), node)]
                setattr(parent, field, block)
        return [self._flush(node), *self._settled_first(new)]

    def _settled_first(self, node: ast.stmt) -> list[ast.stmt]:
        """`x *= 2` reads a variable where no call can stand."""
        match node:
            case ast.AugAssign(ast.Name(name)) if name in self.expressions.holders:
                return [
                    _assign(name, self.expressions.runtime("settle", node, load(name)), node),
                    node,
                ]
        return [node]

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        rewrite = self.expressions
        match node:
            case ast.For(
                ast.Name(layer),
                layers,
                [ast.Assign([ast.Name(name)], ast.Call(ast.Name(callee), [ast.Name(input)], []))],
                [],
            ) if (
                (callee, input) == (layer, name)
                and name in rewrite.holders
                and name not in names_in(layers)
                and [other.id for other in self.names].count(layer) == 2
            ):
                rewrite.changed = True
                following = rewrite.following(self._following(name, node))
                arguments = rewrite.careful(layers), load(name), *following
                return [_assign(name, rewrite.runtime("call_each", node.body[0], *arguments), node)]
            case ast.For(target) if any(
                isinstance(n, (ast.Attribute, ast.Subscript)) for n in ast.walk(target)
            ):
                return self._opaque(node)

        head = (
            rewrite.iterable(node.iter) if isinstance(node, ast.For) else rewrite.operand(node.test)
        )
        outer, self.in_loop = self.in_loop, True
        body = self.block(node.body)
        self.in_loop = outer
        new: ast.stmt
        if isinstance(node, ast.For):
            new = ast.For(node.target, head, body, self.block(node.orelse))
        else:
            new = ast.While(head, body, self.block(node.orelse))
        return [ast.copy_location(new, node)]

    def _find_last_reads(self, node: ast.stmt, value: ast.expr, ending: Collection[str]) -> None:
        """The values of the variables in `ending` do not outlive the statement."""
        later = {name.id for name in self.names if _start(name) >= _end(node)}
        targets = [name for target in getattr(node, "targets", ()) for name in names_in(target)]
        reads = names_in(value)
        self.expressions.last_reads = {
            name
            for name in self.expressions.holders.intersection(reads)
            if reads.count(name) == 1
            and (name in ending or not (self.in_loop or name in later or name in targets))
        }

    def _only_added(self, node: ast.stmt) -> list[ast.Name]:
        loads = [name for name in self.names if isinstance(name.ctx, ast.Load)]
        exposed = [name for name in loads if name not in self.terms]
        exposed += [name for name in self.names if name.id in self._written(node)]
        target, value = _assignment(node) or (None, None)
        if isinstance(value, ast.Name):  # the variable's own later reads answer for themselves
            return [] if any(name.id == target for name in exposed) else [value]

        def may_see(other: ast.Name, read: ast.Name) -> bool:
            is_later = self.in_loop or _start(other) >= _end(node)
            is_beside = _start(node) <= _start(other) < _end(node)
            return (
                other.id == read.id
                and other is not read
                and (is_beside or (is_later and read.id != target))
            )

        own = [name for name in loads if _start(node) <= _start(name) < _end(node)]
        return [
            read
            for read in own
            if read in self.terms or not any(may_see(other, read) for other in exposed)
        ]

    def _written(self, node: ast.stmt) -> set[str]:
        later = {name for name, at in self.writes if self.in_loop or _end(at) >= _end(node)}
        rebound = (_assignment(node) or (None,))[0]
        return later - {rebound} | {original for alias, original in self.aliases if alias in later}

    def _following(self, name: str, node: ast.stmt) -> Following:
        """The layers that the next statements pass this variable to, whichever branches run."""
        rewrite, found = self.expressions, []
        for later in self.statements:
            value: Any = getattr(later, "value", None)
            if _start(later) < _end(node) or value is None or name not in names_in(value):
                continue
            callees: list[ast.expr] = []
            while rewrite.is_lazy(value) and not isinstance(value, ast.Name):
                link = rewrite.link(value)
                callees += link[:1] if link else ()
                value = link[1] if link else rewrite.receiver(value) or value.left
            if getattr(value, "id", None) != name or not all(map(rewrite.may_be_child, callees)):
                break
            found += [rewrite.child_name(callee) for callee in reversed(callees)]
            name = (_assignment(later) or (name,))[0]
            if len(found) >= _LOOK_AHEAD:
                break
        # A loop's next round may well start with a norm.
        return tuple(found) if found or not self.in_loop else (None,)
