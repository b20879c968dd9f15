"""Matching a caller's arguments to a graph's. Whatever is wrong with them is refused here, before anything runs."""

import dataclasses
import functools
import itertools
import math
import numbers
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dace
import numpy as np
from dace import data

from sdfg_mma.errors import MmaError
from sdfg_mma.runtime.aliasing import reads_come_first
from sdfg_mma.runtime.arrays import ArrayRef, allocate
from sdfg_mma.runtime.sizes import Equation, ProductSizes, Values, evaluate, infer_symbols

_REMEMBERED_SHAPES = 256
Layout = tuple[tuple[int, ...], tuple[int, ...], int]  # shape, strides and size


@dataclass(frozen=True)
class Arguments:
    """A checked call."""

    arrays: dict[str, ArrayRef]
    scalars: Values  # symbols too
    on_device: frozenset[str]  # the arrays that the graph expects in GPU memory
    written: frozenset[str]
    overwritten: frozenset[str]  # inputs that share memory with a written array, and must be read from a copy
    work: int
    result: Any
    staged: dict[str, ArrayRef]  # what was given, where `arrays` has a copy in the declared layout


@dataclass(frozen=True)
class _Shapes:
    """What follows from the arguments' shapes and strides alone."""

    symbols: Values
    work: int
    results: dict[str, Layout]
    staged: dict[str, Layout]


class Unfit(Exception):
    """The graph does not serve these sizes. Its argument says which would."""


class Signature:
    def __init__(
        self,
        sdfg: dace.SDFG,
        parameters: list[str],
        defaults: dict[str, Any],
        check_fit: Callable[[Values, ProductSizes], None] = lambda values, sizes: None,
    ) -> None:
        self._check_fit = check_fit
        self._sdfg, self._defaults, self.sizes = sdfg, defaults, ProductSizes(sdfg)
        self._fixed = {name: int(one) for name, one in sdfg.constants.items() if isinstance(one, numbers.Integral)}
        descs = {name: desc for name, desc in sdfg.arrays.items() if not desc.transient}
        self._arrays = {name: desc for name, desc in descs.items() if isinstance(desc, data.Array)}
        self.scalar_types = {name: desc.dtype for name, desc in descs.items() if isinstance(desc, data.Scalar)}
        self.scalar_types |= {
            name: sdfg.symbols[name] for name in sdfg.free_symbols | (sdfg.symbols.keys() & parameters)
        }
        self._needed_scalars = [name for name in parameters if name not in self._arrays]
        for name in self._needed_scalars:
            if type(self.scalar_types.get(name)) not in (dace.typeclass, dace.dtypes.callback):
                raise MmaError(f"Argument {name} is no array or number: use sdfg_mma.optimize and sdfg.compile().")
        self._results = sorted(
            (name for name in descs if re.fullmatch(r"__return(_\d+)?", name)), key=lambda n: (len(n), n)
        )
        self._written = frozenset(sdfg.read_and_write_sets()[1] & self._arrays.keys())
        self._on_device = frozenset(n for n, d in self._arrays.items() if d.storage == dace.StorageType.GPU_Global)
        self._buffers = {name for name, desc in self._arrays.items() if _is_viewed_buffer(sdfg, name, desc)}
        self._reads_come_first = functools.cache(functools.partial(reads_come_first, sdfg))
        self._seen: dict[Any, _Shapes | Unfit] = {}

    def bind(self, given: dict[str, Any]) -> Arguments:
        given = self._complete(given)
        arrays = {name: self._array(name, value) for name, value in given.items() if name in self._arrays}
        scalars = {name: self._scalar(name, value) for name, value in given.items() if name not in self._arrays}
        integers = {name: value for name, value in scalars.items() if isinstance(value, int)}
        layouts = ((name, ref.shape, ref.byte_strides, ref.is_addressable) for name, ref in arrays.items())
        if (shapes := self._seen.get(key := (*layouts, *integers.items()))) is None:
            if len(self._seen) == _REMEMBERED_SHAPES:
                self._seen.clear()
            try:
                shapes = self._seen[key] = self._check_shapes(arrays, integers)
            except Unfit as unfit:
                shapes = self._seen[key] = Unfit(*unfit.args)
        if isinstance(shapes, Unfit):
            raise Unfit(*shapes.args)
        scalars |= shapes.symbols
        if missing := [name for name in self._needed_scalars if name not in scalars]:
            raise MmaError(f"{missing[0]} is missing and no array's shape tells it: pass {missing[0]}=...")
        overwritten, staged = self._overwritten(arrays) - shapes.staged.keys(), {}
        for name, layout in shapes.staged.items():
            staged[name] = ref = arrays[name]
            arrays[name] = ArrayRef.of(name, allocate(ref, *layout, ref.dtype))

        like = max(arrays.values(), key=lambda ref: ref.device is not None, default=None)
        for name, layout in shapes.results.items():
            dtype = self._arrays[name].dtype.as_numpy_dtype()
            given[name] = allocate(like if name in self._on_device else None, *layout, dtype)
            arrays[name] = ArrayRef.of(name, given[name])
        results = tuple(given[name] for name in self._results)
        result = results[0] if self._results == ["__return"] else results or None
        return Arguments(arrays, scalars, self._on_device, self._written, overwritten, shapes.work, result, staged)

    def _complete(self, given: dict[str, Any]) -> dict[str, Any]:
        names, given = self._sdfg.arg_names, self._defaults | given
        for name in given.keys() & self._fixed.keys():
            if not np.array_equal(value := given.pop(name), self._fixed[name]):
                raise MmaError(f"{name} is {value!r}, but it was fixed at {self._fixed[name]}: compile for that value.")
        known = self._arrays.keys() | self.scalar_types.keys()
        if unknown := given.keys() - known - set(names) - self._defaults.keys():
            raise MmaError(f"{self._sdfg.name} has no argument {min(unknown)}: it takes {', '.join(sorted(known))}.")
        if missing := self._arrays.keys() - given.keys() - set(self._results):
            raise MmaError(f"Argument {min(missing)} is missing: pass {min(missing)}=...")
        return {name: value for name, value in given.items() if name in known}

    def _array(self, name: str, value: Any) -> ArrayRef:
        ref, wanted = ArrayRef.of(name, value), self._arrays[name].dtype.as_numpy_dtype()
        if ref.dtype != wanted:
            raise MmaError(f"Argument {name} has type {ref.dtype}, not {wanted}: convert it, or change the program.")
        if ref.device is not None and name not in self._on_device:
            raise MmaError(f"Argument {name} is on a GPU, but the graph uses it on the host: pass a NumPy array.")
        if name in self._written and not ref.writable:
            raise MmaError(f"Argument {name} is read-only, but the program writes it: pass a copy.")
        return ref

    def _scalar(self, name: str, value: Any) -> Any:
        if isinstance(self.scalar_types[name], dace.dtypes.callback):
            return value
        dtype = self.scalar_types[name].as_numpy_dtype()
        value = value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value
        if dtype.kind in "iu":
            if not isinstance(value, numbers.Integral) or not np.iinfo(dtype).min <= int(value) <= np.iinfo(dtype).max:
                raise MmaError(f"{name} is {value!r}, which is no {dtype}: pass one, or declare {name} as dace.int64.")
            return int(value)
        if not isinstance(value, numbers.Complex if dtype.kind == "c" else numbers.Real):
            raise MmaError(f"Argument {name} is {value!r}: pass a {dtype}.")
        return value if dtype.kind in "bc" else float(value)  # type: ignore[arg-type]

    def _check_shapes(self, arrays: dict[str, ArrayRef], integers: Values) -> _Shapes:
        shaped = {name: ref for name, ref in arrays.items() if not self._is_flat(name, ref)}
        for name, ref in shaped.items():
            if len(ref.shape) != len(shape := self._arrays[name].shape):
                raise MmaError(f"Argument {name} has shape {ref.shape}, not {shape}: pass such an array.")
        values, staged = self._lay_out(shaped, self._sdfg.constants | self._fixed | integers)
        for name, ref in arrays.items():
            if name not in shaped and ref.size < (
                size := self._evaluate(name, [self._arrays[name].total_size], values)[0]
            ):
                raise MmaError(f"Argument {name} has {ref.size} elements, but its layout needs {size}: pass more.")
            if name in self._written and ref.overlaps_itself:
                raise MmaError(
                    f"Argument {name} is written, but its strides {ref.strides} give elements one address: pass a copy."
                )
        self._check_fit(values, self.sizes)
        self.sizes.check(values)
        results = {}
        for name in (name for name in self._results if name not in arrays):
            desc = self._arrays[name]
            shape, steps, (size,) = (
                self._evaluate(name, part, values) for part in (desc.shape, desc.strides, [desc.total_size])
            )
            results[name] = shape, steps, size
        symbols = {name: self._scalar(name, value) for name, value in values.items() if name in self.scalar_types}
        return _Shapes(symbols, self.sizes.work(values), results, staged)

    def _lay_out(self, arrays: dict[str, ArrayRef], known: Values) -> tuple[Values, dict[str, Layout]]:
        """The symbols, and the layout of a copy for each array whose own is not the declared one."""
        orders = {name: "C" for name, ref in arrays.items() if not ref.is_addressable}
        while True:
            values, copies = infer_symbols(self._equations(arrays, orders), known), {}
            for name, ref in arrays.items():
                strides = self._strides(name, ref, values)
                if name not in orders:
                    fits = not ref.size or all(
                        n == 1 or a == b for n, a, b in zip(ref.shape, ref.strides, strides, strict=True)
                    )
                else:
                    copy = dataclasses.replace(ref, byte_strides=tuple(step * ref.dtype.itemsize for step in strides))
                    fits = not copy.overlaps_itself
                    copies[name] = ref.shape, strides, copy.span_bytes // ref.dtype.itemsize
                if not fits and orders.get(name) == "F":
                    raise MmaError(
                        f"Argument {name} has strides {ref.strides}, but the program declares "
                        f"{self._arrays[name].strides}, here {strides}, which no copy can have: pass such an array."
                    )
                if not fits:
                    orders[name] = "F" if name in orders else "C"
                    break
            else:
                return values, copies

    def _equations(self, arrays: dict[str, ArrayRef], orders: dict[str, str]) -> list[Equation]:
        """The most telling first. An array that is copied has a say as if it were packed in the given order."""
        extents, strides, constraints = list[Equation](), list[Equation](), list[Equation]()
        for name, ref in arrays.items():
            desc, axes = self._arrays[name], range(len(ref.shape))
            extents += zip(desc.shape, ref.shape, strict=True)
            inner = (ref.shape[axis + 1 :] if orders.get(name) == "C" else ref.shape[:axis] for axis in axes)
            own = tuple(map(math.prod, inner)) if name in orders else ref.strides
            for pair, extent in zip(zip(desc.strides, own, strict=True), ref.shape, strict=True):
                (strides if extent > 1 and ref.size and name not in orders else constraints).append(pair)
        return extents + strides + constraints

    def _is_flat(self, name: str, ref: ArrayRef) -> bool:
        """A container that is larger than its matrix may be passed as a flat buffer."""
        desc = self._arrays[name]
        if name in self._buffers:
            if len(ref.shape) != 1 or not (ref.is_dense and ref.is_addressable):
                raise MmaError(
                    f"Argument {name} has shape {ref.shape}, but its layout has an offset: pass the flat buffer."
                )
            return True
        return (
            len(ref.shape) == 1 and ref.is_dense and ref.is_addressable and len(desc.shape) > 1 and not _is_packed(desc)
        )

    def _strides(self, name: str, ref: ArrayRef, values: Values) -> tuple[int, ...]:
        """The declared ones, if the shape is as declared."""
        desc = self._arrays[name]
        shape, strides = self._evaluate(name, desc.shape, values), self._evaluate(name, desc.strides, values)
        if ref.shape != shape:
            fixed = ", ".join(f"{symbol} = {value}" for symbol, value in self._fixed.items())
            remedy = f"it was compiled for {fixed}; compile for these sizes" if fixed else "make them agree"
            raise MmaError(f"Argument {name} has shape {ref.shape}, but {desc.shape} is {shape} here: {remedy}.")
        return strides

    def _evaluate(self, name: str, expressions: Any, values: Values) -> tuple[int, ...]:
        found = [evaluate(expression, values) for expression in expressions]
        if None in found:
            unknown = min({str(symbol) for symbol in self._arrays[name].free_symbols} - values.keys())
            raise MmaError(f"The layout of {name} needs {unknown}, and no array's shape tells it: pass {unknown}=...")
        return tuple(number for number in found if number is not None)

    def _overwritten(self, arrays: dict[str, ArrayRef]) -> frozenset[str]:
        inputs = set()
        for read, written in itertools.product(arrays, self._written & arrays.keys()):
            if read != written and arrays[read].shares_memory_with(arrays[written]):
                if (
                    read in self._written
                    or not {read, written} <= self._on_device
                    or not self._reads_come_first(read, written)
                ):
                    raise MmaError(
                        f"Arguments {read} and {written} share memory, and the program may use {read} after it has "
                        f"written {written}: pass a copy, or one array under one name."
                    )
                inputs.add(read)
        return frozenset(inputs)


def _is_packed(desc: data.Array) -> bool:
    return bool(desc.is_packed_c_strides() or desc.is_packed_fortran_strides())


def _is_viewed_buffer(sdfg: dace.SDFG, name: str, desc: data.Array) -> bool:
    """`expand_mma_standalone` makes such a container of a layout with an offset."""
    return len(desc.shape) == 1 and isinstance(sdfg.arrays.get(f"{name}_matrix"), data.View)
