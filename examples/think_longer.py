"""Trains a loop and an untied model on the running parity of 32 bits, and tests both on up to 320."""

import argparse

from transformers_ut.tasks import reproduce

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", default="runs/parity")
    args = parser.parse_args()

    # The recipe is src/transformers_ut/tasks/configs/parity-cpu.yaml. Any keyword here overrides it.
    loop, untied = reproduce("parity", args.output, models=["loop", "untied"], seeds=[args.seed])

    print("\n        rows wholly right\n  bits     loop   untied   the loop's mean steps")
    for ours, theirs in zip(loop["test"]["by_length"], untied["test"]["by_length"], strict=True):
        right = f"{ours['sequence_accuracy']:9.2f}{theirs['sequence_accuracy']:9.2f}"
        print(f"{ours['bits']:6}{right}{ours['mean_steps']:9.1f}")
    print(f"\nThe picture is {args.output}/think-longer.png")
