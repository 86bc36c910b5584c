"""oneDNN's convolutions. The base class is for float32 with AVX2, and the others say what differs.

A convolution is three computations: its result, its input's gradient and its weight's. For each,
oneDNN has a direct kernel on copies whose channels are in blocks of eight, and where that does not
apply it unfolds the operands without a copy. A transposed convolution is the same three, with input
and result exchanged. ``ONEDNN_VERBOSE=1`` shows which kernel ran.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from nbsize.introspect.tensors import logical_bytes
from nbsize.records.units import round_up

#: Wider filters have no direct kernel in backward.
_WIDEST_DIRECT_FILTER = 14
#: Going forward, a thread unfolds about as much at a time as its cache holds.
_CACHED_COLUMN_BYTES = 384 * 1024
#: A typical size of the buffer that a thread takes to undo a stride. It ranges from half to double.
_STRIDED_BUFFER_BYTES = 68 * 1024
#: A wider depthwise filter has no direct kernel for its own gradient.
_WIDEST_DEPTHWISE_FILTER = 3
#: What any kernel may hold: a fixed buffer for each thread, and reordered copies of the weight.
_THREAD_BUFFER_BYTES, _WEIGHT_COPIES = 256 * 1024, 3
#: Threads share out the samples for the weight's gradient only if each would get fewer positions.
_POSITIONS_FOR_A_THREAD = 256


@dataclass(frozen=True)
class Avx2Convolution:
    """A ``to_`` method gives the most bytes that one computation holds, its result among them."""

    #: How many channels make a block.
    lanes: ClassVar[int] = 8
    #: With this many channels the source is an image, which the weight's kernel does not copy.
    colours: ClassVar[tuple[int, ...]] = (3,)

    source: Tensor
    target: Tensor
    weight: Tensor
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    @classmethod
    def of(cls, output: Tensor, args: dict[str, Any]) -> Self:
        ends = (output, args["input"]) if args["transposed"] else (args["input"], output)
        names = "weight", "stride", "padding", "dilation", "groups"
        return cls(*ends, *(args[name] for name in names))

    def to_target(self) -> int:
        result = logical_bytes(self.target)
        if self._has_a_group_for_each_channel() and not self.is_depthwise():
            # This kernel is channels-last, and its result is copied twice on the way back.
            return result + max(logical_bytes(self.source), 2 * result)
        if not self._is_direct_forward():
            columns = min(self._columns(), _CACHED_COLUMN_BYTES) * self._threads()
            return result + max(columns, result)
        if self.groups == 1 and self.source.shape[1] < self.lanes and not self._is_pointwise():
            operands = logical_bytes(self.weight)
        else:
            operands = self._blocked(self.source) + self._blocked_weight()
        return self._blocked(self.target) + max(operands + self._subsampled(), result)

    def to_source(self, adds_bias: bool = False) -> int:
        result, is_dilated = logical_bytes(self.source), max(self.dilation) > 1
        if self.is_depthwise():
            is_direct = not is_dilated
        elif max(self.stride) == 1:
            is_direct = self._fills_blocks() and self.weight.shape[-1] <= _WIDEST_DIRECT_FILTER
        elif is_dilated:
            is_direct = False
        else:
            # This kernel is channels-last, and its result is copied twice on the way back.
            operands = logical_bytes(self.target) + self._blocked_weight() + self.strided_buffers()
            return result + max(operands, 2 * result)
        if not is_direct:
            return result + max(self._columns() * self._threads(), result)
        operands = self._blocked(self.target) + self._blocked_weight()
        # This kernel cannot add a bias, so that is done from a second copy of its result.
        return self._blocked(self.source) + max(
            operands + adds_bias * self._blocked(self.source), result
        )

    def to_weight(self) -> int:
        result = logical_bytes(self.weight)
        if not self._is_direct_for_weight():
            return result + self._unfolding_for_weight()
        if self.groups == 1 and self.source.shape[1] in self.colours and not self._is_pointwise():
            return result + max(self._blocked(self.target), result)
        operands = self._blocked(self.source) + self._blocked(self.target) + self._subsampled()
        return self._blocked_weight() + max(operands, result)

    def strided_buffers(self) -> int:
        """What ``to_source`` takes beside its operands in channels-last."""
        is_taken = max(self.stride) > 1 and not self.is_depthwise()
        return torch.get_num_threads() * _STRIDED_BUFFER_BYTES if is_taken else 0

    def in_channels_last(self, *, transposed: bool, has_bias: bool) -> int:
        """What forward takes beside its result. A transposed kernel adds a bias from a copy."""
        weight = logical_bytes(self.weight) if self.is_depthwise() else self._blocked_weight()
        if not transposed:
            return weight
        adds_apart = has_bias and max(self.stride) > 1 and self.lanes > Avx2Convolution.lanes
        return weight + self.strided_buffers() + adds_apart * logical_bytes(self.source)

    def is_ordinary(self) -> bool:
        """In float32 and in whole blocks of channels, where oneDNN has no choice to make."""
        sizes, channels = self.weight.shape[2:], self.source.shape[1]
        has_blocks = channels == 3 or not channels % self.lanes
        has_blocks &= not self.target.shape[1] % self.lanes
        is_small_depthwise = self.is_depthwise() and max(sizes) <= _WIDEST_DEPTHWISE_FILTER
        return (
            self.weight.dtype == torch.float32
            and has_blocks
            and (self.groups == 1 or is_small_depthwise)
            and len(sizes) < 3
            and max(self.dilation) == 1
            and all(2 * padding < size for padding, size in zip(self.padding, sizes, strict=False))
        )

    def unforeseen_bytes(self, *, in_backward: bool) -> int:
        """What oneDNN may add if it chooses another kernel, as seen in a sweep of random shapes.

        That is a float32 copy of the larger operand and some of the weight, and for each thread a
        padded or unfolded sample. In backward, threads also sum the weight's gradient apart.
        """
        widening = max(torch.float32.itemsize // self.weight.itemsize, 1)
        operand = max(self._blocked(self.source), self._blocked(self.target))
        sample = max(operand // max(len(self.source), 1), self._columns())
        weight = self._weight_with_padded_groups()
        if self.is_depthwise() and widening == max(self.dilation) == 1:
            weight = logical_bytes(self.weight)
        weights = weight * (_WEIGHT_COPIES + in_backward * self._threads())
        samples = sample * torch.get_num_threads()
        return widening * (operand + weights + samples) + self.thread_buffers()

    def thread_buffers(self) -> int:
        return torch.get_num_threads() * _THREAD_BUFFER_BYTES

    def for_weight_in_channels_last(self) -> int:
        """Such operands are not copied, and the direct kernel pads each group's channels."""
        if self._never_direct_for_weight() or self.weight.shape[-1] > _WIDEST_DIRECT_FILTER:
            return self._unfolding_for_weight()
        if self.is_depthwise() and self._is_direct_for_weight():
            return 0
        return self._weight_with_padded_groups()

    def _weight_with_padded_groups(self) -> int:
        outputs, inputs = len(self.weight) // self.groups, self.weight.shape[1]
        pairs = self.groups * round_up(outputs, self.lanes) * round_up(inputs, self.lanes)
        return pairs * logical_bytes(self.weight[0, 0])

    def _unfolding_for_weight(self) -> int:
        """Beside its columns, a thread has room for four copies of the weight."""
        positions = math.prod(self.target.shape[3 if self.target.dim() == 5 else 2 :])
        is_shared_out = positions // torch.get_num_threads() < _POSITIONS_FOR_A_THREAD
        per_thread = self._columns() + 4 * logical_bytes(self.weight)
        return per_thread * (torch.get_num_threads() if is_shared_out else 1)

    def _pads_past_the_filter(self) -> bool:
        """Some outputs then read only padding, which no direct kernel allows."""
        sizes = self.weight.shape[2:]
        spans = [(size - 1) * step + 1 for size, step in zip(sizes, self.dilation, strict=False)]
        return any(padding >= span for padding, span in zip(self.padding, spans, strict=False))

    def _is_direct_forward(self) -> bool:
        sizes = self.weight.shape[2:]
        if self._pads_past_the_filter():
            return False
        if self.is_depthwise():
            return self.padding[-1] <= 4
        is_awkward = sizes[-1] > 7 and any(self.padding) and max(self.stride) > 1
        return self._fills_blocks() and self.padding[-1] <= 3 and not is_awkward

    def _is_direct_for_weight(self) -> bool:
        width = self.weight.shape[-1]
        if self._never_direct_for_weight():
            return False
        if self.is_depthwise():
            return width <= _WIDEST_DEPTHWISE_FILTER and self.padding[-1] <= width // 2
        return self._fills_blocks() and self.padding[-1] < width <= _WIDEST_DIRECT_FILTER

    def _never_direct_for_weight(self) -> bool:
        channels = self.source.shape[1]
        is_narrow_volume = self.source.dim() == 5 and channels != 3 and channels % self.lanes != 0
        # Only the height and the depth count, as in ResNet's last stage on 64 x 64 images.
        sides = zip(self.source.shape[2:-1], self.weight.shape[2:-1], strict=True)
        is_lower_than_filter = any(side < size for side, size in sides)
        return is_narrow_volume or is_lower_than_filter or max(self.dilation) > 1

    def is_depthwise(self) -> bool:
        """The depthwise kernels do not take volumes."""
        return self._has_a_group_for_each_channel() and self.source.dim() < 5

    def _has_a_group_for_each_channel(self) -> bool:
        return self.groups == self.source.shape[1] == self.target.shape[1] > 1

    def _is_pointwise(self) -> bool:
        return max(self.weight.shape[2:]) == 1 and not any(self.padding)

    def _fills_blocks(self) -> bool:
        """Channels can be padded, but not those of each group."""
        return self._has_groups_of(self.lanes)

    def _has_groups_of(self, channels: int) -> bool:
        block = channels * self.groups
        return self.groups == 1 or not (
            self.source.shape[1] % block or self.target.shape[1] % block
        )

    def _blocked(self, images: Tensor) -> int:
        channels = images.shape[1]
        return logical_bytes(images) // channels * round_up(channels, self.lanes)

    def _blocked_weight(self) -> int:
        if self.groups > 1:
            return logical_bytes(self.weight)
        outputs, inputs = (round_up(count, self.lanes) for count in self.weight.shape[:2])
        return outputs * inputs * logical_bytes(self.weight[0, 0])

    def _columns(self) -> int:
        """One group of one sample, unfolded. A volume is unfolded a slice at a time."""
        if self._is_pointwise() and max(self.stride) == 1:
            return 0
        return math.prod(self.target.shape[2:][-2:]) * logical_bytes(self.weight[0])

    def _subsampled(self) -> int:
        """A strided 1x1 filter first gathers the positions that it reads."""
        if not self._is_pointwise() or self.is_depthwise():
            return 0
        return torch.get_num_threads() * self._columns()

    def _threads(self) -> int:
        return min(torch.get_num_threads(), len(self.source) * self.groups)


class Avx512Convolution(Avx2Convolution):
    """AVX-512 in float32. Groups that do not fill a block have narrower kernels."""

    lanes = 16
    colours = (1, 2, 3)

    def to_weight(self) -> int:
        """A source that is neither an image nor a whole block is left to the kernel for AVX2."""
        is_narrow = self.groups == 1 and max(self.colours) < self.source.shape[1] < self.lanes
        if is_narrow and self.weight.dtype == torch.float32 and not self._is_pointwise():
            return Avx2Convolution(**vars(self)).to_weight()
        return super().to_weight()

    def _is_direct_forward(self) -> bool:
        if self.is_depthwise():
            return super()._is_direct_forward()
        return self._fills_blocks() and not self._pads_past_the_filter()

    def _is_direct_for_weight(self) -> bool:
        fills_blocks = self.is_depthwise() or self._has_groups_of(Avx2Convolution.lanes)
        return fills_blocks and super()._is_direct_for_weight()

    def _never_direct_for_weight(self) -> bool:
        return max(self.dilation) > 1 and (max(self.stride) > 1 or self.is_depthwise())

    def _fills_blocks(self) -> bool:
        return self._has_groups_of(4)


class Bfloat16Convolution(Avx512Convolution):
    """The weight's gradient is summed in float32, from transposed copies of a sample."""

    def to_weight(self) -> int:
        takes_buffers = self._is_direct_for_weight() and not self.is_depthwise()
        return super().to_weight() + (self._weight_buffers() if takes_buffers else 0)

    def for_weight_in_channels_last(self) -> int:
        if self.is_depthwise() and self._is_direct_for_weight():
            return 0
        return self._weight_with_padded_groups() + self._weight_buffers()

    def _weight_buffers(self) -> int:
        samples = self._padded_sample(self.source) + self._padded_sample(self.target)
        return 2 * self._weight_with_padded_groups() + samples

    def _padded_sample(self, images: Tensor) -> int:
        in_a_group = images.shape[1] // self.groups
        return self.groups * round_up(in_a_group, self.lanes) * logical_bytes(images[0, 0])


class AmxConvolution(Bfloat16Convolution):
    """bfloat16 in channels-last kernels, whose result is copied twice into another layout."""

    def to_target(self) -> int:
        return self._computed_from(self.source, logical_bytes(self.target))

    def to_source(self, adds_bias: bool = False) -> int:
        return self._computed_from(self.target, logical_bytes(self.source))

    def to_weight(self) -> int:
        return logical_bytes(self.source, self.target) + self.for_weight_in_channels_last()

    def _computed_from(self, operand: Tensor, result: int) -> int:
        operands = logical_bytes(operand, self.weight) + self._thread_buffers(operand)
        return result + max(operands, 2 * result)

    def _thread_buffers(self, operand: Tensor) -> int:
        """A thread pads a copy of the sample that it reads."""
        return 0 if self._is_pointwise() else self._threads() * self._padded_sample(operand)


class Float16Convolution(AmxConvolution):
    """Channels-last too, but the weight's gradient has only a plain kernel, without buffers."""

    def to_weight(self) -> int:
        return 3 * logical_bytes(self.weight)

    def for_weight_in_channels_last(self) -> int:
        return 0

    def _thread_buffers(self, operand: Tensor) -> int:
        return 0
