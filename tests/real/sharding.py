"""Runs of the stock Trainer with sharded weights. As a module, it is one of two ranks: `ENGINE FOLDER [CASE ...]`."""

import faulthandler
import gc
import json
import os
import sys
from pathlib import Path

import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from transformers import DataCollatorForSeq2Seq, LlamaConfig, LlamaForCausalLM, Seq2SeqTrainer, set_seed
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import transformers_ut as ut
from tests import tiny, trainers

SEQ2SEQ, CAUSAL = ut.UniversalTransformerForSeq2SeqLM, ut.UniversalTransformerForCausalLM
SURE = {"halting": "confidence", "halting_patience": 1, "halting_threshold": 0.15}
RULES = {
    "fixed": {"halting": "none", "num_encoder_steps": 2, "num_decoder_steps": 2, "position_embedding": "relative"},
    "act": {"layers_per_step": 2, "halted_keys": "projected", "step_embedding": "learned", "halting_threshold": 0.6},
    "confidence": SURE | {"halting_in_training": True, "halting_dropout": 0, "num_coda_layers": 1},
    "gate": {"halting": "gate", "num_encoder_steps": 2, "num_decoder_steps": 3, "tie_word_embeddings": False},
    "drawn": {"halting": "none", "num_encoder_steps": 2, "num_decoder_steps": 2, "max_extra_steps": 2}
    | {"backprop_steps": 2, "input_injection": "concat", "num_prelude_layers": 1},
}
CASES = {
    f"{kind}-{rule}": (head, RULES[rule]) for kind, head in (("seq2seq", SEQ2SEQ), ("causal", CAUSAL)) for rule in RULES
}
CASES["seq2seq-confidence"] = SEQ2SEQ, RULES["confidence"] | {"tie_word_embeddings": False}
CASES["seq2seq-length"] = SEQ2SEQ, {"halting": "input_length", "num_decoder_steps": 1, "transition": "sepconv"}
# At first only one rank needs the last block, and later none does.
CASES["causal-blocks"] = (
    CAUSAL,
    {"num_blocks": 3, "layers_per_step": 2, "halted_keys": "projected", "halting_threshold": 0.3},
)
CASES["llama"] = LlamaForCausalLM, {}
WRAPPING = {
    "fsdp-by-layer": {"auto_wrap_policy": "transformer_based_wrap"},
    # At this size, attention is a unit and its projections are not. At the next, nearly every module is one.
    "fsdp-by-size": {"auto_wrap_policy": "size_based_wrap", "min_num_params": 300},
    "fsdp-by-small-size": {"auto_wrap_policy": "size_based_wrap", "min_num_params": 20},
}


def cases(engine):
    """Accelerate cannot wrap a stock model by size: it tries to wrap the list of layers too."""
    return [case for case in CASES if case != "llama" or "size" not in engine]


def is_tied(engine):
    """By size, the two ends of any model fall into different units, and FSDP refuses to tie those."""
    return "size" not in engine


def new_model(case, tied=True):
    head, settings = CASES[case]
    settings = {"tie_word_embeddings": tied} | settings
    if head is not LlamaForCausalLM:
        return tiny.model(head, **settings)
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 2}
    return tiny.scramble(head(LlamaConfig(vocab_size=tiny.VOCABULARY, **settings, **shape)), 0)


def new_trainer(case, folder, tied, engine=None):
    """Three updates of four ragged rows: in one process, or as two rows on each rank."""
    set_seed(0)
    model, rows = new_model(case, tied), trainers.pairs(12)
    if not model.config.is_encoder_decoder:
        rows = [{name: [2, *row["input_ids"]] for name in ("input_ids", "labels")} for row in rows]
    settings = {"max_steps": 3, "learning_rate": 0.1, "train_sampling_strategy": "sequential"}
    settings |= {"per_device_train_batch_size": 2 if engine else 4, "per_device_eval_batch_size": 2}
    settings |= {"predict_with_generate": model.config.is_encoder_decoder, "generation_max_length": 4}
    if engine in WRAPPING:
        settings["ddp_backend"] = "gloo"
    elif engine:
        # With no threshold, small weights are sharded too.
        zero = {"stage": int(engine[-1]), "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 600}
        zero |= {"stage3_gather_16bit_weights_on_model_save": True, "stage3_prefetch_bucket_size": 600}
        taken_over = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"
        settings["deepspeed"] = dict.fromkeys(taken_over, "auto")
        settings["deepspeed"] |= {"zero_optimization": zero, "zero_allow_untested_optimizer": True}
        settings |= {"use_cpu": False, "ddp_backend": "gloo"}
    if engine == "zero3":
        model.save_pretrained(folder / "start")
        torch.distributed.barrier()
    arguments = trainers.arguments(folder, **settings)
    if engine == "zero3":  # Once the arguments exist, a model is sharded as it loads.
        model = type(model).from_pretrained(folder / "start")
        assert hasattr(model.lm_head.weight, "ds_id")
    if engine in WRAPPING:
        # Accelerate chooses FSDP for accelerators only. This makes the choice for it; the rest is its usual path.
        state = Accelerator(cpu=True).state
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        wrapping = WRAPPING[engine]
        state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, state_dict_type="FULL_STATE_DICT", **wrapping
        )
    return Seq2SeqTrainer(model, arguments, DataCollatorForSeq2Seq(tiny.tokenizer(), model), rows)


def run(engine, case, folder):
    trainer, depths = new_trainer(case, folder, is_tied(engine), engine), []
    if case != "llama":
        note = lambda _, args, output: depths.append(int(output.ponder_steps.max()))  # noqa: E731
        trainer.model.model.decoder.register_forward_hook(note)
    trainer.train()
    trained, weight = depths[:], next(trainer.model.parameters())
    report = {"depths": trained, "sharded": hasattr(weight, "ds_id") or hasattr(weight, "placements")}
    report["wrapper"] = type(trainer.model_wrapped).__name__
    trainer.save_model()
    if case == "seq2seq-act":
        report["predictions"] = trainer.predict(trainer.train_dataset[:4]).predictions.tolist()
    (folder / f"rank-{os.environ['RANK']}.json").write_text(json.dumps(report))
    AcceleratorState._reset_state()
    unset_hf_deepspeed_config()


if __name__ == "__main__":
    faulthandler.dump_traceback_later(500, exit=True)  # A hang says where it is.
    engines, folder = sys.argv[1].split(","), Path(sys.argv[2])
    if engines[0].startswith("zero"):
        import deepspeed

        # It would compile a faster way to add up over processes.
        sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
        PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)  # Or it counts one process.
        deepspeed.init_distributed("gloo")
    gc.freeze()  # DeepSpeed collects many times as it starts.
    for engine in engines:
        for case in sys.argv[3:] or cases(engine):
            print(engine, case, flush=True)
            run(engine, case, folder / engine / case)
    torch.distributed.barrier()
    os._exit(0)  # Gloo can deadlock with the interpreter's lock while a process group is freed.
