"""The models and devices to which ``parallel`` and ``offload`` do not apply."""

from nbsize.models.keras.source import KerasSource
from nbsize.options.declared import Options
from nbsize.readers.source import Source
from nbsize.records.inventory import Inventory


def check_spreadable(source: Source, inventory: Inventory, options: Options) -> None:
    if inventory.mesh_shape:
        for name in sorted(options.given & {"parallel", "lora", "quantize"}):
            raise ValueError(
                f"{name} does not apply to a model that is spread over ranks already. Size it as "
                "it is, or pass the plain model, which may be on the meta device."
            )
    if options.parallel is None:
        return
    if isinstance(source, KerasSource):
        raise ValueError("parallel takes a torch model, and this is a Keras model.")
    if inventory.why_untraceable:
        raise ValueError(f"parallel does not apply. {inventory.why_untraceable}")
    if inventory.has_lazy_layers:
        raise ValueError("parallel needs the sizes of lazy layers. Call the model once first.")
    if options.offload and not (options.device and options.device.is_gpu):
        raise ValueError('offload moves memory off a GPU. Pass device="cuda" or a card as well.')
