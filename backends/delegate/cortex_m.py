"""Makes a program call ExecuTorch's Cortex-M kernels to quantize and dequantize.

ExecuTorch's own pass for this imports ``executorch.backends.arm``. Its operators can be defined
only once in a process, so defining them here would break that import. The calls are therefore
rewritten in the emitted program, where an operator is only a name.
"""

from __future__ import annotations

from executorch.exir import ExecutorchBackendConfig, ExecutorchProgramManager, schema

from torch_ethosu._support import compat

#: The operators that have a Cortex-M kernel, and the position of the quantized tensor in a call.
_QUANTIZED_ARGUMENT = {
    "quantized_decomposed::quantize_per_tensor": -1,
    "quantized_decomposed::dequantize_per_tensor": 0,
}
_QUANTIZED_TYPES = {schema.ScalarType.CHAR, schema.ScalarType.SHORT}
# The input, scale, zero point, bounds and dtype come first, and `out` and the result come last.
# Between them, quantized_decomposed's dequantize has `out_dtype`.
_LEADING, _TRAILING = 6, 2


def _has_cortex_m_kernel(call: schema.KernelCall, plan: schema.ExecutionPlan) -> bool:
    operator = plan.operators[call.op_index]
    if operator.name not in _QUANTIZED_ARGUMENT or operator.overload != "out":
        return False
    position = _QUANTIZED_ARGUMENT[operator.name]
    quantized, real = (plan.values[call.args[i]].val for i in (position, -1 - position))
    return quantized.scalar_type in _QUANTIZED_TYPES and real.scalar_type == schema.ScalarType.FLOAT


def use_cortex_m_kernels(program: ExecutorchProgramManager) -> list[str]:
    """Rewrites, in place, the calls that convert between float32 and int8 or int16.

    quantized_decomposed::quantize_per_tensor    ->  cortex_m::quantize_per_tensor
    quantized_decomposed::dequantize_per_tensor  ->  cortex_m::dequantize_per_tensor

    The program must have been made with ExecuTorch's default alignments and segments. Returns the
    ``quantized_decomposed`` operators that it still calls.
    """
    plans = program.executorch_program.execution_plan
    for plan in plans:
        # The table is made anew, as firmware builds select their kernels by what it lists.
        indices: dict[tuple[str, str], int] = {}
        instructions = (each.instr_args for chain in plan.chains for each in chain.instructions)
        for call in (each for each in instructions if isinstance(each, schema.KernelCall)):
            operator = plan.operators[call.op_index]
            name = operator.name
            if _has_cortex_m_kernel(call, plan):
                name = name.replace("quantized_decomposed::", "cortex_m::")
                call.args = [*call.args[:_LEADING], *call.args[-_TRAILING:]]
            call.op_index = indices.setdefault((name, operator.overload), len(indices))
        plan.operators = [schema.Operator(name, overload) for name, overload in indices]
    compat.serialize_again(program, ExecutorchBackendConfig())
    names = {operator.name for plan in plans for operator in plan.operators}
    return sorted(name for name in names if name.startswith("quantized_decomposed::"))
