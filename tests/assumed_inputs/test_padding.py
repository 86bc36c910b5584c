"""The attention mask and the pad token of a made-up batch of texts."""

import pytest
import torch
from torch import nn

import nbsize
from tests.assumed_inputs import published
from tests.assumed_inputs.support import (
    DECODER,
    TEXT,
    assumed,
    real_train_peak,
    train_peak,
    transformer,
)
from tests.support import notes_of


def llama(device="meta"):
    return transformer("LlamaForCausalLM", device, **DECODER)


def tell_mask(module, args, kwargs):
    raise ValueError(kwargs["attention_mask"].tolist())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "config", "padded_row"),
    [("LlamaForCausalLM", DECODER, [0, 1, 1]), ("BertModel", TEXT, [1, 1, 0])],
)
def test_a_model_that_generates_is_padded_on_the_left(name, config, padded_row):
    model = transformer(name, **config)
    model.register_forward_pre_hook(tell_mask, with_kwargs=True)
    with pytest.raises(nbsize.TraceError) as told:
        nbsize.frame(model, input_size=(3, 3), dtypes="int64")
    assert str([padded_row] * 3) in str(told.value)


@pytest.mark.parametrize(
    ("options", "is_padded"),
    [
        ({"batch_size": 2}, True),
        ({"input_size": (2, 2)}, True),
        ({"input_size": {"input_ids": (2, 8)}}, True),
        ({"input_size": {"input_ids": (2, 8), "attention_mask": (2, 8)}}, True),
        ({"input_size": (1, 8)}, False),
        ({"input_size": (2, 1)}, False),
        ({"input_size": (2, 8), "kwargs": {"attention_mask": None}}, False),
        ({"kwargs": {"input_ids": torch.ones(2, 8).long()}}, False),
    ],
)
def test_only_several_made_up_texts_are_padded(options, is_padded):
    inputs, assumptions = assumed(llama(), **options)
    assert ("attention_mask" in inputs) == is_padded
    assert ("attention_mask has padding" in assumptions) == is_padded


@pytest.mark.usefixtures("without_onednn")
def test_the_peak_is_that_of_a_real_padded_batch():
    model = llama("cpu")
    padded = train_peak(model, input_size=(4, 256))
    unpadded = train_peak(model, input_size=(4, 256), kwargs={"attention_mask": None})
    # At least the mask that attention saves: a float for each pair of tokens.
    assert padded - unpadded >= 4 * 256 * 256 * 4
    ids = torch.randint(3, 100, (4, 256))
    mask = (torch.arange(256) >= torch.tensor([[0], [9], [70], [200]])).long()
    real = real_train_peak(model, input_ids=ids, attention_mask=mask, labels=ids.clone())
    assert padded == pytest.approx(real, rel=0.02)


def test_a_mask_for_each_pair_of_many_tokens_is_counted_without_being_made():
    frame = nbsize.frame(llama(), input_size=(128, 32_768), mode="eval")
    assert frame["inference_peak_bytes"].sum() > 128 * 32_768**2


def test_a_search_that_starts_from_one_text_pads_the_larger_batches():
    model = llama()
    rows = nbsize.sweep(model, input_size=(1, 64), batch_size=[1, 4], mode="train")
    assert rows["train_peak_bytes"].iloc[1] == train_peak(model, input_size=(4, 64))


class TakesIds(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = transformer("BertModel", **TEXT)

    def forward(self, input_ids):
        return self.encoder(input_ids).pooler_output


class TakesMask(TakesIds):
    def forward(self, input_ids, attention_mask):
        return self.encoder(input_ids, attention_mask).pooler_output


def test_a_wrapper_gets_a_mask_only_if_it_takes_one():
    assert assumed(TakesIds(), batch_size=2)[0] == "input_ids=int64 (2, 512)"
    assert assumed(TakesMask())[0] == "input_ids=int64 (1, 512), attention_mask=int64 (1, 512)"


def test_a_step_gets_only_the_ids():
    frame = nbsize.frame(llama(), step=lambda model, ids: model(ids, labels=ids).loss, batch_size=2)
    assert notes_of(frame)["input"] == "int64 (2, 512)"


def test_a_classifier_without_a_pad_token_is_sized_as_if_it_had_one():
    model = transformer("LlamaForSequenceClassification", **DECODER)
    assert "no pad_token_id" in assumed(model, input_size=(2, 8))[1]
    assert model.config.pad_token_id is None


@pytest.mark.slow
def test_sentence_transformers():
    pytest.importorskip("sentence_transformers")
    model = published.sentence_transformer(transformer("BertModel", "cpu", **TEXT), 48)
    assert assumed(model, batch_size=3)[0] == "int64 (3, 48), int64 (3, 48)"
    assert assumed(model, input_size=(2, 1))[0] == "int64 (2, 1), int64 (2, 1)"
    ids = torch.ones(3, 48).long()
    features = {"input_ids": ids, "attention_mask": ids.tril(diagonal=20)}
    assert train_peak(model, batch_size=3) == train_peak(model, features)


@pytest.mark.slow
def test_static_embeddings_take_their_texts_end_to_end():
    library = pytest.importorskip("sentence_transformers")
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}))
    layer = library.sentence_transformer.modules.StaticEmbedding(tokenizer, embedding_dim=4)
    model = library.SentenceTransformer(modules=[layer], device="cpu")
    assert assumed(model, input_size=(3, 5))[0] == "int64 (15,), int64 (3,)"
