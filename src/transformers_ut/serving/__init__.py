"""Serving over HTTP, by Transformers' own server or by vLLM."""
