"""Writes a model directory without weights: a config, a small tokenizer and a chat template."""

import json

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support.fake_model import EOS, Script
from tests.support.model_families import FAMILIES

# For `continue_final_message`, transformers truncates the prompt after the last message's content.
_MESSAGES = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
)
_HISTORY = _MESSAGES + "{% if reasoning_effort %}Effort: {{ reasoning_effort }}\n{% endif %}"
_TURN = _HISTORY + "{{ '<|im_start|>assistant\\n' }}"
_IF_REASONING_DISABLED = "{% if enable_thinking is false or '/no_think' in messages[0].content %}"
TEMPLATES = {
    "qwen3": _TURN + _IF_REASONING_DISABLED + "{{ '<think>\\n\\n</think>\\n' }}{% endif %}",
    "r1": _TURN + "{{ '<think>\\n' }}",
    "phi4": "Reason between <think> and </think>.\n" + _TURN,
    "magistral": "Reason first.\n" + _TURN,
    "gpt-oss": _TURN,  # Unused: vLLM renders this family's prompts itself.
    "plain": _TURN,
    "qwen3.5": (
        _MESSAGES
        + "{{ '<|im_start|>assistant\\n<think>\\n' }}"
        + "{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}"
    ),
    **{name: family.template for name, family in FAMILIES.items()},
}
_DELIMITERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_MISTRAL_DELIMITERS = ["[THINK]", "[/THINK]", "[TOOL_CALLS]"]


def _build_word_tokenizer(family):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    # As in real tokenizers, a multi-token delimiter shares tokens with the text around it.
    tag_pattern = r"[ .]?</|>[<\n]+|" if family in FAMILIES else ""
    word_splitter = pre_tokenizers.Split(
        Regex(tag_pattern + r"\.?\n+| ?[A-Za-z0-9]+|."), "isolated"
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([word_splitter, tokenizer.pre_tokenizer])
    trainer = trainers.BpeTrainer(
        special_tokens=[EOS, "<|im_start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    script = Script()
    probe_texts = ["Wait", " Wait, The final answer\n"]
    corpus = [script.think, script.answer, script.think.encode().hex(), *probe_texts]
    if family in FAMILIES:
        corpus.append("</think>\n</answer> </response><.</")
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.add_tokens(_get_added_tokens(family))
    return tokenizer


def _get_added_tokens(family):
    if family not in FAMILIES:
        return _MISTRAL_DELIMITERS if family == "magistral" else _DELIMITERS
    tokens, delimiters = FAMILIES[family].added_tokens, FAMILIES[family].delimiters
    return [delimiters.start, delimiters.end] if tokens is None else list(tokens)


def _build_harmony_tokenizer():
    """Return a byte-level tokenizer with the ids that vLLM's Harmony parser expects."""
    import openai_harmony

    encoding = openai_harmony.load_harmony_encoding("HarmonyGptOss")
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    vocabulary = {}
    for token in range(200019):
        ((token_text, _),) = bytewise.pre_tokenize_str(encoding.decode([token]))
        vocabulary[f"?{token}?" if token_text in vocabulary else token_text] = token
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = bytewise, decoders.ByteLevel()
    names = ("start", "end", "channel", "message", "return", "call")
    tokenizer.add_special_tokens([f"<|{name}|>" for name in names])
    return tokenizer


def write_checkpoint(directory, family):
    directory.mkdir(parents=True, exist_ok=True)
    is_harmony = family == "gpt-oss"
    tokenizer = _build_harmony_tokenizer() if is_harmony else _build_word_tokenizer(family)
    eos = "<|return|>" if is_harmony else EOS
    tokenizer.save(str(directory / "tokenizer.json"))
    default_type = "gpt_oss" if is_harmony else "qwen3"
    files = {
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": eos,
            "chat_template": TEMPLATES[family],
        },
        "config.json": {
            "architectures": ["Qwen3ForCausalLM"],
            "model_type": FAMILIES[family].model_type if family in FAMILIES else default_type,
            "hidden_size": 128,
            "head_dim": 64,
            "intermediate_size": 128,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "num_hidden_layers": 1,
            "max_position_embeddings": 262144,
            "vocab_size": tokenizer.get_vocab_size(),
            "eos_token_id": tokenizer.token_to_id(eos),
            "dtype": "bfloat16",
        },
    }
    if family == "kimi-k3":  # Its config class reads these only from `text_config`.
        config = files["config.json"]
        names = ("hidden_size", "vocab_size", "max_position_embeddings")
        config["text_config"] = {name: config.pop(name) for name in names}
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    return directory


def write_weights(directory, model_type, **overrides):
    """Write small random weights of architecture `model_type` to `directory`."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = json.loads((directory / "config.json").read_text())
    del shape["architectures"], shape["model_type"]
    shape |= {"num_hidden_layers": 6, "max_position_embeddings": 4096, "initializer_range": 0.08}
    shape |= {"pad_token_id": None, "bos_token_id": None, **overrides}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **shape))
    torch.nn.init.uniform_(model.model.norm.weight, 0.5, 2)
    model.save_pretrained(directory)
    return directory
