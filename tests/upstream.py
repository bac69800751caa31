"""Imports the testers that `scripts/fetch_upstream_tests.py` has fetched."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

import pytest
import transformers
from transformers import PreTrainedConfig

from transformers_ut.integrations.remote_code import AUTO_CLASSES

FOLDER = Path(__file__).parents[1] / ".cache" / f"transformers-{transformers.__version__}"
if not FOLDER.exists():
    pytest.skip("Transformers' testers are missing: run scripts/fetch_upstream_tests.py", allow_module_level=True)

# A value other than the default for each field that all configs have.
COMMON_SETTINGS = {
    "return_dict": False,
    "output_hidden_states": True,
    "output_attentions": True,
    "dtype": "float16",
    "chunk_size_feed_forward": 3,
    "architectures": ["Other"],
    "id2label": {0: "only"},
    "label2id": {"only": 0},
    "problem_type": "regression",
}
assert all(hasattr(PreTrainedConfig(), name) for name in COMMON_SETTINGS)

# The source distribution lacks these modules, which the testers import.
for name, contents in {
    "": {"__path__": [str(FOLDER)]},
    ".exporters.test_export": {"ExportTesterMixin": type("ExportTesterMixin", (), {})},
    ".generation.test_utils": {"GenerationTesterMixin": type("GenerationTesterMixin", (), {})},
    ".utils.test_configuration_utils": {"config_common_kwargs": COMMON_SETTINGS},
}.items():
    sys.modules[f"upstream_tests{name}"] = module = ModuleType(f"upstream_tests{name}")
    vars(module).update(contents)

modeling = importlib.import_module("upstream_tests.test_modeling_common")
configuration = importlib.import_module("upstream_tests.test_configuration_common")

# The testers tell heads by the library's lists of its own classes, and would pass over ours without a word.
for mapping, auto in {
    "MODEL_MAPPING_NAMES": ("AutoModel", "AutoModelForTextEncoding"),
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES": ("AutoModelForSeq2SeqLM",),
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES": ("AutoModelForCausalLM",),
    "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES": ("AutoModelForSequenceClassification",),
    "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES": ("AutoModelForTokenClassification",),
    "MODEL_FOR_MASKED_LM_MAPPING_NAMES": ("AutoModelForMaskedLM",),
    "MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES": ("AutoModelForQuestionAnswering",),
}.items():
    ours = {"universal_transformer": tuple(AUTO_CLASSES[name] for name in auto)}
    setattr(modeling, mapping, {**getattr(modeling, mapping), **ours})
