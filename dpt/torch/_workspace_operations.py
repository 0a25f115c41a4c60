"""Operators of the workspace pattern as operations, with first derivatives."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import Tensor

from dpt._runtime.operators import OperatorWorkspace
from dpt.torch._bridge import WorkspaceCache, borrow, can_check, require_determinism
from dpt.torch._operations import Operation, batch_items

# In place of an input's index: the operator takes one more tensor, and gives a tangent.
TANGENT = -1


class WorkspaceOperation(Operation):
    """The arguments are the operator's inputs, the settings of its workspace, its options, and `validate`.

    A subclass gives `schema`, `allocate`, and `prepare(shapes, precision, *settings, device=, stream=)`,
    which returns the workspace for items of those shapes. A custom op takes only plain settings.

    Attributes:
        axes: How many of the first input's axes follow the batch's.
        options: The names of the options. One that is None does not go to the operator.
        derivative: The operation of `(index, seeds, *arguments)` that gives one input's cotangent.
    """

    prepare: ClassVar[Callable[..., OperatorWorkspace]]
    axes: ClassVar[int]
    options: ClassVar[Sequence[str | None]] = ()
    derivative: ClassVar[type[Operation]]
    _workspaces: ClassVar[WorkspaceCache[OperatorWorkspace]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()

        class Derivative(Operation):
            op_name, refusal = f"{cls.op_name}_derivative", cls.refusal
            schema = cls.schema.replace("(", "(int index, Tensor given, ", 1)

            @staticmethod
            def allocate(index: int, given: Tensor, *arguments: Any) -> Tensor:
                shape = arguments[index].shape if index != TANGENT else None
                return cls.allocate(*arguments) if shape is None else given.new_empty(shape)

            @staticmethod
            def compute(index: int, given: Tensor, *arguments: Any) -> Tensor:
                # Gradients that overflow must flow on, so that loss scaling can skip the step.
                return cls._run(Derivative.allocate(index, given, *arguments), arguments, False, index, given)

        cls.derivative, cls._workspaces = Derivative, WorkspaceCache()

    @classmethod
    def compute(cls, *arguments: Any) -> Tensor:
        return cls._run(cls.allocate(*arguments), arguments, can_check(arguments[-1], arguments[0]), TANGENT)

    @classmethod
    def pull_back(cls, needed: Sequence[bool], seeds: Tensor, *arguments: Any) -> list[Tensor | None]:
        derive = cls.derivative.call
        return [derive(index, seeds, *arguments) if asked else None for index, asked in enumerate(needed)]

    @classmethod
    def _run(
        cls, results: Tensor, arguments: Sequence[Any], validate: bool, index: int, *given: Tensor
    ) -> Tensor:
        inputs, end = [each for each in arguments if isinstance(each, Tensor)], -1 - len(cls.options)
        batch, precision = inputs[0].shape[: -cls.axes], str(results.dtype).removeprefix("torch.")
        settings = [tuple(each) if isinstance(each, list) else each for each in arguments[len(inputs) : end]]
        key = tuple(each.shape[len(batch) :] for each in inputs), precision, *settings
        workspace = cls._workspaces.get(
            key, results.device, lambda at, on: cls.prepare(*key, device=at, stream=on)
        )
        options = {name: value for name, value in zip(cls.options, arguments[end:], strict=False) if name}
        for item in batch_items(batch, *inputs, *given, results):
            *arrays, out = map(borrow, item)
            if index == TANGENT:
                workspace._apply(arrays, out, validate=validate, **options)
            else:
                require_determinism(f"the gradient of dpt's {cls.op_name}", workspace, workspace._FORMULAS[1])
                outs = {f"gradient {i}": out if i == index else None for i in range(len(inputs))}
                workspace._pull_back(arrays[:-1], arrays[-1], outs, **options)
        return results
