# Part of transformers-ut (Apache-2.0). Saving the model writes the whole code.
from transformers_ut import *
