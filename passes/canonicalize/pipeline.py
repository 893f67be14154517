"""The order of the steps that prepare a float model for annotation, before any observer goes in.

Afterwards, every node that the user selected for quantization either has a rule or can run on
ExecuTorch's CPU kernels, and the only in-place operators are the writes of state.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from torch_ethosu.passes.canonicalize import (
    buffers,
    centre_residuals,
    checks,
    cleanup,
    complex_pairs,
    constants,
    control_flow,
    decompose,
    degenerate_shapes,
    dtypes,
    fixed_shapes,
    fold_affine,
    functionalize,
    hoist_slices,
    missing_operators,
    non_finite,
    norms,
    recurrent_layers,
    slice_writes,
    top_k,
    undefined_values,
    while_loops,
)
from torch_ethosu.passes.canonicalize.editor import Editor
from torch_ethosu.passes.ir.target import Profile


def _canonicalize_loop_bodies(editor: Editor) -> None:
    while_loops.rebuild_bodies(editor, canonicalize)


STEPS: list[Callable[[Editor], None]] = [
    # First, so that errors name the nodes that the user wrote.
    checks.check_model,
    # The steps below see only the top-level graph.
    control_flow.inline_subgraphs,
    # For the loops that could not be unrolled. It copies their condition into the graph, where
    # the steps below must see it.
    while_loops.carry_conditions,
    # An assertion counts as a reader of its tensor, and several steps ask for a single reader.
    cleanup.remove_assertions,
    # Only a graph without in-place writes may have its nodes merged, moved or removed.
    functionalize.functionalize,
    # After functionalization, which follows aliases to the tensor that is written.
    cleanup.remove_aliases,
    # After functionalization, which shows which buffers are written and so are not constant.
    constants.find_constants,
    # It needs the constants. The steps below assume that every shape is known.
    fixed_shapes.fix_shapes,
    # Before decomposition, so that the warnings name the operators that the user wrote, and so
    # that constant folding starts from these constants.
    undefined_values.warn_of_random_numbers,
    undefined_values.zero_uninitialized,
    degenerate_shapes.fold_empty_tensors,
    # Before decomposition, as ours and the rules take an axis to exist.
    degenerate_shapes.give_scalars_an_axis,
    # Before decomposition, so that operators that stay on the CPU stay whole.
    dtypes.refuse_other_floats,
    # Before decomposition, as our decompositions hold only for real tensors.
    complex_pairs.split_complex,
    # Before decomposition, which takes every tensor to be finite.
    non_finite.spell_out_tests,
    # Before decomposition, which would unroll them.
    recurrent_layers.keep_one_step,
    # It needs the constants. The steps below match only operators that have rules.
    decompose.decompose,
    # For what decomposition has left without a rule.
    missing_operators.resolve_missing_operators,
    # After decomposition, which gives every write into a slice one form.
    slice_writes.merge_slice_writes,
    # After decomposition, whose results may mix types too.
    dtypes.cast_mixed_operands,
    # Decomposition repeats work, and the norm pattern needs its input to be a single node.
    cleanup.merge_duplicates,
    # Before the two steps that move slices and scales, which would break the pattern up.
    norms.fuse_norms,
    # After duplicates are merged: it adds some on purpose, each of which becomes a lookup table.
    non_finite.resolve_tests,
    # After decomposition, which turns split, chunk and unbind into slices.
    hoist_slices.hoist_slices,
    # After decomposition, which shows what else has a rule.
    top_k.keep_final_top_k_on_cpu,
    # Before weights are folded, while they still have the user's names.
    checks.check_weights,
    # After duplicates are merged, since it asks how many readers a layer has.
    fold_affine.fold_into_weights,
    # After the folding, which takes the biases off layer norms and the gains off residual branches.
    centre_residuals.centre_residual_streams,
    # After constant folding, so that a body knows which of the loop's operands are constant.
    _canonicalize_loop_bodies,
    # Late, because its casts would hide patterns, and merging would share them between readers.
    dtypes.narrow_int64,
    # After constant folding, which would remove its copies.
    buffers.copy_stored_values,
    # Last, because it undoes the merging of constants and every step above may add one.
    constants.unshare_constants,
]
#: The float profile leaves these out.
_ONLY_FOR_QUANTIZATION = {
    recurrent_layers.keep_one_step,
    non_finite.resolve_tests,
    norms.fuse_norms,
    hoist_slices.hoist_slices,
    top_k.keep_final_top_k_on_cpu,
    checks.check_weights,
    centre_residuals.centre_residual_streams,
    _canonicalize_loop_bodies,
    dtypes.narrow_int64,
}


def steps_for(editor: Editor) -> list[Callable[[Editor], None]]:
    """Returns the steps for the editor's profile."""
    left_out = _ONLY_FOR_QUANTIZATION if editor.profile is Profile.FP else ()
    return [step for step in STEPS if step not in left_out]


def canonicalize(editor: Editor) -> None:
    """Runs every step on the editor's graph, in place."""
    with torch.no_grad():
        for step in steps_for(editor):
            step(editor)
