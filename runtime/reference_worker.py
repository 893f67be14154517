"""The child process of ``reference_model.py``. It runs as a script, and imports nothing of ours.

Its arguments are the module search path. It answers each pickled request on standard input with a
pickled list of arrays, or with the cause and the detail of an ``ExecutionError``.
"""

from __future__ import annotations

import os
import pickle
import sys
from typing import Any

_NUMPY_TYPES = {"BOOL": "?", "INT8": "i1", "INT16": "i2", "INT32": "i4", "FP16": "f2", "FP32": "f4"}


def _typed_inputs(flatbuffer: bytes, buffers: list[bytes]) -> list[Any]:
    """Returns the first buffers as arrays, with the shapes and types of the graph's inputs."""
    import numpy as np
    from tosa.DType import DType
    from tosa.TosaGraph import TosaGraph

    block = TosaGraph.GetRootAs(flatbuffer).Regions(0).Blocks(0)
    if (count := block.InputsLength() + block.OutputsLength()) != len(buffers):
        raise ValueError(f"it has {count} inputs and outputs, and the call has {len(buffers)}")
    positions = {block.Inputs(index): index for index in range(block.InputsLength())}
    types = {getattr(DType, name): code for name, code in _NUMPY_TYPES.items()}
    arrays: dict[int, Any] = {}
    for tensor in map(block.Tensors, range(block.TensorsLength())):
        if len(arrays) == len(positions):
            break
        if (index := positions.get(tensor.Name())) is not None:
            shape = [tensor.Shape(axis) for axis in range(tensor.ShapeLength())]
            arrays[index] = np.frombuffer(buffers[index], types[tensor.Type()]).reshape(shape)
    return [arrays[index] for index in range(len(positions))]


def _answer(flatbuffer: bytes, tensors: list[Any], level: str) -> Any:
    import numpy as np
    import tosa_reference_model as reference

    try:
        if any(isinstance(each, bytes) for each in tensors):
            tensors = _typed_inputs(flatbuffer, tensors)
        inputs = [np.array(x, order="C") for x in tensors]
        results, status = reference.run(flatbuffer, inputs, tosa_level=level)
    except Exception as error:
        return "invalid TOSA", f"the reference model rejects it ({type(error).__name__}: {error})"
    if status == reference.GraphStatus.TOSA_UNPREDICTABLE:
        return "undefined result", "TOSA defines no result for this input"
    if status != reference.GraphStatus.TOSA_VALID:
        return "invalid TOSA", "the reference model rejects it"
    return [np.array(result) for result in results]


def main() -> None:
    sys.path[:] = sys.argv[1:]
    # The reference model prints to standard output, so the answers need a descriptor of their own.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        pickle.dump(_answer(*pickle.load(sys.stdin.buffer)), answers)
        answers.flush()


if __name__ == "__main__":
    main()
