"""What a model does by itself that an option also stands for, such as checkpointing.

Leaving such an option out does not switch it off, so a frame's notes name each of them.
"""

from nbsize.introspect.torch_internals import modules_in
from nbsize.libraries import offloading, peft
from nbsize.libraries.fused import liger
from nbsize.models.pipelines import PipelineSource
from nbsize.options.declared import Options
from nbsize.readers.source import Source
from nbsize.records.inventory import Inventory, element_bits
from nbsize.records.trace import LayerCall
from nbsize.run.passes import Passes


def of_model(source: Source) -> list[str]:
    """The options that show in the model as it was given."""
    modules = modules_in(source.module)
    vae = getattr(source.pipeline, "vae", None) if isinstance(source, PipelineSource) else None
    found = {
        "offload": any(map(offloading.has_hooks, modules)),
        "vae": any(getattr(vae, f"use_{name}", False) for name in ("tiling", "slicing")),
        "kernels": liger.is_in_use(source.module),
        "lora": any(map(peft.is_adapted, modules)),
    }
    return [name for name, is_there in found.items() if is_there]


def of_traces(passes: Passes, inventory: Inventory, options: Options) -> list[str]:
    """The options that show in what was traced."""
    train = passes.traced.get("train")
    is_compiled = any(traced.has_compiled_code for traced in passes.traced.values())
    found = {
        "parallel": inventory.mesh_shape and options.parallel is None,
        "precision": not options.mixed_dtype and _autocasts(passes, inventory),
        "compile": is_compiled and options.compile is None,
        "checkpointing": train and train.recomputed and not options.checkpointing,
    }
    return [name for name, is_there in found.items() if is_there]


def _autocasts(passes: Passes, inventory: Inventory) -> bool:
    """Whether a layer with a float32 matrix or kernel returned numbers of two bytes."""
    wide = {
        layer.name
        for layer in inventory.layers
        if len(layer.weight_shape or ()) > 1
        and layer.packing is None
        and element_bits(layer.tensors) == 32
    }
    return any(
        type(event) is LayerCall
        and event.layer in wide
        and event.output_bytes == 2 * event.output_elements > 0
        for event in (passes.calls.events if passes.calls and wide else ())
    )
