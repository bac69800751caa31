"""ALBERT that halts against stock ALBERT, as taggers of CoNLL-2003."""
