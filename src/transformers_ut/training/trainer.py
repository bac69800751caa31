"""The stock Trainer, with the checks and callbacks that every run gets."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from accelerate import DistributedType
from accelerate.utils import gather_object
from huggingface_hub.errors import HTTPError
from torch import Tensor
from transformers import PreTrainedModel, ProgressCallback, Seq2SeqTrainer, TrainerCallback
from transformers.integrations import get_reporting_integration_callbacks
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.trainer_utils import rotate_checkpoints

from ..errors import UsageError, gist
from ..publishing import writing
from . import checkpoints
from .callbacks import Progress, SaveOnSignal
from .muon import Muon
from .ponder import PonderCallback
from .settings import Arguments

logger = logging.getLogger(__name__)


class CheckedTrainer(Seq2SeqTrainer):
    """Stops at the first number that is not finite, which the stock one leaves out of its log and trains on.

    `passes` turns a batch into the model's arguments, for one pass or several. `score` gives a validation's metrics.
    """

    carried: Any = None  # what else this process needs to go on from a checkpoint

    def __init__(
        self,
        model: PreTrainedModel,
        args: Arguments,
        callbacks: Sequence[TrainerCallback],
        passes: Callable[[Any], Iterable[Any]],
        score: Callable[[], dict[str, Any]],
        **data: Any,
    ) -> None:
        self.passes, self.score, self.use_cache = passes, score, model.config.use_cache
        # Trainer would delete the checkpoint before the last while another node still writes that.
        self.kept, args.save_total_limit = args.save_total_limit, None
        callbacks = [PonderCallback(args.ponder_warmup_steps), *callbacks]
        try:
            super().__init__(model, args, callbacks=callbacks, **data)
        except (ValueError, ImportError, RuntimeError, OSError, HTTPError) as error:  # of its integrations and the Hub
            raise UsageError(f"Training cannot start: {gist(error)}.") from error
        self.optimizer = Muon(model, args) if args.muon else None
        for integration in get_reporting_integration_callbacks(args.report_to):
            self.add_callback(self.pop_callback(integration))  # behind the ponder callback, to see its values

    def save_on(self, writes: bool) -> None:
        """Lets each process save that `writes` a folder, and refuses sharding that would not end with a whole model."""
        self.args.save_on_each_node = self.model._has_own_folder = writes
        state, folders = self.accelerator.state, sum(gather_object([writes]))
        for name, kind in (("deepspeed", DistributedType.DEEPSPEED), ("fsdp", DistributedType.FSDP)):
            if getattr(self.args, name) and state.distributed_type != kind:
                raise UsageError(f"`{name}` needs GPUs and a launcher, such as torchrun. Here it would be ignored.")
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            if self.args.muon:
                raise UsageError("Muon needs whole matrices, which DeepSpeed and FSDP shard. Set `optim=adamw_torch`.")
            if folders > 1:
                raise UsageError("DeepSpeed and FSDP need an output folder that all nodes share.")
        if self.is_fsdp_enabled:
            if not self.accelerator.is_fsdp2 or "FULL" not in str(state.fsdp_plugin.state_dict_type):
                raise UsageError("Set version to 2 and state_dict_type to FULL_STATE_DICT in `fsdp_config`.")
            if self.args.optim == "sgd":
                raise UsageError("FSDP cannot resume an optimizer that has no state. Choose another `optim`.")
        if self.is_deepspeed_enabled and state.deepspeed_plugin.zero_stage == 3:  # or no weights are saved
            zero = state.deepspeed_plugin.deepspeed_config["zero_optimization"]
            zero["stage3_gather_16bit_weights_on_model_save"] = True

    def fit(self, checkpoint: Path | None, folder: Path) -> None:
        """Train, from the checkpoint if there is one, and save the model that is to be kept in `folder`."""
        unset_hf_deepspeed_config()
        if state := checkpoint and checkpoints.read_state(checkpoint):
            logger.info(f"Resuming from step {state.global_step:,} of {state.max_steps:,}.")
            if self.carried is not None:
                self.carried = torch.load(self._carried_in(checkpoint), map_location="cpu", weights_only=True)
        if ended := state and state.stateful_callbacks["TrainerControl"]["args"]["should_training_stop"]:
            self.state, best = state, self.args.load_best_model_at_end and state.best_model_checkpoint
            self.model.load_state_dict(type(self.model).from_pretrained(best or checkpoint).state_dict())
        else:
            with closing(Progress()) as progress, SaveOnSignal(self.args) as saver:
                if self.pop_callback(ProgressCallback):
                    self.add_callback(progress)
                self.add_callback(saver)
                self.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        if not self.state.global_step:
            raise UsageError("Training made no update, as the rows fill no batch. Leave out `dataloader_drop_last`.")
        # No training step has met the weights of the last update.
        batch = next(iter(self.get_eval_dataloader()))
        self.check("the validation loss", self.prediction_step(self.model.eval(), batch, prediction_loss_only=True)[0])
        self.model.config.use_cache = self.use_cache  # Trainer turned it off
        with writing(folder.parents[1]):
            if not ended:
                self.save_model(str(folder), _internal_call=True)  # without a push
            elif self.args.should_save:  # no weights are sharded
                self._save(str(folder))

    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **kwargs: Any) -> Any:
        """Each pass is divided by the whole batch's number of labels.

        Under DataParallel, Trainer multiplies each GPU's loss by their number, though a pass of few rows uses fewer.
        """
        losses = [self.one_pass(model, dict(part), **kwargs)[0].sum() for part in self.passes(inputs)]
        total = torch.stack(losses).sum() / max(self.args.n_gpu, 1)
        return (total, {}) if return_outputs else total

    def one_pass(self, model: Any, inputs: dict[str, Any], **kwargs: Any) -> tuple[Tensor, Any]:
        return super().compute_loss(model, inputs, return_outputs=True, **kwargs)

    def check(self, what: str, value: Tensor | float) -> None:
        if not math.isfinite(value):
            raise UsageError(
                f"Training has diverged: after update {self.state.global_step:,}, {what} is {float(value)}. "
                f"No model was saved. Lower `learning_rate`, which is {self.args.learning_rate:g}."
            )

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        self.check("the loss", loss := super().training_step(*args, **kwargs))
        return loss

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """With every row: dropping the last batch of a small validation set would leave none."""
        drops, self.args.dataloader_drop_last = self.args.dataloader_drop_last, False
        loader = super().get_eval_dataloader(*args, **kwargs)
        self.args.dataloader_drop_last = drops
        return loader

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        output = super().evaluation_loop(*args, **kwargs)
        self.check("the validation loss", output.metrics["eval_loss"])
        scores = gather_object([self.score()])[0]  # so that all keep the same checkpoint, however their devices round
        output.metrics.update({f"eval_{name}": value for name, value in scores.items()})
        return output

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """Our own checkpoints lack only tied weights, which Trainer would report as missing."""

    def _carried_in(self, checkpoint: Path) -> Path:
        return checkpoint / f"carried_{self.args.process_index}.pt"

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self.check("the weights' norm", torch.nn.utils.get_total_norm(self.model.parameters()))
        checkpoint = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        own = [self._carried_in(checkpoint), checkpoint / f"rng_state_{self.args.process_index}.pth"]
        with writing(checkpoint.parents[1]):
            super()._save_checkpoint(*args, **kwargs)
            if self.carried is not None:
                checkpoint.mkdir(exist_ok=True)
                torch.save(self.carried, own[0])
            checkpoints.seal(checkpoint, own, self.args.should_save)
        if self.args.should_save:
            rotate_checkpoints(self.args.output_dir, self.kept, self.state.best_model_checkpoint)
