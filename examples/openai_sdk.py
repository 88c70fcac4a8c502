"""The OpenAI SDK: send `stop_policy` in `extra_body`, and read `early_stop` in `model_extra`."""

import os

from openai import OpenAI

client = OpenAI(base_url=os.environ.get("SUFFICE_URL", "http://127.0.0.1:8000/v1"), api_key="none")
completion = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "What is 17 * 23?"}],
    extra_body={"stop_policy": {"name": "confidence", "threshold": 0.95}},
)
print(completion.choices[0].message.content)
print(completion.model_extra["early_stop"])
