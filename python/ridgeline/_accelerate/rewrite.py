"""Rewrites a function's statements so that local variables may hold pending norms.

The pass tracks which variables may be pending. Such a variable is handed on only where it is read
for the last time, and is settled before any other use of it, before any statement that is not
understood, and before the function ends. So a `Pending` never has two holders and never escapes.
"""

import ast
import dataclasses
from collections.abc import Iterable
from types import FunctionType

from ridgeline._accelerate.expressions import (
    INERT_BUILTINS,
    Callees,
    Expressions,
    held,
    names_in,
    runtime_call,
    settled,
    used_at,
)

_MODES = ("autocast", "enable_grad", "inference_mode", "no_grad", "record_function")


@dataclasses.dataclass
class _State:
    pending: set[str]
    bound: set[str]  # certainly assigned, so safe to mention
    in_loop: bool = False

    def fork(self) -> "_State":
        return _State(set(self.pending), set(self.bound), self.in_loop)


def _assign(name: str, value: ast.expr, where: ast.stmt) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), where)


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _only_sets_a_mode(item: ast.withitem) -> bool:
    """Any other context might swallow an exception, and with it the code that settles a norm."""
    function = getattr(item.context_expr, "func", None)
    return getattr(function, "attr", getattr(function, "id", None)) in _MODES


class Rewriter:
    """`leaving` is the obstacle to report for a returned norm; None returns it still pending."""

    def __init__(self, function: FunctionType, tree: ast.FunctionDef, leaving: str | None) -> None:
        code = function.__code__
        variables = {*code.co_varnames, *code.co_cellvars}
        shadowed = {*variables, *code.co_freevars, *function.__globals__}
        self.expressions = Expressions(variables, INERT_BUILTINS - shadowed)
        self.tree = tree
        self.leaving = leaving
        self.module = code.co_varnames[0]
        self.names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
        unbindable = {name.id for name in self.names if isinstance(name.ctx, ast.Del)}
        unbindable |= {
            n.name for n in ast.walk(tree) if isinstance(n, ast.ExceptHandler) and n.name
        }
        # A closure could read its variables at any time.
        self.eligible = variables - set(code.co_cellvars) - unbindable - {self.module}

    def body(self) -> list[ast.stmt]:
        arguments = {node.arg for node in ast.walk(self.tree.args) if isinstance(node, ast.arg)}
        state = _State(set(), arguments)
        return self._closed_block(self.tree.body, state, keep=set())

    def _block(self, statements: list[ast.stmt], state: _State) -> list[ast.stmt]:
        return [new for statement in statements for new in self._statement(statement, state)]

    def _closed_block(self, body: list[ast.stmt], state: _State, keep: set[str]) -> list[ast.stmt]:
        return self._block(body, state) + self._hold(state.pending - keep, None, body[-1], state)

    def _statement(self, node: ast.stmt, state: _State) -> list[ast.stmt]:
        match node:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ) if name in self.eligible:
                return self._assignment(node, name, value, state)
            case ast.AugAssign(target=ast.Name(id=name), op=ast.Add(), value=value) if (
                name in state.pending and name not in names_in(value)
            ):
                return self._add_in_place(node, name, value, state)
            case ast.Return(value=ast.expr() as value):
                return self._return(node, value, state)
            case ast.If():
                return self._branch(node, state)
            case ast.For(orelse=[]) | ast.While(orelse=[]):
                return self._loop(node, state)
            case ast.With() if all(_only_sets_a_mode(item) for item in node.items):
                return self._with(node, state)
            case ast.Pass():
                return [node]
        before = self._hold(state.pending, None, node, state)
        if isinstance(node, ast.Assign):
            stored = [n for n in ast.walk(ast.Tuple(node.targets)) if isinstance(n, ast.Name)]
            state.bound |= {name.id for name in stored if isinstance(name.ctx, ast.Store)}
        return [*before, self.expressions.eager(node)]

    def _hold(
        self, names: Iterable[str], callees: Callees, where: ast.stmt, state: _State
    ) -> list[ast.stmt]:
        """Prepares `names` for `callees` to run. None settles them."""
        names = sorted(names)
        if callees is not None:
            return [
                _assign(name, held(_load(name), callees, where.lineno), where)
                for name in names
                if callees
            ]
        state.pending = state.pending - set(names)
        mentioned = names_in(where)
        return [
            _assign(name, settled(_load(name), used_at(where.lineno)), where)
            if name in mentioned
            else _assign(name, held(_load(name), None, where.lineno), where)
            for name in names
        ]

    def _is_read_after(self, name: str, node: ast.stmt, state: _State) -> bool:
        end = (node.end_lineno, node.end_col_offset)
        return state.in_loop or any(
            other.id == name and (other.lineno, other.col_offset) >= end for other in self.names
        )

    def _evaluate(
        self, node: ast.stmt, value: ast.expr, ending: set[str], state: _State
    ) -> tuple[list[ast.stmt], ast.expr | None, set[str]]:
        """What to run first, `value` in lazy form if it has one, and the variables it consumes.

        The values of the variables in `ending` do not outlive the statement.
        """
        uses = names_in(value)
        takeable = {
            name
            for name in state.pending
            if uses.count(name) == 1
            and (name in ending or not self._is_read_after(name, node, state))
        }
        taken: dict[str, Callees] = {}
        lazy = self.expressions.lazy(value, takeable, taken, [])

        others = state.pending - set(taken)
        before = self._hold(others & {*uses, *ending}, None, node, state)
        before += self._hold(
            state.pending - set(taken), self.expressions.callees(value), node, state
        )
        for name, callees in taken.items():
            before += self._hold([name], callees, node, state)
        state.pending -= set(taken)
        return before, lazy, set(taken)

    def _assignment(
        self, node: ast.stmt, name: str, value: ast.expr, state: _State
    ) -> list[ast.stmt]:
        before, lazy, taken = self._evaluate(node, value, {name}, state)
        state.bound.add(name)
        if lazy is not None:
            state.pending.add(name)
        spent = [_assign(other, ast.Constant(None), node) for other in sorted(taken - {name})]
        return [*before, _assign(name, lazy or self.expressions.eager(value), node), *spent]

    def _add_in_place(
        self, node: ast.stmt, name: str, value: ast.expr, state: _State
    ) -> list[ast.stmt]:
        # If `name` holds a real tensor, this writes to what the others may be waiting to read.
        before = self._hold(state.pending - {name}, None, node, state)
        left = held(_load(name), self.expressions.callees(value), node.lineno)
        total = runtime_call("add_in_place", left, self.expressions.eager(value))
        return [*before, _assign(name, total, node)]

    def _return(self, node: ast.stmt, value: ast.expr, state: _State) -> list[ast.stmt]:
        before, lazy, _ = self._evaluate(node, value, set(state.pending), state)
        if lazy is not None and self.leaving is not None:
            lazy = settled(lazy, self.leaving)
        state.bound = set(self.eligible)  # nothing follows, so this path constrains no other
        return [*before, ast.copy_location(ast.Return(lazy or self.expressions.eager(value)), node)]

    def _branch(self, node: ast.If, state: _State) -> list[ast.stmt]:
        inert = self.expressions.is_inert(node.test)
        needed = state.pending & set(names_in(node.test)) if inert else state.pending
        before = self._hold(needed, None, node, state)

        paths = [state.fork(), state.fork()]
        blocks = [self._block(node.body, paths[0]), self._block(node.orelse, paths[1])]
        state.bound = paths[0].bound & paths[1].bound
        for block, path in zip(blocks, paths, strict=True):
            block += self._hold(path.pending - state.bound, None, node, path)
        state.pending = paths[0].pending | paths[1].pending
        rewritten = ast.If(self.expressions.eager(node.test), blocks[0], blocks[1])
        return [*before, ast.copy_location(rewritten, node)]

    def _with(self, node: ast.With, state: _State) -> list[ast.stmt]:
        before = self._hold(state.pending, None, node, state)
        outside = self.leaving
        self.leaving = outside or f"its output leaves the block at line {node.lineno}"
        body = self._closed_block(node.body, state, keep=set())
        self.leaving = outside
        return [*before, ast.copy_location(ast.With(node.items, body), node)]

    def _loop(self, node: ast.For | ast.While, state: _State) -> list[ast.stmt]:
        # A norm may stay pending between rounds only where iterating runs none of the model's code.
        carried: set[str] = set()
        if (
            isinstance(node, ast.For)
            and self.expressions.is_inert(node.iter)
            and set(names_in(node.iter)) <= {self.module, *self.expressions.builtins}
        ):
            assigned = {
                target.id
                for child in ast.walk(node)
                if isinstance(child, ast.Assign)
                for target in child.targets
                if isinstance(target, ast.Name)
            }
            carried = assigned & state.bound & self.eligible - set(names_in(node.target))

        before = self._hold(state.pending - carried, None, node, state)
        body = self._closed_block(node.body, _State(set(carried), set(state.bound), True), carried)
        state.pending = carried
        rewritten: ast.stmt
        if isinstance(node, ast.For):
            rewritten = ast.For(node.target, node.iter, body, [])
        else:
            rewritten = ast.While(node.test, body, [])
        return [*before, ast.copy_location(rewritten, node)]
