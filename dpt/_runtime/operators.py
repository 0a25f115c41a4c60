"""The steps that differentiable operators share: choosing an engine, the checks, the VJP and the tape."""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import warp as wp

from dpt._arguments import flag, instance_of, one_of
from dpt._runtime.buffers import STORAGE, Buffer, Output, check_buffers
from dpt._runtime.devices import DeviceLike, active_tape, resolve_device
from dpt._runtime.workspace import Workspace
from dpt.backends import Backend, Formula, Precision, coverage
from dpt.backends._table import choose
from dpt.contracts import ContractError

# The device, the stream and the back end, as `prepare_*` takes them.
Where = tuple[DeviceLike, wp.Stream | None, Backend | str | None]
_CHOICES = {"precision": tuple(map(str, Precision)), "numerics": ("exact", "fast")}


def settle_spec(spec: Any, **values: object) -> None:
    """Give a frozen spec's fields their checked `values`, and check its flags, precision and numerics."""
    settings = vars(spec)
    settings.update(values)
    for name, kind in type(spec).__annotations__.items():
        if kind in (bool, "bool"):
            settings[name] = flag(name, settings[name])
        elif name in _CHOICES:
            settings[name] = one_of(name, settings[name], _CHOICES[name])


class OperatorWorkspace(Workspace, ABC):
    """The workspace of an operator that has a flat result of `size` values, a VJP and a tape step.

    An engine is made from the workspace, and gets checked arrays in the order of `_describe`. It has
    `forward(inputs, out)` and `vjp(inputs, seeds, outs)`, with an `Output` or None for each input. Both
    also get the call's `options`.
    """

    _ENGINES: ClassVar[Mapping[Backend, Any]]
    # The first formula's chain gives the order of offers.
    _FORMULAS: ClassVar[Sequence[Formula]]
    # What follows "out_" and "adj_" in the names of the calls' arguments.
    _RESULT = "signal"

    def __init__(self, spec: Any, size: int, where: Where) -> None:
        device, precision = resolve_device(*where), getattr(spec, "precision", Precision.FLOAT32)
        choice = choose(
            self._FORMULAS,
            precision,
            on_cuda=device.is_cuda,
            numerics=getattr(spec, "numerics", coverage(Backend.REFERENCE, self._FORMULAS[0]).numerics[0]),
            forced=where[2],
            limits=self._decline,
        )
        super().__init__(device, where[1], choice)
        self.spec, self.dtype, self._size = spec, STORAGE[precision], size
        # A cycle would keep the device's memory until Python collects it.
        self._engine = self._ENGINES[choice.backend](weakref.proxy(self))

    def _decline(self, backend: Backend) -> str | None:
        """Return the operator's own reason, such as a size, for a back end to decline."""
        return None

    @abstractmethod
    def _describe(self, inputs: Sequence[Any]) -> list[Buffer]:
        """Return what each of the operator's inputs must be."""

    def _like_result(self, name: str, array: Any, *, optional: bool = False) -> Buffer:
        return Buffer(name, array, self.dtype, [(self._size,)], optional=optional)

    def _like(self, given: Buffer, name: str, array: Any) -> Buffer:
        """Describe a cotangent or a tangent of an input. It may be left out."""
        size = getattr(given.array, "size", None)
        shapes = [shape for shape in given.shapes if size in (None, math.prod(shape))]
        return Buffer(name, array, given.dtype, shapes, given.setting, optional=True)

    def _require_input(self, given: Buffer) -> None:
        self._require_values(given.name, given.array, signed=given.signed)

    def _begin(
        self,
        inputs: Sequence[Buffer],
        vectors: Sequence[Buffer],
        outputs: Sequence[Buffer],
        stream: wp.Stream | None,
        validate: bool,
    ) -> wp.array:
        """Check a call, and return the status for its kernels. `vectors` are its seeds and tangents."""
        for each in (*vectors, *outputs):
            if each.setting and each.array is not None and not getattr(self.spec, each.setting):
                fixed = next(given.name for given in inputs if given.setting == each.setting)
                raise ContractError(
                    f"{each.name} was given but the spec holds {fixed} fixed; {each.setting}=True is needed"
                )
        self._check_call(stream, [*inputs, *vectors], outputs)
        if flag("validate", validate):
            for each in (*inputs, *vectors):
                if each.array is not None:
                    self._require_input(each)
        return self._status(validate)

    # region book:operator-call
    def _apply(
        self,
        inputs: Sequence[Any],
        out: wp.array,
        stream: wp.Stream | None = None,
        tape: wp.Tape | None = None,
        validate: bool = False,
        also: Sequence[Buffer] = (),
        **options: Any,
    ) -> None:
        """Write the result, and record a step if there is a tape. `also` describes any further outputs."""
        described, output = self._describe(inputs), self._like_result(f"out_{self._RESULT}", out)
        status = self._begin(described, [], [output, *also], stream, validate)
        active = [each for each in described if getattr(self.spec, each.setting)]
        self._check_tape(tape, active, output)
        self._engine.forward(inputs, Output(out, status), *(each.array for each in also), **options)
        self._finish(validate)
        if tape is None:
            return

        def step() -> None:
            try:
                if validate:
                    self._require_values(f"{output.name}.grad", out.grad)
                # An input loses its `.grad` if `requires_grad` is cleared after the recording.
                outs = [each.array.grad if each in active else None for each in described]
                self._backward(inputs, out.grad, outs, True, validate=validate, **options)
                if not out.retain_grad:
                    self._run.zero(out.grad)
            finally:
                if self._recording == (tape, step):
                    self._recording = None

        if wp.config.verify_autograd_array_access:
            out.mark_write()
            for each in described:
                if each.array is not None:
                    each.array.mark_read()
        tape.record_func(step, [each.array for each in (*active, output)])
        self._recording = (tape, step)

    # endregion book:operator-call

    def _pull_back(
        self,
        inputs: Sequence[Any],
        seeds: wp.array,
        outs: Mapping[str, wp.array | None],
        stream: wp.Stream | None = None,
        validate: bool = False,
        accumulate: bool = False,
        **options: Any,
    ) -> None:
        """Write the cotangents. `outs` has a name for each input's, and None where it is not wanted."""
        described, vector = self._describe(inputs), self._like_result(f"adj_{self._RESULT}", seeds)
        if all(out is None for out in outs.values()):
            raise ContractError(f"no gradient was asked for, since no output was given: {' or '.join(outs)}")
        outputs = [self._like(given, *out) for given, out in zip(described, outs.items(), strict=True)]
        self._begin(described, [vector], outputs, stream, validate)
        add = flag("accumulate", accumulate)
        self._backward(inputs, seeds, list(outs.values()), add, validate=validate, **options)

    def _backward(
        self,
        inputs: Sequence[Any],
        seeds: wp.array,
        outs: list[Any],
        add: bool,
        *,
        validate: bool,
        **options: Any,
    ) -> None:
        outputs = [None if out is None else Output(out, self._status(validate), add) for out in outs]
        self._engine.vjp(inputs, seeds, outputs, **options)
        self._finish(validate)

    def _check_tape(self, tape: wp.Tape | None, active: Sequence[Buffer], output: Buffer) -> None:
        """Refuse every use of a tape that would give a silent zero."""
        if active_tape() not in (None, tape):
            raise ContractError(
                "a wp.Tape is active but was not passed; pass it as tape=, or call outside it"
            )
        if tape is None:
            return
        instance_of("tape", tape, wp.Tape, "wp.Tape")
        if not active:
            raise ContractError("tape was passed but the workspace has no active input to differentiate")
        recorded = [*active, output]
        for name, array, *_ in recorded:
            if array is None:
                raise ContractError(f"the spec makes the {name} active, so a tape needs them as {name}=")
            if not array.requires_grad:
                raise ContractError(f"{name} has requires_grad=False; recording on a tape needs True")
        if self.device.is_cuda and not self._is_own(wp.get_stream(self.device)):
            raise ContractError("a tape runs on the device's current stream, which is not the workspace's")
        gradients = [each._replace(name=f"{each.name}.grad", array=each.array.grad) for each in recorded]
        check_buffers(self.device, recorded, gradients)
