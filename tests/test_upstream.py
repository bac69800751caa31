"""Transformers' own testers, on every head."""

import unittest
from unittest import mock

import pytest
from transformers.utils import ModelOutput

import transformers_ut as ut
from tests import tiny
from tests.upstream import configuration, modeling

pytestmark = pytest.mark.slow


class Shapes:
    """What `ModelTesterMixin` asks of a model tester."""

    batch_size = 3
    seq_length = encoder_seq_length = decoder_seq_length = 7
    hidden_size, num_attention_heads, num_hidden_layers = 16, 2, 2
    vocab_size, num_labels, pad_token_id = 64, 2, 0
    is_training = True

    def __init__(self, **stacks):
        self.stacks = stacks

    def get_config(self):
        return tiny.config(vocab_size=64, num_encoder_steps=2, num_decoder_steps=2, **self.stacks)

    def prepare_config_and_inputs_for_common(self):
        config, inputs = self.get_config(), tiny.inputs((7, 7, 5))
        if config.is_encoder_decoder:
            inputs |= {f"decoder_{name}": value for name, value in tiny.inputs((7, 6, 7), seed=1).items()}
        return config, inputs


class Common(modeling.ModelTesterMixin):
    test_can_init_all_missing_weights_before_2023 = True  # Or it skips a model without a year in its first line.

    def test_attention_outputs(self):
        # The tester knows how many fields an output has, so it is not to count the ponder fields.
        def count(value):
            return sum("ponder" not in name for name in value) if isinstance(value, ModelOutput) else len(value)

        with mock.patch.object(modeling, "len", count, create=True):
            super().test_attention_outputs()

    @unittest.skip("Asks for GenerationTesterMixin, which Transformers does not distribute; see test_generation.py")
    def test_generation_tester_mixin_inheritance(self):
        pass


class TestSeq2Seq(Common, unittest.TestCase):
    all_model_classes = (ut.UniversalTransformerModel, ut.UniversalTransformerForSeq2SeqLM)
    model_tester = Shapes()
    is_encoder_decoder = True


class TestEncoder(Common, unittest.TestCase):
    all_model_classes = (
        ut.UniversalTransformerEncoderModel,
        ut.UniversalTransformerForSequenceClassification,
        ut.UniversalTransformerForTokenClassification,
        ut.UniversalTransformerForMaskedLM,
        ut.UniversalTransformerForQuestionAnswering,
    )
    model_tester = Shapes(is_encoder_decoder=False)


class TestDecoder(Common, unittest.TestCase):
    all_model_classes = (ut.UniversalTransformerForCausalLM,)
    model_tester = Shapes(is_encoder_decoder=False, is_decoder=True)


class TestConfig(unittest.TestCase):
    def test_common(self):
        configuration.ConfigTester(self, config_class=ut.UniversalTransformerConfig).run_common_tests()
