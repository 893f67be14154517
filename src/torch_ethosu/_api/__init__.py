"""``compile`` and the ``CompiledModel`` that it returns. It joins the other layers together.

May import: _support, passes.ir, passes.fx, passes.legalize, passes.canonicalize, quantizer,
quantizer.algorithms, runtime, backends, backends.vela, backends.stream, backends.compiler,
backends.delegate, _report.
"""
