"""What it takes to call transformers' ``generate()`` so that it runs to its last token."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nbsize.introspect.ancestry import descends_from
from nbsize.introspect.signatures import parameters_of

#: Keywords that nbsize cannot follow, and why.
_REFUSED = {
    "assistant_model": "how many of its tokens are accepted depends on the weights",
    "prompt_lookup_num_tokens": "how many of its tokens are accepted depends on the weights",
    "custom_generate": "it runs code from elsewhere",
    "trust_remote_code": "it runs code from elsewhere",
}
#: Each of these would end a run early, or tell someone of made-up tokens.
_DROPPED = ("max_length", "stopping_criteria", "streamer", "synced_gpus")
_TO_THE_END = dict.fromkeys(("eos_token_id", "max_time", "stop_strings"))
#: Inputs with an entry for each token of the prompt, and what a generated token adds to each.
_PER_TOKEN = {"attention_mask": 1, "token_type_ids": 0, "mm_token_type_ids": 0, "inputs_embeds": 0}
_WHOLE_PROMPT = 2**40


def check_keywords(name: str, keywords: Mapping[str, Any]) -> None:
    for keyword, why in _REFUSED.items():
        if keywords.get(keyword):
            raise ValueError(f"{name} cannot take {keyword}: {why}.")
    if keywords.get("cache_implementation") == "paged":
        raise ValueError(f"{name} cannot take a paged cache, which fills the memory it is given.")


def generator_in(model: nn.Module) -> Any:
    """The transformers model whose ``generate()`` this one has, if there is one."""
    is_library_model = descends_from(model, "transformers") or descends_from(model, "peft")
    found = (
        item
        for item in nn.Module.modules(model)
        if descends_from(item, "transformers", "GenerationMixin")
    )
    return next(found, None) if is_library_model else None


def stated_tokens(keywords: Mapping[str, Any]) -> int | None:
    """How many new tokens the keywords ask for, unless that depends on the prompt's length."""
    config = keywords.get("generation_config")
    count: int | None = keywords.get("max_new_tokens") or getattr(config, "max_new_tokens", None)
    return count


def stated_length(keywords: Mapping[str, Any]) -> int | None:
    config = keywords.get("generation_config")
    length: int | None = keywords.get("max_length") or getattr(config, "max_length", None)
    return length


class GenerateCall:
    """One call of ``generate()``, which can also be made as if many tokens had been generated."""

    def __init__(
        self,
        generator: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        keywords: dict[str, Any],
    ) -> None:
        self._generator = generator
        names = parameters_of(generator)
        given = dict(zip(names, args, strict=False)) | kwargs | keywords
        self._given = given
        self.keywords = {key: item for key, item in given.items() if key not in _DROPPED}
        self.keywords.pop("labels", None)
        # Compiling is not modelled, and would be undone anyway.
        self.keywords |= _TO_THE_END | {"disable_compile": True}
        configs = (generator.generation_config, given.get("generation_config"))
        self._configs = [config for config in reversed(configs) if config is not None]
        for config in self._configs:
            vars(config).update(_TO_THE_END)
        self._is_encoder_decoder = bool(generator.config.is_encoder_decoder)

    def setting(self, name: str) -> Any:
        values = (self._given.get(name), *(getattr(config, name, None) for config in self._configs))
        return next((value for value in values if value is not None), None)

    @property
    def new_tokens(self) -> int:
        if count := stated_tokens(self._given):
            return count
        prompt = self._prompt()
        length, start = stated_length(self._given) or 0, 1 if prompt is None else prompt.shape[1]
        if length <= start:
            raise ValueError(f"max_length is {length}, and the prompt has {start} tokens already.")
        return length - start

    @property
    def is_guided(self) -> bool:
        """Guidance runs the model again on a text of its own, with a second cache."""
        return self.setting("guidance_scale") not in (None, 1)

    @property
    def can_be_lengthened(self) -> bool:
        """Whether a longer prompt leaves the same in memory as generating its tokens would."""
        keeps_maps = self.setting("return_dict_in_generate") and self.setting("output_attentions")
        has_prompt = self._is_encoder_decoder or self._prompt() is not None
        return has_prompt and not (self.is_guided or keeps_maps)

    def lengthened(self, tokens: int, decoder_start: int) -> dict[str, Any]:
        """What to put in place of some keywords, so that the prompt has this many more tokens.

        ``decoder_start`` is how many tokens an encoder-decoder's output begins with.
        """
        changed: dict[str, Any] = {}
        if self.setting("prefill_chunk_size"):
            changed["prefill_chunk_size"] = _WHOLE_PROMPT
        if self._is_encoder_decoder:
            first = next(item for item in self.keywords.values() if isinstance(item, Tensor))
            starts = (self.setting("decoder_start_token_id"), self.setting("bos_token_id"), 0)
            start = next(token for token in starts if token is not None)
            shape = len(first), decoder_start + tokens
            changed["decoder_input_ids"] = first.new_full(shape, start, dtype=torch.long)
            fills = {"decoder_attention_mask": 1}
        else:
            # Any id will do that is neither padding nor the stand-in for an image.
            fills = _PER_TOKEN | {"input_ids": int(self.setting("pad_token_id") == 0)}
        for name, fill in fills.items():
            if isinstance(old := self.keywords.get(name), Tensor):
                added = old.new_full((len(old), tokens, *old.shape[2:]), fill)
                changed[name] = torch.cat([old, added], dim=1)
        if self.keywords.get("position_ids") is not None:
            changed["position_ids"] = None
        return changed

    def kept_scores(self) -> int:
        """How many tensors of scores the result keeps for each token."""
        if not self.setting("return_dict_in_generate"):
            return 0
        has_scores, has_logits = (bool(self.setting(f"output_{n}")) for n in ("scores", "logits"))
        return has_scores + has_logits

    def _prompt(self) -> Tensor | None:
        names = (
            ["decoder_input_ids"] if self._is_encoder_decoder else ["input_ids", "inputs_embeds"]
        )
        return next((self.keywords[n] for n in names if self.keywords.get(n) is not None), None)
