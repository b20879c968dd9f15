"""Checking a compiled program against its plain function, run by NumPy in float64."""

import copy
import itertools
import types

import dace
import numpy as np

from cases.configurations import widened


class _Ranges:
    def __getitem__(self, ranges):
        def one(part):
            return range(part.start, part.stop, part.step or 1)

        return one(ranges) if isinstance(ranges, slice) else itertools.product(*map(one, ranges))


def array_for(desc, sizes, rng, scale=1):
    """Small integers in the declared layout, whose products every type holds or rounds in one known way."""
    shape, strides, (size,) = (
        [int(dace.symbolic.evaluate(n, sizes)) for n in part] for part in (desc.shape, desc.strides, [desc.total_size])
    )
    dtype = desc.dtype.as_numpy_dtype()
    low, count = (
        0 if dtype.kind in "ub" else -2,
        max(size, 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))),
    )
    values = rng.integers(low, 3, count) + (1j * rng.integers(-2, 3, count) if dtype.kind == "c" else 0)
    return np.ndarray(shape, dtype, (values * scale).astype(dtype), strides=[step * dtype.itemsize for step in strides])


def arguments_for(program, sizes, scale=1):
    rng = np.random.default_rng(0)
    descs = {name: dace.data.create_datadescriptor(kind) for name, kind in program.f.__annotations__.items()}
    return {
        name: float(rng.integers(2, 5)) if isinstance(desc, dace.data.Scalar) else array_for(desc, sizes, rng, scale)
        for name, desc in descs.items()
    }


def plain_function(program, sizes):
    """With numbers for the symbols, and loops for the maps."""
    names = program.f.__globals__ | sizes | {"dace": types.SimpleNamespace(map=_Ranges())}
    return types.FunctionType(program.f.__code__, names, closure=program.f.__closure__)


def check_call(run, oracle, arguments, tolerance=0):
    """Compares the result and all the arguments, to within a share of the largest; by default exactly."""
    expected = {key: widened(value) if np.ndim(value) else value for key, value in arguments.items()}
    expected["result"], found = oracle(**expected), arguments | {"result": run(**arguments)}
    for key, array in found.items():
        if np.ndim(expected[key]):
            exact = expected[key].astype(np.int64) if array.dtype.kind in "iu" else expected[key]
            wanted = widened(exact.astype(array.dtype))
            assert array.shape == wanted.shape
            np.testing.assert_allclose(
                widened(array), wanted, 0, tolerance * np.abs(wanted).max(initial=0), err_msg=key
            )


def check_like_numpy(run, function, *arguments, rtol=0, atol=0, **named):
    """Runs the plain function on copies, and compares shapes, types and values of all that comes back or is written."""
    twins = copy.deepcopy((arguments, named))
    with np.errstate(all="ignore"):
        expected = function(*twins[0], **{name: one for name, one in twins[1].items() if not name.isupper()})
    found = run(*arguments, **named)
    results = zip(*(one if isinstance(one, tuple) else (one,) for one in (found, expected)), strict=True)
    given = zip((*arguments, *named.values()), (*twins[0], *twins[1].values()), strict=True)
    for place, (ours, numpys) in enumerate((*results, *given)):
        if isinstance(numpys, np.ndarray | np.generic):
            numpys = numpys.reshape(1) if np.shape(ours) == (1,) and not numpys.ndim else numpys  # as DaCe returns it
            assert (ours.shape, ours.dtype) == (numpys.shape, numpys.dtype), f"value {place}"
            np.testing.assert_allclose(widened(ours), widened(numpys), rtol, atol, err_msg=f"value {place}")
