"""Users' files to data sets, and data sets to tokens."""

from .reading import read_inputs, read_pairs
from .report import DataError, Report
from .tokenization import load_tokenizer, tokenize_pairs, train_tokenizer

__all__ = ["DataError", "Report", "load_tokenizer", "read_inputs", "read_pairs", "tokenize_pairs", "train_tokenizer"]
