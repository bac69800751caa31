"""Checks a converted language model or ALBERT against its source, in float32. The status is 1 if they differ.

The converted model continues some texts greedily, in one padded batch and with its cache. The source then reads each
whole text alone. It runs in a process of its own, which needs only torch and Transformers, 4 or 5.
"""

import argparse
import gc
import inspect
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

TEXTS = ["In 1969, two people walked on the", "def área(r):\n    return", "Hello"]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def run_converted(name: str, texts: list[str], new_tokens: int) -> tuple[dict[str, Any], list[torch.Tensor]]:
    """What the source is to read, and our logits for each of its rows."""
    import transformers_ut  # noqa: F401

    config = transformers.AutoConfig.from_pretrained(name)
    if config.is_encoder_decoder:
        sys.exit(f"error: {name} has an encoder and a decoder. For T5, use compare_with_t5.py.")
    auto = "AutoModelForCausalLM" if config.is_decoder else "AutoModelForMaskedLM"
    model = getattr(transformers, auto).from_pretrained(name, dtype=torch.float32).to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    ids, mask = map(tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE).get, ("input_ids", "attention_mask"))
    first = {}
    if config.state_init == "random":  # Both start from the same noise.
        noise = torch.randn(len(ids), ids.shape[1] + new_tokens, config.hidden_size).clamp(-3, 3)
        first["initial_state"] = config.state_init_std * noise.to(DEVICE)
    if config.is_decoder:
        # Without the model's own settings, which may sample, penalise or stop.
        model.generation_config = transformers.GenerationConfig(max_new_tokens=new_tokens, pad_token_id=0)
        ids = model.generate(ids, attention_mask=mask, **first)
        mask = torch.nn.functional.pad(mask, (0, new_tokens), value=1)

    def rows(tensor: torch.Tensor) -> list[torch.Tensor]:
        return [row[real.bool()].cpu() for row, real in zip(tensor, mask, strict=True)]

    job = {"auto": auto, "texts": texts, "prompts": tokenizer(texts).input_ids, "ids": rows(ids)}
    job["states"] = rows(first["initial_state"]) if first else [None] * len(texts)
    return job, rows(model(ids, attention_mask=mask, **first).logits)


def run_source(name: str, file: Path, trust: bool) -> None:
    """Replaces the job in the file by the source's token ids and logits."""
    job, logits = torch.load(file), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust)
    model = getattr(transformers, job["auto"]).from_pretrained(name, trust_remote_code=trust).float().to(DEVICE).eval()
    cache = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    for ids, state in zip(job["ids"], job["states"], strict=True):
        first = {} if state is None else {"input_states": state[None].to(DEVICE)}
        logits.append(model(ids[None].to(DEVICE), **first, **cache).logits[0].float().cpu())
    torch.save({"prompts": tokenizer(job["texts"]).input_ids, "logits": logits}, file)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a folder or a name on the Hub")
    parser.add_argument("converted", help="its conversion, unfolded")
    parser.add_argument("file", type=Path, nargs="?", help="texts, one a line (default: three short ones)")
    parser.add_argument("--lines", type=int, default=8, help="how many of its first lines to take")
    parser.add_argument("--new-tokens", type=int, default=8)
    parser.add_argument("--tolerance", type=float, default=1e-3, help="for the logits (default: 0.001)")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with the source")
    parser.add_argument("--python", default=sys.executable, help="the Python that runs the source (default: this one)")
    parser.add_argument("--job", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        return run_source(args.source, args.job, args.trust_remote_code)
    if "auto_map" in transformers.PreTrainedConfig.get_config_dict(args.source)[0] and not args.trust_remote_code:
        parser.error(f"{args.source} runs only with code of its own. If you trust that, add --trust-remote-code")
    if not shutil.which(args.python):
        parser.error(f"--python {args.python} is not a program")

    texts = [*filter(str.strip, args.file.read_text(encoding="utf-8-sig").splitlines())] if args.file else TEXTS
    job, ours = run_converted(args.converted, texts[: args.lines], args.new_tokens)
    gc.collect()  # The two models need not fit into memory together.
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as folder:
        torch.save(job, file := Path(folder, "job.pt"))
        trust = ["--trust-remote-code"] * args.trust_remote_code
        if subprocess.run([args.python, __file__, args.source, args.converted, "--job", file, *trust]).returncode:
            sys.exit(f"error: {args.source} failed under {args.python}. If it needs Transformers 4, set --python.")
        theirs = torch.load(file)

    difference = (torch.cat(ours) - torch.cat(theirs["logits"])).abs().max().item()
    same_ids = job["prompts"] == theirs["prompts"]
    greedy = [
        torch.equal(ids[len(prompt) :], logits[len(prompt) - 1 : -1].argmax(-1))
        for prompt, ids, logits in zip(job["prompts"], job["ids"], theirs["logits"], strict=True)
    ]
    print(f"Same token ids: {same_ids}.\nLargest difference of logits: {difference:.1e}.")
    if job["auto"] == "AutoModelForCausalLM":
        print(f"Same greedy continuations: {sum(greedy)} of {len(greedy)}.")
    if not (same_ids and difference <= args.tolerance and all(greedy)):
        sys.exit("The converted model differs from its source.")


if __name__ == "__main__":
    main()
