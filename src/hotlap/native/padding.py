"""Skipping the rows that no output depends on: padding, and all but the first token of a classifier's last layer.

It works back from the outputs. A row of padding is needed by nothing if every mask hides it and every sum gives it no
weight. That holds only while the row is finite, since 0 times NaN is NaN. So padding is skipped only where the graph
cannot make a NaN of its own, and float inputs are checked as the call runs.
"""

import functools
import math
from enum import IntEnum

import numpy as np

from hotlap.native.expressions import REDUCTIONS, Expression, Formula, Step, number, of_two, part_of
from hotlap.native.kernels.attention import Attention
from hotlap.native.kernels.launch import Operation, Tokens
from hotlap.native.kernels.lookup import ListTokens, Lookup
from hotlap.native.kernels.maps import Map
from hotlap.native.kernels.products import Product
from hotlap.native.kernels.recurrent import Recurrence
from hotlap.native.kernels.rounding import RoundRows
from hotlap.native.trace import Trace
from hotlap.native.views import Buffer, View

_VISIBLE, _HIDDEN, _HIDDEN_FROM_ANY_SCORE = -100.0, -1e4, -1e37
"""Beside a key whose mask is over the first, one whose mask is at most another has a weight of exactly 0.

Older models hide a key by adding only -10,000. That counts where every score comes from a table's rows alone, since
nothing that a caller sends can then make scores much larger than those that were checked.
"""
_ORDINARY = 1e12
"""Numbers below this have products and sums that are far from overflowing."""
_ENDLESS = 1e9  # as a length
_FLOAT, _ONE = "float32", np.ones(1, np.float32)


class Need(IntEnum):
    FIRST_TOKEN = 1
    REAL_TOKENS = 2
    ALL = 3


def skip_padding(trace: Trace, outputs: list[View]) -> None:
    """Tell the trace's operations which rows they may leave out, and add those that find the rows."""
    attentions = [operation for operation in trace.operations if isinstance(operation, Attention)]
    if attentions and attentions[0].inputs[1].shape[2] > 1:
        batch, _, length, _ = attentions[0].inputs[1].shape
        _Padding(trace, batch, length).skip(outputs)


class _Padding:
    def __init__(self, trace: Trace, batch: int, length: int) -> None:
        self.trace, self.batch, self.length = trace, batch, length
        self.operations, trace.operations = trace.operations, []
        self.computed: set[Buffer] = set()
        """What comes from a layer, and so cannot decide what that layer skips."""
        self.finite_if: dict[Buffer, frozenset[View] | None] = {}
        """The inputs that must be ordinary for a buffer to be finite. None if that would not be enough."""
        self.from_tables: set[Buffer] = set()
        """What the inputs reach only as indices, flags and masks."""
        self.checked: set[View] = set()
        self.lengths: dict[object, View] = {}
        self.positions = trace.view(np.arange(1, length + 1, dtype=np.float32))

    def skip(self, outputs: list[View]) -> None:
        sums = []
        for operation in self.operations:
            self._follow(operation)
            if isinstance(operation, Attention):
                operation.key_counts = self._visible_keys(operation)
            elif isinstance(operation, Map) and self._is_masked_sum(operation):
                sums.append(operation)
        for view in self.checked:
            check = Formula()
            check.step("Require", check.test("Less", check.step("Abs", check.input(0)), _ORDINARY), dtype="bool")
            self.trace.mapped(check.expression, [view])
        finding = self.trace.operations
        needs = self._needs([*outputs, *[view for operation in finding for view in operation.inputs]], sums)
        tokens = {need: self._tokens(need) for need in {*needs.values(), *[Need.REAL_TOKENS] * bool(sums)}}
        for operation, need in needs.items():
            operation.tokens = tokens[need]
        for operation in sums:
            operation.limit = self.trace.reshaped(tokens[Need.REAL_TOKENS].lengths, (self.batch, 1, 1))
        # The masks, and then what finds the rows from them, go ahead of everything else.
        wanted, early = {view.buffer for operation in finding for view in operation.inputs}, set()
        for operation in reversed(self.operations):
            if operation.result.buffer in wanted:
                early.add(operation)
                wanted.update([view.buffer for view in operation.inputs])
        self.trace.operations = [
            *[operation for operation in self.operations if operation in early],
            *finding,
            *[operation for operation in self.operations if operation not in early],
        ]

    # Forwards

    def _follow(self, operation: Operation) -> None:
        is_layer = not isinstance(operation, Map | Lookup | RoundRows)
        if is_layer or any(view.buffer in self.computed for view in operation.inputs):
            self.computed.add(operation.result.buffer)
        if isinstance(operation, Recurrence):  # it also writes its states
            self.computed.add(operation.inputs[2].buffer)
            self.finite_if[operation.inputs[2].buffer] = None
            self.from_tables.discard(operation.inputs[2].buffer)
        result, data = operation.result.buffer, _data_of(operation)
        if data is None or not all(view.buffer.array is not None or view.buffer in self.from_tables for view in data):
            self.from_tables.discard(result)
        elif result not in self.finite_if:  # the parts of a Concat share one
            self.from_tables.add(result)
        sources, earlier = None if data is None else self._sources(data), self.finite_if.get(result, frozenset())
        self.finite_if[result] = None if sources is None or earlier is None else sources | earlier

    def _sources(self, views: list[View]) -> frozenset[View] | None:
        found: frozenset[View] = frozenset()
        for view in views:
            if view.buffer.array is not None:
                if not view.buffer.is_below(_ORDINARY):
                    return None
            elif view.buffer in self.finite_if:
                if (sources := self.finite_if[view.buffer]) is None:
                    return None
                found |= sources
            elif view.dtype == _FLOAT:
                found |= {view.compact()}
        return found

    def _are_finite(self, views: list[View]) -> bool:
        """If so, the call will check the inputs that this rests on."""
        self.checked |= (sources := self._sources(views)) or set()
        return sources is not None

    def _visible_keys(self, attention: Attention) -> View | None:
        query, key, value, *masks = attention.inputs
        if not masks or key.shape[::2] != (self.batch, self.length) or any(m.buffer in self.computed for m in masks):
            return None
        if not self._are_finite([query, key, value]):
            return None
        depth = _HIDDEN if {query.buffer, key.buffer} <= self.from_tables else _HIDDEN_FROM_ANY_SCORE
        if (found := (attention.expression, depth, *masks)) not in self.lengths:
            product, zero = Step("input", _FLOAT, (), "0"), Step("constant", _FLOAT, (), "0")
            scores = tuple([zero if step == product else step for step in attention.expression])
            expression, inputs = part_of(scores, len(scores) - 1, [key, *masks])
            # One past the last key that a query sees, or all of them for a query that sees none.
            f = Formula(expression)
            mask, position = f.last, f.input(len(inputs))
            end = f.step("ReduceMax", f.step("Where", f.test("LessOrEqual", mask, depth), f.constant(0), position))
            f.step("Where", f.test("Greater", f.step("ReduceMax", mask), _VISIBLE), end, f.constant(_ENDLESS))
            self.lengths[found] = self._longest(self.trace.mapped(f.expression, [*inputs, self.positions], [-1]))
        return self.lengths[found]

    def _is_masked_sum(self, pooling: Map) -> bool:
        """A sum over the tokens of rows times weights. The weights' lengths are noted."""
        expression, inputs = pooling.expression, pooling.inputs
        reductions = [step for step in expression if step.op in REDUCTIONS]
        is_pooling = pooling.reduced == 1 and inputs[0].shape[:-1] == (self.batch, self.length) and pooling.is_across
        if not is_pooling or pooling.result.shape[1] > 1 or [step.op for step in reductions] != ["ReduceSum"]:
            return False
        term = expression[reductions[0].sources[0]]
        for side in term.sources if term.op == "Mul" and pooling.result.order[-1] == 2 else ():
            weight, sources = part_of(expression, side, inputs)
            if sources and self.computed.isdisjoint([view.buffer for view in sources]):
                rows = _data_of(pooling)
                if rows is None or not self._are_finite([view for view in rows if view not in sources]):
                    return False
                f = Formula(weight)
                f.step("Where", f.test("Equal", f.last, 0), f.constant(0), f.input(len(sources)))
                positions = self.trace.reshaped(self.positions, (self.length, 1))
                self.lengths[pooling] = self._longest(self.trace.mapped(f.expression, [*sources, positions]))
                return True
        return False

    def _longest(self, ends: View) -> View:
        """For each sequence, from any number of ends."""
        ends, largest = ends.compact(), Formula()
        largest.step("ReduceMax", largest.input(0))
        flat = self.trace.reshaped(ends, (ends.shape[0], ends.size // ends.shape[0]))
        longest = self.trace.mapped(largest.expression, [flat], [1])
        return self.trace.reshaped(longest, flat.shape[:1]).broadcast((self.batch,))

    def _tokens(self, need: Need) -> Tokens:
        trace, batch, lengths = self.trace, self.batch, self.trace.view(_ONE).broadcast((self.batch,))
        if need == Need.FIRST_TOKEN:
            firsts = np.array([batch, *range(0, batch * self.length, self.length)], np.int32)
            return Tokens(batch, self.length, 1, lengths, trace.view(firsts))
        for each in self.lengths.values():
            lengths = trace.mapped(of_two("Max"), [lengths, each])
        rows = trace.add(ListTokens([lengths], View.new("int32", [batch * self.length + 1])))
        return Tokens(batch, self.length, self.length, lengths, rows)

    # Backwards

    def _needs(self, whole: list[View], sums: list[Map]) -> dict[Operation, Need]:
        """For the operations that need not compute all of their rows."""
        needed, partial = {view.buffer: Need.ALL for view in whole}, dict[Operation, Need]()
        for operation in reversed(self.operations):
            need = needed.get(operation.result.buffer, Need.ALL)
            views = operation.inputs
            wants = [Need.ALL] * len(views)
            if isinstance(operation, Attention):
                views = [view.transposed((0, 2, 1, 3)) for view in views[:3]] + views[3:]
                wants[1:3] = [Need.REAL_TOKENS if operation.key_counts else Need.ALL] * 2
                result = operation.result.transposed((0, 2, 1, 3))
                if need < Need.ALL and result.shape[:2] == (self.batch, self.length) and self._has_token_rows(result):
                    wants[0] = partial[operation] = need
            elif operation in sums:
                wants = [Need.REAL_TOKENS] * len(views)
            elif need < Need.ALL and self._treats_rows_alike(operation):
                wants, partial[operation] = [need] * len(views), need
            for view, want in zip(views, wants, strict=True):
                if view.buffer.array is None and needed.get(view.buffer) is not Need.ALL:
                    if want == Need.ALL or not self._has_token_rows(view):
                        want = Need.FIRST_TOKEN if self._picks_first_tokens(view) else Need.ALL
                    needed[view.buffer] = max(want, needed.get(view.buffer, want))
        return partial

    def _treats_rows_alike(self, operation: Operation) -> bool:
        if isinstance(operation, Map) and operation.reduced is not None:
            before = math.prod(operation.result.shape[: operation.reduced])
            if operation.is_across or before < self.batch * self.length:
                return False
        if isinstance(operation, Product | RoundRows):
            has_a_row_each = math.prod(operation.result.shape[:-1]) == self.batch * self.length
            return has_a_row_each and self._has_token_rows(operation.result)
        return isinstance(operation, Map) and self._has_token_rows(operation.result)

    def _has_token_rows(self, view: View) -> bool:
        return view.has_rows(self.batch * self.length)

    def _picks_first_tokens(self, view: View) -> bool:
        row, rest = divmod(view.buffer.size, self.batch * self.length)
        if rest or view.size > row * self.batch or view.buffer not in self.computed or min(view.strides, default=0) < 0:
            return False
        within = [stride * (stride != row * self.length) for stride in view.strides]
        return view.with_axes(view.shape, within).reach <= row


@functools.lru_cache(256)
def _finite_while(expression: Expression) -> frozenset[int] | None:
    """The inputs that must be ordinary for the result to be finite, or None if that is not enough.

    A root or a divisor must be known to be positive, as in a norm. A flag is finite whatever it came from.
    """
    signs: list[int] = []  # 2 if positive, 1 if not negative
    needs: list[frozenset[int] | None] = []
    for step in expression:
        given, is_safe, sign = [signs[at] for at in step.sources], True, 0
        if step.op == "constant":
            is_safe, sign = abs(value := number(step)) < _ORDINARY, (value >= 0) + (value > _ORDINARY**-2)
        elif step.op in ("Exp", "Log", "Sqrt", "Div"):
            is_safe = step.op != "Exp" and given[-1] > (step.op != "Sqrt")
            sign = given[0] if step.op == "Sqrt" else 0
        elif step.op == "Abs" or (step.op == "Mul" and step.sources[0] == step.sources[1]):
            sign = 1
        elif step.op in ("Max", "ReduceSum", "ReduceMean") or (step.op == "Add" and all(given)):
            sign = max(given)
        before = [frozenset({int(step.detail)})] if step.op == "input" else [needs[at] for at in step.sources]
        found = frozenset[int]().union(*filter(None, before)) if is_safe and None not in before else None
        needs.append(frozenset() if step.dtype == "bool" else found)
        signs.append(sign)
    return needs[-1]


def _data_of(operation: Operation) -> list[View] | None:
    """The inputs whose magnitudes reach the result. None if it may not be finite even when they are."""
    if isinstance(operation, Map | Product):
        numbers = _finite_while(operation.expression)
        return None if numbers is None else [operation.inputs[at] for at in numbers]
    if isinstance(operation, Attention | Lookup):
        return operation.inputs[: 3 if isinstance(operation, Attention) else 1]
    return operation.inputs if isinstance(operation, RoundRows) else None
