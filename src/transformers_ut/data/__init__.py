"""Users' files to data sets, and data sets to tokens."""

from ..errors import DataError
from .reading import read_inputs, read_labelled, read_pairs, read_symbols, read_tagged, read_texts
from .request import Report
from .token_ids import check_lengths, label_names, tokenize_labelled, tokenize_pairs, tokenize_tagged, tokenize_texts
from .tokenization import causal_tokenizer, load_tokenizer, train_tokenizer

__all__ = [
    "DataError",
    "Report",
    "causal_tokenizer",
    "check_lengths",
    "label_names",
    "load_tokenizer",
    "read_inputs",
    "read_labelled",
    "read_pairs",
    "read_symbols",
    "read_tagged",
    "read_texts",
    "tokenize_labelled",
    "tokenize_pairs",
    "tokenize_tagged",
    "tokenize_texts",
    "train_tokenizer",
]
