"""LoRA fine-tuning, on one device or with `accelerate launch`."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any, TypedDict

import torch
from accelerate import Accelerator
from peft import (
    LoraConfig,
    get_peft_model_state_dict,
    inject_adapter_in_model,
    set_peft_model_state_dict,
)
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Module
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from suffice_analysis.frost.examples import IGNORE_INDEX, EncodedExample, Example
from suffice_analysis.frost.variants import load_variant
from suffice_engine.errors import SufficeError
from suffice_engine.frost.checkpoint import METADATA_FILENAME, WEIGHTS_FILENAME, Checkpoint
from suffice_engine.storage import replace_atomically
from suffice_engine.vllm.identity import compute_fingerprint
from suffice_kernels.attention_types import AttentionType
from suffice_kernels.cpu_gemm import needs_fbgemm

_STATE_FILENAME = "training.pt"
_SAVE_INTERVAL_STEPS = 20
_TARGET_MODULES = r".*\.(q|k|v|qkv|o|gate|up|gate_up|down)_proj"


@dataclass(frozen=True)
class TrainingConfig:
    """The settings that must be unchanged to resume a run. Field names are keys in training.pt."""

    base: str
    attention: AttentionType
    rank: int
    alpha: float
    learning_rate: float
    batch: int
    max_tokens: int
    seed: int


class _TrainingState(TypedDict):
    """The contents of training.pt."""

    run: dict[str, object]
    losses: list[float]
    factors: dict[str, Tensor]
    optimiser: dict[str, Any]


def resolve_model_name(name: str) -> str:
    """Return the absolute path of `name` if it is a directory, and otherwise the hub ID `name`."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def train_checkpoint(
    config: TrainingConfig, examples: Sequence[Example], total_steps: int, output_directory: Path
) -> list[float]:
    """Train to `total_steps`, resuming any run in `output_directory`. Return every step's loss."""
    examples_digest = hashlib.sha256(repr(examples).encode()).hexdigest()[:12]
    run_settings = asdict(config) | {"examples": examples_digest}
    saved_state = _load_state(output_directory, run_settings)
    if Checkpoint.load_if_present(config.base):
        raise SufficeError(
            f"{config.base} is a FROST checkpoint; to continue training, pass it as --output"
        )
    accelerator = Accelerator()
    if config.batch % accelerator.num_processes:
        raise SufficeError(
            f"--batch ({config.batch}) must be a multiple of the process count "
            f"({accelerator.num_processes})"
        )
    model, tokenizer = _load_lora_model(config, accelerator.device)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in parameters:
        parameter.data = parameter.data.float()  # bfloat16 would round an update of 1e-5 to zero.
    optimizer = torch.optim.AdamW(parameters, config.learning_rate, weight_decay=0)
    losses = saved_state["losses"] if saved_state else []
    if saved_state:
        set_peft_model_state_dict(model, saved_state["factors"])
        optimizer.load_state_dict(saved_state["optimiser"])
    distributed_model, optimizer = accelerator.prepare(model, optimizer)

    stream = _iterate_shuffled_examples(examples, tokenizer, config)
    stream = islice(stream, len(losses) * config.batch, None)
    is_main = accelerator.is_main_process
    with tqdm(total=total_steps, initial=len(losses), desc="Training", disable=not is_main) as bar:
        while len(losses) < total_steps:
            batch = list(islice(stream, config.batch))
            losses.append(_accumulate_gradients(accelerator, distributed_model, batch))
            accelerator.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            bar.set_postfix(loss=losses[-1], refresh=False)
            bar.update()
            if is_main and (len(losses) % _SAVE_INTERVAL_STEPS == 0 or len(losses) == total_steps):
                state = _TrainingState(
                    run=run_settings,
                    losses=losses,
                    factors=get_peft_model_state_dict(model),
                    optimiser=optimizer.state_dict(),
                )
                _save_checkpoint(output_directory, config, state)
    return losses


def _load_lora_model(
    config: TrainingConfig, device: torch.device
) -> tuple[Module, PreTrainedTokenizerBase]:
    """Return the base model in training mode with new LoRA layers, and its tokenizer."""
    dtype = "float32" if device.type == "cpu" and needs_fbgemm(torch.bfloat16) else "bfloat16"
    variant = load_variant(config.base, config.attention, dtype=dtype)
    torch.manual_seed(config.seed)
    lora_config = LoraConfig(r=config.rank, lora_alpha=config.alpha, target_modules=_TARGET_MODULES)
    model = inject_adapter_in_model(lora_config, variant.model).train()
    if device.type != "cpu":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model, variant.tokenizer


def _accumulate_gradients(
    accelerator: Accelerator, model: Module, batch: Sequence[EncodedExample]
) -> float:
    """Backpropagate this process's shard of `batch`. Return the batch's mean loss per token."""
    device, process_count = accelerator.device, accelerator.num_processes
    target_count = sum(label != IGNORE_INDEX for example in batch for label in example.labels)
    shard_loss = torch.zeros((), device=device)
    for example in batch[accelerator.process_index :: process_count]:
        loss = model(
            torch.tensor([example.token_ids], device=device),
            labels=torch.tensor([example.labels], device=device),
            num_items_in_batch=target_count,
            use_cache=False,
        ).loss
        accelerator.backward(loss * process_count)  # Gradients are averaged across processes.
        shard_loss += loss.detach()
    return accelerator.reduce(shard_loss, "sum").item()


def _iterate_shuffled_examples(
    examples: Sequence[Example], tokenizer: PreTrainedTokenizerBase, config: TrainingConfig
) -> Iterator[EncodedExample]:
    """Yield `examples` indefinitely, reshuffled in each epoch.

    Examples longer than `config.max_tokens` are skipped, because truncation would remove their EOS.
    """
    for epoch in count():
        skipped_count = 0
        for example in random.Random(f"{config.seed}/{epoch}").sample(examples, len(examples)):
            encoded = example.encode(tokenizer)
            if len(encoded.token_ids) <= config.max_tokens:
                yield encoded
            else:
                skipped_count += 1
        if skipped_count == len(examples):
            raise SufficeError(f"every example is longer than --max-tokens {config.max_tokens}")
        if epoch == 0 and skipped_count:
            tqdm.write(f"Skipped {skipped_count} examples that are longer than --max-tokens.")


def _load_state(directory: Path, run_settings: dict[str, object]) -> _TrainingState | None:
    """Return the state saved in `directory`. If there is none, create the directory."""
    if not (directory / _STATE_FILENAME).exists():
        if any(path.suffix != ".tmp" for path in directory.glob("*")):
            raise SufficeError(f"{directory} is not empty and has no {_STATE_FILENAME} to resume")
        directory.mkdir(parents=True, exist_ok=True)
        return None
    state: _TrainingState = torch.load(directory / _STATE_FILENAME, map_location="cpu")
    for name, value in run_settings.items():
        if (saved_value := state["run"][name]) != value:
            raise SufficeError(f"{directory} was trained with {name} {saved_value}, not {value}")
    return state


def _save_checkpoint(directory: Path, config: TrainingConfig, state: _TrainingState) -> None:
    checkpoint = Checkpoint(
        base=config.base,
        revision=compute_fingerprint(config.base),
        attention=config.attention,
        scale=config.alpha / config.rank,
        steps=len(state["losses"]),
    )
    factors = {name.removesuffix(".weight"): tensor for name, tensor in state["factors"].items()}
    # All files are written before any is renamed. The state is renamed first, so that a run that
    # is interrupted between the renames can be resumed.
    with (
        replace_atomically(directory / METADATA_FILENAME) as metadata_path,
        replace_atomically(directory / WEIGHTS_FILENAME) as weights_path,
        replace_atomically(directory / _STATE_FILENAME) as state_path,
    ):
        torch.save(state, state_path)
        save_file(factors, weights_path)
        metadata_path.write_text(checkpoint.model_dump_json(indent=2) + "\n", encoding="utf-8")
