"""Tiny models and batches that the tests share."""

import warnings
from contextlib import contextmanager

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerFast

from transformers_ut import UniversalTransformerConfig, UniversalTransformerForSeq2SeqLM

VOCABULARY = 24


@contextmanager
def quietly():
    """The tests cross settings that some of their models have no use for."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"`\w+` has no effect")
        yield


def config(**settings):
    shape = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    loop = {"num_encoder_steps": 5, "num_decoder_steps": 5, "dropout": 0.0, "ponder_weight": 0.1}
    if (kind := settings.get("position_embedding")) in ("grid", "neighbours"):
        shape["grid_shape"] = [2, 3, 2] if kind == "grid" else [4, 3]
    with quietly():
        return UniversalTransformerConfig(**{**shape, **loop, **settings})


def scramble(model, seed):
    """Weights under which every norm and bias matters, and tokens halt at many different steps."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if "halting" in name:
                parameter.copy_(noise * 2.4 / parameter.shape[-1] ** 0.5 if noise.dim() > 1 else noise * 0.1 - 0.5)
            elif parameter.dim() == 1:
                parameter.copy_(noise * 0.1 + name.endswith("norm.weight"))
            else:
                parameter.copy_(noise * parameter.shape[-1] ** -0.5)
    return model


def model(head=UniversalTransformerForSeq2SeqLM, seed=0, **settings):
    with quietly():
        return scramble(head(config(**settings)), seed).eval()


def rows(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(2, VOCABULARY, (length,), generator=generator) for length in lengths]


def pad(rows, value=0, side="right"):
    """The padded ids and their mask."""
    return tuple(
        pad_sequence(tensors, batch_first=True, padding_value=filler, padding_side=side)
        for tensors, filler in ((rows, value), ([torch.ones_like(row) for row in rows], 0))
    )


def inputs(lengths=(7, 3, 5), seed=0, side="right"):
    return dict(zip(("input_ids", "attention_mask"), pad(rows(*lengths, seed=seed), side=side), strict=True))


def batch(sources=(7, 3, 5), targets=(4, 6, 2), seed=0):
    return {**inputs(sources, seed), "labels": pad(rows(*targets, seed=seed + 1), -100)[0]}


def tokenizer(**settings):
    """Words of one letter, from a to u."""
    words = ["<pad>", "</s>", "<unk>", *"abcdefghijklmnopqrstu"]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>", unk_token="<unk>", **settings
    )


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def gradients(model, loss):
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return dict(
        zip(
            trained,
            torch.autograd.grad(loss, list(trained.values()), retain_graph=True, materialize_grads=True),
            strict=True,
        )
    )
