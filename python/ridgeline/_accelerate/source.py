"""Recompiles a method from its source."""

import ast
import functools
import inspect
import linecache
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn

from ridgeline._accelerate.chain import WAITING
from ridgeline._accelerate.expressions import BUILTINS, RUNTIME
from ridgeline._accelerate.locate import SEE_VARIABLES, compile_like, locate
from ridgeline._accelerate.rewrite import Rewriter
from ridgeline._accelerate.rules import Guard
from ridgeline._accelerate.stock import ObstacleError
from ridgeline._torch import internals
from ridgeline._torch.models import place_of

Change = Callable[[CodeType, Any, frozenset[str]], bool]
"""Edits a function's tree, and says whether there was anything to edit."""

TAKES_SUM = "_ridgeline_takes_sum"
_OURS = "_ridgeline_rewritten"
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def reachable_methods(kind: type) -> list[str]:
    """`forward`, and the methods that it may call on the same module."""
    names = ["forward"]
    for name in names:
        function = inspect.getattr_static(kind, name, None)
        if isinstance(function, FunctionType):
            code = getattr(inspect.unwrap(function), "__code__", function.__code__)
            names += [
                other
                for other in code.co_names
                if isinstance(inspect.getattr_static(kind, other, None), FunctionType)
                and not hasattr(nn.Module, other)
                and other not in names
            ]
    return names


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable has not been assigned
        return None


def wrappers(function: Any, name: str) -> list[FunctionType]:
    """The function, and what it wraps in turn, down to the one that was decorated."""
    if not isinstance(function, FunctionType) or internals.is_compiler_wrapper(function):
        raise ObstacleError("is not a plain Python function")
    inner = getattr(function, "__wrapped__", None)
    if inner is None and function.__name__ != name:  # a decorator without `functools.wraps`
        held = map(_contents, function.__closure__ or ())
        inner = next((f for f in held if isinstance(f, FunctionType) and f.__name__ == name), None)
    return [function, *(wrappers(inner, name) if inner is not None else ())]


def guards_for(method: FunctionType, name: str) -> list[Guard]:
    parts = ("__code__", "__defaults__", "__kwdefaults__")
    found = [(each, part, getattr(each, part)) for each in wrappers(method, name) for part in parts]
    return [(None, name, method), *found]


def recompile(method: FunctionType, name: str, runtime: object) -> FunctionType:
    """The method with fusion written in, inside copies of its decorators' wrappers."""
    *outer, function = wrappers(method, name)
    code = function.__code__
    shadowed = {*code.co_varnames, *code.co_cellvars, *code.co_freevars, *function.__globals__}
    itself = CellType()
    result = _changed(function, runtime, itself, _with_fusion, BUILTINS - shadowed)
    result.__kwdefaults__ = {**(function.__kwdefaults__ or {}), WAITING: None, TAKES_SUM: None}
    vars(result)["ridgeline_place"] = place_of(function)
    itself.cell_contents = result

    for wrapper in reversed(outer):
        cells = zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True)
        names = frozenset(name for name, cell in cells if _contents(cell) is function)
        try:
            result = _changed(wrapper, runtime, CellType(result), _calling_ours, names)
        except ObstacleError:
            where = place_of(wrapper)
            raise ObstacleError(f"has a decorator that cannot be followed ({where})") from None
        function = wrapper
    return result


def _changed(
    function: FunctionType, runtime: object, ours: CellType, change: Change, names: frozenset[str]
) -> FunctionType:
    code = function.__code__
    linecache.checkcache(code.co_filename)
    linecache.lazycache(code.co_filename, function.__globals__)
    compiled = _changed_code(code, code.co_filename, change, names)
    if isinstance(compiled, str):
        raise ObstacleError(compiled)
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    cells |= {RUNTIME: CellType(runtime), _OURS: ours}
    closure = tuple(cells[free] for free in compiled.co_freevars)
    result = FunctionType(compiled, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _with_fusion(code: CodeType, tree: ast.FunctionDef, builtins: frozenset[str]) -> bool:
    if code.co_argcount == 0:
        return False
    rewriter = Rewriter(code, tree, builtins)
    tree.body = [_prologue(tree), *rewriter.block(tree.body)]
    # Callers can see this argument, and so know that the input may be a pending sum.
    takes_sum = code.co_argcount > 1 and code.co_varnames[1] in rewriter.expressions.holders
    tree.args.kwonlyargs += [ast.arg(name) for name in (WAITING, *[TAKES_SUM] * takes_sum)]
    tree.args.kw_defaults += [None] * (1 + takes_sum)
    return rewriter.expressions.changed


def _calling_ours(code: CodeType, tree: ast.FunctionDef, names: frozenset[str]) -> bool:
    """Only a wrapper's calls of the function change. Any other use still gets the original."""
    callees = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    found = [each for each in callees if isinstance(each, ast.Name) and each.id in names]
    for callee in found:
        callee.id = _OURS
    return bool(found)


# Code holds no reference to a class, so this keeps none alive.
@functools.lru_cache(maxsize=1024)
def _changed_code(
    code: CodeType, file: str, change: Change, names: frozenset[str]
) -> CodeType | str:
    """The new code, or why there is none. Code objects compare equal whatever their files."""
    if code.co_flags & _SUSPENDS:
        return "is not a plain method"
    if SEE_VARIABLES.intersection(code.co_names):
        return "may inspect its own variables"
    path = locate(code)
    if isinstance(path, str):
        return path
    if not change(code, path[-1], names):
        return "does nothing with a layer's output that could be fused"
    return _build(code, path)


def _prologue(tree: ast.FunctionDef) -> ast.stmt:
    """For a decorator, which knows nothing of pending work, and must get a real result."""
    spec = tree.args
    args = [f"{argument.arg}," for argument in spec.posonlyargs + spec.args]
    args += [f"*{spec.vararg.arg}"] if spec.vararg else []
    kwargs = [f"{argument.arg!r}: {argument.arg}," for argument in spec.kwonlyargs]
    kwargs += [f"**{spec.kwarg.arg}"] if spec.kwarg else []
    call = f"{RUNTIME}.run({_OURS}, ({''.join(args)}), {{{''.join(kwargs)}}})"
    statement = ast.parse(f"if {WAITING} is None: return {call}").body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, tree.args.args[0] if tree.args.args else tree.args.posonlyargs[0])
    return statement


def _build(code: CodeType, path: list[Any]) -> CodeType:
    """Compiles the last of `path` with the original's free variables, file and line numbers."""
    *enclosing, tree = path
    free = [*code.co_freevars, RUNTIME, _OURS]
    # The scaffold is never run. Its arguments become free variables, and its class mangles names.
    owner = ["_", *(node.name for node in enclosing if isinstance(node, ast.ClassDef))][-1]
    body = "pass" if tree.name in free else f"global {tree.name}"
    scaffold: Any = ast.parse(f"class {owner}:\n def _({', '.join(free)}): {body}").body[0]
    scaffold.body[0].body.append(tree)
    compiled = compile_like([scaffold], code, tree)[0]
    return compiled.replace(co_name=code.co_name, co_qualname=code.co_qualname)
