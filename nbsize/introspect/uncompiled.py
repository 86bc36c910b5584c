"""What to call in place of Dynamo's functions, so that compiled code runs eagerly.

``torch.compiler.set_stance`` would do that for every thread of the process.
"""

from collections.abc import Callable
from typing import Any

from nbsize.introspect.patching import do_nothing
from nbsize.introspect.private_api import COMPILED


@COMPILED.uses("torch._dynamo.eval_frame", "_callback_from_stance")
def _compile_frame(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Dynamo gets this far only if it could not be switched off."""
    COMPILED.require()
    return original(*args, **kwargs)


CALLS: dict[str, Callable[..., Any]] = {
    "torch._dynamo.eval_frame:_callback_from_stance": do_nothing,
    # Later releases take it for an error if `fullgraph=True` has compiled no frame.
    "torch._dynamo.eval_frame:set_fullgraph_compiled_frame_count": lambda original, count: 1,
    "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__": _compile_frame,
}
