"""An image request on real vLLM, with a tiny random LLaVA model whose template opens reasoning."""

import base64
import io
import json

import pytest
from PIL import Image

from tests.support.checkpoint import write_checkpoint
from tests.support.http_client import send_chat
from tests.support.real_server import launch_real_server
from tests.support.tiny_model import TINY_MODEL_FLAGS

pytestmark = [pytest.mark.real, pytest.mark.slow]

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{{ '<|im_start|>assistant\\n<think>\\n' }}"
)


def write_llava_checkpoint(directory):
    """Return the tokenizer."""
    from transformers import AutoTokenizer, CLIPImageProcessor, LlavaConfig, LlavaProcessor

    text_config = json.loads((write_checkpoint(directory, "r1") / "config.json").read_text())
    tokenizer = AutoTokenizer.from_pretrained(directory)
    tokenizer.add_tokens("<image>", special_tokens=True)
    vision_config = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    vision_config |= {"image_size": 32, "patch_size": 4, "num_hidden_layers": 2}
    LlavaConfig(
        text_config=text_config | {"vocab_size": len(tokenizer)},
        vision_config=vision_config | {"model_type": "clip_vision_model"},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        architectures=["LlavaForConditionalGeneration"],
        dtype="bfloat16",
    ).save_pretrained(directory)
    LlavaProcessor(
        CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=TEMPLATE,
    ).save_pretrained(directory)
    return tokenizer


def test_looping_image_request_gets_an_answer(tmp_path):
    pytest.importorskip("torchvision")  # vLLM imports it for LLaVA.
    tokenizer, png = write_llava_checkpoint(tmp_path), io.BytesIO()
    Image.new("RGB", (32, 32), "red").save(png, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Hi"}]
    fields = {
        "messages": [{"role": "user", "content": content}],
        "logit_bias": {tokenizer.encode(" the")[0]: 100},
    }
    with launch_real_server(tmp_path, *TINY_MODEL_FLAGS) as server:
        baseline = send_chat(server, "", stop_policy="off", max_tokens=600, **fields)
        # vLLM's processor cache sends the image data only with the first request.
        replies = [send_chat(server, "", stream, max_tokens=600, **fields) for stream in (0, 1)]
    assert baseline.usage["prompt_tokens"] > 64 and not baseline.content
    for reply in replies:
        assert reply.content.startswith(" the the") and reply.usage == baseline.usage
        assert reply.report["stopped"] and reply.report["recomputed_tokens"] <= 64
